"""State detection: how far each row, and each of its columns, lies from healthy operation."""

from collections.abc import Iterator

import torch
from torch import Tensor

from skyvigil.engine.checkpoint import Fitted
from skyvigil.health.model.windows import (
    compute_differences,
    compute_window_sums,
    count_window_rows,
    split_row_blocks,
)

LOOKBACK_ROWS = 17


def compute_views(signals: Tensor, age: Tensor, timed: bool) -> Tensor:
    """Return `(N, V, S)` views: each signal and, if `timed`, its moving mean and log jitter."""
    if not timed:
        return signals[:, None]
    mean = compute_window_sums(signals, age, [16])[0] / 16
    jitter = (
        compute_window_sums(compute_differences(signals, age).abs_(), age - 1, [8])[0]
        .div_(8)
        .add_(1e-3)
        .log_()
    )
    return torch.stack([signals, mean, jitter], 1)


def find_outages(columns: Tensor, age: Tensor) -> Tensor:
    """Return the `(N, D)` mask of columns that have a NaN within the reach of the jitter window."""
    is_missing = columns.isnan()
    if is_missing.is_cpu and not bool(is_missing.any()):
        return is_missing
    return (compute_window_sums(is_missing.to(torch.uint8), age, [8])[0] > 0) | (
        is_missing.roll(8, 0) & (age >= 8)[:, None]
    )


def _compute_peaks(deviations: Tensor) -> Tensor:
    """Return each view's maximum squared deviation; high and low jitter get separate columns."""
    high, low = deviations.amax(2).clamp_min_(0), deviations.amin(2).clamp_max_(0)
    return torch.cat([torch.maximum(high, -low)[:, :2], high[:, 2:], low[:, 2:]], 1).square_()


class Monitor(Fitted):
    """Limits on T^2, on SPE, and on the signal that deviates most."""

    timed: bool
    centre: Tensor  # (V, S)
    spread: Tensor  # (V, S) infinite for context
    limits: Tensor  # (3,)
    usual: Tensor  # (2, P) healthy means and deviations of the logs of T^2, SPE and the peaks

    def deviations(self, seen: Tensor, age: Tensor, outages: Tensor) -> Tensor:
        """Return the `(N, V, S)` views `seen`, standardised by `centre` and `spread`.

        Imputed values have no noise, so `outages` exempt from the jitter limit the column's level
        and all residuals, which the imputed values predict.
        """
        distance = (seen - self.centre).div_(self.spread)
        if self.timed:
            is_exempt = torch.cat([outages, outages.any(1, keepdim=True).expand_as(outages)], 1)
            distance[:, 2].masked_fill_(is_exempt | (count_window_rows(age, 9) < 9), 0.0)
        return distance

    def judge(self, distances: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
        """Return `(N, 3)` statistics relative to `limits`, and an `(N, P)` summary for the heads.

        The summary is invariant to channel order, so a fault learned on one hardware unit
        generalises to its redundant units.
        """
        statistics = torch.cat([distances, peaks.amax(1, keepdim=True)], 1)
        summary = torch.cat([distances, peaks], 1).log1p_()
        return statistics / self.limits, (summary - self.usual[0]) / self.usual[1]

    def forward(
        self, signals: Tensor, distances: Tensor, age: Tensor, outages: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the outputs of `judge`, and each column's `(N, D)` squared deviation."""
        deviations = self.deviations(compute_views(signals, age, self.timed), age, outages)
        statistics, summary = self.judge(distances, _compute_peaks(deviations))
        return (
            statistics,
            summary,
            deviations.square_().view(deviations.shape[0], -1, deviations.shape[2] // 2).sum(1),
        )


def iterate_view_blocks(
    signals: Tensor, age: Tensor, timed: bool
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the row slice and the views of each block of rows."""
    for first, start, end in split_row_blocks(
        len(signals), signals.shape[1], LOOKBACK_ROWS, signals
    ):
        yield (
            slice(start, end),
            compute_views(signals[first:end], age[first:end], timed)[start - first :],
        )


def fit_monitor(
    signals: Tensor,
    distances: Tensor,
    age: Tensor,
    outages: Tensor,
    monitored: Tensor,
    folds: Tensor,
    timed: bool,
    false_alarm_rate: float,
) -> tuple[Monitor, Tensor, Tensor]:
    """Fit a monitor that flags `false_alarm_rate` of healthy rows; also return its outputs.

    `folds` is -1 for rows that are not healthy. Each healthy row is standardised by scales from the
    other folds, so that the limits generalise to new rows.
    """
    fold_count = int(folds.max()) + 1
    membership = (folds == torch.arange(fold_count, device=folds.device)[:, None]).float()
    for has_jitter in (age >= 8, ~outages.any(1)) if timed else ():
        membership = (
            membership * has_jitter if (membership @ has_jitter.float()).sum() >= 20 else membership
        )
    shape = compute_views(signals[:1], age[:1], timed).shape[1:]
    centre, fourth_power_sums = (
        signals.new_zeros(shape.numel()),
        signals.new_zeros(fold_count, shape.numel()),
    )
    for rows, views_block in iterate_view_blocks(signals, age, timed):
        centre += membership[:, rows].sum(0) @ views_block.flatten(1)
    centre /= membership.sum()
    for rows, views_block in iterate_view_blocks(signals, age, timed):
        fourth_power_sums += (
            membership[:, rows] @ (views_block.flatten(1) - centre).square_().square_()
        )
    # Fourth moments widen the limit of a heavy-tailed signal. Row -1 holds the scale of all folds.
    fourth_power_sums = torch.cat(
        [fourth_power_sums.sum(0) - fourth_power_sums, fourth_power_sums.sum(0, keepdim=True)]
    ).clamp_min(0)
    sizes = torch.cat([membership.sum() - membership.sum(1), membership.sum()[None]]).clamp_min(1)
    fold_scales = (fourth_power_sums / sizes[:, None] / 3).pow(0.25).view(-1, *shape).clamp_min(0.2)
    scale = fold_scales[-1].where(monitored.repeat(2), torch.inf)
    monitor = Monitor(timed=timed, centre=centre.view(shape), spread=scale)
    fold_ratios = fold_scales[-1] / fold_scales
    peaks = torch.cat(
        [
            _compute_peaks(
                monitor.deviations(views_block, age[rows], outages[rows]).mul_(
                    fold_ratios[folds[rows]]
                )
            )
            for rows, views_block in iterate_view_blocks(signals, age, timed)
        ]
    )
    healthy = torch.cat([distances, peaks], 1)[folds >= 0]
    ordered = torch.cat([healthy[:, :2], healthy[:, 2:].amax(1, keepdim=True)], 1).sort(0)[0]
    limits = ordered[int((1 - false_alarm_rate / 3) * (len(ordered) - 1) + 0.999)].clamp_min(1.0)
    deviation, mean = torch.std_mean(healthy.log1p(), 0, correction=0)
    monitor.register_buffer("limits", limits)
    monitor.register_buffer("usual", torch.stack([mean, deviation.clamp_min(0.1)]))
    return monitor, *monitor.judge(distances, peaks)
