# @package _global_
# Run every task on simulated data, and write its reports.
defaults:
  - run
  - _self_
