# @package _global_
resume: null  # the out= of an interrupted run, to continue from its last saved state
save_every_s: 300  # interval between saves of the training state, in seconds
tensorboard: false  # log to TensorBoard as well as CSV
