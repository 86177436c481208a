# Every GPU of this machine, or trainer.devices processes.
defaults:
  - default
  - _self_

devices: auto
strategy: ddp_spawn
