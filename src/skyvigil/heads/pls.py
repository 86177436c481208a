"""PLS regression and PLS discriminant analysis (PLS-DA)."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor, nn

from skyvigil.engine.settings import Number
from skyvigil.heads.estimator import Classifier, Estimator
from skyvigil.heads.feature_names import get_feature_names
from skyvigil.heads.folds import resolve_folds
from skyvigil.heads.latent import LatentModel, Monitoring, fit_latent
from skyvigil.heads.validation import (
    ClassWeight,
    compute_row_weights,
    convert_like,
    convert_sample_weights,
    convert_to_matrix,
    convert_to_tensor,
    encode_labels,
)
from skyvigil.io.errors import UserError


class Discriminant(nn.Module):
    """Linear discriminant analysis of PLS scores: `(N, D)` rows to `(N, K)` log odds.

    Taking the largest predicted indicator instead would hide a class that lies between two others.
    """

    slopes: Tensor  # (A, K)
    offsets: Tensor  # (K,)

    def __init__(self, latent: LatentModel, slopes: Tensor, offsets: Tensor) -> None:
        super().__init__()
        self.latent = latent
        self.register_buffer("slopes", slopes)
        self.register_buffer("offsets", offsets)

    def forward(self, x: Tensor) -> Tensor:
        return self.latent.scores(x) @ self.slopes + self.offsets


def _fit_discriminant(scores: Tensor, indicators: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Slopes and offsets of the classes' log odds; priors are their fractions of the weight."""
    fractions = (weights / weights.sum()).to(scores.dtype)[:, None]
    priors = (indicators * fractions).sum(0)
    means = (indicators * fractions).t() @ scores / priors.clamp_min(1e-30)[:, None]
    within = scores - indicators @ means
    covariance = (within * fractions).t() @ within + 1e-4 * torch.diag(
        (scores.square() * fractions).sum(0)
    )
    slopes = torch.linalg.solve(covariance, means.t())
    return slopes, priors.clamp_min(1e-30).log() - (means.t() * slopes).sum(0) / 2


@dataclasses.dataclass(eq=False)
class _PLS(Estimator):
    n_components: int | str = 2
    scale: bool = True
    max_components: int = 20
    cv: Any = 5
    tol: float = 1e-6
    max_iter: int = 500

    def _compute_losses(
        self, latent: LatentModel, train: tuple[Tensor, Tensor, Tensor], x: Tensor, y: Tensor
    ) -> Tensor:
        """`(N, A)` loss of held-out rows with the first 1, 2, ... A components."""
        raise NotImplementedError

    def _fit_latent(
        self, x: Tensor, y: Tensor, weights: Tensor, strata: Tensor, sample_count: float
    ) -> LatentModel:
        components = self.n_components
        if components == "cv":
            with torch.no_grad():
                components = self._select_component_count(
                    x, y, weights, resolve_folds(self.cv, strata)
                )
        Number(1, whole=True).check("n_components", components)
        latent, step_counts = fit_latent(
            x, y, int(components), weights, self.scale, self.tol, self.max_iter, sample_count
        )
        self.latent_, self.n_features_in_ = latent, x.shape[1]
        self.n_iter_ = max(step_counts, default=0)
        self.n_components_ = latent.rotations.shape[1]
        return latent

    def _select_component_count(self, x: Tensor, y: Tensor, weights: Tensor, folds: Tensor) -> int:
        """The fewest components whose held-out loss is within 1% of the least."""
        total = weights.new_zeros(self.max_components)
        for fold in folds.unique():
            is_held_out = folds == fold
            train = x[~is_held_out], y[~is_held_out], weights[~is_held_out]
            latent, _ = fit_latent(
                train[0],
                train[1],
                self.max_components,
                train[2],
                self.scale,
                self.tol,
                self.max_iter,
            )
            if component_count := latent.rotations.shape[1]:
                losses = (
                    weights[is_held_out]
                    @ self._compute_losses(latent, train, x[is_held_out], y[is_held_out]).double()
                )
                total += losses[
                    torch.arange(len(total), device=x.device).clamp_max(component_count - 1)
                ]
        return int((total <= 1.01 * total.min()).byte().argmax()) + 1

    def _store_fitted_attributes(self, reference: Any, x: Tensor) -> None:
        latent = self.latent_
        self.x_weights_, self.x_loadings_ = (
            convert_like(latent.weights, reference),
            convert_like(latent.loadings, reference),
        )
        self.x_rotations_, self.y_loadings_ = (
            convert_like(latent.rotations, reference),
            convert_like(latent.y_loadings, reference),
        )
        self.vip_ = convert_like(latent.compute_vip(), reference)
        with torch.no_grad():
            self.t2_limit_, self.spe_limit_ = latent.compute_limits(x).tolist()

    def fit(self, X: Any, y: Any) -> Self:
        raise NotImplementedError

    def fit_transform(self, X: Any, y: Any, **fit_options: Any) -> Any:
        """Fit to `X` and `y`, and return the `(N, A)` scores of `X`."""
        return self.fit(X, y, **fit_options).transform(X)

    def transform(self, X: Any) -> Any:
        """The `(N, A)` scores."""
        x = self._validate_features(X)
        return convert_like(self.latent_.scores(x), X)

    def monitor(self, X: Any) -> Monitoring:
        """T^2, SPE and channel contributions. `t2_limit_` and `spe_limit_` are at 99%."""
        x = self._validate_features(X)
        return Monitoring(*(convert_like(values, X) for values in self.latent_.monitor(x)))


@dataclasses.dataclass(eq=False)
class PLSRegressor(_PLS):
    """scikit-learn's `PLSRegression` in torch. Gradients pass through the fit.

    Args:
        n_components: a count, limited to the rank of X; or `cv`.
        scale: bring each column of X and y to unit variance.
        max_components, cv: for `cv`, the largest count, and a fold count or each row's fold.
        tol, max_iter: the NIPALS tolerance and iteration limit, used when y has several columns.
    """

    def fit(self, X: Any, y: Any) -> Self:
        x, feature_names = convert_to_matrix(X, min_row_count=2), get_feature_names(X)
        responses = convert_to_tensor(y, "y").to(x)
        if responses.dim() not in (1, 2) or len(responses) != len(x):
            raise UserError(f"y must hold a value or a row for each of the {len(x)} rows of X.")
        self.one_response_ = responses.dim() == 1
        ones = torch.ones(len(x), dtype=torch.float64, device=x.device)
        self.module_ = latent = self._fit_latent(
            x, responses.reshape(len(x), -1), ones, ones.long(), len(x)
        )
        self.coef_ = convert_like(
            latent.y_loadings @ latent.rotations.t() * latent.y_scale[:, None] / latent.scale, X
        )
        self._store_fitted_attributes(X, x)
        self._store_feature_names(feature_names)
        return self

    def _compute_losses(
        self, latent: LatentModel, train: tuple[Tensor, Tensor, Tensor], x: Tensor, y: Tensor
    ) -> Tensor:
        predicted = (latent.scores(x)[:, None] * latent.y_loadings).cumsum(2)
        return (predicted - ((y - latent.y_mean) / latent.y_scale)[:, :, None]).square().sum(1)

    def predict(self, X: Any) -> Any:
        x = self._validate_features(X)
        return convert_like(self.module_(x)[:, 0] if self.one_response_ else self.module_(x), X)

    def score(self, X: Any, y: Any) -> float:
        """The coefficient of determination, averaged over the responses."""
        x = self._validate_features(X)
        truth = convert_to_tensor(y, "y").to(x).reshape(len(x), -1)
        unexplained_fraction = (truth - self.module_(x)).square().mean(0) / truth.var(
            0, correction=0
        )
        return 1 - float(unexplained_fraction.detach().nan_to_num(0.0, 1.0).mean())


@dataclasses.dataclass(eq=False)
class PLSDAClassifier(_PLS, Classifier):
    """PLS on class indicators, then linear discriminant analysis of the scores.

    It takes the arguments of `PLSRegressor`, and chooses its components by `cv` by default.

    Args:
        class_weight: `balanced` gives every class the same influence on the components and the same
            prior, however rare it is. None weighs rows equally; a dict weighs each class.
    """

    n_components: int | str = "cv"
    class_weight: ClassWeight = "balanced"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        x, feature_names = convert_to_matrix(X, min_row_count=2), get_feature_names(X)
        self.classes_, codes = encode_labels(y, x)
        sample_weights = convert_sample_weights(sample_weight, codes)
        weights = compute_row_weights(self.classes_, codes, self.class_weight, sample_weights)
        # Integer weights count repeated rows; weights normalised to a small total do not.
        sample_count = float(sample_weights.sum().clamp_min(sample_weights.count_nonzero()))
        indicators = nn.functional.one_hot(codes).to(x.dtype)
        latent = self._fit_latent(x, indicators, weights, codes, sample_count)
        self.module_ = Discriminant(
            latent, *_fit_discriminant(latent.scores(x), indicators, weights)
        )
        self._store_fitted_attributes(X, x)
        self._store_feature_names(feature_names)
        return self

    def _compute_losses(
        self, latent: LatentModel, train: tuple[Tensor, Tensor, Tensor], x: Tensor, y: Tensor
    ) -> Tensor:
        train_scores, held_out_scores = latent.scores(train[0]), latent.scores(x)
        losses = []
        for count in range(1, train_scores.shape[1] + 1):
            slopes, offsets = _fit_discriminant(train_scores[:, :count], train[1], train[2])
            # The Brier score is bounded, which limits the influence of an outlier.
            losses.append(
                ((held_out_scores[:, :count] @ slopes + offsets).softmax(1) - y).square().sum(1)
            )
        return torch.stack(losses, 1)

    def _predict_codes(self, x: Tensor) -> Tensor:
        return self.module_.forward(x).argmax(1)

    def predict_proba(self, X: Any) -> Any:
        """`(N, K)` probabilities, under the priors that `class_weight` sets."""
        x = self._validate_features(X)
        return convert_like(self.module_(x).softmax(1), X)
