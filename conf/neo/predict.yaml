# @package _global_
# Find what moves in the FITS frames of one star field.
defaults:
  - /run
  - frames
  - method: default
  - submission
  - _self_

checkpoint: null  # a vetter's model.ckpt from `neo train`, or a whole detector's model.pt from `neo export`
known: null  # orbits in MPCORB format, or a table with columns name, time, ra, dec
known_arcsec: null  # maximum offset of a match; by default 20, and more for older orbits
fail_on: null  # exit with code 3 on finding: tracklet, or new for one that known= does not match
