# @package _global_
model: svm
sequences: 180
diverse: false
frames: 4
movers: 12
min_snr: 4.0
varied: true
