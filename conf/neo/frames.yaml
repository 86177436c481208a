# @package _global_
hdu: null  # number or name of the extension, where a file has several images
dark: null  # FITS file subtracted from each frame: a master dark of the same exposure
flat: null  # FITS file that each frame is divided by: a calibrated master flat
times: null  # table with columns file and time (mid-exposure UTC, ISO or MJD); replaces the headers' times
cadence_s: null  # seconds between frames, in order of name; replaces the headers' times
zero_point_mag: null  # magnitude of a source of one count per frame; replaces the header's
