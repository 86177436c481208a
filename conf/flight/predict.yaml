# @package _global_
# Predict an aircraft's state from each instant of its logs.
defaults:
  - /run
  - table
  - _self_

checkpoint: null  # a model.ckpt from `flight train` or its directory, or a model.pt from `flight export`
horizon: null  # seconds to predict under the recorded controls, rounded to whole steps; by default one step
fail_on: null  # exit with code 3 on finding: outside, for flight beyond the envelope of training
