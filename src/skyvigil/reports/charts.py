"""Charts as plain numbers and paths, which the `chart` macro of `charts.html` draws as SVG."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

COLOURS = ("#0b5cad", "#d9730d", "#1a8a5a", "#b0327a", "#6b4fbb", "#8a6d1a", "#12909e", "#c0392b")
GREY = "#8a94a3"
_MOST_DOTS = 3000
_MULTIPLES = ((1e6, "M"), (1e9, "G"), (1e12, "T"))


@dataclass
class Axis:
    label: str
    low: float
    high: float
    log: bool = False

    @classmethod
    def around(cls, label: str, values: ArrayLike, tail: float = 0.0) -> "Axis":
        """An axis that spans `values`, less a share `tail` of them at each end."""
        low, high = np.nanquantile(np.asarray(values, float), [tail, 1 - tail])
        room = 0.04 * (high - low) or 1.0
        return cls(label, float(low - room), float(high + room))

    def share(self, values: ArrayLike) -> NDArray[np.float64]:
        """Positions from 0 to 1 along the axis; what lies beyond it is put at its end."""
        ends = np.array([self.low, self.high], float)
        inside = np.clip(np.asarray(values, float), *ends)
        if self.log:
            ends, inside = np.log(ends), np.log(inside)
        return np.asarray((inside - ends[0]) / (ends[1] - ends[0] or 1.0))

    def ticks(self) -> list[tuple[float, str]]:
        if self.log:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            values = [10.0**power for power in powers]
        else:
            rough = (self.high - self.low or 1.0) / 6
            step = next(
                s for m in (1, 2, 5, 10) if (s := m * 10 ** math.floor(math.log10(rough))) >= rough
            )
            values = [
                step * n
                for n in range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)
            ]
        # Long numbers would run off the margin.
        size = max(abs(self.low), abs(self.high))
        unit, suffix = next((pair for pair in _MULTIPLES if 0.1 <= size / pair[0] < 100), (1, ""))
        return [
            (float(self.share(value)), f"{value / unit:,.10g}{suffix}" if value else "0")
            for value in values
        ]


class DateAxis(Axis):
    """An axis of Unix times."""

    def ticks(self) -> list[tuple[float, str]]:
        days = (self.high - self.low) / 86400
        unit = "Y" if days > 1100 else "M" if days > 80 else "D"
        first, last = (
            np.datetime64(int(end), "s").astype(f"M8[{unit}]") for end in (self.low, self.high)
        )
        dates = np.arange(first + 1, last + 1)
        dates = dates[:: math.ceil(len(dates) / 4) or 1]
        shares = self.share(dates.astype("M8[s]").astype(float)).round(3).tolist()
        return list(zip(shares, map(str, dates), strict=True))


@dataclass
class Chart:
    x: Axis
    y: Axis
    width: int = 420
    height: int = 260
    marks: list[dict[str, Any]] = field(default_factory=list)
    labels: list[tuple[float, str, str]] = field(default_factory=list)

    def _points(self, x: ArrayLike, y: ArrayLike) -> NDArray[np.float64]:
        points = np.stack([self.x.share(x) * self.width, (1 - self.y.share(y)) * self.height], 1)
        return np.asarray(points[np.isfinite(points).all(1)].round(1))

    def _add(self, kind: str, pieces: Iterable[str], name: str, colour: str) -> Self:
        self.marks.append({"kind": kind, "path": "".join(pieces), "name": name, "colour": colour})
        return self

    def line(
        self,
        x: ArrayLike,
        y: ArrayLike,
        name: str = "",
        colour: str = COLOURS[0],
        kind: str = "line",
    ) -> Self:
        """A line, or with `kind` a `dashed` one or a closed `band`."""
        points = self._points(x, y)
        if (stride := len(points) // (2 * self.width)) > 1:
            # Each stretch keeps its highest and lowest points, so that no spike is lost.
            starts = np.arange(0, len(points) - stride + 1, stride)
            stretches = points[: len(starts) * stride, 1].reshape(-1, stride)
            kept = [
                starts + stretches.argmin(1),
                starts + stretches.argmax(1),
                [0, len(points) - 1],
            ]
            points = points[np.unique(np.concatenate(kept))]
        pieces = (f"{'L' if at else 'M'}{x:g} {y:g}" for at, (x, y) in enumerate(points.tolist()))
        return self._add(kind, pieces, name, colour)

    def dots(
        self,
        x: ArrayLike,
        y: ArrayLike,
        name: str = "",
        colour: str = COLOURS[0],
        most: int = _MOST_DOTS,
    ) -> Self:
        points = self._points(x, y)
        pieces = (f"M{x:g} {y:g}h0" for x, y in points[:: 1 + len(points) // most].tolist())
        return self._add("dots", pieces, name, colour)

    def flags(self, x: ArrayLike, texts: Iterable[str], colour: str) -> Self:
        """Labelled upright lines."""
        places = (self.x.share(x) * self.width).round(1).tolist()
        self.labels += [(place, text, colour) for place, text in zip(places, texts, strict=True)]
        return self._add("dashed", (f"M{place:g} 0v{self.height}" for place in places), "", colour)

    def spans(self, starts: ArrayLike, ends: ArrayLike, name: str, colour: str) -> Self:
        """Shaded stretches of the x axis."""
        edges = np.unique((self.x.share(np.stack([starts, ends], 1)) * self.width).round(), axis=0)
        pieces = (f"M{a:g} 0H{max(b, a + 1):g}V{self.height}H{a:g}z" for a, b in edges.tolist())
        return self._add("band", pieces, name, colour)
