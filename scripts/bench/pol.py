"""`pol`: real and simulated histories, and time beside the heuristic in pandas."""

import polars as pl
import torch
from common import DEVICE, HERE, in_turn, python, real_data, scores, skyvigil, table

from skyvigil import pol
from skyvigil.engine.devices import choose_device
from skyvigil.io.tables.time_columns import parse_time_column
from skyvigil.pol.predictor import run_marker

MODELS = ("network", "snict", "forest")
_NEAR_S = 3 * 86400


def real() -> str:
    data_directory = real_data() / "pol"
    truth = (
        f"labels={data_directory}/geo2026_events.csv",
        f"objects={data_directory}/geo2026_objects.csv",
    )
    model_scores = scores("pol", data_directory / "geo2026", *truth)["models"]
    rows = (
        [f"`{name}`", s["f2"], s["tp"], s["fp"], f"{s['starts_right']} of {s['starts']}"]
        for name, s in model_scores.items()
    )
    return table("model | F2 | found | false | starts right (kept or not)", rows)


def burns() -> str:
    data_directory = real_data() / "pol"
    log, gaps, logged, lengths = pl.read_csv(data_directory / "fengyun_burns.csv"), [], [], []
    for (name,), satellite_log in log.group_by("sat"):
        windows = pol.predict(data_directory / f"fengyun/{name}.tle", device=DEVICE).manoeuvres
        columns = windows["Start"], windows["End"], satellite_log["start_utc"]
        start, end, burn = (parse_time_column(column, None).values.to_torch() for column in columns)
        gap = torch.maximum(start[:, None] - burn, burn - end[:, None])
        in_span = (end >= burn.min() - _NEAR_S) & (start <= burn.max() + _NEAR_S)
        gaps.append(gap.amin(0))
        logged.append(gap.amin(1)[in_span])
        lengths.append((end - start)[in_span])
    gap, logged, lengths = map(torch.cat, (gaps, logged, lengths))
    return (
        f"Of {len(gap)} logged burns, {(gap <= _NEAR_S).float().mean():.0%} are within three days "
        f"of a window and {(gap <= 0).float().mean():.0%} inside one. Of the windows, "
        f"{(logged <= _NEAR_S).float().mean():.0%} are that near a\nburn of the incomplete log; "
        f"their median length is {lengths.median() / 86400:.2f} days."
    )


def simulated() -> str:
    rows = []
    for keys, description in [
        ("satellites=400 seed=7", "clean states, within 12 hours"),
        ("observe=elements seed=4 tolerance=36", "TLEs, within 3 days"),
    ]:
        model_scores = scores("pol", *keys.split())["models"]
        rows.append(
            [f"`{keys}`: {description}", *(f"{model_scores[name]['f2']:.3f}" for name in MODELS)]
        )
    return table("`pol evaluate` | " + " | ".join(f"`{name}`" for name in MODELS), rows)


def _time_beside_peer(path, *peer) -> list[float]:
    histories, marker = pol.read_histories(path).histories, pol.load_marker(device=DEVICE)[0]
    return in_turn(
        [
            lambda: skyvigil("pol", "predict", path),
            lambda: pol.predict(path, device=DEVICE),
            lambda: run_marker(marker, histories, choose_device(DEVICE)),
            lambda: python(*peer),
        ]
    )


def peer() -> str:
    catalogue_path = real_data() / "pol/geo2026_unlabelled.tle.gz"
    skyvigil("pol", "simulate", "satellites=500", "out=splid")
    reading = (
        "import glob, pandas\n"
        "for name in glob.glob('splid/[0-9]*.csv'): pandas.read_csv(name, parse_dates=[0])"
    )
    *skyvigil_times_s, peer_time_s = _time_beside_peer("splid", "-c", reading)
    rows = [
        [
            "534 real objects, 156,000 element sets",
            *_time_beside_peer(catalogue_path, HERE / "pol_peer.py", catalogue_path, "n.csv"),
        ],
        ["500 simulated SPLID files", *skyvigil_times_s, f"{peer_time_s:.2f}, only to read them"],
    ]
    return table("input | command | function | module alone | peer's command", rows)
