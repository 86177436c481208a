# @package _global_
# Write simulated satellites as SPLID files or TLE histories, with their true nodes.
defaults:
  - /run
  - simulator
  - _self_
