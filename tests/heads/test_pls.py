import io

import numpy as np
import pytest
import torch
from sklearn.cross_decomposition import PLSRegression
from sklearn.datasets import load_wine, make_classification
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import recall_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skyvigil.heads import PLSDAClassifier, PLSRegressor


def make_data(row_count=200, columns=30, responses=3, seed=0):
    """Four hidden factors drive both the channels and the responses."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(row_count, 4)) * [3, 2, 1.5, 1]
    x = factors @ rng.normal(size=(4, columns)) + 0.3 * rng.normal(size=(row_count, columns))
    y = factors @ rng.normal(size=(4, responses)) + 0.1 * rng.normal(size=(row_count, responses))
    return x * rng.uniform(0.1, 100, columns) + 50, y.squeeze() + 5


@pytest.mark.parametrize("shape", [(200, 30, 1), (200, 30, 3), (15, 200, 2), (20000, 40, 1)])
@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("components", [1, 6])
def test_regressor_matches_scikit_learn(shape, scale, components):
    x, y = make_data(*shape)
    model_under_test, reference_model = (
        estimator_class(components, scale=scale).fit(x, y)
        for estimator_class in (PLSRegressor, PLSRegression)
    )
    np.testing.assert_allclose(model_under_test.predict(x), reference_model.predict(x), atol=1e-6)
    np.testing.assert_allclose(
        model_under_test.transform(x), reference_model.transform(x), atol=1e-5
    )
    for name in ("x_weights_", "x_loadings_", "y_loadings_", "coef_"):
        np.testing.assert_allclose(
            getattr(model_under_test, name), getattr(reference_model, name), atol=1e-6
        )
    assert model_under_test.score(x, y) == pytest.approx(reference_model.score(x, y))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_regressor_handles_constant_columns_duplicate_rows_and_large_mean(dtype):
    x, y = make_data()
    x, y = np.tile(np.c_[x + 1e4, np.full(200, 0.5)], (2, 1)).astype(dtype), np.tile(y, (2, 1))
    expected = PLSRegression(4).fit(x.astype(float), y).predict(x.astype(float))
    np.testing.assert_allclose(PLSRegressor(4).fit(x, y).predict(x), expected, atol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_more_components_than_rank_give_least_squares(dtype):
    x, y = make_data(columns=3)
    model = PLSRegressor(20).fit(np.tile(x, 4).astype(dtype), y)
    design = np.c_[x, np.ones(len(x))]
    assert model.n_components_ == 3
    np.testing.assert_allclose(
        model.predict(np.tile(x, 4)), design @ np.linalg.lstsq(design, y)[0], atol=1e-3
    )


def test_a_constant_response_is_predicted():
    x, _ = make_data()
    np.testing.assert_allclose(PLSRegressor("cv").fit(x, np.full(len(x), 0.1)).predict(x), 0.1)


def test_cross_validation_finds_the_hidden_factors():
    assert 4 <= PLSRegressor("cv").fit(*make_data()).n_components_ <= 6


def test_limits_hold_on_new_rows_and_contributions_name_the_channel():
    x, y = make_data(8000)
    model = PLSRegressor(4).fit(x[:4000], y[:4000])
    normal = model.monitor(x[4000:])
    assert (normal.t2 > model.t2_limit_).mean() == pytest.approx(0.01, abs=0.006)
    assert (normal.spe > model.spe_limit_).mean() == pytest.approx(0.01, abs=0.012)
    scores = model.transform(x[:4000])
    np.testing.assert_allclose(
        model.monitor(x[:4000]).t2, (scores**2 / scores.var(0, ddof=1)).sum(1)
    )
    x[:, 7] += 3 * x[:, 7].std()
    faulty = model.monitor(x)
    assert (faulty.spe > model.spe_limit_).all() and (faulty.spe_contributions.argmax(1) == 7).all()


def test_vip_selects_informative_channels():
    x = np.random.default_rng(0).normal(size=(500, 10))
    vip = PLSRegressor().fit(x, x[:, 2] - x[:, 5]).vip_
    assert np.flatnonzero(vip > 1).tolist() == [2, 5] and (vip**2).mean() == pytest.approx(1)


@pytest.mark.parametrize("responses", [1, 3])
def test_gradients_pass_through_the_regression(responses):
    inputs = [torch.tensor(a, requires_grad=True) for a in make_data(12, 5, responses)]
    assert torch.autograd.gradcheck(lambda x, y: PLSRegressor(3).fit(x, y).predict(x), inputs)


@pytest.mark.parametrize("classes", [2, 3])
def test_gradients_pass_through_the_classifier(classes):
    x, y = torch.tensor(make_data(12, 5)[0], requires_grad=True), torch.arange(12) % classes
    assert torch.autograd.gradcheck(lambda x: PLSDAClassifier(2).fit(x, y).predict_proba(x), x)


def test_with_all_components_the_classifier_is_discriminant_analysis():
    x, y = load_wine(return_X_y=True)
    model_under_test = PLSDAClassifier(13, class_weight=None).fit(x, y).predict_proba(x)
    np.testing.assert_allclose(
        model_under_test,
        LinearDiscriminantAnalysis(solver="lsqr").fit(x, y).predict_proba(x),
        atol=0.01,
    )


def test_balanced_weights_improve_rare_class_recall():
    x, y = make_classification(
        6000, weights=[0.98], flip_y=0, n_clusters_per_class=1, class_sep=0.7, random_state=0
    )
    balanced, plain = (
        recall_score(
            y[3000:], PLSDAClassifier(class_weight=w).fit(x[:3000], y[:3000]).predict(x[3000:])
        )
        for w in ("balanced", None)
    )
    assert balanced > 0.75 and balanced > plain


def test_classifier_fits_single_row_class():
    x, y = load_wine(return_X_y=True)
    labels = np.array(["a", "b", "c", "odd"])[np.r_[3, y[1:]]]
    assert PLSDAClassifier().fit(x, labels).score(x, labels) > 0.9


@pytest.mark.parametrize("model", [PLSRegressor(), PLSDAClassifier()])
def test_estimators_work_in_a_pipeline_under_grid_search(model):
    grid = {f"{type(model).__name__.lower()}__n_components": [1, 4]}
    x, y = load_wine(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    search = GridSearchCV(make_pipeline(StandardScaler(), model), grid).fit(x[order], y[order])
    assert list(search.best_params_.values()) == [4] and search.best_score_ > 0.8


def test_tensors_stay_on_their_device_and_the_model_exports():
    x, y = (torch.tensor(a) for a in load_wine(return_X_y=True))
    with torch.device("meta"):
        model = PLSDAClassifier().fit(x, y)
        probabilities, t2 = model.predict_proba(x), model.monitor(x).t2
    exported = torch.jit.load(io.BytesIO(torch.jit.script(model.module_).save_to_buffer()))
    torch.testing.assert_close(exported(x).softmax(1), probabilities)
    torch.testing.assert_close(exported.latent.monitor(x)[0], t2)
