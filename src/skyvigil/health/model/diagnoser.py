"""The diagnosis pipeline, from raw channel values to a verdict for each row."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from skyvigil.engine.checkpoint import Fitted
from skyvigil.health.model.assessment import Blend
from skyvigil.health.model.baseline import Baseline
from skyvigil.health.model.channels import Channels, find_last_rows
from skyvigil.health.model.features import Features
from skyvigil.health.model.monitor import Monitor, find_outages
from skyvigil.health.model.windows import (
    break_after_outages,
    break_at_gaps,
    compute_order_and_age,
    split_row_blocks,
)

VERDICTS = ("healthy", "unknown", "faulty")


class Diagnosis(NamedTuple):
    """One row for each input row, in the input's order. Class 0 is healthy."""

    label: Tensor  # (N,) the likeliest class
    p_fault: Tensor  # (N,)
    verdict: Tensor  # (N,) index into VERDICTS
    fault: Tensor  # (N,) the likeliest class other than healthy
    statistics: Tensor  # (N, 3) T^2, SPE and the peak deviation, each over its healthy limit
    channels: Tensor  # (N, up to 5) the channels that deviate most
    deviations: Tensor  # (N, up to 5) their deviations, relative to healthy variation
    scores: Tensor  # (N, 2) the first two PLS scores


def decide_verdicts(p_fault: Tensor, is_uncertain: Tensor, thresholds: Tensor) -> Tensor:
    """Return `(N,)` indices into `VERDICTS`. A row in `is_uncertain` is never healthy."""
    return torch.where(
        p_fault > thresholds[1], 2, ((p_fault >= thresholds[0]) | is_uncertain).long()
    )


def compute_novelty_logits(statistics: Tensor) -> Tensor:
    """Return `(N, 2)` logits for an unlabelled model, with `p_fault` 0.5 at the healthy limit."""
    return nn.functional.pad(2 * statistics.amax(1, keepdim=True).clamp_min(1e-6).log(), (1, 0))


def get_unseen_novelty() -> float:
    """Return the peak statistic of a row in which a constant or a state code has a new value."""
    return 10.0


def find_alarm_rows(is_alarm: Tensor, channel: Tensor, is_missing: Tensor, age: Tensor) -> Tensor:
    """Return for each sorted row the index of the row whose outputs it copies; usually its own.

    An alarm persists while its most deviating `(N,)` `channel` is missing from the following rows,
    according to the `(N, C)` mask `is_missing`.
    """
    row = torch.arange(age.shape[0], device=age.device)
    is_onset = is_alarm & is_missing[(row + 1).clamp_max(age.shape[0] - 1), channel]
    onset = find_last_rows(is_onset[:, None], age)[:, 0]
    has_reading = ~is_missing[row, channel[onset]]
    last_reading = find_last_rows(has_reading[:, None], age)[:, 0]
    return torch.where(is_onset[onset] & (last_reading <= onset) & ~is_alarm, onset, row)


class Diagnoser(Fitted):
    """The layers of OSA-CBM from data manipulation to health assessment."""

    if TYPE_CHECKING:
        channels: Channels
        baseline: Baseline
        monitor: Monitor
        features: Features
        blend: Blend
        projection: nn.Module
    thresholds: Tensor  # (2,) lower and upper, on p_fault
    classes: Tensor  # the class code of each output of the blend
    reach: int  # the number of earlier rows that a row's outputs depend on

    def forward(
        self, values: Tensor, group: Tensor | None = None, time: Tensor | None = None
    ) -> Diagnosis:
        """`(N, C)` raw values, with each row's `(N,)` group number and time if there are any.

        Without `time`, the rows of a group are taken to be in order.
        """
        order, age = compute_order_and_age(values, group, time)
        if time is not None:
            age = break_at_gaps(age, time[order])
        held = self.channels.hold(values[:, self.channels.held][order].double(), age)
        is_missing = self.channels.find_missing(values, order, held)
        missing_fraction = self.channels.compute_missing_fraction(is_missing, age)
        age = break_after_outages(age, missing_fraction)
        parts: list[list[Tensor]] = []
        for first, start, end in split_row_blocks(
            values.shape[0], values.shape[1], self.reach, values
        ):
            raw = values.index_select(0, order[first:end]).double()
            parts.append(
                self._diagnose_block(
                    raw, held[first:end], age[first:end], missing_fraction[start:end]
                )
            )
        out = [torch.cat([part[index] for part in parts]) for index in range(8)]
        source = order.argsort()
        if self.monitor.timed:
            source = find_alarm_rows(out[2] == 2, out[5][:, 0], is_missing, age)[source]
        out = [output[source] for output in out]
        return Diagnosis(out[0], out[1], out[2], out[3], out[4], out[5], out[6], out[7])

    def _diagnose_block(
        self, raw: Tensor, held: Tensor, age: Tensor, missing_fraction: Tensor
    ) -> list[Tensor]:
        """Compute the outputs for the last `len(missing_fraction)` rows of `raw`."""
        skip = raw.shape[0] - missing_fraction.shape[0]
        columns = self.channels(raw, held)
        signals, distances = self.baseline(self.baseline.standardise(columns))
        outages = find_outages(columns, age)
        statistics, summary, by_column = self.monitor(signals, distances, age, outages)
        features = self.features(signals, summary, age)[skip:]
        statistics, by_column = statistics[skip:], by_column[skip:]
        raw = self.channels.insert_held(raw, held)[skip:]
        is_unseen = self.channels.find_unseen(raw)
        is_changed = is_unseen[:, : is_unseen.shape[1] - self.channels.closed.shape[0]].any(1)
        statistics[:, 2] = statistics[:, 2].maximum(is_changed * get_unseen_novelty())
        is_labelled = self.blend.weights.shape[0] > 0
        probabilities = (
            self.blend(features) if is_labelled else compute_novelty_logits(statistics)
        ).softmax(1)
        is_novel, is_incomplete = (statistics > 1).any(1), missing_fraction > 0
        # An imputed reading is no evidence of health, nor are many of them evidence of a fault.
        p_fault = (
            probabilities[:, 1:].sum(1).clamp_max(1).maximum(is_incomplete * self.thresholds[0])
        )
        is_unsupported = (missing_fraction > 0.2) & ~is_novel
        p_fault = torch.where(is_unsupported, p_fault.minimum(self.thresholds[1]), p_fault)
        is_uncertain = is_novel | is_incomplete | is_unseen.any(1)
        by_channel = by_column.new_zeros(raw.shape).index_add_(1, self.channels.source, by_column)
        by_channel.index_add_(
            1,
            self.channels.get_enumerated(),
            is_unseen * get_unseen_novelty() * self.monitor.limits[2],
        )
        deviations, channels = by_channel.topk(min(5, raw.shape[1]))
        return [
            self.classes[probabilities.argmax(1)],
            p_fault,
            decide_verdicts(p_fault, is_uncertain, self.thresholds),
            self.classes[probabilities[:, 1:].argmax(1) + 1],
            statistics,
            channels,
            deviations.sqrt(),
            self.projection(features),
        ]
