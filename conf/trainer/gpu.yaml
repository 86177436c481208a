# One GPU, and an error without one.
defaults:
  - default
  - _self_

accelerator: cuda
