# @package _global_
model: forest
candidates: [forest]
