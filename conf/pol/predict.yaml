# @package _global_
# Mark when geostationary satellites left their slots, changed their drift or settled again.
defaults:
  - /run
  - marker
  - _self_

fail_on: null  # exit with code 3 on finding: node (other than a start) or burn
