# @package _global_
# Write a trained model as TorchScript, with an example input and output.
defaults:
  - /run
  - _self_

checkpoint: null  # model.ckpt from `health train`, or its directory
