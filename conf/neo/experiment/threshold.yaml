# @package _global_
defaults:
  - rajan
  - _self_

experiment: threshold
sequences: 2
movers: 8
min_distance_au: 0.2
