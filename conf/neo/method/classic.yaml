# @package _global_
defaults:
  - default
  - _self_

method: classic
search: vote
vet: false
threshold_sigma: 1.0  # standard deviations above the median-filtered frame's mean
min_votes: null  # null asks for detections in more than half the frames
min_area_px: 5
max_width_fwhm: 4.0
max_elongation: 5.0
max_tracks: 100000
max_pairs: 20000000
