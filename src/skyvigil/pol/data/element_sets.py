"""The table of mean elements that the TLE and OMM parsers return, and its validation."""

import numpy as np
import polars as pl

from skyvigil.pol.data.time_systems import TIME_SYSTEMS, convert_to_utc_s

ELEMENTS = (
    "INCLINATION",
    "RA_OF_ASC_NODE",
    "ECCENTRICITY",
    "ARG_OF_PERICENTER",
    "MEAN_ANOMALY",
    "MEAN_MOTION",
)
# The values, in upper case and without punctuation, for which SGP4 gives correct states. An absent
# keyword has its TLE default. Ephemeris types 0 to 3 are SGP, SGP4 and SDP4; 4 is SGP4-XP.
SUPPORTED_METADATA = {
    "CENTER_NAME": ("EARTH",),
    "REF_FRAME": ("TEME", "TEMEOFDATE"),
    "MEAN_ELEMENT_THEORY": ("SGP4", "SGP", "SDP4", "SGPSGP4", "SGP4SDP4", "TLE"),
    "EPHEMERIS_TYPE": ("0", "1", "2", "3", "SGP", "SGP4", "SDP4"),
    "TIME_SYSTEM": TIME_SYSTEMS,
}
# One row per element set. A field that cannot be parsed is null. Parsers may omit columns.
SCHEMA = pl.Schema(
    {"number": pl.Int64(), "epoch_s": pl.Float64()}
    | dict.fromkeys(ELEMENTS, pl.Float64())
    | dict.fromkeys(("name", "designator", "epoch_text", "cause", *SUPPORTED_METADATA), pl.String())
    | {"source": pl.Categorical(), "position": pl.Int64()}  # such as "a.tle line" and 7
)
# From 1957 to 2100.
FIRST_EPOCH_S, LAST_EPOCH_S = -4.11e8, 4.11e9
# Some writers do not reduce an angle to one turn; a larger value has lost its decimal point.
_MAX_ANGLE_DEG = 720
_MAX_LISTED_SETS = 5
_MAX_QUOTED_LENGTH = 40
# Alpha-5 skips I and O; python-sgp4 reads them as J and P.
_ALPHA_5 = {letter: str(10 + index) for index, letter in enumerate("ABCDEFGHJKLMNPQRSTUVWXYZ")}
_ALPHA_5 |= {"I": _ALPHA_5["J"], "O": _ALPHA_5["P"]}


def parse_catalogue_numbers(text: pl.Series) -> pl.Series:
    """Integers from plain or Alpha-5 catalogue numbers; null from anything else."""
    text = text.cast(pl.String).str.strip_chars().str.to_uppercase()
    numbers = text.cast(pl.Int64, strict=False)
    if numbers.null_count() == text.null_count():
        return numbers
    text = text.str.replace(r"^(\d{2,3})[.,'\s](\d{3})$", "${1}${2}").str.replace(r"[.,]0+$", "")
    digits = text.str.head(1).replace(_ALPHA_5) + text.str.slice(1)
    return digits.cast(pl.Int64, strict=False)


def _normalize_keyword_values(column: pl.Series) -> pl.Series:
    """Upper case without punctuation, and null for a blank. Each distinct value is done once."""
    distinct = column.drop_nulls().unique()
    normalized = distinct.str.to_uppercase().str.replace_all(r"[.,]0+\s*$|[\W_]", "")
    normalized = normalized.set(normalized == "", None)
    return column.replace_strict(distinct, normalized, default=None, return_dtype=pl.String)


def _describe_unsupported_metadata(sets: pl.DataFrame) -> pl.Series:
    """For each set, the metadata values that SGP4 cannot use, or null if there are none."""
    descriptions = []
    for keyword, supported in SUPPORTED_METADATA.items():
        value = _normalize_keyword_values(sets[keyword])
        text = pl.col(keyword).str.head(_MAX_QUOTED_LENGTH).str.replace_all(r"\p{C}", "?")
        if keyword == "EPHEMERIS_TYPE":
            text = text.replace({"4": "4 (SGP4-XP)", "6": "6 (special perturbations)"})
        descriptions.append(pl.when(~value.is_in(supported)).then(f"{keyword} = " + text))
    joined = pl.concat_str(descriptions, separator=", ", ignore_nulls=True)
    suffix = (
        " (supported: SGP4 elements in the TEME frame, centred on EARTH, with epochs in "
        f"{', '.join(TIME_SYSTEMS)})"
    )
    return sets.select(pl.when(joined != "").then("unsupported " + joined + suffix)).to_series()


def _describe_invalid_fields() -> pl.Expr:
    """For each set, its first missing or out-of-range field, or null if there is none."""
    validity = {
        "catalogue number (NORAD_CAT_ID)": pl.col("number") >= 0,
        "EPOCH": pl.col("epoch_s").is_between(FIRST_EPOCH_S, LAST_EPOCH_S),
    }
    validity |= {keyword: pl.col(keyword).abs() <= _MAX_ANGLE_DEG for keyword in ELEMENTS}
    validity["ECCENTRICITY"] = pl.col("ECCENTRICITY").is_between(0, 1, closed="left")
    # No Earth orbit makes more than 17 revolutions a day.
    validity["MEAN_MOTION"] = pl.col("MEAN_MOTION").is_between(0, 100, closed="none")
    return pl.coalesce(
        pl.when(~is_valid.fill_null(False)).then(pl.lit(f"a missing or invalid {field}"))
        for field, is_valid in validity.items()
    )


def _normalize_inclination(sets: pl.DataFrame) -> pl.DataFrame:
    """Inclinations from 0° to 180°: -i is the orbit of i with the node and perigee turned 180°."""
    inclination = pl.col("INCLINATION") % 360
    angles = pl.col("RA_OF_ASC_NODE", "ARG_OF_PERICENTER")
    return sets.with_columns(
        pl.when(inclination > 180).then((angles + 180) % 360).otherwise(angles).name.keep(),
        INCLINATION=pl.min_horizontal(inclination, -pl.col("INCLINATION") % 360),
    )


def validate_sets(tables: list[pl.DataFrame]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Split the parsed rows into valid sets, with UTC epochs, and rejected ones with a `cause`."""
    sets = pl.concat([SCHEMA.to_frame(), *tables], how="diagonal")
    metadata_cause = pl.lit(_describe_unsupported_metadata(sets))
    cause = pl.coalesce(metadata_cause, "cause", _describe_invalid_fields())
    sets = sets.with_columns(cause=cause)
    valid, rejected = (sets.filter(pl.col("cause").is_null() == keep) for keep in (True, False))
    time_systems = _normalize_keyword_values(valid["TIME_SYSTEM"])
    epoch_s = valid["epoch_s"].to_numpy(writable=True)
    for time_system in time_systems.drop_nulls().unique():
        rows = np.asarray((time_systems == time_system).arg_true())
        epoch_s[rows] = convert_to_utc_s(epoch_s[rows], time_system)
    valid = valid.select("number", "name", "designator", *ELEMENTS, epoch_s=epoch_s)
    return _normalize_inclination(valid), rejected


def _describe_locations(sets: pl.DataFrame) -> str:
    """The file, position, object and epoch of the first sets, and the count of the others."""
    locations, previous_source = [], None
    for row in sets.head(_MAX_LISTED_SETS).iter_rows(named=True):
        details = [f"object {row['number']}"] if row["number"] is not None else []
        if row["epoch_text"]:
            details.append(f"epoch {row['epoch_text'][:_MAX_QUOTED_LENGTH]!r}")
        source = row["source"].split()[-1] if row["source"] == previous_source else row["source"]
        locations.append(f"{source} {row['position']}" + f" ({', '.join(details)})" * bool(details))
        previous_source = row["source"]
    unlisted_count = len(sets) - len(locations)
    return ", ".join(locations) + f" and {unlisted_count:,} more" * (unlisted_count > 0)


def describe_rejected_sets(rejected: pl.DataFrame) -> list[str]:
    """One sentence for each cause, which names its first sets."""
    return [
        f"Left out {len(sets):,} element set{'s' * (len(sets) > 1)} with {cause}: "
        f"{_describe_locations(sets)}."
        for (cause,), sets in rejected.group_by("cause", maintain_order=True)
    ]
