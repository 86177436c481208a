# @package _global_
# Write simulated FITS frames with their truth.csv, or add movers to the frames given.
defaults:
  - /run
  - simulator
  - frames
  - _self_

align: true  # register the frames given on their stars; false trusts the WCS, or takes them as aligned
