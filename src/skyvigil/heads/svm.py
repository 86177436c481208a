"""The soft-margin support vector classifier."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from skyvigil.engine.settings import Choice, Number, validate_options
from skyvigil.heads import low_rank
from skyvigil.heads.calibration import fit_sigmoids
from skyvigil.heads.dual import GRADIENT_BLOCK, Dual, solve_dual
from skyvigil.heads.estimator import Classifier
from skyvigil.heads.feature_names import get_feature_names
from skyvigil.heads.folds import assign_stratified_folds, resolve_folds
from skyvigil.heads.kernels import KINDS, Kernel, KernelRows
from skyvigil.heads.machine import KernelMachine, count_votes, list_class_pairs
from skyvigil.heads.validation import (
    ClassWeight,
    compute_row_weights,
    convert_like,
    convert_sample_weights,
    convert_to_matrix,
    convert_to_numpy,
    encode_labels,
)
from skyvigil.io.errors import UserError
from skyvigil.io.memory import get_memory_limit_bytes

_LOG = logging.getLogger(__name__)
# Like LIBSVM, larger problems keep their kernel in float32.
_MAX_FLOAT64_ROW_COUNT = 256
# Up to this size the exact optimum costs only milliseconds more. There a weight of 2 and a repeated
# row give the same model, which scikit-learn's estimator checks require to seven digits.
_MAX_TINY_ROW_COUNT, _TINY_PROBLEM_TOLERANCE = 64, 1e-9
_RULES: dict[str, Number | Choice] = {
    "C": Number(1e-12, 1e12),
    "kernel": Choice(KINDS),
    "degree": Number(0, 20, whole=True),
    "tol": Number(1e-12, 1),
    "rank": Number(1, 16384, whole=True, optional=True),
}


def _compute_signs(codes: Tensor, pairs: Tensor) -> Tensor:
    """`(P, N)`: +1 for a pair's second class, -1 for its first, 0 for the others."""
    return (codes == pairs[:, 1:]).double() - (codes == pairs[:, :1]).double()


def _compute_variance(x: Tensor, sample_weights: Tensor | None) -> float:
    """The variance of all elements of `x`, with each row counted by its weight."""
    if sample_weights is None:
        return float(x.var(correction=0))
    fractions = sample_weights / sample_weights.sum()
    row_variances, row_means = (part.double() for part in torch.var_mean(x, 1, correction=0))
    return float(fractions @ (row_variances + (row_means - fractions @ row_means).square()))


def _batch_pairs(pairs: Tensor, row_count: int, problems_per_pair: int) -> Sequence[Tensor]:
    """Groups of pairs whose working memory is some tens of megabytes on a CPU."""
    max_element_count = 1 << 23 if pairs.is_cpu else 1 << 28
    elements_per_pair = problems_per_pair * (min(row_count, GRADIENT_BLOCK) ** 2 + 16 * row_count)
    return list(pairs.split(max(1, max_element_count // elements_per_pair)))


def _solve_folds(
    rows: KernelRows,
    signs: Tensor,
    weights: Tensor,
    held_out: Tensor,
    costs: Sequence[float],
    tolerance: float,
) -> Iterator[Dual]:
    """For each of the ascending `costs`, the `(F * P)` problems with `(F, N)` rows held out."""
    bounds = (~held_out[:, None] * signs.abs() * weights).flatten(0, 1)
    solution = None
    for cost in costs:
        solution = solve_dual(
            rows, signs.repeat(len(held_out), 1), cost * bounds, tolerance, solution
        )
        yield solution


def _gather_out_of_fold(solution: Dual, folds: Tensor) -> Tensor:
    """`(P, N)` decisions, each row's from the problems that held it out."""
    decisions = solution.decision.view(int(folds.max()) + 1, -1, len(folds))
    return decisions.gather(0, folds.expand(1, decisions.shape[1], -1))[0]


def _attach_gradients(
    kernel: Kernel, x: Tensor, signs: Tensor, bounds: Tensor, beta: Tensor, intercept: Tensor
) -> Tensor:
    """One problem's `(N + 1,)` coefficients and intercept, as differentiable functions of `x`.

    Near a solution the same rows stay on the margin, and a linear system keeps them there.
    """
    support = (beta != 0).nonzero()[:, 0]
    free = support[beta[support].abs() < bounds[support]]
    solution = torch.cat([beta, intercept[None]])
    if not len(free):
        # The intercept then lies midway between the nearest rows on either side.
        residual = signs - kernel(x, x[support]) @ beta[support]
        lower = (signs != 0) & ((signs > 0) == (beta == 0))
        return torch.cat(
            [beta, (residual[lower].max() + residual[(signs != 0) & ~lower].min())[None] / 2]
        )
    margin_residual = kernel(x[free], x[support]) @ beta[support] + intercept - signs[free]
    system = torch.nn.functional.pad(kernel(x[free], x[free]), (0, 1, 0, 1), value=1.0)
    system[-1, -1] = 0.0
    correction = -torch.linalg.pinv(system, hermitian=True, rtol=1e-10)[:, :-1] @ margin_residual
    return solution.index_add(0, torch.cat([free, free.new_tensor([len(beta)])]), correction)


@dataclasses.dataclass(eq=False)
class SVMClassifier(Classifier):
    """scikit-learn's `SVC` in torch. Multi-class problems are solved one-versus-one.

    Args:
        C: the cost of a row on the wrong side of the margin.
        kernel: `rbf`, `linear`, `poly` or `chi2`.
        gamma: a number, `scale` (1 / (columns * variance of X)) or `auto` (1 / columns).
        degree, coef0: parameters of the polynomial kernel.
        class_weight: None, `balanced`, or a factor on C for each class.
        probability: also calibrate `predict_proba`, on five folds.
        tol: the largest violation of the optimality conditions.
        rank: use a kernel map of this rank. By default one is used, with a logged warning,
            only when the kernel matrix would not fit in a third of the memory.

    If X requires gradients, they pass through the exact fit as well as the prediction.
    """

    C: float = 1.0
    kernel: str = "rbf"
    gamma: float | str = "scale"
    degree: int = 3
    coef0: float = 0.0
    class_weight: ClassWeight = None
    probability: bool = False
    tol: float = 1e-3
    rank: int | None = None

    def make_kernel(self, x: Tensor, sample_weights: Tensor | None = None) -> Kernel:
        """The kernel, with `gamma` resolved for the rows `x`."""
        validate_options(self.get_params(), _RULES)
        self._check_sign(x)
        if self.gamma in ("scale", "auto"):
            variance = (
                _compute_variance(x.detach(), sample_weights) if self.gamma == "scale" else 1.0
            )
            gamma = 1 / (x.shape[1] * variance) if variance else 1.0
        else:
            Number(0).check("gamma", self.gamma)
            gamma = float(self.gamma)
        return Kernel(self.kernel, gamma, self.degree, self.coef0)

    def _check_sign(self, x: Tensor) -> None:
        if self.kernel == "chi2" and (x < 0).any():
            raise UserError("kernel='chi2' requires non-negative features; X has negative values.")

    def centre_rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centred rows and the centre, which is zero except for `rbf` and `linear`."""
        centre = x.detach().mean(0) * (self.kernel in ("rbf", "linear"))
        return (x - centre).to(
            x.dtype if len(x) <= _MAX_FLOAT64_ROW_COUNT or x.requires_grad else torch.float32
        ), centre

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        matrix, feature_names = convert_to_matrix(X, min_row_count=2), get_feature_names(X)
        self.classes_, codes = encode_labels(y, matrix)
        sample_weights = convert_sample_weights(sample_weight, codes)
        weights = compute_row_weights(self.classes_, codes, self.class_weight, sample_weights)
        kernel, (x, centre) = (
            self.make_kernel(matrix, None if sample_weight is None else sample_weights),
            self.centre_rows(matrix),
        )
        rank = self.rank
        if rank is None and not fits_in_memory(x):
            rank = min(2048, max(256, 8 * 10**8 // len(x)))
            _LOG.warning(
                "%d rows are too many for the exact SVM; using a kernel map of rank %d.",
                len(x),
                rank,
            )
        self.solver_ = "exact" if rank is None else "low_rank"
        pairs = list_class_pairs(len(self.classes_), x.device)
        if rank is None:
            support, solved = self._fit_exact(kernel, x, codes, weights, pairs)
        else:
            support, solved = self._fit_low_rank(kernel, x.detach(), codes, weights, pairs, rank)
        self.module_ = KernelMachine(kernel, len(self.classes_), centre, x[support], *solved)
        self.n_features_in_ = x.shape[1]
        self._store_feature_names(feature_names)
        self.support_, self.support_vectors_ = (
            convert_like(support, X),
            convert_like(matrix[support], X),
        )
        coefficients, intercept, _ = solved
        if self.kernel == "linear":
            intercept = intercept - (x[support] @ centre.to(x.dtype)).double() @ coefficients
        self.dual_coef_, self.intercept_ = (
            convert_like(coefficients.t(), X),
            convert_like(intercept, X),
        )
        return self

    def _fit_exact(
        self, kernel: Kernel, x: Tensor, codes: Tensor, weights: Tensor, pairs: Tensor
    ) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        """The support's row numbers, and the machine's coefficients, intercepts and sigmoids."""
        rows = KernelRows(kernel, x.detach())
        is_tiny = len(x) <= _MAX_TINY_ROW_COUNT and x.dtype == torch.float64
        tolerance = min(self.tol, _TINY_PROBLEM_TOLERANCE) if is_tiny else self.tol
        solutions, sigmoids, objectives = [], [], []
        for pair_batch in _batch_pairs(pairs, len(x), 5 if self.probability else 1):
            signs = _compute_signs(codes, pair_batch)
            bounds = self.C * signs.abs() * weights
            dual = solve_dual(rows, signs, bounds, tolerance)
            objectives.append(dual.objective)
            if x.requires_grad:
                problems = zip(signs, bounds, dual.coefficients, dual.intercept, strict=True)
                solutions += [
                    _attach_gradients(kernel, x.double(), *problem)[None] for problem in problems
                ]
            else:
                solutions.append(torch.cat([dual.coefficients, dual.intercept[:, None]], 1))
            if self.probability:
                folds = assign_stratified_folds(codes, min(5, len(x)))
                held_out = folds == folds.unique()[:, None]
                [fold_solution] = _solve_folds(rows, signs, weights, held_out, [self.C], self.tol)
                # A one-row class is absent from its fold's training rows, so use the full fit's
                # decision.
                is_singleton = torch.bincount(codes)[codes] == 1
                sigmoids.append(
                    fit_sigmoids(
                        torch.where(
                            is_singleton, dual.decision, _gather_out_of_fold(fold_solution, folds)
                        ),
                        signs,
                    )
                )
        self.dual_objective_ = convert_to_numpy(torch.cat(objectives))
        solution = torch.cat(solutions)
        support = (solution[:, :-1] != 0).any(0).nonzero()[:, 0]
        return support, (
            solution[:, support].t(),
            solution[:, -1],
            _concatenate_sigmoids(sigmoids, solution),
        )

    def _fit_low_rank(
        self, kernel: Kernel, x: Tensor, codes: Tensor, weights: Tensor, pairs: Tensor, rank: int
    ) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        landmarks = (assign_stratified_folds(codes, -(-len(x) // rank)) == 0).nonzero()[:, 0]
        whitening_matrix = low_rank.compute_whitening_matrix(
            kernel(x[landmarks].double(), x[landmarks].double())
        ).to(x.dtype)
        features = low_rank.compute_kernel_features(kernel, x, x[landmarks], whitening_matrix)
        held_out = assign_stratified_folds(codes, 5) == 0
        solutions, sigmoids = [], []
        for pair in pairs:
            signs = _compute_signs(codes, pair[None])[0]
            rows = signs.nonzero()[:, 0] if len(pairs) > 1 else slice(None)
            pair_features, signs, cost, is_held_out = (
                features[rows],
                signs[rows],
                self.C * weights[rows],
                held_out[rows],
            )
            solutions.append(low_rank.fit_hinge(pair_features, signs, cost))
            if self.probability:
                decision = pair_features @ low_rank.fit_hinge(
                    pair_features, signs, cost * ~is_held_out
                ).to(pair_features.dtype)
                sigmoids.append(fit_sigmoids(decision.double()[None], (signs * is_held_out)[None]))
        solution = torch.stack(solutions)
        return landmarks, (
            whitening_matrix.double() @ solution[:, :-1].t(),
            solution[:, -1],
            _concatenate_sigmoids(sigmoids, solution),
        )

    def _validate_features(self, x: Any) -> Tensor:
        features = super()._validate_features(x)
        self._check_sign(features)
        return features

    def _predict_codes(self, x: Tensor) -> Tensor:
        return self.module_.classify(x)

    def decision_function(self, X: Any) -> Any:
        """`(N,)` for two classes, positive for the second; else `(N, K)` as `SVC` gives them."""
        features = self._validate_features(X)
        decision, pairs = self.module_(features), self.module_.pairs
        if len(pairs) == 1:
            return convert_like(decision[:, 0], X)
        votes = count_votes(decision, pairs, len(self.classes_))
        margin = (
            torch.zeros_like(votes)
            .index_add(1, pairs[:, 1], decision)
            .index_add(1, pairs[:, 0], -decision)
        )
        return convert_like(votes + margin / (3 * (margin.abs() + 1)), X)

    @property
    def predict_proba(self) -> Any:
        """A function from X to `(N, K)` calibrated probabilities."""
        if not self.probability:
            # scikit-learn tests for the attribute to learn whether there are probabilities.
            raise AttributeError("predict_proba needs probability=True.")

        def predict_proba(X: Any) -> Any:
            features = self._validate_features(X)
            return convert_like(self.module_.probabilities(features), X)

        return predict_proba


def _concatenate_sigmoids(fitted: list[Tensor], solution: Tensor) -> Tensor:
    return torch.cat(fitted) if fitted else solution.new_tensor([1.0, 0.0]).repeat(len(solution), 1)


def fits_in_memory(x: Tensor) -> bool:
    """Whether the whole kernel matrix of these rows would fit in a third of their device."""
    total = get_memory_limit_bytes() if x.is_cpu else torch.cuda.mem_get_info(x.device)[1]
    return len(x) ** 2 * x.element_size() <= total / 3


def cross_validate_svm(
    model: SVMClassifier,
    X: Any,
    y: Any,
    Cs: Sequence[float],
    gammas: Sequence[float | str],
    cv: Any = 5,
) -> Any:
    """Return the `(len(gammas), len(Cs), folds)` accuracies of `model` on a parameter grid.

    The folds and the values of C share one kernel matrix for each gamma, and each C is warm-started
    from the next smaller one. `gamma="scale"` and class weights are computed from all rows.

    Args:
        model: supplies every parameter except `C` and `gamma`.
        X, y: the rows and their labels.
        Cs, gammas: the values to evaluate.
        cv: a number of stratified folds, each row's fold, or a list of (train, test) splits.
    """
    matrix = convert_to_matrix(X, min_row_count=2)
    classes, codes = encode_labels(y, matrix)
    folds, x = resolve_folds(cv, codes), model.centre_rows(matrix.detach())[0]
    if model.rank is not None or not fits_in_memory(x):
        raise UserError(
            "cross_validate_svm requires the exact solver: rank=None and a kernel matrix that "
            "fits in memory. Search on a sample of the rows."
        )
    weights, held_out = (
        compute_row_weights(
            classes, codes, model.class_weight, convert_sample_weights(None, codes)
        ),
        folds == folds.unique()[:, None],
    )
    sorted_costs = sorted(set(Cs))
    for cost in sorted_costs:
        _RULES["C"].check("C", cost)
    scores = []
    for gamma in gammas:
        rows = KernelRows(dataclasses.replace(model, gamma=gamma).make_kernel(matrix), x)
        votes = weights.new_zeros(len(sorted_costs), len(x), len(classes))
        for pair_batch in _batch_pairs(
            list_class_pairs(len(classes), x.device), len(x), len(held_out)
        ):
            for cost_votes, dual in zip(
                votes,
                _solve_folds(
                    rows,
                    _compute_signs(codes, pair_batch),
                    weights,
                    held_out,
                    sorted_costs,
                    model.tol,
                ),
                strict=True,
            ):
                cost_votes += count_votes(
                    _gather_out_of_fold(dual, folds).t(), pair_batch, len(classes)
                )
        is_correct = (votes.argmax(2) == codes).double()[[sorted_costs.index(cost) for cost in Cs]]
        scores.append(is_correct @ held_out.double().t() / held_out.sum(1))
    return convert_like(torch.stack(scores), X)
