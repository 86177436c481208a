"""`neo`: real frames, depth, vetting, and time and memory beside the peer."""

from pathlib import Path

import neo_peer
import torch
from common import DEVICE, in_turn, python, real_data, scores, skyvigil, table

from skyvigil.neo import detect
from skyvigil.neo.metrics import TrackletScores
from skyvigil.neo.simulation.sequences import simulate, write_simulated

REAL = {
    "jason": ("15 with cloud and a meridian flip", "pdk304/Summer-Science-Program-Astrophysics"),
    "luxembourg": ("11, uncalibrated", "cminsky/asteroid2713"),
    "neowise": ("3 from orbit, two bands", "NASA NEOWISE"),
    "lowell": ("67 with ghosts", "LowellObservatory/DeadParrots"),
}
CASES = [
    {"frames": 4, "size_px": 4096, "stars": 11000, "movers": 50},
    {"frames": 4, "size_px": 512, "stars": 170, "movers": 10},
    {"frames": 60, "size_px": 1024, "stars": 700, "movers": 20, "interval_s": 90},
    {"frames": 4, "size_px": 2048, "stars": 60000, "movers": 50},
]


def real() -> str:
    rows = []
    for name, description in REAL.items():
        metrics = scores("neo", real_data() / "neo" / name, "baselines=false")["default"]
        rows.append(
            [*description, f"{metrics['found']} of {metrics['movers']}", metrics["false_tracklets"]]
        )
    return table("frames | source | movers found | other tracklets", rows)


def _format_match_counts(simulation, tracklet, files, x, y) -> str:
    frames = {frame.name: t for t, frame in enumerate(simulation.sequence.frames)}
    metric = TrackletScores(3.0)
    metric.update(
        torch.tensor(list(tracklet), dtype=torch.long) - 1,
        torch.tensor([frames[name] for name in files], dtype=torch.long),
        torch.tensor([list(x), list(y)], dtype=torch.float64).t(),
        simulation.truth,
    )
    counts = metric.compute()
    return f"{counts['found']} of {counts['movers']}, {counts['false_tracklets']}"


def _compare_with_peer(case: dict, directory: Path) -> list:
    simulation = simulate(**case, min_snr=5, max_snr=30, seed=2027)
    directory.mkdir()
    write_simulated(simulation, directory)
    detections = detect(directory, device=DEVICE)
    match_counts = [
        _format_match_counts(
            simulation, detections["tracklet"], detections["file"], detections["x"], detections["y"]
        )
    ]
    for lean in (False, True):
        tracklet, files, _, x, y, *_ = zip(*neo_peer.detect(directory, lean=lean), strict=True)
        match_counts.append(_format_match_counts(simulation, tracklet, files, x, y))
    times = in_turn(
        [
            lambda: detect(directory, device=DEVICE),
            lambda: detect(directory, device=DEVICE, search="vote"),
            lambda: neo_peer.detect(directory),
            lambda: neo_peer.detect(directory, lean=True),
            lambda: skyvigil("neo", "predict", directory),
            lambda: python(neo_peer.__file__, directory, "peer.csv"),
        ]
    )
    return ["{frames} x {size_px}², {stars:,} stars".format(**case), *times, *match_counts]


def peer() -> str:
    return table(
        "frames | `detect` | `search=vote` | peer | lean peer | command | peer's command | "
        "found, false | the peer's | the lean peer's",
        (_compare_with_peer(case, Path(str(index))) for index, case in enumerate(CASES)),
    )


def depth() -> str:
    rows = []
    for frames, sequences, keys in [(4, 6, ""), (32, 4, "min_snr=0.9 max_snr=1.9 interval_s=75")]:
        arguments = f"frames={frames} sequences={sequences} {keys}".strip()
        metrics = scores("neo", "experiment=depth", *arguments.split())["default"]
        half_snr, false_per_sequence = (
            metrics["by_snr"]["half_at_snr"],
            metrics["false_tracklets"] / sequences,
        )
        rows.append([f"`{arguments}`", half_snr, false_per_sequence])
    return table(
        "further keys | half found at a per-frame SNR of | false tracklets a sequence", rows
    )


def vetting() -> str:
    rows, directory = [], real_data() / "neo"
    for name, count in [("", 200), ("lowell", 50), ("luxembourg", 50), ("jason", 24)]:
        paths = [directory / name] * bool(name)
        metrics = scores("neo", *paths, "experiment=vetting", f"sequences={count}")
        source = (
            f"injected into {REAL[name][1]}" if name else "simulated, beyond training's settings"
        )
        counts = "{real:,}, {false:,}".format(**metrics)
        default_threshold_cell = "{real_kept:.1%}, {false_removed:.0%}".format(**metrics)
        strict_threshold_cell = f"{metrics['false_removed_keeping_995']:.0%}"
        rows.append([f"{count}, {source}", counts, default_threshold_cell, strict_threshold_cell])
    header = "sequences | real, false | at a score of 0.5: kept, removed"
    return table(f"{header} | removed when 99.5% are kept", rows)


def memory() -> str:
    big = "size_px=4096 stars=11000 movers=50 min_snr=5 max_snr=30 interval_s=90"
    small, rows = "frames=4 size_px=1024 movers=10", []
    for name, simulated, keys in [
        ("4 x 4096²", f"frames=4 {big}", "method=default"),
        ("40 x 4096²", f"frames=40 {big}", "method=default"),
        ("4 x 1024², 700 stars", f"{small} stars=700", "method=classic"),
        ("4 x 1024², no stars", f"{small} stars=0", "method=classic align=false"),
    ]:
        skyvigil("neo", "simulate", *simulated.split(), "out=frames", "overwrite=true")
        rows.append([name, f"`{keys}`", *skyvigil("neo", "predict", "frames", *keys.split())])
    return table("frames | keys | time (s) | peak memory (GB)", rows)
