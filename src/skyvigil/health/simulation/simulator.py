"""Simulated telemetry tables and their ground truth."""

from typing import Any

import polars as pl
import torch
from torch import Tensor

from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Choice, Number, resolve_settings, validate_options
from skyvigil.health.data.reading import MAX_CHANNELS
from skyvigil.health.simulation.spacecraft import FAULTS, MODES, ROW_S, Failures, fly
from skyvigil.io.errors import UserError, create_unknown_name_error
from skyvigil.io.memory import require_memory
from skyvigil.io.name_lists import parse_name_list

HEALTHY = "nominal"
RULES: dict[str, Number | Choice] = {
    "runs": Number(1, 1e6, whole=True),
    "rows": Number(20, 1e6, whole=True),
    "channels": Number(0, MAX_CHANNELS, whole=True),
    "min_severity": Number(0, 1),
}
KEYS = (*RULES, "faults", "experiment", "seed", "device")


def _simulate_housekeeping(
    count: int, like: Tensor, generator: torch.Generator
) -> dict[str, pl.Series]:
    """Simulate `count` fault-free numeric, categorical and flag channels from 12 latent factors."""
    runs, rows = like.shape
    # The loadings do not depend on the seed, so that a model transfers between simulated tables.
    loading_generator = torch.Generator().manual_seed(0)
    loading, level = (
        torch.randn(count, 13, generator=loading_generator).to(like.device).split(12, 1)
    )
    factors = torch.randn(rows, runs, 12, generator=generator, device=like.device)
    for row in range(1, rows):
        factors[row] = 0.98 * factors[row - 1] + 0.2 * factors[row]
    values = (loading * (loading.abs() > 1)) @ factors.transpose(0, 1).reshape(-1, 12).t() / 2
    values += 0.3 * torch.randn(values.shape, generator=generator, device=like.device)
    columns = {}
    for index, (series, offset) in enumerate(zip(values.cpu(), level.cpu(), strict=True)):
        if index % 10 < 8:
            column = pl.Series((series + 20 * offset).numpy()).round(3)
        elif index % 50 == 8:
            column = pl.Series(["low", "mid", "high"]).gather(
                (series + 1.5).clamp(0, 2).long().numpy()
            )
        else:
            column = pl.Series((series > 3 * offset).numpy())
        columns[f"housekeeping_{index + 1}"] = column
    return columns


def _sample_failures(
    settings: dict[str, Any], generator: torch.Generator
) -> tuple[Failures, Tensor]:
    """Sample each run's failure, and return it with the run's row count."""
    runs, rows, device = settings["runs"], settings["rows"], generator.device
    kinds = parse_name_list(settings["faults"])
    for name in kinds or ():
        if name not in FAULTS:
            raise create_unknown_name_error("fault", name, FAULTS)
    codes = [code for code, kind in enumerate(FAULTS) if kinds is None or kind in kinds]
    cycle, run = torch.tensor([*codes, -1], device=device), torch.arange(runs, device=device)
    timing_sample, severity_sample, unit_sample = torch.rand(
        3, runs, generator=generator, device=device
    )
    if settings["experiment"] == "rul":
        # Friction grows exponentially, and the bearing fails at about four times its initial
        # friction.
        lives = (rows * (0.5 + 0.5 * timing_sample)).ceil().long()
        friction_kind = torch.full_like(run, list(FAULTS).index("wheel_friction"))
        return Failures(
            friction_kind, (4 * unit_sample).long(), 0 * run, 0.1 * severity_sample, lives / 3.3
        ), lives
    kind = cycle[run % len(cycle)]
    unit_counts = run.new_tensor([len(names) for names in FAULTS.values()])[kind]
    severity = settings["min_severity"] + (1 - settings["min_severity"]) * severity_sample
    unit, start = (
        (run // len(cycle) + int(4 * unit_sample[0])) % unit_counts,
        (rows * (0.35 + 0.45 * timing_sample)).long(),
    )
    return Failures(kind, unit, start, severity, severity_sample + torch.inf), torch.full_like(
        run, rows
    )


def simulate(**options: Any) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Simulate an attitude-control system; return its telemetry and each row's ground truth.

    The telemetry has the columns `run`, `time` (seconds), the channels and, unless
    `experiment="rul"`, `fault`.

    Args:
        **options: the keys of `skyvigil health simulate`, such as `runs`, `rows` and `seed`.
    """
    settings = resolve_settings("health/simulate", options)
    validate_options(settings, RULES)
    runs, rows = settings["runs"], settings["rows"]
    require_memory(
        24 * runs * rows * max(60, settings["channels"]),
        "The table",
        "Lower runs=, rows= or channels=.",
    )
    generator = torch.Generator(choose_device(settings["device"])).manual_seed(settings["seed"])
    failures, lives = _sample_failures(settings, generator)
    readings = fly(failures, rows, generator)
    padding = max(0, settings["channels"] - len(readings))
    if 0 < settings["channels"] < len(readings):
        raise UserError(
            f"channels={settings['channels']} is too few: channels= must be 0, or at least the "
            f"{len(readings)} channels of the simulated system."
        )
    run, row = (
        index.flatten()
        for index in torch.meshgrid(torch.arange(runs), torch.arange(rows), indexing="ij")
    )
    keys = {"run": run.numpy() + 1, "time": (row * int(ROW_S)).numpy()}
    channels = {name: values.flatten().float().cpu().numpy() for name, values in readings.items()}
    table = pl.DataFrame(
        keys | channels | _simulate_housekeeping(padding, readings["mode"], generator)
    ).with_columns(
        pl.col("mode").cast(pl.Int8).replace_strict(dict(enumerate(MODES))),
        pl.col("eclipse", "star_tracking").cast(pl.Boolean),
    )
    kind, unit, start, severity = (
        value.cpu()[run]
        for value in (failures.kind, failures.unit, failures.start_row, failures.severity)
    )
    kind = kind.where(row >= start, -1)
    units = [name for names in FAULTS.values() for name in (*names, None, None, None)[:4]]
    truth = pl.DataFrame(keys).with_columns(
        fault=pl.Series([HEALTHY, *FAULTS]).gather(kind.numpy() + 1),
        unit=pl.Series([None, *units]).gather(
            torch.where(kind < 0, 0, 4 * kind + unit + 1).numpy()
        ),
        severity=pl.Series(severity.where(kind >= 0, torch.nan).numpy()).round(3).fill_nan(None),
    )
    if settings["experiment"] != "rul":
        return table.with_columns(truth["fault"]), truth
    remaining_life = pl.Series("rul", ((lives.cpu()[run] - 1 - row) * int(ROW_S)).numpy())
    return table.filter(remaining_life >= 0), truth.select(
        "run", "time", "unit", remaining_life
    ).filter(remaining_life >= 0)
