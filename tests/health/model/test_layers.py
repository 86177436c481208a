import numpy as np
import polars as pl
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics as reference
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier

from skyvigil.heads.trees import convert_boosting, convert_forest
from skyvigil.health import metrics
from skyvigil.health.model.baseline import fit_baselines
from skyvigil.health.model.windows import break_at_gaps, compute_order_and_age, compute_window_sums
from skyvigil.health.training import verdicts
from skyvigil.health.training.folds import build_folds, subsample_classes


@pytest.mark.parametrize("classes", [2, 4])
def test_trees_as_tensors_match_scikit_learn(classes):
    rng = np.random.default_rng(classes)
    x = rng.normal(size=(900, 5)).astype(np.float32).round(2)
    y = (x[:, :3].sum(1) + rng.normal(size=900)).astype(int) % classes
    forest = ExtraTreesClassifier(20, min_samples_leaf=2, random_state=0).fit(x[:600], y[:600])
    boosting = HistGradientBoostingClassifier(max_iter=8).fit(x[:600], y[:600])
    rows = torch.from_numpy(x)
    np.testing.assert_allclose(convert_forest(forest)(rows), forest.predict_proba(x), atol=1e-5)
    probabilities = convert_boosting(boosting)(rows).softmax(1)
    np.testing.assert_allclose(probabilities, boosting.predict_proba(x), atol=1e-5)


def test_windows_match_rolling_sums_within_groups():
    rng = np.random.default_rng(0)
    table = pl.DataFrame(
        {"x": rng.normal(size=300), "g": rng.integers(4, size=300), "t": rng.random(300)}
    )
    x, group, time = (column.to_torch() for column in table)
    order, age = compute_order_and_age(x[:, None], group, time)
    for width, sums in zip(
        [1, 4, 128], compute_window_sums(x[order, None], age, [1, 4, 128]), strict=True
    ):
        rolling = pl.col("x").rolling_sum(width, min_samples=1).over("g")
        np.testing.assert_allclose(sums, table.sort("g", "t").select(rolling), atol=1e-9)


def test_long_gap_resets_windows():
    time = torch.tensor([0.0, 1, 2, 4, 5, 1000, 1001])
    assert break_at_gaps(torch.arange(7), time).tolist() == [0, 1, 2, 3, 4, 0, 1]


def test_t2_and_spe_match_pca_and_gaps_are_imputed():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 2)) @ rng.normal(size=(2, 8)) + 0.05 * rng.normal(size=(2000, 8))
    columns = torch.from_numpy(x).float()
    baseline, _ = fit_baselines(
        columns, torch.arange(2000) % 3, 3, torch.zeros(8, dtype=torch.bool)
    )
    z = (x - x.mean(0)) / x.std(0)
    pca = PCA(2).fit(z)
    scores = pca.transform(z)
    t2, spe = baseline(baseline.standardise(columns))[1].t()
    np.testing.assert_allclose(
        t2, (scores**2 / pca.explained_variance_).sum(1), rtol=0.01, atol=1e-3
    )
    np.testing.assert_allclose(spe, ((z - pca.inverse_transform(scores)) ** 2).sum(1), atol=1e-3)
    with_gaps = columns.masked_fill(torch.from_numpy(rng.random(x.shape) < 0.1), torch.nan)
    assert (baseline.standardise(with_gaps) - torch.from_numpy(z))[with_gaps.isnan()].std() < 0.2


def test_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    truth, label, verdict = rng.integers(3, size=(3, 500))
    p_fault, weights = (rng.random(500) + 0.3 * (truth > 0)).round(1), rng.integers(1, 4, 500)
    scored = metrics.ScoredPredictions(
        *map(torch.from_numpy, (truth, label, p_fault, verdict, weights))
    )
    actual, weight_options = (
        metrics.score_diagnosis(scored, ["a", "b", "c"]),
        {"sample_weight": weights},
    )
    assert (
        actual["confusion"] == reference.confusion_matrix(truth, label, **weight_options).tolist()
    )
    assert actual["f1"] == pytest.approx(
        reference.f1_score(truth > 0, label > 0, **weight_options), abs=1e-4
    )
    area = reference.average_precision_score(truth > 0, p_fault, **weight_options)
    assert actual["average_precision"] == pytest.approx(area, abs=1e-4)
    separation = verdicts.compute_roc_auc(scored.p_fault[truth > 0], scored.p_fault[truth == 0])
    assert separation == pytest.approx(reference.roc_auc_score(truth > 0, p_fault))
    bound = binomtest(2, 113, alternative="less").proportion_ci().high
    assert verdicts.compute_miss_rate_bound(2, 113) == pytest.approx(bound)


def test_folds_hold_out_whole_groups_or_else_blocks_with_a_margin():
    group = torch.arange(12).repeat_interleave(100)
    codes = torch.where(group == 11, 2, group % 2)
    folds = build_folds(codes, group, True, 4, 8, 0)
    assert folds.method == "blocks of time and group"
    assert all(len(folds.fold[group == item].unique()) == 1 for item in range(11))
    for fold in range(4):
        held_out, is_training = (
            (side & (codes == 2)).nonzero() for side in (folds.fold == fold, folds.training[fold])
        )
        assert (held_out - is_training.t()).abs().min() > 8
        assert not (folds.training[fold] & (folds.fold == fold)).any()


def test_subsampling_keeps_all_rows_of_rare_classes():
    codes = torch.tensor([0] * 900 + [1] * 20 + [-1] * 5)
    rows, weights = subsample_classes(codes, 120, 0)
    assert torch.bincount(codes[rows]).tolist() == [100, 20]
    assert torch.bincount(codes[rows], weights).tolist() == pytest.approx([900, 20])
