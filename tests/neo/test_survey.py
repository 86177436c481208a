"""Sorting a tree of frames into fields."""

import sys

import numpy as np
import pytest
from astropy.io import fits

from skyvigil.neo.data.survey import find_fields, join_tracklets


def create_wcs_cards(ra, dec=0.0, reference_px=50.5):
    """A WCS of 100 pixels, 0.1 degrees, about a centre on the equator."""
    cards = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CDELT1": 1e-3, "CDELT2": 1e-3}
    reference_cards = {"CRVAL1": (ra + (reference_px - 50.5) * 1e-3) % 360, "CRVAL2": dec}
    return cards | reference_cards | {"CRPIX1": reference_px, "CRPIX2": 50.5}


@pytest.fixture
def group_frames(tmp_path):
    def write_and_group(frames):
        for name, cards in frames.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            fits.writeto(tmp_path / f"{name}.fits", np.zeros((100, 100), "u1"), fits.Header(cards))
        return {
            field: [str(path.relative_to(tmp_path).with_suffix("")) for path in paths]
            for field, paths in find_fields([tmp_path]).items()
        }

    return write_and_group


def test_interleaved_adjacent_fields_in_one_directory_are_separated(group_frames):
    fields = group_frames({f"f{n}": create_wcs_cards(10 + 0.09 * (n % 2)) for n in range(6)})
    assert list(fields.values()) == [["f0", "f2", "f4"], ["f1", "f3", "f5"]]


@pytest.mark.parametrize(
    "cards",
    [
        lambda n: create_wcs_cards(359.9 + 0.05 * n),
        lambda n: create_wcs_cards(10, reference_px=100 * (n % 2)),
        lambda n: create_wcs_cards(10) | {"OBJECT": "RV"[n % 2]},
        lambda n: create_wcs_cards(10 + 5 * (n > 4)),
        lambda n: {"OBJECT": f"shot {n}"},
        lambda n: {"RA": 10.0 * (n % 2), "DEC": 0.0},
        lambda n: create_wcs_cards(10) if n % 2 else {"RA": 13.0, "DEC": 0.0},
    ],
    ids=["followed", "reference", "filters", "stray", "numbered", "no mount", "unsolved"],
)
def test_frames_of_one_field_are_not_split(group_frames, cards):
    assert group_frames({f"f{n}": cards(n) for n in range(6)}) == {}


def test_mount_pointing_separates_fields_without_wcs(group_frames):
    camera = {"XPIXSZ": 9.0, "FOCALLEN": 500.0, "OBJCTRA": "10 00 00"}
    decs = ["-00 10 00", "+00 10 00"]
    fields = group_frames({f"f{n}": camera | {"OBJCTDEC": decs[n % 2]} for n in range(6)})
    assert list(fields) == ["150.0000-0.1667", "150.0000+0.1667"]


def test_per_pass_directories_are_merged_without_calibration_frames(group_frames):
    frames = {
        f"pass{n}/{name}": create_wcs_cards(ra) | {"OBJECT": name}
        for n in range(3)
        for name, ra in [("A", 10), ("B", 20)]
    }
    frames |= {name: {"IMAGETYP": "DARK"} for name in ("master", "darks/1", "darks/2", "darks/3")}
    assert group_frames(frames) == {f: [f"pass{n}/{f}" for n in range(3)] for f in "AB"}


def test_uneven_passes_join_within_a_night_only(group_frames):
    counts = {"0/a": 3, "1/a": 1, "2/a": 1, "0/b": 1, "1/b": 2, "2/b": 2, "9/a": 1}
    mjd = {"0": 60000.0, "1": 60000.07, "2": 60000.14, "9": 60001.0}
    frames = {
        f"{name}{n}": create_wcs_cards(10 + ("b" in name)) | {"MJD-OBS": mjd[name[0]]}
        for name, count in counts.items()
        for n in range(count)
    }
    letters = ["".join(path[2] for path in paths) for paths in group_frames(frames).values()]
    assert sorted(letters) == ["a", "aaaaa", "bbbbb"]


def test_fields_with_and_without_wcs_are_separated_by_object_card(group_frames):
    frames = {
        f"f{n}": {"OBJECT": "ab"[n % 2]} | (create_wcs_cards(10) if n % 2 else {}) for n in range(6)
    }
    assert list(group_frames(frames)) == ["a", "b"]


def test_links_are_followed_once(group_frames, tmp_path):
    (tmp_path / ".store/deep").mkdir(parents=True)
    (tmp_path / "linked").symlink_to(tmp_path / ".store")
    (tmp_path / ".store/loop").symlink_to(tmp_path)
    assert list(group_frames({f".store/deep/{n}": {} for n in range(3)})) == ["linked - deep"]


def test_tree_deeper_than_the_recursion_limit_is_read(tmp_path):
    directories = [tmp_path]
    for _ in range(sys.getrecursionlimit() + 10):
        directories.append(directories[-1] / "d")
        directories[-1].mkdir()
    files = [directories[-1] / f"{index}.fits" for index in range(3)]
    try:
        for path in files:
            fits.writeto(path, np.zeros((100, 100), "u1"))
        assert list(find_fields([tmp_path]).values()) == [files]
    finally:
        # pytest's own cleanup is recursive.
        for path in files:
            path.unlink(missing_ok=True)
        for directory in reversed(directories[1:]):
            directory.rmdir()


def test_injected_copies_are_skipped_beside_other_frames(group_frames, caplog):
    copies = {f"planted/{index}": {"SKYVIGIL": "injected"} for index in range(3)}
    assert list(group_frames(copies)) == ["planted"]
    assert list(group_frames({f"north/{index}": {} for index in range(3)})) == ["north"]
    assert "planted" in caplog.text


def test_joined_tracklets_keep_their_cells_and_escape_field_names(tmp_path):
    rows = {"[a]": "1,'=x,-1.50\n2,b,\n", "empty": "", "=c": "1,007,2\n"}
    for name, text in rows.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "tracklets.csv").write_text(f"tracklet,file,dec\n{text}")
    join_tracklets(tmp_path / "tracklets.csv", [tmp_path / name for name in rows])
    assert (tmp_path / "tracklets.csv").read_text().splitlines() == [
        "tracklet,file,dec,field,field_tracklet",
        "1,'=x,-1.50,[a],1",
        "2,b,,[a],2",
        "3,007,2,'=c,1",
    ]


def test_real_sequences_are_not_split(real_data):
    names = ["jason", "lowell", "luxembourg", "neowise"]
    assert not any(find_fields([real_data / "neo" / name]) for name in names)
    fields = find_fields([real_data / "neo"])
    assert [len(fields[name]) for name in names] == [15, 67, 11, 3]
