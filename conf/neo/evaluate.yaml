# @package _global_
# Score both methods against truth: on the frames given, or else on simulated ones.
defaults:
  - /run
  - frames
  - method: default
  - simulator
  - /trainer: default
  - _self_
  - experiment: none

labels: null  # table with columns file, object, x, y; by default truth.csv beside the frames
match_px: 3.0  # a detection is on a true mover within this many pixels
sequences: 4  # simulated sequences, when no frames are given
checkpoint: null  # a vetter's model.ckpt from `neo train`, or a whole detector's model.pt from `neo export`
baselines: true  # also score the other method
radii_m: [30, 50, 80]  # for experiment=rajan
distances_au: [0.1, 0.2, 0.3, 0.4, 0.5]  # for experiment=rajan and reach
apertures_m: [0.2, 0.5, 1.0]  # for experiment=reach
classic_sigma: 1.0  # the classic method's threshold in those two
telescopes: 60  # for experiment=threshold
default_thresholds: [2.5, 3.0, 3.5, 4.0, 5.0]  # for experiment=stages and threshold
classic_thresholds: [0.1, 0.2, 0.4, 0.7, 1.0, 2.0]  # the same for the classic method
module:
  _target_: skyvigil.neo.training.lightning_modules.DetectorModule
  match_px: ${match_px}
