# One device, in mixed precision.
defaults:
  - default
  - _self_

precision: bf16-mixed
