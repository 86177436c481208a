# @package _global_
experiment: none  # a study: stages, rajan, reach, threshold, vetting or depth
