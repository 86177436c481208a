# What Optuna searches for each verb, if the command line sweeps nothing.
train:
  learning_rate: tag(log,interval(0.0005,0.01))
  width: choice(24,36,48)
