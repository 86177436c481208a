# @package _global_
out: null  # output directory; by default a new dated directory under outputs/
overwrite: false  # replace an earlier run's results in that directory
device: auto  # auto, cpu or cuda
seed: 0  # seed of every random draw
