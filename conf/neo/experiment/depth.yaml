# @package _global_
experiment: depth
search: stack
baselines: false
frames: 4
size_px: 1024
stars: 1000
movers: 250
min_snr: 2.5
max_snr: 5.5
min_travel_px: 15.0
max_travel_px: 55.0
cadence_jitter: 0.5
exposure_s: 30.0
hot_pixel_fraction: 0.0005
cosmic_rays_per_megapixel: 100.0
