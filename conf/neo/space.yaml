# What Optuna searches for each verb, if the command line sweeps nothing.
train:
  learning_rate: tag(log,interval(0.0003,0.01))
  batch_size: choice(96,192,384)
evaluate:
  threshold_sigma: interval(3.0,5.0)
