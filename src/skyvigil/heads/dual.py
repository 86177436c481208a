"""The soft-margin dual problem, for a batch of problems that share one kernel matrix.

With b = y * alpha, each problem is: minimise b'Kb / 2 - y'b, subject to sum(b) = 0 and
low <= b <= high. A row outside a problem has low = high = 0, so folds, values of C and pairs of
classes all fit in one batch. Each round picks the rows that most violate the optimality conditions,
as SVMlight and LIBSVM do, and solves for them together.
"""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from skyvigil.heads.blocks import solve_interior_point, solve_projected_gradient
from skyvigil.heads.kernels import KernelRows

_MAX_ROUNDS = 5000
# After this many net failures of projected gradient, the interior-point solver is used.
_MAX_GRADIENT_FAILURES = 2
GRADIENT_BLOCK = 512
# Limits on the free rows kept in the working set, and on the elements of all kernel blocks.
_MAX_FREE_ROW_COUNT = 1536
_BLOCK_ENTRIES = 1 << 27
_NEWTON_BLOCK = 256


class Dual(NamedTuple):
    coefficients: Tensor  # (P, N) y * alpha
    intercept: Tensor  # (P,)
    decision: Tensor  # (P, N) on every row, also those outside the problem
    objective: Tensor  # (P,)


def _select_working_set(
    up_gain: Tensor, down_gain: Tensor, size: int, recent: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `(P, size)` row indices to optimise, and the mask of the distinct ones.

    `up_gain` and `down_gain` are each row's gain from increasing and decreasing its coefficient.
    Retaining the `recent` free rows prevents oscillation between rounds.
    """
    count = (size - recent.shape[1]) // 2
    up = up_gain.scatter(1, recent, -torch.inf).topk(count, sorted=False)[1]
    down = down_gain.scatter(1, torch.cat([recent, up], 1), -torch.inf).topk(count, sorted=False)[1]
    index = torch.cat([recent, up, down], 1).sort()[0]
    return index, index.diff(prepend=index[:, :1] - 1) > 0


class _Iterate:
    """The current coefficients and gradients of P problems."""

    def __init__(self, signs: Tensor, cost: Tensor, start: Dual | None) -> None:
        self.signs = signs
        self.low, self.high = (signs * cost).clamp_max(0), (signs * cost).clamp_min(0)
        self.beta = torch.zeros_like(cost) if start is None else start.coefficients.clone()
        self.gradient = (
            -signs if start is None else start.decision - start.intercept[:, None] - signs
        )
        # Additive masks: -inf for rows at their upper or lower bound, and otherwise 0.
        self.up_mask, self.down_mask = (
            _build_additive_mask(self.beta >= self.high),
            _build_additive_mask(self.beta <= self.low),
        )

    def compute_gains(self, active: Tensor, recent: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's gain from moving up and down, in the `active` problems."""
        slope = self.gradient[active]
        # Subtract a free row's gradient, so that a large intercept loses no float32 precision.
        slope = (slope - slope.gather(1, recent[:, :1]) if recent.shape[1] else slope).float()
        return self.up_mask[active] - slope, self.down_mask[active] + slope

    def get_block(
        self, active: Tensor, index: Tensor, distinct: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the centred gradient of the `(A, Q)` rows, and their distances to both bounds."""
        coordinates = active[:, None], index
        current, slope = self.beta[coordinates], self.gradient[coordinates]
        centre = (slope * distinct).sum(1, keepdim=True) / distinct.sum(1, keepdim=True)
        return (
            slope - centre,
            (current - self.low[coordinates]) * distinct,
            (self.high[coordinates] - current) * distinct,
        )

    def apply_step(self, active: Tensor, index: Tensor, distinct: Tensor, step: Tensor) -> Tensor:
        """Take the `(A, Q)` step, landing exactly on the bounds; returns which rows are free."""
        coordinates = active[:, None].expand_as(index)[distinct], index[distinct]
        current, low, high, step = (
            self.beta[coordinates],
            self.low[coordinates],
            self.high[coordinates],
            step[distinct],
        )
        updated = torch.where(
            step == low - current, low, torch.where(step == high - current, high, current + step)
        )
        self.beta[coordinates], self.up_mask[coordinates], self.down_mask[coordinates] = (
            updated,
            _build_additive_mask(updated >= high),
            _build_additive_mask(updated <= low),
        )
        return distinct.masked_scatter(distinct, (updated > low) & (updated < high))

    def build_solution(self) -> Dual:
        beta, gradient = self.beta, self.gradient
        free = (beta > self.low) & (beta < self.high)
        bounds = (self.up_mask - gradient).amax(1) - (self.down_mask + gradient).amax(1)
        intercept = torch.where(free.any(1), -(gradient * free).sum(1) / free.sum(1), bounds / 2)
        # If all rows have one sign, as in some folds, the intercept is that sign.
        intercept = torch.where(
            intercept.isfinite(), intercept, (self.low + self.high).sum(1).sign()
        )
        objective = (beta * (gradient - self.signs)).sum(1) / 2
        return Dual(beta, intercept, gradient + self.signs + intercept[:, None], objective)


def _build_additive_mask(mask: Tensor) -> Tensor:
    return torch.zeros_like(mask, dtype=torch.float32).masked_fill_(mask, -torch.inf)


def _optimize_blocks(
    iterate: _Iterate, rows: KernelRows, tolerance: float, failure_count: int
) -> int:
    """Update `iterate` until no problem violates the optimality conditions by `tolerance`.

    `failure_count` counts the blocks on which projected gradient failed; its new value is returned.
    """
    row_mask = iterate.high > iterate.low
    max_row_count = int(row_mask.sum(1).max())
    max_free_count = min(_MAX_FREE_ROW_COUNT, int((_BLOCK_ENTRIES / len(row_mask)) ** 0.5))
    active = torch.arange(len(row_mask), device=row_mask.device)
    recent = active.new_zeros(len(row_mask), 0)
    precision_scale = torch.ones(len(row_mask), device=row_mask.device)
    for _ in range(_MAX_ROUNDS):
        up_gain, down_gain = iterate.compute_gains(active, recent)
        violation = up_gain.amax(1) + down_gain.amax(1)
        if not (unsolved := violation > tolerance).all():
            active, up_gain, down_gain, violation, recent = (
                part[unsolved] for part in (active, up_gain, down_gain, violation, recent)
            )
        if not len(active):
            return failure_count
        ill_conditioned = failure_count >= _MAX_GRADIENT_FAILURES
        size = _NEWTON_BLOCK if ill_conditioned else GRADIENT_BLOCK + recent.shape[1]
        if is_whole_problem := max_row_count <= 1.2 * size:
            index = row_mask[active].byte().topk(max_row_count)[1]
            distinct = row_mask[active[:, None], index]
        else:
            index, distinct = _select_working_set(
                up_gain, down_gain, size, recent[:, : size // 3] if ill_conditioned else recent
            )
        block = iterate.get_block(active, index, distinct)
        if ill_conditioned:
            precision = (0.02 * violation).clamp(
                0.1 * tolerance, 0.1 * tolerance if is_whole_problem else max(0.02, tolerance)
            )
            gram = rows.get_block(index, torch.float64)
            step = solve_interior_point(gram, *block, precision * precision_scale[active])
            # Snapping to the bounds can cancel a step's gain; tighten the precision if it did.
            change = (step * (block[0] + (step[:, None] @ gram)[:, 0] / 2)).sum(1)
            precision_scale[active[change > -precision.square()]] *= 0.25
            precision_scale.clamp_min_(1e-4)
        else:
            precision = ((0.01 if is_whole_problem else 0.05) * violation).clamp_min(
                0.25 * tolerance
            )
            step, converged = solve_projected_gradient(
                rows.get_block(index, rows.x.dtype), *block, precision
            )
            failure_count = max(0, failure_count - 1) if converged else failure_count + 1
        free = iterate.apply_step(active, index, distinct, step)
        iterate.gradient.index_add_(0, active, rows.sum_weighted_rows(index, step).double())
        free_count = int(free.sum(1).max())
        # Retain all free rows only while they fit; beyond that, small blocks are faster.
        max_free_count = max_free_count if free_count <= max_free_count else GRADIENT_BLOCK // 4
        recent = index.gather(1, (free * (1 + step.abs())).topk(min(free_count, max_free_count))[1])
    warnings.warn(
        f"The SVM solver did not converge in {_MAX_ROUNDS} rounds. Scale the features or lower C.",
        stacklevel=2,
    )
    return failure_count


def solve_dual(
    rows: KernelRows, signs: Tensor, cost: Tensor, tolerance: float, start: Dual | None = None
) -> Dual:
    """Solve for `(P, N)` `signs` of +-1 and upper bounds `cost` on alpha.

    `tolerance` is LIBSVM's: the largest violation of the optimality conditions. `start` is a
    solution within these bounds, such as that for a smaller C.
    """
    iterate = _Iterate(signs, cost, start)
    failure_count = _optimize_blocks(iterate, rows, tolerance, 0)
    # Large coefficients amplify the rounding error of cached rows, so recompute the gradient.
    for _ in range(2 if rows.estimate_rounding_error(iterate.beta) > 3 * tolerance else 0):
        iterate.gradient = rows.compute_exact_product(iterate.beta) - signs
        failure_count = _optimize_blocks(iterate, rows, tolerance, failure_count)
    return iterate.build_solution()
