import numpy as np
import polars as pl


def build_pump_table(rows=300, seed=0, runs=6):
    """Simulate a pump whose flow is proportional to its speed; late in each run it has a fault."""
    rng = np.random.default_rng(seed)
    run, step = np.divmod(np.arange(rows), rows // runs)
    speed = 1500 + 200 * rng.normal(size=rows)
    fault = np.where(step >= 0.6 * (rows // runs), np.array(["leak", "Hot"])[run % 2], "ok")
    return pl.DataFrame(
        {
            "run": [f"pass {number}" for number in run],
            "time": 10 * step,
            "speed": speed.round(1),
            "flow": (speed / 100 + 0.1 * rng.normal(size=rows) - 1.5 * (fault == "leak")).round(3),
            "temp °C": (40 + rng.normal(size=rows) + 9 * (fault == "Hot")).round(2),
            "noise": rng.normal(size=rows).round(3),
            "valve": rng.random(rows) < 0.5,
            "mode": rng.choice(["day", "night", "safe"], rows),
            "constant": np.full(rows, 5),
            "state": fault,
        }
    )


ROLES = {"target": "state", "group": "run", "time": "time"}
FAST_OPTIONS = {"model": "forest", "folds": 3, "features": "all", "scaling": "standard"}
ROW = pl.int_range(pl.len())


def replace_cells(table, row_mask, value, *names):
    """Return `table` with `value` in the rows of `row_mask` of the columns `names`."""
    return table.with_columns(
        pl.when(row_mask).then(pl.lit(value)).otherwise(name).alias(name) for name in names
    )
