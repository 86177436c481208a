"""Lightning modules that fit each head and convert it to plain inference layers."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import lightning
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from skyvigil.engine.training import SteppedModule, create_step_generator
from skyvigil.heads import LowRankSVM, PLSDAClassifier, SVMClassifier
from skyvigil.heads.low_rank import compute_whitening_matrix
from skyvigil.heads.trees import convert_boosting, convert_forest
from skyvigil.health.model.assessment import Dense, Landmarks, LogShares, Margins


@dataclass
class TrainingSet:
    """The training set of a head."""

    x: Tensor  # (N, F) scaled features
    y: Tensor  # (N,) classes, all of which occur; or remaining life
    folds: Tensor  # (N,) for a head's own validation
    seed: int
    is_series: bool  # neighbouring rows are correlated

    @property
    def class_count(self) -> int:
        return int(self.y.max()) + 1

    def to_numpy(self) -> tuple[Any, Any]:
        """Return `x` in column-major order, as scikit-learn's trees access it, and `y`."""
        return self.x.t().contiguous().cpu().numpy().T, self.y.cpu().numpy()

    @property
    def class_weights(self) -> Tensor:
        """`(K,)` weights proportional to 1 / sqrt(class size), with a mean of 1 over the rows."""
        sizes = torch.bincount(self.y).float()
        return sizes.rsqrt() * sizes.sum() / sizes.sqrt().sum()


class Learner(lightning.LightningModule):
    """A head that is fitted in one step, with no optimiser."""

    def __init__(self, rows: TrainingSet, **options: Any) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.rows, self.options = rows, options
        self.notes: list[str] = []

    def fit_head(self) -> list[nn.Module]:
        raise NotImplementedError

    def train_dataloader(self) -> Iterable[Any]:
        return [0]

    def configure_optimizers(self) -> Any:
        return None

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        with torch.no_grad():
            self.fitted = self.fit_head()
        return None

    def build_layers(self) -> list[nn.Module]:
        return self.fitted


class PLSDA(Learner):
    def fit_pls_classifier(self) -> PLSDAClassifier:
        rows = self.rows
        weights = dict(enumerate(rows.class_weights.tolist()))
        components = self.options["n_components"] or "cv"
        has_folds = len(rows.folds.unique()) > 1
        max_components = max(20, 2 * rows.class_count)
        model = PLSDAClassifier(
            components, False, max_components, rows.folds if has_folds else 3, 1e-4, 30
        )
        return model.set_params(class_weight=weights).fit(rows.x, rows.y)

    def fit_head(self) -> list[nn.Module]:
        return [self.fit_pls_classifier().module_, LogShares(floor=1e-4, from_logits=True)]


class SVM(Learner):
    def fit_svm(self, x: Tensor) -> list[nn.Module]:
        rows, options = self.rows, self.options
        weights = dict(enumerate(rows.class_weights.tolist()))
        gamma = options["gamma"] / x.shape[1]
        model = SVMClassifier(options["C"], options["kernel"], gamma, 3, 1.0, weights, tol=1e-2)
        machine = model.fit(x, rows.y).module_
        if model.solver_ == "low_rank":
            self.notes.append(
                f"{len(x):,} rows are too many for the exact SVM, so it used a kernel map of "
                f"rank {len(machine.vectors)}."
            )
        return [machine, Margins(pairs=machine.pairs, classes=rows.class_count)]

    def fit_head(self) -> list[nn.Module]:
        return self.fit_svm(self.rows.x)


def build_pls_score_layer(model: PLSDAClassifier) -> Dense:
    """Build the linear layer from `model`'s inputs to its PLS scores, scaled to unit variance."""
    latent = model.latent_
    weight = latent.rotations / latent.scale[:, None] / latent.score_variance.sqrt()
    return Dense(weight=weight, bias=-latent.mean @ weight, activated=False)


class PLSSVM(PLSDA, SVM):
    def fit_head(self) -> list[nn.Module]:
        scores = build_pls_score_layer(self.fit_pls_classifier())
        if not scores.bias.numel():
            return self.fit_svm(self.rows.x)
        return [scores, *self.fit_svm(scores(self.rows.x))]


class Forest(Learner):
    def fit_head(self) -> list[nn.Module]:
        from sklearn.ensemble import ExtraTreesClassifier

        x, trees = self.rows.x, self.options["trees"]
        forest = ExtraTreesClassifier(
            # More rows lower each tree's variance and raise its cost, so fewer trees are used.
            max(trees // 3, min(trees, trees * 4000 // len(x))),
            criterion="entropy" if self.rows.class_count == 2 else "gini",
            max_features=math.ceil(
                min(1, self.options["breadth"] / x.shape[1] ** 0.5) * x.shape[1]
            ),
            min_samples_leaf=1 + len(x) // 100_000,
            bootstrap=self.rows.is_series,
            max_samples=min(len(x), max(3000, len(x) // 4)) if self.rows.is_series else None,
            n_jobs=torch.get_num_threads(),
            random_state=self.rows.seed,
        )
        forest.fit(*self.rows.to_numpy())
        return [
            convert_forest(forest),
            LogShares(floor=0.01 / self.rows.class_count, from_logits=False),
        ]


class Boosting(Learner):
    def fit_head(self) -> list[nn.Module]:
        from sklearn.ensemble import HistGradientBoostingClassifier

        x, options = self.rows.x, self.options
        stages = max(options["trees"] // 4, 2 * options["trees"] // self.rows.class_count)
        boosting = HistGradientBoostingClassifier(
            max_iter=stages,
            learning_rate=min(0.25, 16 / stages),
            max_leaf_nodes=options["leaves"],
            min_samples_leaf=max(2, min(20, len(x) // 200)),
            l2_regularization=1.0,
            max_features=0.3,
            max_bins=255 if x.shape[1] < 100 else 63,
            early_stopping=False,
            random_state=self.rows.seed,
        )
        boosting.fit(*self.rows.to_numpy())
        return [convert_boosting(boosting), LogShares(floor=1e-5, from_logits=True)]


class Network(SteppedModule):
    """An ensemble of MLPs, trained in parallel with batched matrix products."""

    def __init__(self, rows: TrainingSet, members: int, outputs: int, /, **options: Any) -> None:
        size = min(256, len(rows.x))
        super().__init__(int(min(max(options["epochs"] * len(rows.x) / size, 300), 3000)))
        self.rows, self.options, self.size = rows, options, size
        self.notes: list[str] = []
        sizes = [rows.x.shape[1], options["width"], options["width"] // 2, outputs]
        self.matrices = nn.ParameterList(
            torch.randn(members, inputs, size) / (3 * inputs) ** 0.5
            for inputs, size in itertools.pairwise(sizes)
        )
        self.biases = nn.ParameterList(torch.zeros(members, 1, size) for size in sizes[1:])

    def on_train_start(self) -> None:
        self.rows = apply_to_collection(self.rows, Tensor, Tensor.to, self.device)

    def batches(self, steps: range, rank: int, ranks: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield random rows, with Gaussian noise as regularisation, and their targets."""
        for step in steps:
            x, device = self.rows.x, self.rows.x.device
            generator = create_step_generator(self.rows.seed, step, rank, device)
            indices = torch.randint(len(x), [self.size], generator=generator, device=device)
            noise = torch.randn(self.size, x.shape[1], generator=generator, device=device)
            yield x[indices].add_(noise, alpha=self.options["noise"]), self.rows.y[indices]

    def encode(self, x: Tensor) -> Tensor:
        """Map `(B, F)` inputs to `(members, B, outputs)`."""
        x = x.expand(len(self.biases[0]), -1, -1)
        for depth, (matrix, bias) in enumerate(zip(self.matrices, self.biases, strict=True)):
            x = torch.baddbmm(bias, nn.functional.silu(x) if depth else x, matrix)
        return x

    def configure_optimizers(self) -> Any:
        rate = self.options["learning_rate"]
        optimiser = torch.optim.AdamW(self.parameters(), rate, weight_decay=0.1, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, self.steps, pct_start=0.1)
        return [optimiser], [{"scheduler": schedule, "interval": "step"}]

    def build_layers(self) -> list[nn.Module]:
        """Merge the members into one network whose output concatenates theirs."""
        first, *others = self.matrices
        matrices = [
            torch.cat(list(first), 1),
            *(torch.block_diag(*layer_matrices) for layer_matrices in others),
        ]
        return [
            _build_dense_layer(matrix, bias.flatten(), matrix is not matrices[-1])
            for matrix, bias in zip(matrices, self.biases, strict=True)
        ]


def _build_dense_layer(weight: Tensor, bias: Tensor, activated: bool) -> Dense:
    return Dense(weight=weight.detach().contiguous(), bias=bias.detach(), activated=activated)


class DeepSVM(Network):
    """An encoder and a kernel SVM, trained together on the hinge loss."""

    weights: Tensor

    def __init__(self, rows: TrainingSet, **options: Any) -> None:
        size = max(16, rows.class_count)
        super().__init__(rows, 1, size, **options)
        self.head = LowRankSVM(
            0.5 * torch.randn(max(32, 3 * size), size), rows.class_count, 1 / size
        )
        self.register_buffer("weights", rows.class_weights)

    def loss(self, batch: tuple[Tensor, Tensor], step: int) -> Tensor:
        scores = self.encode(batch[0])[0].float()
        # The kernel factorisation needs full precision.
        with torch.autocast(self.device.type, enabled=False):
            scores = self.head(scores)
            # The loss is a mean over the classes, which would leave many classes under-fitted.
            return self.head.loss(scores, batch[1], 1e-4 / scores.shape[1], self.weights)

    def build_layers(self) -> list[nn.Module]:
        head, points = self.head, self.head.landmarks.detach()
        whiten = compute_whitening_matrix(head.kernel(points.double(), points.double())).float()
        return [
            *super().build_layers(),
            Landmarks(kernel=head.kernel, points=points),
            _build_dense_layer(whiten @ head.linear.weight.t(), head.linear.bias, False),
        ]


class LifeNetwork(Network):
    """Regresses the remaining life as a fraction of `max_life`."""

    def __init__(self, rows: TrainingSet, **options: Any) -> None:
        super().__init__(rows, options["members"], 1, **options)

    def loss(self, batch: tuple[Tensor, Tensor], step: int) -> Tensor:
        return (self.encode(batch[0])[:, :, 0] - (3 * batch[1] - 2)).square().mean()

    def build_layers(self) -> list[nn.Module]:
        mean = torch.full_like(self.biases[-1][:, 0], 1 / self.options["members"])
        return [
            *super().build_layers(),
            _build_dense_layer(mean / 3, mean.new_tensor([2 / 3]), False),
        ]


class LifeForest(Learner):
    def fit_head(self) -> list[nn.Module]:
        from sklearn.ensemble import ExtraTreesRegressor

        forest = ExtraTreesRegressor(
            self.options["trees"],
            min_samples_leaf=1 + len(self.rows.x) // 1000,
            max_features=0.4,
            n_jobs=torch.get_num_threads(),
            random_state=self.rows.seed,
        )
        return [convert_forest(forest.fit(*self.rows.to_numpy()))]
