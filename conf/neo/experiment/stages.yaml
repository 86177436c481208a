# @package _global_
defaults:
  - rajan
  - _self_

experiment: stages
sequences: 40
