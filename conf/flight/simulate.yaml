# @package _global_
# Fly a JSBSim aircraft through doublets, turns, stalls and gusts, and write its noisy logs.
defaults:
  - /run
  - simulator
  - _self_
