# @package _global_
method: default  # default, or classic for the pipeline of Rajan et al.
search: auto  # vote links single-frame detections; stack adds shift-and-stack; auto adds it when cheap
vet: true  # score tracks with the shipped network; false scores them by chance alone
min_score: 0.5  # minimum probability of a tracklet
align: true  # register on the stars; false trusts the WCS, or takes frames as aligned
threshold_sigma: 4.0  # minimum significance of a detection, in sigma
max_false: 0.03  # chance tracklets to allow in a sequence, and as many for every 10 confident ones
min_votes: 0  # a track needs more votes than this from frames beyond its proposing pair
min_motion_fwhm: 0.8  # minimum distance from first to last detection, in FWHM
min_rate_px_per_hour: 0.0  # slowest motion, in pixels per hour
max_rate_px_per_hour: null  # fastest motion, in pixels per hour; null for no limit
bend: 0.002  # maximum deviation from a straight track, as a fraction of its length
min_area_px: 2  # minimum area of a detection, in pixels
max_width_fwhm: 8.0  # maximum width of a detection, in FWHM
max_elongation: 60.0  # maximum length over width of a detection
max_detections: 20000  # detections kept per frame, most significant first
max_tracks: 2000000  # voting stops at this many tracks
max_pairs: 200000000  # voting stops after this many pairs of detections
