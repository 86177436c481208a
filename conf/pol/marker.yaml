# @package _global_
model: network  # network, or one of SPLID's baselines: snict or forest
checkpoint: null  # a model.ckpt from `pol train` or a model.pt from `pol export`, instead of the shipped weights
