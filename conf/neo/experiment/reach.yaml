# @package _global_
defaults:
  - rajan
  - _self_

experiment: reach
sequences: 8
movers: 12
