# @package _global_
defaults:
  - telescope
  - _self_

frames: 5  # frames in a sequence
size_px: 512  # side of a frame, in pixels
interval_s: 600.0  # mean time between frames, in seconds
cadence_jitter: 0.2  # maximum change of that time, as a fraction
exposure_s: 60.0  # exposure, in seconds
wcs: true  # write a WCS and a zero point in the headers
varied: false  # draw the seeing, sky, stars, exposure and every artefact at random for each sequence

movers: 5  # moving objects
min_snr: 8.0  # faintest mover's matched-filter signal-to-noise ratio in one frame
max_snr: 40.0  # brightest mover's signal-to-noise ratio
min_travel_px: 10.0  # slowest mover's distance over the sequence, in pixels
max_travel_px: 60.0  # fastest mover's, in pixels
light_curve_mag: 0.0  # maximum amplitude of a mover's variation, in magnitudes
comet_share: 0.0  # fraction of movers that are fuzzy

stars: 300  # stars in a frame
variable_share: 0.0  # fraction of them that vary
galaxies: 0  # galaxies in a frame
fwhm_px: 3.0  # seeing, in pixels
moffat_beta: 3.5  # the PSF's Moffat index; null for a Gaussian
ellipticity: 0.0  # maximum stretch of the PSF, as a fraction
seeing_change: 0.1  # maximum change of the seeing between frames, as a fraction
cloud_mag: 0.0  # maximum loss to cloud, in magnitudes
sky_counts: 1000.0  # sky level, in counts (electrons) per pixel
gradient: 0.04  # change of the sky across a frame, as a fraction

pixel_arcsec: 1.2  # pixel scale
read_noise: 8.0  # electrons
full_well: 65535.0  # saturation, in electrons
dither_px: 8.0  # maximum random pointing offset, in pixels
drift_px: 0.0  # steady drift of the pointing over the sequence, in pixels
rotation_deg: 0.1  # maximum field rotation, in degrees
spikes: false  # diffraction spikes on bright stars
ghosts: 0  # rings of reflected light
satellites: 0.0  # streaks in each frame, on average
hot_pixel_fraction: 0.0002  # fraction of pixels that are hot
unruly_share: 0.0  # fraction of those that flicker and spill over
hot_columns: 0  # bright columns
pattern_noise: 0.0  # fixed pattern of the detector, over the sky's noise
dust: 0  # shadows of dust that the flat has not removed
smoothing: 0.0  # fraction of a pixel that resampling has moved to each neighbour
cosmic_rays_per_megapixel: 20.0  # hits in each frame
