# @package _global_
# Predict each telemetry row's fault and deviating channels, or its remaining life.
defaults:
  - /run
  - table
  - _self_

checkpoint: null  # model.ckpt from `health train`, its directory, or model.pt from `health export`
actions: null  # table with columns fault and action; by default actions.csv beside the checkpoint
fail_on: null  # exit with code 3 on finding: fault or unknown, as verdicts of rows
