# @package _global_
# Write simulated attitude-control telemetry with its truth.csv.
defaults:
  - /run
  - simulator
  - experiment: diagnosis
  - _self_
