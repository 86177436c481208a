# @package _global_
# Train on the simulator, or fine-tune the shipped network on labelled histories.
defaults:
  - /run
  - /training
  - /trainer: default
  - _self_

model: network  # network, or forest for SPLID's learned baseline
labels: null  # SPLID's label file; by default truth.csv in the input directory
validation_share: 0.2  # fraction of the labelled objects held out to score and calibrate
checkpoint: null  # a model.ckpt to start from
fine_tune: true  # with labelled histories, start from the shipped network
steps: 1000  # number of optimiser steps
batch_size: 32  # histories per step
learning_rate: 0.003  # peak learning rate; a tenth of this when starting from a trained network
width: 48  # channels at the finest scale of a new network
reuse: 1  # training passes over each simulated history
clean_share: 0.3  # fraction of simulated histories observed as clean states instead of element sets
changes: 0.6  # probability that a simulated satellite has east-west events
satellites: 1024  # satellites simulated for validation, and as many to train a forest
trees: 20  # number of trees in each direction's forest
