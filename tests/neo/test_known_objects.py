import gzip
import io
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import skyfield_data
import torch
from astropy.time import Time
from skyfield import api
from skyfield.constants import GM_SUN_Pitjeva_2005_km3_s2
from skyfield.data import mpc

from skyvigil.io.errors import UserError
from skyvigil.neo import detect
from skyvigil.neo.astrometry import orbits
from skyvigil.neo.astrometry.known_objects import read_known
from skyvigil.neo.astrometry.mpc_codes import get_site_position_m
from skyvigil.neo.astrometry.wcs import convert_to_ra_dec_deg
from skyvigil.neo.simulation.rendering import add_sources, flux_per_snr
from skyvigil.neo.simulation.sequences import simulate, write_simulated

SITE_POSITION_M = get_site_position_m("688")


def format_mpcorb_line(number, mean_anomaly, perihelion, node, inclination, e, a, epoch="K25BL"):
    angles = f"{mean_anomaly:9.5f}  {perihelion:9.5f}  {node:9.5f}  {inclination:9.5f}"
    text = (
        f"{number:05d}   16.50  0.15 {epoch} {angles}  {e:9.7f} {0.9856 / a**1.5:11.8f} {a:11.7f}"
    )
    return f"{text:<166}({number}) Test{number}"


def create_random_lines(count):
    rng = np.random.default_rng(0)
    elements = zip(rng.uniform(0, 0.95, count), np.exp(rng.uniform(-0.3, 3.5, count)), strict=True)
    return [
        format_mpcorb_line(
            n + 1,
            *rng.uniform(0, 360, 3),
            rng.uniform(0, 170),
            e,
            a,
            ["K25BL", "K2455"][n % 2],
        )
        for n, (e, a) in enumerate(elements)
    ]


def test_positions_agree_with_skyfield(tmp_path):
    # The last passes a few lunar distances away, where parallax is many arcminutes.
    text = "\n".join(
        [*create_random_lines(25), format_mpcorb_line(99, 0, 0, 58.2, 3, 0.3, 0.995 / 0.7)]
    )
    (tmp_path / "orbits.dat").write_text(f"A header\n{'-' * 160}\n\n{text}\n")
    mjd = np.array([61000.3, 61000.45, 61200.1])
    positions = orbits.compute_astrometric_positions(
        read_known(tmp_path / "orbits.dat"), orbits.locate_observer(SITE_POSITION_M, mjd)
    )
    assert np.linalg.norm(positions[-1, 0]) < 0.03
    planets = api.load_file(str(Path(skyfield_data.__file__).parent / "data" / "de421.bsp"))
    scale, site = api.load.timescale(), api.wgs84.latlon(35.0969, -111.5355, 2163)
    times = scale.utc(1858, 11, 17 + mjd)
    for actual, (_, row) in zip(
        positions, mpc.load_mpcorb_dataframe(io.BytesIO(text.encode())).iterrows(), strict=True
    ):
        body = planets["sun"] + mpc.mpcorb_orbit(row, scale, GM_SUN_Pitjeva_2005_km3_s2)
        expected = (planets["earth"] + site).at(times).observe(body).position.au.T
        error_rad = np.linalg.norm(np.cross(actual, expected), axis=1) / (actual * expected).sum(1)
        assert np.degrees(error_rad).max() * 3600 < 2
    planets.close()


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    """Frames that show the orbit's asteroid and one other, and the asteroid's ephemeris."""
    directory = tmp_path_factory.mktemp("known")
    text = "\n".join([*create_random_lines(200), format_mpcorb_line(777, 10, 20, 30, 8, 0.1, 2.3)])
    (directory / "orbits.gz").write_bytes(gzip.compress(text.encode()))
    simulation = simulate(size_px=200, stars=60, movers=1, min_snr=30)
    mjd = np.array([frame.mjd for frame in simulation.sequence.frames])
    ra, dec = convert_to_ra_dec_deg(
        orbits.compute_astrometric_positions(
            read_known(directory / "orbits.gz"), orbits.locate_observer(SITE_POSITION_M, mjd)
        )[-1]
    )
    for t, (header, frame) in enumerate(
        zip(simulation.headers, simulation.sequence.frames, strict=True)
    ):
        header["CRVAL1"], header["CRVAL2"] = frame.solution.wcs.wcs.crval = ra[2] + 0.01, dec[2]
        del header["ORIGIN"], header["SKYVIGIL"]  # Marked frames give no submission.
        x, y = frame.solution.wcs.all_world2pix(ra[t], dec[t], 0)
        position_xy = torch.tensor([[complex(x, y)]])
        add_sources(
            simulation.sequence.pixels[t, None], position_xy, 15 * flux_per_snr(3.0, 33.0), 3.0
        )
    write_simulated(simulation, directory)
    return directory, pl.DataFrame({"Name": "=Rock", "JD": mjd + 2400000.5, "RA": ra, "Dec": dec})


@pytest.mark.parametrize("site", [["observatory=688"], []])
def test_known_asteroid_is_labelled_and_kept_in_results(run, field, site):
    output = run("neo", "predict", field[0], f"known={field[0] / 'orbits.gz'}", *site, "out=o")
    assert "1 of the 1 known objects" in output
    summary = pl.read_csv("o/summary.csv")
    assert summary["known"].to_list() == [None, "(777) Test777"]
    assert summary["known_offset_arcsec"][1] < (0.5 if site else 8)
    assert pl.read_csv("o/known.csv").select("name", "tracklet").rows() == [("(777) Test777", 2)]
    assert "(777) Test777" in Path("o/report.html").read_text(encoding="utf-8")


def test_ephemeris_matches_tracklet_unless_motion_differs(field, tmp_path):
    directory, table = field
    hours, degrees = table["RA"] / 15, table["Dec"]

    def format_sexagesimal(values):
        return [f"{int(v):02d} {int(v * 60 % 60):02d} {v * 3600 % 60:06.3f}" for v in values]

    formatted = table.with_columns(
        JD=pl.Series(Time(table["JD"], format="jd").isot),
        RA=pl.Series(format_sexagesimal(hours)),
        Dec=pl.Series(format_sexagesimal(degrees)),
    )
    reversed_times = table.with_columns(pl.col("JD").reverse())
    for rows, names in [
        (table[::4], {"", "=Rock"}),
        (formatted, {"", "=Rock"}),
        (reversed_times, {""}),
    ]:
        rows.write_csv(tmp_path / "e.csv", separator=";")
        assert set(detect(directory, known=tmp_path / "e.csv")["known"]) == names


def test_secure_match_is_submitted_under_its_number(run, field):
    header = ["observatory=688", "submitter=A. B", "measurers=A. B", "telescope=1-m reflector"]
    run("neo", "predict", field[0], f"known={field[0] / 'orbits.gz'}", *header, "out=o")
    temporary, known = pl.read_csv("o/summary.csv")["designation"]
    assert known == "777" and Path("o/ades.xml").read_text().count("<permID>777</permID>") == 5
    identifiers = {line[:12] for line in Path("o/mpc80.txt").read_text().splitlines()[-10:]}
    assert identifiers == {"00777       ", f"     {temporary} "}


@pytest.mark.parametrize(
    ("offsets_arcsec", "expected"),
    [
        ({"C/2021 A1 (Leonard)": 2}, "C/2021 A1"),
        ({"2024 YR4": 15}, ""),
        ({"2024 YR4": 1, "2024 YS4": 6}, ""),
        ({"2024 YR4": 1, "2024 YS4": 18}, "2024 YR4"),
        ({"(433) Eros": 1, "433": 2}, "433"),
        ({"1": 0, "2": 100}, ""),
    ],
    ids=["comet", "imprecise", "ambiguous", "distant rival", "listed twice", "row numbers"],
)
def test_only_secure_matches_get_a_designation(field, tmp_path, offsets_arcsec, expected):
    directory, table = field
    pl.concat(
        table.with_columns(Name=pl.lit(name), Dec=pl.col("Dec") + offset_arcsec / 3600)
        for name, offset_arcsec in offsets_arcsec.items()
    ).write_csv(tmp_path / "e.csv")
    summary = detect(directory, known=tmp_path / "e.csv", search="vote").meta["summary"]
    assert summary["designation"][summary["known"] != ""].tolist() == [expected]


@pytest.mark.parametrize(
    "times",
    [
        ("2026-03-12", "2026-03-13"),
        ("12/03/2026 00:00", "13/03/2026 00:00"),
        ("2026-Mar-11 19:00 EST", "2461112.5"),
        ("61111,000", "61112,000"),
    ],
)
def test_ephemeris_times_and_names_are_read_in_any_spelling(tmp_path, times):
    (tmp_path / "e.csv").write_text(f"name;time;ra;dec\nEros;{times[0]};1;2\nEROS;{times[1]};1;3\n")
    assert read_known(tmp_path / "e.csv")["Eros"][0].tolist() == [61111, 61112]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (create_random_lines(1)[0] + "\n" + create_random_lines(1)[0][:60], "line 2"),
        ("name,time,ra,dec\na,2026-01-01T00:00,10,95\n", "degrees or sexagesimal"),
        ("name,time,ra,dec\na,2026-01-01T00:00,10,5\n", "two or more"),
        (format_mpcorb_line(1, 0, 0, 0, 0, 0.1, 2.5).replace("2.5000000", "    1e308"), "line 1"),
        ("name,ra\na,1\n", "name, time, ra, dec"),
    ],
    ids=["cut short", "beyond the pole", "one time", "infinite axis", "columns"],
)
def test_invalid_known_file_raises_with_cause(tmp_path, text, message):
    (tmp_path / "known.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read_known(tmp_path / "known.txt")
