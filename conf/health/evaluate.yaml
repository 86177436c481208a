# @package _global_
# Score a model and the baselines against truth: on the tables given, or else on simulated runs.
defaults:
  - predict
  - simulator
  - _self_

target: null  # column of labels; by default the one that training used
healthy: null  # for a model trained without labels, the label that means healthy
labels: null  # table that holds the target column, or the remaining life at each group's last row
max_life: null  # cap on remaining life in the scores; by default the model's
