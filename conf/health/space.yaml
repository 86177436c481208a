# What Optuna searches for each verb, if the command line sweeps nothing.
train:
  C: tag(log,interval(0.1,1000))
  gamma: tag(log,interval(0.03,10))
  n_components: range(2,24)
