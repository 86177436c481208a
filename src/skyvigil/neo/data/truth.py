"""Known positions of movers."""

import math
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np
import torch

from skyvigil.io.csv_writing import write_columns
from skyvigil.io.errors import UserError
from skyvigil.neo.data.reading import Sequence
from skyvigil.neo.data.times.frame_times import get_base_name


@dataclass(frozen=True)
class Truth:
    names: list[str]
    xy: torch.Tensor  # (movers, T, 2) zero-based pixels of each file; NaN where unknown
    precise: torch.Tensor  # (movers, T) bool: good enough to measure position errors against
    properties: dict[str, torch.Tensor] = field(default_factory=dict)  # (movers,) each, such as snr

    def select_frames(self, indices: list[int]) -> "Truth":
        """Return the movers that have a position in the frames at `indices`."""
        xy = self.xy[:, indices]
        is_present = xy[..., 0].isfinite().any(1)
        return Truth(
            list(compress(self.names, is_present.tolist())),
            xy[is_present],
            self.precise[:, indices][is_present],
            {key: values[is_present] for key, values in self.properties.items()},
        )


def _parse_numbers(path: Path, row: tuple[str, ...]) -> tuple[float, float, float]:
    """Return a row's x, y and snr. The snr is NaN if its cell is empty."""
    file_name, name, x_text, y_text, _, snr_text = row
    try:
        x, y, snr = (float(text.replace(",", ".")) for text in (x_text, y_text, snr_text or "nan"))
    except ValueError:
        x = y = snr = math.nan
    if not math.isfinite(x + y) or math.isinf(snr):
        raise UserError(
            f"{path}: x '{x_text}', y '{y_text}' or snr '{snr_text}' ({name} in {file_name}) is "
            "not a number. Write each without thousands separators, or leave both x and y empty."
        )
    return x, y, snr


def read_truth(path: Path, sequence: Sequence) -> Truth:
    """Read a table of `file, object, x, y`. With a `method` column, only `measured` is precise."""
    from skyvigil.io.tables.table_reading import (
        BLANKS,
        normalize_name,
        read_columns,
    )  # Polars is slow to import.

    required = {
        "file": ("file", "filename"),
        "object": ("object", "mover"),
        "x": ("x",),
        "y": ("y",),
    }
    columns = read_columns(path, required, optional=("method", "snr"))
    for key in ("x", "y", "snr"):
        columns[key] = ["" if text.lower() in BLANKS else text for text in columns[key]]
    frame_indices = {
        get_base_name(frame.name): index for index, frame in enumerate(sequence.frames)
    }
    rows = [
        row for row in zip(*columns.values(), strict=True) if get_base_name(row[0]) in frame_indices
    ]
    if columns["file"] and not rows:
        raise UserError(f"{path} names none of the frames; its first file is {columns['file'][0]}.")
    rows = [row for row in rows if row[2] or row[3]]
    spellings = {normalize_name(row[1]): row[1] for row in reversed(rows)}
    mover_indices = {key: index for index, key in enumerate(sorted(spellings))}
    xy = np.full((len(mover_indices), len(sequence.frames), 2), np.nan)
    is_precise = np.zeros(xy.shape[:2], bool)
    snr = np.full(len(mover_indices), np.nan)
    for row in rows:
        file_name, name, _, _, method, _ = row
        x, y, row_snr = _parse_numbers(path, row)
        index = mover_indices[normalize_name(name)], frame_indices[get_base_name(file_name)]
        if np.isfinite(xy[index][0]) and tuple(xy[index]) != (x, y):
            raise UserError(
                f"{path} gives '{name}' two different positions in {file_name}. Give each mover "
                "its own name in the column object."
            )
        xy[index], is_precise[index] = (
            (x, y),
            normalize_name(method).rstrip(".") in ("", "measured"),
        )
        snr[index[0]] = snr[index[0]] if math.isnan(row_snr) else row_snr
    properties = {"snr": torch.from_numpy(snr)} if np.isfinite(snr).any() else {}
    names = [spellings[key] for key in mover_indices]
    return Truth(names, torch.from_numpy(xy), torch.from_numpy(is_precise), properties)


def write_truth(path: Path, truth: Truth, sequence: Sequence) -> None:
    xy = truth.xy.double().cpu().numpy()
    mover_indices, frame_indices = np.isfinite(xy[..., 0]).nonzero()
    x, y = xy[mover_indices, frame_indices].round(3).T
    columns = {
        "file": np.array([frame.name for frame in sequence.frames])[frame_indices],
        "object": np.array(truth.names, str)[mover_indices],
        "x": x,
        "y": y,
        "mjd": np.array([frame.mjd for frame in sequence.frames])[frame_indices],
    }
    for name, values in truth.properties.items():
        columns[name] = values.double().cpu().numpy()[mover_indices].round(4)
    write_columns(path, columns)
