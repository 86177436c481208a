"""Two solvers for one block of the SVM's dual problem.

Each finds the `(P, Q)` step d that minimises d'Kd / 2 + g'd, subject to sum(d) = 0 and -below <= d
<= above, to a gradient accuracy of about `(P,)` `precision`.
"""

import torch
from torch import Tensor

_MAX_GRADIENT_STEPS = 150


def _multiply_gram(gram: Tensor, vectors: Tensor) -> Tensor:
    if len(gram) == 1:
        return (gram[0] @ vectors[0])[None]  # Batched matmul would use one core.
    return (vectors[:, None] @ gram)[:, 0]


def solve_projected_gradient(
    gram: Tensor, gradient: Tensor, below: Tensor, above: Tensor, precision: Tensor
) -> tuple[Tensor, bool]:
    """Nesterov's method, which is fast if K is well conditioned. Returns the step and whether it
    converged.
    """
    slope, low, high = gradient.to(gram.dtype), -below.to(gram.dtype), above.to(gram.dtype)
    is_movable = (high > low).to(gram.dtype)
    # The constraint removes K's dominant direction, so run the power iteration on zero-sum vectors.
    probe = slope
    for _ in range(6):
        probe = (
            probe - (probe * is_movable).sum(1, keepdim=True) / is_movable.sum(1, keepdim=True)
        ) * is_movable
        length = probe.norm(dim=1, keepdim=True).clamp_min(1e-30)
        probe = _multiply_gram(gram, probe / length)
    step_size = 1 / (1.25 * length).clamp_min(1e-6)
    step, lookahead, shift = (
        torch.zeros_like(slope),
        torch.zeros_like(slope),
        torch.zeros_like(step_size),
    )
    momentum_age, converged = torch.zeros_like(step_size), False
    for iteration in range(_MAX_GRADIENT_STEPS):
        target = torch.addcmul(
            lookahead,
            slope + _multiply_gram(gram, lookahead) if iteration else slope,
            step_size,
            value=-1,
        )
        # Newton's method finds the shift for which the clipped step sums to zero.
        for _ in range(3 if iteration else 6):
            shifted_target = target - shift
            projected = shifted_target.clamp(low, high)
            shift = shift + projected.sum(1, keepdim=True) / (projected == shifted_target).sum(
                1, keepdim=True
            ).clamp_min(4)
        projected = (target - shift).clamp(low, high)
        if (
            iteration % 3 == 2
            and ((projected - lookahead).abs().amax(1) < precision * step_size[:, 0]).all()
        ):
            step, converged = projected, True
            break
        # Adaptive restart: reset the momentum when it opposes the gradient step.
        momentum_age = (momentum_age + 1) * (
            ((lookahead - projected) * (projected - step)).sum(1, keepdim=True) <= 0
        )
        step, lookahead = (
            projected,
            torch.addcmul(projected, projected - step, momentum_age / (momentum_age + 3)),
        )
    snapped_step = _snap_to_bounds(
        step.double(), below, above, torch.stack([step <= low, step >= high], 1)
    )
    is_descent = (
        snapped_step * (gradient + _multiply_gram(gram, snapped_step.to(gram.dtype)) / 2)
    ).sum(1, keepdim=True) < 0
    return snapped_step * is_descent, converged and bool(is_descent.all())


def _compute_max_step_length(values: Tensor, change: Tensor) -> Tensor:
    return (-change / values).amax((1, 2), keepdim=True).clamp_min(0.995).reciprocal() * 0.995


def solve_interior_point(
    gram: Tensor, gradient: Tensor, below: Tensor, above: Tensor, precision: Tensor
) -> Tensor:
    """Mehrotra's predictor-corrector: slower, but insensitive to the conditioning of K."""
    is_movable = (below + above > 0).double()
    width = below + above + (1 - is_movable)
    gram = gram * is_movable[:, :, None] * is_movable[:, None]
    gradient = gradient * is_movable
    diagonal = gram.diagonal(0, 1, 2)
    # Regularise the diagonal: duplicate rows make K singular, and rounding can make it indefinite.
    curvature = diagonal.mul_(1 + 1e-6).add_(1e-12 + (1 - is_movable)).clone()
    signs = gram.new_tensor([1.0, -1.0])[:, None]
    step = torch.zeros_like(below)
    # Infeasible start at step 0; the slacks converge to the bound distances.
    gradient_scale = gradient.abs().amax(1, keepdim=True).clamp_min(precision[:, None])
    margin = torch.minimum(0.3 * width, 2 * gradient_scale / curvature.clamp_min(1e-30))
    bound_distance = torch.stack([below, above], 1)
    slack = torch.maximum(bound_distance, margin[:, None])
    lagrange_multipliers = (signs * gradient[:, None]).clamp_min(0) + (gradient_scale * margin)[
        :, None
    ] / slack
    shift = torch.zeros_like(gradient_scale)
    infeasible = torch.ones_like(gradient_scale)[:, :, None]
    for _ in range(40):
        product = slack * lagrange_multipliers
        gap = (product * is_movable[:, None]).mean((1, 2), keepdim=True)
        # A variable has converged when its slack or its Lagrange multiplier is negligible.
        complementarity_error = (
            torch.minimum(slack * curvature[:, None], lagrange_multipliers) * is_movable[:, None]
        ).amax((1, 2))
        is_converged = (complementarity_error < precision) & (infeasible[:, 0, 0] < 1e-4)
        if is_converged.all():
            break
        diagonal.copy_(curvature)
        residual = gradient + (step[:, None] @ gram)[:, 0] + shift * is_movable
        ratio = lagrange_multipliers / slack
        diagonal.add_(ratio.sum(1))
        factor = torch.linalg.cholesky_ex(gram)[0]
        offset = bound_distance + signs * step[:, None] - slack
        target = -ratio * offset
        right_hand_side = torch.stack(
            [((signs * target).sum(1) - residual) * is_movable, is_movable], 2
        )
        newton_step, constraint_response = _solve_cholesky(factor, right_hand_side).unbind(2)
        for corrected in (False, True):
            shift_change = (newton_step + step).sum(1, keepdim=True) / constraint_response.sum(
                1, keepdim=True
            ).clamp_min(1e-300)
            direction = newton_step - shift_change * constraint_response
            slack_change = signs * direction[:, None] + offset
            multiplier_change = target - lagrange_multipliers - ratio * (slack_change - offset)
            step_length = torch.minimum(
                _compute_max_step_length(slack, slack_change),
                _compute_max_step_length(lagrange_multipliers, multiplier_change),
            )
            if not corrected:
                predicted_product = (slack + step_length * slack_change) * (
                    lagrange_multipliers + step_length * multiplier_change
                )
                centring = (
                    (predicted_product * is_movable[:, None]).mean((1, 2), keepdim=True) / gap
                ).square()
                target = (
                    target
                    + (centring * gap - step_length * slack_change * multiplier_change) / slack
                )
                newton_step = _solve_cholesky(
                    factor, (((signs * target).sum(1) - residual) * is_movable)[:, :, None]
                )[:, :, 0]
        step_length = step_length.masked_fill(is_converged[:, None, None], 0.0)
        step, shift = step + step_length[:, 0] * direction, shift + step_length[:, 0] * shift_change
        slack, lagrange_multipliers = (
            slack + step_length * slack_change,
            lagrange_multipliers + step_length * multiplier_change,
        )
        infeasible = infeasible * (1 - step_length)
    return _snap_to_bounds(step, below, above, slack * curvature[:, None] < lagrange_multipliers)


def _solve_cholesky(factor: Tensor, right_hand_side: Tensor) -> Tensor:
    intermediate = torch.linalg.solve_triangular(factor, right_hand_side, upper=False)
    solution: Tensor = torch.linalg.solve_triangular(factor.mT, intermediate, upper=True)
    return solution


def _snap_to_bounds(step: Tensor, below: Tensor, above: Tensor, is_near_bound: Tensor) -> Tensor:
    """Move the variables in the `(P, 2, Q)` mask onto their bounds, and restore sum(step) = 0."""
    at_low = is_near_bound[:, 0] & (~is_near_bound[:, 1] | (step + below < above - step))
    step = torch.where(
        at_low, -below, torch.where(is_near_bound[:, 1], above, step.clamp(-below, above))
    )
    # Distribute the excess over the free variables first, and only then over the others.
    for allowed in (~is_near_bound.any(1), step != 0):
        excess = step.sum(1, keepdim=True)
        excess = excess * (excess.abs() > 1e-13 * step.abs().sum(1, keepdim=True))
        bound_distance = torch.where(excess > 0, step + below, above - step) * allowed
        step = step - bound_distance * (
            excess / bound_distance.sum(1, keepdim=True).clamp_min(1e-300)
        ).clamp(-1, 1)
    return step
