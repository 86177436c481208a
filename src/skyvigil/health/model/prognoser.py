"""Prognosis: remaining useful life from a unit's history up to each row."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from skyvigil.engine.checkpoint import Fitted
from skyvigil.health.model.assessment import Blend
from skyvigil.health.model.channels import Channels, find_last_rows
from skyvigil.health.model.imputation import WearImputer, find_blind_rows
from skyvigil.health.model.windows import (
    compute_age,
    compute_order_and_age,
    compute_window_sums,
    count_window_rows,
)


class Prognosis(NamedTuple):
    """`(N,)` each, in the input's order and in the units of its time."""

    rul: Tensor
    rul_low: Tensor
    rul_high: Tensor


class Regimes(Fitted):
    """Standardises `(N, D)` columns within the nearest of R operating points; NaN stays NaN."""

    centres: Tensor  # (R, D)
    scales: Tensor  # (R, D)
    metric: Tensor  # (D,) weights of the columns in the distance

    def forward(self, columns: Tensor) -> Tensor:
        x, centres = columns * self.metric, self.centres * self.metric
        distances = (~x.isnan()).float() @ centres.square().t() - 2 * x.nan_to_num() @ centres.t()
        regime = distances.argmin(1)
        return ((columns - self.centres[regime]) / self.scales[regime]).clamp(-1e3, 1e3)


class Wear(Fitted):
    """Maps `(N, A)` health indices to `(N, V * A + 1)` degradation features, the age last."""

    indices: Tensor  # (D, A) the projection from the columns
    widths: list[int]  # six, in rows

    def forward(self, health: Tensor, age: Tensor, elapsed: Tensor, is_late: Tensor) -> Tensor:
        """Rows in the `(N,)` mask `is_late` take the training units' early level, which is 0."""
        sums = compute_window_sums(health, age, self.widths)
        means = [
            sums[index] / count_window_rows(age, width) for index, width in enumerate(self.widths)
        ]
        # Initial levels differ between units, so wear is relative to each unit's early level.
        row = torch.arange(age.shape[0], device=age.device)
        early = means[3][row - age + age.clamp_max(self.widths[3] - 1)] * ~is_late[:, None]
        trends = [means[index] - means[index + 1] for index in range(1, 5)]
        changes = [mean - early for mean in means]
        return torch.cat(
            changes + trends + [means[1], means[3], early, elapsed[:, None].float()], 1
        )


def compute_elapsed_time(time: Tensor, age: Tensor, origin: Tensor) -> Tensor:
    """Return each sorted row's time since `origin`, or since its group's start if that is NaN."""
    first = time[torch.arange(age.shape[0], device=age.device) - age]
    return time - torch.where(origin.isnan(), first, origin)


def find_late_rows(elapsed: Tensor, age: Tensor, cap: float) -> Tensor:
    """Return the mask of sorted rows whose history starts too late to show the unworn level."""
    return elapsed[torch.arange(age.shape[0], device=age.device) - age] > 0.4 * cap


def interpolate_rows(x: Tensor, counts: Tensor, is_start: Tensor) -> tuple[Tensor, Tensor]:
    """Insert `counts - 1` linearly interpolated rows before each of the `(N, A)` rows.

    A history's first row is interpolated from 0, the training units' early level.
    Return the rows, and the `(N,)` indices of the original ones among them.
    """
    indices, source = counts.cumsum(0) - 1, torch.repeat_interleave(counts)
    weight = (indices[source] - torch.arange(source.shape[0], device=x.device)) / counts[source]
    previous = x.roll(1, 0) * ~is_start[:, None]
    return x[source].lerp(previous[source], weight[:, None].to(x.dtype)), indices


def widen_late_intervals(life: Tensor, filled_fraction: Tensor) -> Tensor:
    """Widen the `(N, 3)` `life` of histories whose own unworn level is unknown."""
    estimate, low, high = life.unbind(1)
    # Until its windows fill, a late history's trend is only assumed, so failure may be imminent.
    low = low.minimum(estimate / 2) * filled_fraction
    return torch.stack([estimate, low, high.maximum(2 * estimate).clamp_max(1)], 1)


def widen_intervals(life: Tensor, missing_fraction: Tensor) -> Tensor:
    """Adjust `(N, 3)` estimates and limits, as fractions of the cap, for imputed readings.

    The error grows as one over the square root of the observed information, and the estimate moves
    towards its lower limit.
    """
    fraction = missing_fraction.clamp_max(0.75)
    estimate, low, high = life.unbind(1)
    extra_width = (high - low) * ((1 - fraction).rsqrt() - 1)
    adjusted = [estimate.lerp(low, fraction), low - extra_width, high + extra_width / 2]
    return torch.stack(adjusted, 1).clamp(0, 1)


def extrapolate_life(life: Tensor, is_blind: Tensor, elapsed: Tensor, age: Tensor) -> Tensor:
    """Give blind rows their unit's last informed `(N, 3)` `life`, less the time since.

    `life` and `elapsed` are fractions of the cap. A unit with no informed row counts down from the
    cap at its birth, with the widest interval.
    """
    anchor = find_last_rows(~is_blind[:, None], age)[:, 0]
    has_anchor = ~is_blind[anchor]
    initial_life = torch.tensor([1.0, 0.0, 1.0], device=life.device)
    start = torch.where(has_anchor[:, None], life[anchor], initial_life)
    time_since = (elapsed - elapsed[anchor] * has_anchor).clamp_min(0).float()
    estimate = (start[:, 0] - time_since).clamp_min(0)
    low = (start[:, 1] - time_since).minimum(estimate).clamp_min(0)
    # The upper limit stays constant, because no reading confirms further wear.
    counted_down = torch.stack([estimate, low, start[:, 2]], 1)
    return torch.where(is_blind[:, None], counted_down, life)


class Prognoser(Fitted):
    if TYPE_CHECKING:
        channels: Channels
        regimes: Regimes
        imputer: WearImputer
        wear: Wear
        blend: Blend
    origin: Tensor  # () the time at which every unit is new, or NaN
    cap: float  # the maximum remaining life; estimates are clamped to it
    step: float  # the median time between training rows
    max_step: float  # a longer step than this has skipped rows
    worn_direction: Tensor  # (D,) a first row whose product with this exceeds 1 is already worn
    margins: Tensor  # (B, 2) errors' 5% and 95% points, at B estimates from 0 to the cap

    def bounds(self, share: Tensor) -> Tensor:
        """Map `(N,)` estimates to `(N, 2)` interval limits, all as fractions of `cap`."""
        position = share * (self.margins.shape[0] - 1)
        below = position.long().clamp_max(self.margins.shape[0] - 2)
        margin = self.margins[below].lerp(self.margins[below + 1], (position - below)[:, None])
        return (share[:, None] + margin).clamp(0, 1)

    def _estimate_life(
        self, columns: Tensor, missing_fraction: Tensor, elapsed: Tensor, age: Tensor, rows: Tensor
    ) -> Tensor:
        """Return the `(R, 3)` life at the informed `rows`, as fractions of the cap."""
        is_start = rows.diff(prepend=rows[:1] - age[rows[:1]] - 1) > age[rows]
        elapsed, informed_age = elapsed[rows], compute_age(is_start)
        # A calendar does not show that a history starts late, but the first reading does.
        first = torch.arange(rows.shape[0], device=rows.device) - informed_age
        is_worn = (columns @ self.worn_direction)[rows[first]] > 1
        elapsed = elapsed + is_worn * (self.cap - elapsed[first]).clamp_min(0)
        is_late = find_late_rows(elapsed, informed_age, self.cap)
        # Windows count rows, so blind and skipped rows are restored by interpolation.
        steps = torch.where(is_start, elapsed, elapsed.diff(prepend=elapsed[:1]))
        is_skip = is_start | (steps > self.max_step)
        step_counts = torch.where(is_skip, steps / self.step, 1.0).round()
        row_counts = rows.diff(prepend=rows[:1]) * ~is_start
        counts = step_counts.maximum(row_counts).clamp(1, self.wear.widths[5]).long()
        counts = counts.masked_fill(is_start & ~is_late, 1)
        health, indices = interpolate_rows((columns @ self.wear.indices)[rows], counts, is_start)
        starts = is_start.new_zeros(health.shape[0]).index_copy(0, indices - counts + 1, is_start)
        age = compute_age(starts)
        features = self.wear(
            health, age, elapsed.repeat_interleave(counts), is_late.repeat_interleave(counts)
        )
        life_fraction = torch.cat(
            [self.blend(features[block])[:, 0] for block in indices.split(8192)]
        )
        life_fraction = life_fraction.clamp(0, 1)
        # Imputed rows stay in the windows after the readings have returned.
        width, missing_fraction = self.wear.widths[3], missing_fraction[rows]
        imputed = health.new_ones(health.shape[0]).index_copy(0, indices, missing_fraction)
        recent = (
            compute_window_sums(imputed[:, None], age, [width])[0] / count_window_rows(age, width)
        )[indices, 0]
        life = torch.cat([life_fraction[:, None], self.bounds(life_fraction)], 1)
        life = widen_intervals(life, missing_fraction.maximum(recent).maximum(0.75 * is_late))
        filled_fraction = count_window_rows(informed_age, width)[:, 0] / width
        return torch.where(is_late[:, None], widen_late_intervals(life, filled_fraction), life)

    def forward(self, values: Tensor, group: Tensor, time: Tensor) -> Prognosis:
        """`(N, C)` raw values, with each row's `(N,)` group number and time."""
        order, age = compute_order_and_age(values, group, time)
        raw = values[order].double()
        columns = self.regimes(
            self.channels(raw, self.channels.hold(raw[:, self.channels.held], age))
        )
        columns, missing_fraction = self.imputer(columns, age)
        elapsed = compute_elapsed_time(time[order].double(), age, self.origin)
        is_blind = find_blind_rows(missing_fraction)
        rows = (~is_blind).nonzero()[:, 0]
        life = columns.new_zeros(columns.shape[0], 3)
        if rows.shape[0] > 0:
            life[rows] = self._estimate_life(columns, missing_fraction, elapsed, age, rows)
        life = extrapolate_life(life, is_blind, elapsed / self.cap, age)
        life = life[order.argsort()] * self.cap
        return Prognosis(life[:, 0], life[:, 1], life[:, 2])
