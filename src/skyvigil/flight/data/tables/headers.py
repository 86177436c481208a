"""The vocabulary of column names: which variable or control a header denotes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from skyvigil.flight.data.tables.units import parse_unit, strip_punctuation
from skyvigil.flight.variables import ATTITUDE, FORCE, GROUND, RATES, STATE, VELOCITY

# Scalar first. Attitude is stored as these variables or as `ATTITUDE`.
QUATERNION = ("quaternion:w", "quaternion:x", "quaternion:y", "quaternion:z")
# The nanoseconds of a ROS stamp that is split over two columns.
NANOSECONDS = "time:nanoseconds"

# What a name suggests about axes and units. The motion in the table can overrule it.
# "blackbox" is INAV, Betaflight and Cleanflight; "xyz" is a velocity in unspecified axes;
# "north_east" is one whose horizontal axes are named; "indexed" has no named scalar part.
Style = Literal["standard", "ros", "blackbox", "xyz", "north_east", "indexed"]

_SCALARS = {
    "time": "t timestamp timeboot seconds datetime",
    "roll": "phi bank rollangle",
    "pitch": "theta pitchangle",
    "yaw": "psi heading yawangle",
    "p": "rollrate rollspeed gyrx gyrox",
    "q": "pitchrate pitchspeed gyry gyroy",
    "r": "yawrate yawspeed gyrz gyroz",
    "ax": "accx accelx xacc",
    "ay": "accy accely yacc",
    "az": "accz accelz zacc",
    "climb": "climbrate verticalspeed",
    "airspeed": "ias tas",
    "gps_speed": "gpsspeed groundspeed",
    "alpha": "aoa angleofattack",
    "beta": "sideslip ssa",
}
# These yield to the names above.
_SECONDARY_SCALARS = {
    "time": "stamp headerstamp headerstampsecs headerstampsec rosbagtimestamp lcltime localtime "
    "utctime timeutc gpstime elapsedtime elapsed flighttime simtime timesinceboot "
    "sessiontime missiontime totltime tout",
    NANOSECONDS: "headerstampnsecs headerstampnanosec",
    "roll": "bankangle",
    "pitch": "ptch",
    "yaw": "hdg hding",
    "climb": "vspd vertspeed vsi vvi rateofclimb hdot",
    "airspeed": "cas eas kias ktas kcas aspd vtas vt vtotal vc vind vtrue "
    "indicatedairspeed calibratedairspeed airspeedindicated airspeedcalibrated",
    "gps_speed": "gndspd gpsspd gspd gs vtruektgs",
    "beta": "aos sideslipangle",
}
_SECONDARY_NAMES = frozenset(" ".join(_SECONDARY_SCALARS.values()).split())
_IMPLIED_UNITS = {"kias": "kt", "ktas": "kt", "kcas": "kt", "vtruektgs": "kt"}
# Yaw under these names runs clockwise from north.
COMPASS_TERMS = ("heading", "hdg", "hding")
_XYZ, _INDICES, _ANGLES = "x y z", "0 1 2", "roll pitch yaw"
_GYRO = "gyr gyro gyroscope gyrorad angvel angularrate angrate bodyrate rate rates omega"
_ACCELEROMETER = "acc accel acceleration accelerometer accelerometerms2 specificforce"
_QUATERNION = "q quat quaternion"
# Variables, the stems of their names, the suffixes that tell the components apart, and style.
_VECTORS: list[tuple[Sequence[str], str, list[str], Style]] = [
    (ATTITUDE, "attitude heading", [_INDICES], "blackbox"),
    (ATTITUDE, "euler rpy", [_XYZ, _INDICES], "standard"),
    (QUATERNION, _QUATERNION, ["w x y z"], "standard"),
    (QUATERNION, "orientation rotation", ["w x y z"], "ros"),
    (QUATERNION, _QUATERNION + " orientation", ["0 1 2 3", "1 2 3 4"], "indexed"),
    (QUATERNION, "e", ["0 1 2 3"], "indexed"),
    (QUATERNION[1:], "imuquaternion", [_INDICES], "blackbox"),
    (RATES, "gyroadc gyrodata gyrounfilt", [_INDICES], "blackbox"),
    (RATES, "angularvelocity angular", [_XYZ], "ros"),
    (RATES, "angularvelocityxyz angularvelocity", [_INDICES], "standard"),
    (RATES, _GYRO, [_XYZ, _INDICES, _ANGLES], "standard"),
    (RATES, "w g", [_XYZ], "standard"),
    (FORCE, "accsmooth accadc", [_INDICES], "blackbox"),
    (FORCE, "linearacceleration", [_XYZ], "ros"),
    (FORCE, _ACCELEROMETER, [_XYZ, _INDICES], "standard"),
    (GROUND, "navvel velned", [_INDICES], "blackbox"),
    (GROUND, "linear linearvelocity", [_XYZ], "ros"),
    (GROUND, "v vel velocity speed", ["n e d", "n e u", "north east down"], "north_east"),
    (GROUND, "v vel velocity speed", ["north east up"], "north_east"),
    (GROUND, "vel velocity", [_XYZ, _INDICES], "xyz"),
    (GROUND, "v", [_XYZ], "xyz"),
]
# Words that do not change which quantity a name denotes.
_QUALIFIER_WORDS = (
    "measured meas actual est estimated estimate filtered smoothed scaled true truth mag magnetic "
    "body b frd flu ned enu world inertial local global imu ahrs ins ekf gps gnss nav att attitude "
    "euler angle vehicle aircraft plane uav sensor combined state field data pose twist odom "
    "odometry position mavros vfr hud velocities"
)
_QUALIFIERS = frozenset(_QUALIFIER_WORDS.split())
# A name of one letter is a variable only beside these.
_LETTER_QUALIFIERS = frozenset(
    (
        "b",
        "body",
        "measured",
        "meas",
        "fdm",
        "jsbsim",
        "velocities",
        "sim",
        "flightmodel",
        "position",
    )
)
# Words that mark a demand, an error or another object's quantity.
_EXCLUDED = re.compile(
    r"setpoint|target|tgt|desired|command|cmd|control|manual|stick|rc|error|cov|variance|bias|"
    r"offset|wind|gimbal|mount|camera|pid|trim|param|acc|ang$|angular"
)
_SURFACE = r"aileron|elev(at)?o[rn]|rudder|flap|vtail"
_ACTUATOR = re.compile(
    r"(ch|chan|channel|rc|rcin|rcou|c|pwm|servo|output)\d+|(ail|elev?|rudd?|thr)\d?$"
    r"|(ailrn|elev|ruddr)surf$|thro\dpart$"
    rf"|{_SURFACE}|throttle|(delta[aertf]|d[aer]|motor\d*|rcou[ct]\d+|thrust)(deg|rad|us|pwm)?$"
)
_QUALIFIED_ACTUATOR = re.compile(rf"{_SURFACE}|throttle|(servos?|outputs?|channels?)\d+(raw)?$")
_NOT_A_POSITION = re.compile(r"temp|current|volt|fault|fail|status|mode|error|max|min|limit")
_PROPULSION = re.compile(r"thr|motor|deltat")
# Inputs of a table without control surfaces, in order of preference.
_SUBSTITUTE_CONTROLS = (
    re.compile(r"rccommand\d"),
    re.compile(r"(rcdata|rcinc|u|.*controls?)\d+|.*(stick|yoke|pedal).*"),
    re.compile(r"(ctrl|control|rc|input)(roll|pitch|yaw)|(roll|pitch|yaw)(ctrl|control|input)"),
    re.compile(
        r"(att)?((roll|pitch)(commanded|command|cmd|setpoint|sp|demand|des|desired|target)"
        r"|(commanded|cmd|des|desired|target|nav)(roll|pitch))(deg|rad)?"
    ),
)


@dataclass(frozen=True)
class _Term:
    variable: str
    style: Style = "standard"
    # The components that a table must have for this name to count; empty for a scalar's name.
    siblings: tuple[str, ...] = ()


def _generate_terms() -> Iterator[tuple[str, _Term]]:
    for variable in ("time", *STATE):
        yield strip_punctuation(variable), _Term(variable)
    for variable, synonyms in (*_SCALARS.items(), *_SECONDARY_SCALARS.items()):
        yield from ((name, _Term(variable)) for name in synonyms.split())
    for variables, stems, suffix_lists, style in _VECTORS:
        for stem in stems.split():
            for suffixes in map(str.split, suffix_lists):
                forms = [tuple(stem + suffix for suffix in suffixes)]
                if len(stem) > 2 and suffixes[0].isalpha():
                    forms.append(tuple(suffix + stem for suffix in suffixes))
                for names in forms:
                    for name, variable in zip(names, variables, strict=True):
                        yield name, _Term(variable, style, names)


_VOCABULARY: dict[str, list[_Term]] = {}
for _name, _term in _generate_terms():
    _VOCABULARY.setdefault(_name, []).append(_term)
_MAX_TERM_LENGTH = max(map(len, _VOCABULARY))
_MAX_HEADER_WORDS = 16
# Names that identify the header row below a title.
HEADER_HINTS = (
    *("time", *STATE, "time (us)", "gyroADC[0]", "gyroADC[1]"),
    *" ".join(_SCALARS.values()).split(),
    *sorted(_SECONDARY_NAMES),
)


@dataclass(frozen=True)
class Header:
    """One interpretation of a column's name."""

    column: str
    term: str
    variable: str
    style: Style
    siblings: tuple[str, ...]
    qualifiers: tuple[str, ...]  # the words of the name besides the term and the unit
    scale: float | None  # the SI size of the stated unit


def _split_words(name: str) -> list[str]:
    # A leading percent sign is part of ROS's `%time`; any other is a unit.
    name = re.sub(r"(?<=.)%", " percent", name.strip().replace("°", " deg"))
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return [word for word in map(strip_punctuation, re.split(r"[\W_]+", spaced)) if word]


def _is_qualifier(word: str) -> bool:
    """Sensors are often numbered: `imu0`."""
    return word.rstrip("0123456789") in _QUALIFIERS


def _generate_spellings(name: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield `name` with its words joined and some removed as qualifiers, and those qualifiers."""
    words = _split_words(name)
    if len(words) > _MAX_HEADER_WORDS:
        return
    is_path = bool(re.search(r"[A-Za-z\d][./:]+[A-Za-z]{2}", re.sub(r"[(\[].*", "", name)))
    for start in range(len(words)):
        prefix, rest = tuple(words[:start]), words[start:]
        unknown = [word for word in prefix if not _is_qualifier(word)]
        if any(map(_EXCLUDED.match, unknown)) or (unknown and not is_path):
            return
        yield "".join(rest), prefix
        if qualifiers := [word for word in rest[1:] if _is_qualifier(word)]:
            kept = [rest[0], *(word for word in rest[1:] if not _is_qualifier(word))]
            yield "".join(kept), (*prefix, *qualifiers)


def parse_header(name: str, unit_text: str = "") -> list[Header]:
    """Return the interpretations of `name`. `unit_text` is its cell in a row of units."""
    headers = []
    for spelling, qualifiers in _generate_spellings(name):
        for length in range(min(len(spelling), _MAX_TERM_LENGTH), 0, -1):
            text, suffix = spelling[:length], spelling[length:]
            for term in _VOCABULARY.get(text, ()):
                unit = suffix or _IMPLIED_UNITS.get(text, unit_text)
                scale = parse_unit(term.variable, unit)
                # P, T and V are also pressure, temperature and voltage.
                is_ambiguous = len(text) == 1 and (
                    (scale is None and strip_punctuation(unit) != "")
                    or not set(qualifiers) <= _LETTER_QUALIFIERS
                )
                if not is_ambiguous and (scale is not None or not suffix):
                    parts = term.variable, term.style, term.siblings, qualifiers, scale
                    headers.append(Header(name, text, *parts))
    return headers


def find_stated_scale(variable: str, name: str, unit_text: str = "") -> float | None:
    """Return the SI size of the unit that the header `name` or `unit_text` gives `variable`."""
    for header in parse_header(name, unit_text):
        if header.variable == variable:
            return header.scale
    words = re.split(r"[ _(\[]", name)[:_MAX_HEADER_WORDS]
    endings = ["".join(words[start:]) for start in range(1, len(words))]
    scales = (parse_unit(variable, text) for text in [*endings, unit_text])
    return next((scale for scale in scales if scale is not None), None)


def _rank_header(header: Header) -> tuple[int, int, bool, bool]:
    unknown_count = sum(not _is_qualifier(word) for word in header.qualifiers)
    is_capital = bool(re.fullmatch(r"[A-Z]", header.column))
    return unknown_count, len(header.qualifiers), is_capital, header.term in _SECONDARY_NAMES


def recognize_variables(names: Sequence[str], units: Mapping[str, str]) -> dict[str, Header]:
    """Return the header of each variable that `names` hold. The least qualified name is used."""
    headers = [header for name in names for header in parse_header(name, units.get(name, ""))]
    headers.sort(key=_rank_header)
    selected: dict[str, Header] = {}
    vectors: dict[tuple[object, ...], dict[str, Header]] = {}
    for header in headers:
        if header.siblings:
            key = header.siblings, header.style, header.qualifiers
            vectors.setdefault(key, {}).setdefault(header.variable, header)
        else:
            selected.setdefault(header.variable, header)
    for axes in (RATES, VELOCITY):
        present = [axis for axis in axes if axis in selected]
        if len(present) == 1 and re.fullmatch(r"[A-Z]", selected[present[0]].column):
            del selected[present[0]]
    for vector in vectors.values():
        first = next(iter(vector.values()))
        # PX4's ax, ay and az are world acceleration, so a named accelerometer replaces them.
        is_new = not set(vector) <= set(selected) or (
            first.term.startswith("accelerometer") and selected["ax"].term == "ax"
        )
        # Without other accelerations beside them, Gx, Gy and Gz are load factors.
        if first.siblings[0] == "gx" and not set(FORCE) <= set(selected):
            continue
        if is_new and len(vector) == len(first.siblings):
            selected |= vector
    _remove_redundant_variables(selected)
    return dict(sorted(selected.items(), key=lambda item: names.index(item[1].column)))


def _remove_redundant_variables(selected: dict[str, Header]) -> None:
    """Keep one form of attitude and one of velocity in `selected`."""
    # Qualified angles beside a quaternion are often a controller's slower copy of it.
    has_plain_angles = all(
        angle in selected and not selected[angle].qualifiers for angle in ATTITUDE
    )
    redundant: list[str] = []
    if QUATERNION[1] in selected:
        redundant += QUATERNION if has_plain_angles else ATTITUDE
    if GROUND[0] in selected:
        redundant += GROUND if set(VELOCITY) <= set(selected) else VELOCITY
    for variable in redundant:
        selected.pop(variable, None)


def is_propulsion(name: str) -> bool:
    """Return whether the control `name` is a throttle or a motor."""
    return bool(_PROPULSION.search(strip_punctuation(name)))


def generate_control_sets(names: Sequence[str]) -> Iterator[list[str]]:
    """Yield the actuators among `names`, and then each kind of substitute for control surfaces."""
    spellings = {name: strip_punctuation(name) for name in names}
    yield [
        name
        for name, text in spellings.items()
        if _ACTUATOR.match(text)
        or (_QUALIFIED_ACTUATOR.search(text) and not _NOT_A_POSITION.search(text))
    ]
    for pattern in _SUBSTITUTE_CONTROLS:
        yield [name for name, text in spellings.items() if pattern.fullmatch(text)]
