"""Names and SI units of the flight variables. Body axes are forward, right and down."""

ATTITUDE = ("roll", "pitch", "yaw")
RATES = ("p", "q", "r")
FORCE = ("ax", "ay", "az")
VELOCITY = ("u", "v", "w")
# Logs give velocity over the ground, north, east and down.
GROUND = ("vn", "ve", "vd")
UNITS = (
    dict.fromkeys(ATTITUDE, "rad")
    | dict.fromkeys(RATES, "rad/s")
    | dict.fromkeys(FORCE, "m/s²")
    | dict.fromkeys((*VELOCITY, "climb", "airspeed", "gps_speed"), "m/s")
    | dict.fromkeys(("alpha", "beta"), "rad")
)
STATE = tuple(UNITS)
GRAVITY = ("gravity_x", "gravity_y", "gravity_z")
G_M_S2 = 9.80665
# Pi plus a margin: a larger angle implies the range [0, 2 pi) instead of [-pi, pi].
MIN_UNSIGNED_ANGLE_RAD = 3.3
