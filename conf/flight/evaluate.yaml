# @package _global_
# Score a checkpoint and its baselines on logs, or without a checkpoint, cross-validate by flight.
defaults:
  - /run
  - table
  - fitting
  - simulator
  - /trainer: default
  - _self_

checkpoint: null  # a model.ckpt from `flight train` or its directory, or a model.pt from `flight export`
