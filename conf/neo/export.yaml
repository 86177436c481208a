# @package _global_
# Write the detector as TorchScript, with an example input and output.
defaults:
  - /run
  - method: default
  - _self_

checkpoint: null  # a model.ckpt from `neo train`, in place of the shipped vetter
