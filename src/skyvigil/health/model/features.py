"""The input features of the heads, and their scaling."""

import torch
from torch import Tensor

from skyvigil.engine.checkpoint import Fitted
from skyvigil.health.model.windows import (
    compute_differences,
    compute_window_sums,
    count_window_rows,
)

_KNOTS = 65


class Features(Fitted):
    """The selected signals and the monitor's summary, with their window means and variances."""

    chosen: Tensor  # (S,)
    widths: list[int]  # in rows; empty without time

    def forward(self, signals: Tensor, summary: Tensor, age: Tensor) -> Tensor:
        """`(N, 2D)` and `(N, P)` to `(N, V * (S + P))`."""
        x = torch.cat([signals.index_select(1, self.chosen), summary], 1)
        if len(self.widths) == 0:
            return x
        sums, squares = (
            compute_window_sums(x, age, self.widths),
            compute_window_sums(x * x, age, self.widths),
        )
        jitters = compute_window_sums(compute_differences(x, age).abs_(), age - 1, self.widths)
        features = [x]
        for index, width in enumerate(self.widths):
            # Divide by the actual row count: zero padding would leak the row's age.
            count = count_window_rows(age, width)
            mean = sums[index] / count
            features.append(mean)
            if index > 0:
                variance = (squares[index] / count - mean * mean).clamp_min_(0)
                features.append(variance.add_(0.01).log_())
            if index == 1:
                # A bias is the same fault whichever its sign.
                features.append(mean.abs())
                features.append(
                    (jitters[index] / count_window_rows(age - 1, width).clamp_min(1))
                    .add_(0.03)
                    .log_()
                )
        return torch.cat(features, 1)


class Scaler(Fitted):
    """Selects F features and standardises them, after a quantile transform if it has `knots`."""

    columns: Tensor  # (F,)
    knots: Tensor  # (F, Q) training quantiles; Q is 0 for standard scaling
    normal: Tensor  # (F, Q)
    mean: Tensor  # (F,)
    scale: Tensor  # (F,)

    def forward(self, features: Tensor) -> Tensor:
        x = features.index_select(1, self.columns)
        if self.knots.shape[1] > 0:
            x = x.t().contiguous()
            above = torch.searchsorted(self.knots, x).clamp_(1, self.knots.shape[1] - 1)
            low, high = self.knots.gather(1, above - 1), self.knots.gather(1, above)
            weight = ((x - low) / (high - low).clamp_min_(1e-20)).clamp_(0, 1)
            x = self.normal.gather(1, above - 1).lerp_(self.normal.gather(1, above), weight)
            x = x.t().contiguous()
        return x.sub_(self.mean).div_(self.scale)


def fit_scaler(sample: Tensor, columns: Tensor, scaling: str) -> Scaler:
    """Fit a `Scaler` to the `columns` of `sample`. `scaling` is `standard` or `rank`."""
    knots = sample[:, columns].t()[:, :0]
    normal = knots.clone()
    if scaling == "rank":
        normal = torch.linspace(-3.2, 3.2, _KNOTS, device=sample.device)
        ranks = (torch.special.ndtr(normal) * (len(sample) - 1)).round().long()
        knots = sample[:, columns].t().sort(1)[0][:, ranks].contiguous()
        # Tied knots get their mean rank, so that a flag does not span the whole range.
        first, last = torch.searchsorted(knots, knots), torch.searchsorted(knots, knots, right=True)
        probabilities = torch.special.ndtr(normal)
        normal = torch.special.ndtri((probabilities[first] + probabilities[last - 1]) / 2)
    ones = sample.new_ones(len(columns))
    scaler = Scaler(columns=columns, knots=knots, normal=normal, mean=0 * ones, scale=ones)
    scale, scaler.mean = torch.std_mean(scaler(sample), 0, correction=0)
    scaler.scale = torch.where(scale > 1e-6, scale, 1.0)
    return scaler
