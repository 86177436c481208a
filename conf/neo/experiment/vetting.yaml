# @package _global_
experiment: vetting
sequences: 200
size_px: 256
stars: 100
movers: 12
# Of the whole stack, in this study.
min_snr: 8.0
max_snr: 100.0
max_false: 1.0
