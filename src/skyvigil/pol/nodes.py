"""SPLID's label names and time grid. A name's index in its tuple is its code in tensors."""

DIRECTIONS = ("EW", "NS")
KINDS = ("SS", "ID", "IK", "AD")
MODES = ("NK", "CK", "EK", "HK")
EW, NS = range(2)
SS, ID, IK, AD = range(4)
NK, CK, EK, HK = range(4)

STEP_S = 7200
STEPS_PER_DAY = 12
# An element set is propagated at most this many days from its epoch.
REACH_DAYS = 4
STATE_COLUMNS = ("X (m)", "Y (m)", "Z (m)", "Vx (m/s)", "Vy (m/s)", "Vz (m/s)", "Longitude (deg)")
