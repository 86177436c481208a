# @package _global_
observatory: null  # MPC observatory code, such as 688; XXX for a site that has none yet
submitter: null  # who sends the report, such as "A. Name"
measurers: null  # who measured, separated by commas
observers: null  # who observed, separated by commas (optional)
telescope: null  # aperture and design, such as "0.4-m f/8 reflector + CCD"
band: null  # ADES band of the zero point, such as G, Vj or Sr; without it no magnitude is submitted
catalog: UNK  # ADES code of the star catalogue behind the WCS, such as Gaia3; UNK is unknown
site_longitude_deg: null  # with observatory=XXX: degrees east, WGS 84; negative for west
site_latitude_deg: null  # with observatory=XXX: degrees north, WGS 84; negative for south
site_altitude_m: null  # with observatory=XXX: metres above mean sea level
site_source: null  # with observatory=XXX: the source of those coordinates, such as GPS or "Google Earth"
times_exact: false  # the times= table holds measured times, fit to submit
