# @package _global_
aperture_m: null  # telescope diameter; with it, the keys below replace min_snr, max_snr and sky_counts
band: visible  # visible (0.4 to 0.8 µm) or thermal (6 to 10 µm)
throughput: 0.6  # electrons per photon that enters the aperture
sky_mag_arcsec2: 22.0  # visible sky, in V magnitudes per square arcsecond
sky_mjy_sr: 20.0  # thermal sky, in MJy per steradian
dark_electrons_s: 0.02  # dark current per pixel
min_radius_m: 20.0  # smallest asteroid, in metres
max_radius_m: 200.0  # largest asteroid, in metres
min_distance_au: 0.1  # nearest asteroid's distance from the telescope
max_distance_au: 0.5  # farthest asteroid's distance from the telescope
sun_au: null  # asteroids' distance from the Sun; by default what a telescope at 1 AU implies
phase_deg: 30.0  # angle between the Sun and the telescope, seen from the asteroid
albedo: 0.15  # geometric albedo
slope: 0.15  # G of the H-G magnitude system
beaming: 1.2  # beaming parameter of the thermal model
speed_km_s: null  # speed across the line of sight; it replaces min_travel_px and max_travel_px
