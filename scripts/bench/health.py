"""`health`: public data, events on the simulator, and time and memory beside scikit-learn."""

import polars as pl
from common import DEVICE, HERE, clock, python, real_data, scores, skyvigil, table

from skyvigil import health
from skyvigil.health.simulation.spacecraft import FAULTS

ROLES = "target=fault", "group=run", "time=time"
SIZES = [
    {"runs": 120, "rows": 160},
    {"runs": 120, "rows": 160, "channels": 1150},
    {"runs": 5000, "rows": 200},
]
_MAX_PEER_ROWS = 100_000


def real() -> str:
    data_directory = real_data() / "health"

    def score_split(files: str, keys, *scoring: str) -> dict:
        skyvigil(
            "health",
            "train",
            data_directory / files.format("train"),
            *keys,
            "out=m",
            "overwrite=true",
        )
        return scores("health", data_directory / files.format("test"), "checkpoint=m", *scoring)

    keys = (
        ["target=anomaly", "ignore=[segment]"],
        ROLES,
        ["experiment=rul", "group=unit", "time=cycle"],
    )
    turbofan_columns = f"columns=[unit,cycle,{','.join(f's{n}' for n in range(24))}]"
    life_options = f"labels={data_directory}/cmapss/RUL_FD001.txt", "max_life=125"
    opssat, tep = score_split("opssat/{}.csv", keys[0]), score_split("tep/{}.csv.gz", keys[1])
    turbofan = score_split("cmapss/{}_FD001.txt", [*keys[2], turbofan_columns], *life_options)
    results = {
        "OPS-SAT-AD (Ruszczak et al., KP Labs and ESA)": (
            "F1 {f1:.3f}, area under precision-recall {average_precision:.3f}; {missed} of "
            "{faulty_rows} faults called healthy, {unknown_rate:.1%} unknown"
        ).format(**opssat),
        "Tennessee Eastman (Braatz group; a simulated plant)": (
            f"label right on {tep['accuracy']:.1%}, a fault named on "
            f"{1 - tep['classes']['0']['recall']:.1%} of healthy rows; "
            f"{tep['classes']['0']['called_healthy'] / tep['classes']['0']['rows']:.0%} of "
            "healthy rows get the verdict healthy, and nearly all the rest unknown"
        ),
        "C-MAPSS FD001 (NASA; simulated engines)": (
            "RMSE {rmse:.1f} cycles at the last cycle, with life capped at {max_life:g}; the "
            "intervals cover {coverage:.0%}"
        ).format(**turbofan),
    }
    rows = zip(
        results,
        (f"`{' '.join(option_list)}`" for option_list in keys),
        results.values(),
        strict=True,
    )
    return table("data | keys | result", rows)


def events() -> str:
    telemetry, truth = health.simulate(seed=2027)
    hits = []
    event_table = health.train(device=DEVICE).events(telemetry)
    for event in event_table.rows(named=True):
        if len(units := truth["unit"][event["first_row"] - 1 : event["last_row"]].drop_nulls()):
            hits.append(any(name.startswith(units[0]) for name in event["channels"].split("; ")))
    fast_options = {"runs": 64, "rows": 100, "folds": 3, "device": DEVICE}
    fast_options |= {"model": "forest", "features": "all", "scaling": "rank"}
    detected_runs, healthy_fractions, is_healthy = [], {}, pl.col("verdict") == "healthy"
    for kind in FAULTS:
        model = health.train(faults=[other for other in FAULTS if other != kind], **fast_options)
        telemetry, _ = health.simulate(seed=2027, runs=32, rows=100, faults=[kind])
        rows = model.predict(telemetry).filter(telemetry["fault"] == kind)
        detected_runs += rows.group_by("run").agg(is_healthy.mean() < 0.5)["verdict"].to_list()
        healthy_fractions[kind] = rows.select(is_healthy.mean()).item()
    *_, second_worst, worst = sorted(healthy_fractions, key=healthy_fractions.get)
    return (
        f"The faulty unit's channel is among the three leading ones in {sum(hits)} of the "
        f"{len(hits)} events that hold a fault; "
        f"{len(event_table) - len(hits)} more events are false.\n"
        f"With each kind of fault left out of training in turn, "
        f"{sum(detected_runs)} of {len(detected_runs)} runs are noticed. Of their faulty rows, "
        f"{healthy_fractions[worst]:.0%} are called\nhealthy for "
        f"`{worst}`, and {healthy_fractions[second_worst]:.0%} or fewer for the others."
    )


def _compare_with_peer(size: dict) -> list:
    health.simulate(seed=11, **size)[0].write_csv("old.csv")
    new = health.simulate(seed=12, **size)[0]
    new.write_csv("new.csv")
    train = skyvigil("health", "train", "old.csv", *ROLES, "out=model", "overwrite=true")
    predict = skyvigil(
        "health", "predict", "new.csv", "checkpoint=model", "out=o", "overwrite=true"
    )
    model = health.Model.load("model", DEVICE)

    def format_accuracy(path: str) -> str:
        return f"{(pl.read_csv(path)['label'] == new['fault']).mean():.1%}"

    row = [f"{len(new):,} x {new.width - 3:,}", *train, predict.seconds]
    row += [clock(lambda: model.predict(new)), format_accuracy("o/predictions.csv")]
    if len(new) > _MAX_PEER_ROWS:
        return [*row, "not run", "", ""]
    steps = ("train", "old.csv"), ("predict", "new.csv")
    times = [python(HERE / "health_peer.py", *step, "peer.joblib").seconds for step in steps]
    return [*row, *times, format_accuracy("peer.csv")]


def peer() -> str:
    return table(
        "rows x channels | train (s) | (GB) | predict (s) | on a data frame (s) | label right | "
        "peer: train (s) | predict (s) | label right",
        map(_compare_with_peer, SIZES),
    )
