import re

import numpy as np
import pytest
from ades.packUtil import packTupleID, unpackPackedID
from hypothesis import given, settings
from hypothesis import strategies as st

from skyvigil.neo.astrometry.designations import (
    create_temporary_designations,
    is_permanent,
    pack_designation,
    parse_designation,
    unpack_designation,
)
from skyvigil.neo.astrometry.wcs import convert_to_unit_vectors

PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, database=None)


def match_pattern(pattern):
    return st.from_regex(re.compile(pattern, re.ASCII), fullmatch=True)


MINOR_PLANETS = st.one_of(
    st.integers(1, 9_999_999).map(str),
    match_pattern(r"20[0-5]\d [A-HJ-Y][A-HJ-Z]([1-9]\d{0,3})?"),
    match_pattern(r"[1-9]\d{3} (P-L|T-[123])"),
)
COMETS = match_pattern(
    r"[1-9]\d{0,2}P(-[A-Z]{1,2})?|[1-3]I|[CP]/20\d\d [A-HJ-Y]([1-9]\d?(-[A-Z])?|[A-H][1-9]\d?)"
)


@PROPERTY_SETTINGS
@given(MINOR_PLANETS | COMETS)
def test_packing_agrees_with_iau_ades(designation):
    assert parse_designation(designation) == designation
    identifier = (designation, None) if is_permanent(designation) else (None, designation)
    assert pack_designation(designation) == packTupleID((*identifier, None))


@PROPERTY_SETTINGS
@given(MINOR_PLANETS)
def test_unpacking_inverts_packing(designation):
    assert unpack_designation(pack_designation(designation).strip()) == designation


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("(433) Eros", "433"),
        ("433 Eros (A898 PA)", "433"),
        ("12345 (1993 FT8)", "12345"),
        ("(2024 YR4)", "2024 YR4"),
        ("2024YR4", "2024 YR4"),
        ("2024_AB", "2024 AB"),
        ("K24Y04R", "2024 YR4"),
        ("C/2021 A1 (Leonard)", "C/2021 A1"),
        ("Leonard (C/2021 A1)", "C/2021 A1"),
        ("11P/Tempel-Swift-LINEAR", "11P"),
        ("73P/Schwassmann-Wachmann 3-C", "73P-C"),
        ("73P-C/Schwassmann-Wachmann", "73P-C"),
        ("3I/ATLAS", "3I"),
        *((name, "") for name in ("Eros", "2024 Yr", "2024 yr4", "A1234", "7 my target", "")),
    ],
)
def test_designation_is_parsed_from_a_name(name, expected):
    assert parse_designation(name) == expected


def test_temporary_designations_are_unique_and_never_read_as_packed():
    rng = np.random.default_rng(0)
    directions = convert_to_unit_vectors(rng.uniform(10, 10.3, 2000), rng.uniform(20, 20.3, 2000))
    names = create_temporary_designations(directions, rng.uniform(5, 50, 2000), 60000.1)
    assert len(set(names)) == 2000
    assert all(unpackPackedID(f"     {name} ") == (None, None, name) for name in names)
    assert not any(map(pack_designation, names))


def test_fainter_tracklet_in_the_same_cell_does_not_rename_the_first():
    directions = convert_to_unit_vectors(np.array([10.0, 10.0]), np.array([20.0, 20.0]))
    (alone,) = create_temporary_designations(directions[:1], np.array([20.0]), 60000.1)
    assert create_temporary_designations(directions, np.array([6.0, 20.0]), 60000.1)[1] == alone
    assert create_temporary_designations(directions[:1], np.array([20.0]), 60001.1) != [alone]
