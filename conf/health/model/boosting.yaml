# @package _global_
model: boosting
candidates: [boosting]
