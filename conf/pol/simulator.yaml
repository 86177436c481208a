# @package _global_
satellites: 200  # number of satellites to simulate
days: 181  # length of each history
start: "2026-01-01"  # first day, UTC
changes: 0.6  # probability that a satellite has east-west events; north-south, 0.6 of this
observe: states  # states for clean SPLID files, or elements for TLE histories with noise, lag and gaps
