"""Design matrices for the heads. With many channels, feature screening runs in each fold."""

import functools

import torch
from torch import Tensor, nn

from skyvigil.engine.settings import Settings
from skyvigil.health.model import monitor as monitoring
from skyvigil.health.model.features import Features
from skyvigil.health.model.windows import split_row_blocks
from skyvigil.health.training.folds import Folds, subsample_classes
from skyvigil.health.training.preparation import SortedRows, StateDetection
from skyvigil.health.training.selection import Design
from skyvigil.io.errors import UserError

_MAX_FEATURES = 900


def _compute_class_sums(
    state: StateDetection, rows: SortedRows, y: Tensor, folds: Folds, timed: bool
) -> Tensor:
    """Return `(folds + 1, K, 3, V * S)` counts, sums and sums of squares of the signal views."""
    class_count = int(y.max()) + 1
    cell = torch.where(y >= 0, folds.fold % (folds.count + 1) * class_count + y, -1)
    cells = torch.arange((folds.count + 1) * class_count, device=y.device)
    total = state.signals.new_zeros(())
    for row_slice, views in monitoring.iterate_view_blocks(state.signals, rows.age, timed):
        views = torch.cat([views, views[:, min(1, views.shape[1] - 1), None].abs()], 1).flatten(1)
        present = cells[torch.isin(cells, cell[row_slice])]
        membership = (cell[row_slice] == present[:, None]).float()
        count = membership.sum(1, keepdim=True).expand(-1, views.shape[1])
        sums = torch.stack([count, membership @ views, membership @ views.square_()], 1)
        total = total.expand(len(cells), *sums.shape[1:]).index_add(0, present, sums)
    return total.view(folds.count + 1, class_count, 3, -1)


def _screen_signals(sums: Tensor, signal_count: int, max_count: int) -> Tensor:
    """Return the indices of the signals with the largest effect size of a fault against healthy.

    `sums` has shape `(K, 3, V * S)`.
    """
    count = sums[:, 0].clamp_min(1)
    mean = sums[:, 1] / count
    variance = (sums[:, 2] / count - mean.square()).clamp_min(0)
    effect = (mean[1:] - mean[0]).square() / (variance[0] + 0.1 * variance[1:] + 0.01)
    ranks = (
        effect.view(len(effect), -1, signal_count).amax(1).argsort(1, descending=True).argsort(1)
    )
    return ranks.amin(0).argsort(stable=True)[:max_count].sort()[0]


class DesignBuilder:
    """Builds and caches each fold's design matrix. Fold -1 uses the labels of all rows.

    With windows, a third of the rows are repeated as short histories, which are trained on but
    excluded from the reported scores. Otherwise a class that is common early in the training
    histories would be predicted early in every history.
    """

    def __init__(
        self, state: StateDetection, rows: SortedRows, y: Tensor, folds: Folds, settings: Settings
    ) -> None:
        self.state, self.rows = state, rows
        self.widths = sorted(settings["windows"]) if settings["time"] is not None else []
        # A partly filled window reveals a row's age, which must not become a proxy for its class.
        if (max_healthy_age := int(rows.age[y == 0].max())) < rows.age[y >= 0].max():
            self.widths = [width for width in self.widths if width <= max_healthy_age]
        probe_features = Features(chosen=y[:1] * 0, widths=self.widths)
        self.view_count = probe_features(
            state.signals[:1], state.summary[:1, :0], rows.age[:1]
        ).shape[1]
        self.varying = (state.signals.amax(0) > state.signals.amin(0)).nonzero()[:, 0]
        if not len(self.varying):
            raise UserError(
                "Every channel is constant, so there is nothing to learn from. "
                "Check ignore= and the input table."
            )
        self.sums = None
        if len(self.varying) * self.view_count > _MAX_FEATURES:
            self.sums = _compute_class_sums(state, rows, y, folds, bool(self.widths))
        row_indices, weights = subsample_classes(y, settings["max_rows"], settings["seed"])
        length = max(self.widths, default=2) // 2
        is_repeated = (row_indices // length % 3 == 1) & bool(self.widths)
        self.first_pass, self.second_pass = row_indices, row_indices[is_repeated]
        self.row_indices = torch.cat([row_indices, row_indices[is_repeated]])
        self.y, self.weights = y[self.row_indices], torch.cat([weights, weights[is_repeated]])
        self.folds = folds.select_rows(self.row_indices)
        self.short_age = rows.age.minimum(torch.arange(len(y), device=y.device) % length)
        self.short_summary = torch.zeros_like(state.summary)
        is_replayed = (torch.arange(len(y), device=y.device) // length % 3 == 1) & bool(self.widths)
        for block_rows in is_replayed.nonzero()[:, 0].split(length * max(1, 256 // length)):
            if len(block_rows):
                distances = state.statistics[block_rows, :2] * state.monitor.limits[:2]
                monitor_outputs = state.monitor(
                    state.signals[block_rows],
                    distances,
                    self.short_age[block_rows],
                    rows.outages[block_rows],
                )
                self.short_summary[block_rows] = monitor_outputs[1]
        self._get_cached_design = functools.lru_cache(5 if len(self.row_indices) < 50_000 else 2)(
            self._build_design
        )

    def select_features(self, fold: int) -> Features:
        chosen = self.varying
        if self.sums is not None:
            sums = self.sums.sum(0) - (self.sums[fold] if fold >= 0 else 0)
            chosen = _screen_signals(
                sums, self.state.signals.shape[1], _MAX_FEATURES // self.view_count
            )
        return Features(chosen=chosen, widths=self.widths)

    def __call__(self, fold: int) -> Design:
        return self._get_cached_design(-1 if self.sums is None else fold)

    def _build_design(self, fold: int) -> Design:
        features, filled_count = self.select_features(fold), 0
        width = self.view_count * (len(features.chosen) + self.state.summary.shape[1])
        x = self.state.signals.new_empty(len(self.row_indices), width)
        signals, lookback = self.state.signals, max(self.widths, default=0)
        for row_indices, summary, age in [
            (self.first_pass, self.state.summary, self.rows.age),
            (self.second_pass, self.short_summary, self.short_age),
        ]:
            for first, start, end in split_row_blocks(
                len(signals), len(features.chosen), lookback, signals
            ):
                if len(block_rows := row_indices[(row_indices >= start) & (row_indices < end)]):
                    block = (tensor[first:end] for tensor in (signals, summary, age))
                    x[filled_count : filled_count + len(block_rows)] = features(*block)[
                        block_rows - first
                    ]
                    filled_count += len(block_rows)
        column = torch.arange(x.shape[1], device=x.device)
        is_level = nn.functional.pad(features.chosen < signals.shape[1] // 2, (0, summary.shape[1]))
        is_level = is_level.repeat(self.view_count)
        subsets = {
            "all": column,
            "levels": column[is_level] if is_level.any() else column,
            "instant": column[: len(column) // self.view_count],
        }
        return Design(x, subsets)
