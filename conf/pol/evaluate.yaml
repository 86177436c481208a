# @package _global_
# Score the model and both baselines on labelled histories, or with no path on simulated ones.
defaults:
  - /run
  - marker
  - simulator
  - _self_

labels: null  # SPLID's label file, or windows with earliest and latest; by default truth.csv in the input directory
objects: null  # a table of ew_kept_at_start, ns_kept_at_start and ns_scorable by object
predictions: null  # a nodes.csv to score against SPLID labels, instead of running a model
tolerance: 6  # largest time difference between a node and its SPLID label, in steps
