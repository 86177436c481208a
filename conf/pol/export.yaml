# @package _global_
# Write the model as TorchScript, from orbit states to nodes, with an example.
defaults:
  - /run
  - marker
  - _self_
