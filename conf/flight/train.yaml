# @package _global_
# Learn an aircraft's dynamics from its logs, or with no path from simulated flights.
defaults:
  - /run
  - table
  - fitting
  - simulator
  - /training
  - /trainer: default
  - _self_
