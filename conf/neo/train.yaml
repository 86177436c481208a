# @package _global_
# Train a vetter on simulated sequences, or fine-tune the shipped one on your own frames.
defaults:
  - /run
  - frames
  - method: default
  - simulator
  - /training
  - /trainer: default
  - _self_
  - model: network
  - experiment: none

checkpoint: null  # a model.ckpt to start from; with frames, by default the shipped one
size_px: 224  # side of a training frame, in pixels
max_false: 1.0  # candidates are proposed down to ten times this many chance tracks a sequence
batch_size: 192  # candidates in a step
replay: 100000  # candidates in the replay buffer
learning_rate: 0.003  # peak learning rate; a tenth of this when starting from a checkpoint
workers: null  # processes that make candidates; by default one for each CPU thread
