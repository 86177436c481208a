"""Data manipulation: raw channels of any kind to plain numeric columns."""

import torch
from torch import Tensor

from skyvigil.engine.checkpoint import Fitted

# The most frequent levels of a category get an indicator column each.
MAX_INDICATORS_PER_CHANNEL = 32
# The cost of state detection is cubic in the column count, so all categories share this budget.
MAX_INDICATORS = 256
# A flag or a numbered mode has codes from 0 up to this count, exclusive.
STATE_CODE_COUNT = 16
# A category whose rows have a unique level more often than this is expected to bring new levels.
_MAX_UNIQUE_LEVEL_FRACTION = 0.01
# With times, a channel that is absent from more rows than this is sampled at a lower rate.
_MIN_HELD_ABSENT_FRACTION = 0.2
# A row is complete without a channel that most training rows lack.
_MAX_REQUIRED_ABSENT_FRACTION = 0.5
# Rounding to float32 changes a value by less than this fraction.
_CONSTANT_TOLERANCE = 2e-7


class Channels(Fitted):
    """`(N, C)` float64 values, with categories as level numbers, to `(N, D)` float32 columns.

    The columns are the numeric channels, the indicators of categories' levels, and a flag for each
    channel that had gaps in training. NaN stands for a value that is missing or was never seen.
    """

    numeric: Tensor  # (A,) channel numbers; also of the categories that have no indicators
    centre: Tensor  # (A,)
    scale: Tensor  # (A,)
    logged: Tensor  # positions in `numeric` of channels that span decades
    knee: Tensor  # where the logarithm of those turns linear
    held: Tensor  # (H,) sparse channels, which are forward-filled
    max_hold_rows: Tensor  # (H,) the maximum length of each forward fill
    categorical: Tensor  # (B,) a channel number for each level
    level: Tensor  # (B,)
    closed: Tensor  # categories of which training has seen every level
    constant: Tensor  # (K,) numeric channels that had one value in all training rows
    constant_range: Tensor  # (2, K) that value less and plus its rounding error
    coded: Tensor  # (Q,) flags and numbered modes that are not constant
    known_codes: Tensor  # (Q, STATE_CODE_COUNT) the mask of the codes that training has seen
    gappy: Tensor  # (G,)
    intermittent: Tensor  # channels that lost samples in training, in a table with times
    required: Tensor  # channels without which a row is incomplete
    source: Tensor  # (D,) the channel behind each column

    def hold(self, sparse: Tensor, age: Tensor) -> Tensor:
        """Forward-fill the `(N, H)` values of the `held` channels within each group."""
        last = find_last_rows(sparse.isfinite(), age)
        row = torch.arange(sparse.shape[0], device=sparse.device)[:, None]
        return sparse.gather(0, last).masked_fill(row - last > self.max_hold_rows, float("nan"))

    def insert_held(self, values: Tensor, held: Tensor) -> Tensor:
        """Return `(N, C)` values with the result of `hold` in place of the sparse channels."""
        return values.index_copy(1, self.held, held) if self.held.shape[0] > 0 else values

    def forward(self, values: Tensor, held: Tensor) -> Tensor:
        missing = ~values.index_select(1, self.gappy).isfinite()
        values = self.insert_held(values, held)
        if self.constant.shape[0] > 0:
            # No head has learned what a change of these means: `find_unseen` reports it instead.
            trained = self.constant_range.mean(0).expand(values.shape[0], -1)
            values = values.index_copy(1, self.constant, trained)
        if self.coded.shape[0] > 0:
            states = values.index_select(1, self.coded)
            states = states.masked_fill(self._find_new_codes(states), float("nan"))
            values = values.index_copy(1, self.coded, states)
        numbers = values.index_select(1, self.numeric)
        numbers[:, self.logged] = (numbers[:, self.logged] / self.knee).asinh()
        nan = float("nan")
        numbers = numbers.sub_(self.centre).div_(self.scale).nan_to_num_(nan, nan, nan)
        codes = values.index_select(1, self.categorical)
        levels = torch.where(codes >= 0, (codes == self.level).float(), nan)
        return torch.cat([numbers.clamp_(-1e6, 1e6).float(), levels, missing.float()], 1)

    def find_missing(self, values: Tensor, order: Tensor, held: Tensor) -> Tensor:
        """Return the `(N, C)` mask of missing readings in the rows `order`, with `held` values."""
        is_missing = ~torch.cat([block.isfinite() for block in values.split(65536)])[order]
        return is_missing.index_copy_(1, self.held, ~held.isfinite())

    def _compute_required_fraction(self, is_missing: Tensor) -> Tensor:
        counts = [block.index_select(1, self.required).sum(1) for block in is_missing.split(65536)]
        return torch.cat(counts) / max(1, self.required.shape[0])

    def compute_missing_fraction(self, is_missing: Tensor, age: Tensor) -> Tensor:
        """Return the `(N,)` fraction of the required channels whose reading is overdue.

        A `held` channel's first reading is due after `max_hold_rows`. An `intermittent` channel
        may lose two samples in a row, provided that two thirds of the required channels report.
        """
        if self.held.shape[0] > 0:
            is_overdue = is_missing[:, self.held] & (age[:, None] >= self.max_hold_rows)
            is_missing = is_missing.index_copy(1, self.held, is_overdue)
        fraction = self._compute_required_fraction(is_missing)
        if self.intermittent.shape[0] == 0:
            return fraction
        is_overdue = is_missing[:, self.intermittent]
        for lag in [1, 2]:
            is_overdue &= is_missing[:, self.intermittent].roll(lag, 0) | (age < lag)[:, None]
        is_missing = is_missing.index_copy(1, self.intermittent, is_overdue)
        return torch.where(fraction > 0.34, fraction, self._compute_required_fraction(is_missing))

    def _find_new_codes(self, states: Tensor) -> Tensor:
        codes = states.nan_to_num().clamp(0, self.known_codes.shape[1] - 1).long()
        is_known = (codes == states) & self.known_codes.t().gather(0, codes)
        return states.isfinite() & ~is_known

    def get_enumerated(self) -> Tensor:
        """Return the channels whose values training has all seen, in the order of `find_unseen`."""
        return torch.cat([self.constant, self.coded, self.closed])

    def find_unseen(self, values: Tensor) -> Tensor:
        """Return the mask of values that training never saw, in the `get_enumerated` channels."""
        numbers = values.index_select(1, self.constant)
        is_changed = (numbers < self.constant_range[0]) | (numbers > self.constant_range[1])
        is_new_code = self._find_new_codes(values.index_select(1, self.coded))
        is_new_level = values.index_select(1, self.closed) < 0
        return torch.cat([is_changed & numbers.isfinite(), is_new_code, is_new_level], 1)


def find_last_rows(mask: Tensor, age: Tensor) -> Tensor:
    """Return for each `(N, C)` cell the last row up to it that is in `mask` or starts its group."""
    row = torch.arange(mask.shape[0], device=mask.device)[:, None]
    return (row * (mask | (age == 0)[:, None])).cummax(0)[0]


def compute_finite_range(values: Tensor) -> Tensor:
    """Return the `(2, C)` minimum and maximum of finite values; infinite for an empty channel."""
    inf, blocks = torch.inf, values.split(4096)
    lows = torch.stack([block.nan_to_num(inf, inf, inf).amin(0) for block in blocks])
    highs = torch.stack([block.nan_to_num(-inf, -inf, -inf).amax(0) for block in blocks])
    return torch.stack([lows.amin(0), highs.amax(0)])


def _count_indicators(values: Tensor, levels: list[int]) -> tuple[list[int], list[int]]:
    """Return each channel's number of indicator columns, and the indices of closed categories."""
    indicator_counts, closed, budget = [0] * len(levels), [], MAX_INDICATORS
    for index in sorted(filter(levels.__getitem__, range(len(levels))), key=levels.__getitem__):
        codes = values[:, index]
        row_counts = torch.bincount(codes[codes >= 0].long())
        is_unique_rare = (row_counts == 1).sum() <= max(1, _MAX_UNIQUE_LEVEL_FRACTION * len(codes))
        if is_unique_rare and not (codes < 0).any():
            closed.append(index)
        # Levels are numbered by descending frequency.
        if (count := min(int((row_counts > 1).sum()), MAX_INDICATORS_PER_CHANNEL)) <= budget:
            indicator_counts[index], budget = count, budget - count
    return indicator_counts, sorted(closed)


def _measure_sampling(sparse: Tensor) -> tuple[int, bool]:
    """Return when a sorted `(N,)` channel's next reading is overdue, and whether it is periodic."""
    spacing = sparse.isfinite().nonzero()[:, 0].diff().sort()[0]
    if not len(spacing):
        return len(sparse), False
    median, high = int(spacing[len(spacing) // 2]), int(spacing[9 * len(spacing) // 10])
    # The first allows a few lost samples, and the second a channel that is logged on change.
    max_hold_rows = max(4 * median, 2 * high)
    return max_hold_rows, high <= 2 * median and len(sparse) <= 2 * median * len(spacing)


def fit_channels(
    values: Tensor, levels: list[int], state_codes: list[list[int]], time_order: Tensor | None
) -> Channels:
    """Fit the conversion of `(N, C)` training values.

    Args:
        levels: each channel's number of levels; 0 for a numeric channel.
        state_codes: each channel's codes; none unless it is a flag or a numbered mode.
        time_order: the order that sorts the rows by group and time; None without times.
    """
    device = values.device
    indicator_counts, closed = _count_indicators(values, levels)
    counts = torch.tensor(indicator_counts, device=device)
    numeric = (counts == 0).nonzero()[:, 0]
    missing_fraction = torch.stack(
        [(~block.isfinite()).sum(0) for block in values.split(4096)]
    ).sum(0) / len(values)
    sample = values[:: 1 + len(values) // 5000].nan_to_num(torch.nan, torch.nan, torch.nan)
    quantiles = sample.new_tensor([0.05, 0.95])
    low, high = sample.masked_fill(sample <= 0, torch.nan).nanquantile(quantiles, 0)[:, numeric]
    sample = sample[:, numeric]
    # The square of a signal that crosses zero also spans three decades; more is a heavy tail.
    logged = (~(sample < 0).any(0) & (high > 1e3 * low)).nonzero()[:, 0]
    sample[:, logged] = (sample[:, logged] / low[logged]).asinh()
    centre = sample.nanmedian(0)[0].nan_to_num()
    distance = (sample - centre).abs()
    # One extreme value must not make the rest of its channel look constant.
    median_distance = distance.masked_fill(distance == 0, torch.nan).nanmedian(0)[0]
    scale = distance.nanmean(0).minimum(1e3 * median_distance).nan_to_num()
    categorical = torch.arange(len(counts), device=device).repeat_interleave(counts)
    gappy = (missing_fraction > 0.002).nonzero()[:, 0]
    minimum, maximum = compute_finite_range(values)
    is_constant = (minimum == maximum) & (torch.tensor(levels, device=device) == 0)
    constant_value = minimum[is_constant]
    tolerance = _CONSTANT_TOLERANCE * constant_value.abs()
    is_held = (missing_fraction > _MIN_HELD_ABSENT_FRACTION) & (time_order is not None)
    held = is_held.nonzero()[:, 0]
    sampling = [_measure_sampling(values[time_order, index]) for index in held.tolist()]
    # A channel that is logged in bursts or on events is not required in every row.
    is_required = missing_fraction <= _MAX_REQUIRED_ABSENT_FRACTION
    is_required[held] |= is_held.new_tensor([is_periodic for _, is_periodic in sampling])
    coded = [index for index, codes in enumerate(state_codes) if len(codes) > 1]
    known_codes = [[code in state_codes[i] for code in range(STATE_CODE_COUNT)] for i in coded]
    return Channels(
        numeric=numeric,
        centre=centre,
        scale=torch.where(scale > 0, scale, torch.where(centre != 0, centre.abs(), 1.0) / 100),
        logged=logged,
        knee=low[logged],
        held=held,
        max_hold_rows=held.new_tensor([row_count for row_count, _ in sampling]),
        categorical=categorical,
        level=torch.arange(len(categorical), device=device)
        - (counts.cumsum(0) - counts)[categorical],
        closed=held.new_tensor(closed),
        constant=is_constant.nonzero()[:, 0],
        constant_range=torch.stack([constant_value - tolerance, constant_value + tolerance]),
        coded=held.new_tensor(coded),
        known_codes=is_held.new_tensor(known_codes).view(-1, STATE_CODE_COUNT),
        gappy=gappy,
        intermittent=gappy[~is_held[gappy] & (time_order is not None)],
        required=is_required.nonzero()[:, 0],
        source=torch.cat([numeric, categorical, gappy]),
    )
