"""SPLID's heuristic, written plainly with sgp4 and pandas: `pol_peer.py FILE.tle.gz OUT.csv`."""

import gzip
import sys
from collections import defaultdict

import numpy as np
import pandas as pd
from sgp4.api import Satrec
from sgp4.propagation import gstime

LIMIT_DEG = 0.03


def history(records: list[Satrec]) -> pd.DataFrame:
    """Longitude and inclination every two hours, from the latest element set."""
    sets = pd.DataFrame({"jd": [r.jdsatepoch + r.jdsatepochF for r in records], "record": records})
    sets = sets.sort_values("jd").drop_duplicates("jd")
    grid = pd.DataFrame({"jd": np.arange(sets.jd.iloc[0], sets.jd.iloc[-1], 1 / 12)})
    rows = []
    for jd, record in pd.merge_asof(grid, sets, on="jd").itertuples(index=False):
        _, position, velocity = record.sgp4(jd, 0.0)
        rows.append((*position, *velocity, gstime(jd)))
    states = pd.DataFrame(rows, columns=["x", "y", "z", "vx", "vy", "vz", "sidereal"])
    normal = np.cross(states[["x", "y", "z"]], states[["vx", "vy", "vz"]])
    longitude = np.unwrap(np.arctan2(states.y, states.x) - states.sidereal)
    inclination = np.arccos(normal[:, 2] / np.linalg.norm(normal, axis=1))
    return pd.DataFrame({"EW": np.degrees(longitude), "NS": np.degrees(inclination)})


def nodes(table: pd.DataFrame) -> list[tuple[int, str, str]]:
    found = []
    for direction in ("EW", "NS"):
        spread = table[direction].rolling(12, min_periods=1).std(ddof=0)
        drifting, last = spread.iloc[12] > LIMIT_DEG, 0
        found.append((0, direction, "SS"))
        for step in range(13, len(spread) - 12):
            is_high = spread.iloc[step] > LIMIT_DEG
            if is_high != drifting:
                if (spread.iloc[step : step + 12].mean() > LIMIT_DEG) == is_high:
                    found.append((step, direction, "ID" if is_high else "IK"))
                    drifting, last = is_high, step
            elif drifting and direction == "EW" and step > last + 24:
                before = spread.iloc[step - 12 : step].mean()
                if abs(spread.iloc[step : step + 12].mean() - before) > 0.1 * before:
                    found.append((step, direction, "AD"))
                    last = step
    return found


def main(source: str, out: str) -> None:
    with gzip.open(source, "rt") as file:
        lines = file.read().splitlines()
    by_object = defaultdict(list)
    for first, second in zip(lines[::2], lines[1::2], strict=True):
        record = Satrec.twoline2rv(first, second)
        by_object[record.satnum].append(record)
    rows = [
        (number, *node)
        for number, records in by_object.items()
        if len(records) >= 20
        for node in nodes(history(records))
    ]
    pd.DataFrame(rows, columns=["ObjectID", "TimeIndex", "Direction", "Node"]).to_csv(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
