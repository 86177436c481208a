# What Optuna searches for each verb, if the command line sweeps nothing.
train: &space
  learning_rate: tag(log,interval(0.002,0.03))
  width: choice(48,80,112,160)
  depth: range(1,4)
  rollout_s: interval(0.4,3.0)
evaluate: *space
