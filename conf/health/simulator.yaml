# @package _global_
runs: 120  # simulated runs
rows: 160  # rows in each run, 4 s apart
channels: 0  # pad with housekeeping to this many channels, such as 1150
faults: null  # kinds of fault to sample from, as [gyro_bias,wheel_friction]; null for all
min_severity: 0.0  # mildest fault, from 0 (barely visible) to 1 (obvious)
