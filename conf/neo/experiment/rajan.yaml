# @package _global_
# The aperture and exposure are those of Rajan et al. The rest is assumed, with telescope.yaml.
experiment: rajan
aperture_m: 0.5
exposure_s: 90.0
interval_s: 120.0
frames: 4
size_px: 256
stars: 80
movers: 4
pixel_arcsec: 1.0
fwhm_px: 2.5
read_noise: 5.0
dither_px: 2.0
speed_km_s: 10.0
varied: false
