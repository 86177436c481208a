# @package _global_
# Write a trained model as TorchScript, with an example input and output.
defaults:
  - /run
  - _self_

checkpoint: null  # a model.ckpt from `flight train`, or its directory
