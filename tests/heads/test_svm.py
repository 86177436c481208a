import io
import pickle

import numpy as np
import pytest
import torch
from sklearn.datasets import make_circles, make_classification, make_moons
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import chi2_kernel, pairwise_kernels
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from skyvigil.heads import LowRankSVM, SVMClassifier, cross_validate_svm, svm

KERNELS = ["linear", "poly", "rbf", "chi2"]


def make_data(rows, classes=2, seed=0, **options):
    x, y = make_classification(
        rows + 1000,
        12,
        n_informative=6,
        n_classes=classes,
        flip_y=0.03,
        random_state=seed,
        **options,
    )
    x = np.abs(x + 3) / 3
    return x[:rows], y[:rows], x[rows:], y[rows:]


def build_reference_svc(kernel, gamma=0.5, **options):
    function = (lambda a, b: chi2_kernel(a, b, gamma=gamma)) if kernel == "chi2" else kernel
    return SVC(kernel=function, gamma=gamma, **options)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("rows", "cost"), [(120, 1.0), (1500, 0.05), (1500, 20.0)])
def test_predictions_and_dual_objective_equal_svc(kernel, rows, cost):
    x, y, x_test, _ = make_data(rows)
    model_under_test, reference_model = (
        SVMClassifier(cost, kernel, 0.5).fit(x, y),
        build_reference_svc(kernel, C=cost).fit(x, y),
    )
    assert (model_under_test.predict(x_test) == reference_model.predict(x_test)).mean() >= 0.995
    extra = {"coef0": 0} if kernel == "poly" else {}
    for model in (model_under_test, reference_model):
        gram = pairwise_kernels(
            x[model.support_], metric=kernel, filter_params=True, gamma=0.5, **extra
        )
        beta = model.dual_coef_[0]
        assert beta @ gram @ beta / 2 - np.abs(beta).sum() == pytest.approx(
            model_under_test.dual_objective_[0], rel=1e-3
        )
    assert (
        abs(model_under_test.dual_coef_.sum()) < 1e-8
        and np.abs(model_under_test.dual_coef_).max() <= cost
    )
    assert model_under_test.intercept_ == pytest.approx(
        reference_model.intercept_, abs=0.03, rel=0.01
    )


@pytest.mark.parametrize("class_weight", [None, "balanced", {"a": 5.0}])
def test_weighted_multiclass_string_labels_match_svc(class_weight):
    x, y, x_test, _ = make_data(1400, classes=4, weights=[0.05, 0.15, 0.3, 0.5])
    y, weights = np.array(list("abcd"))[y], np.random.default_rng(0).uniform(0.5, 2, len(y))
    weights = None if class_weight == "balanced" else weights
    model_under_test, reference_model = (
        estimator_class(class_weight=class_weight).fit(x, y, weights)
        for estimator_class in (SVMClassifier, SVC)
    )
    assert (model_under_test.predict(x_test) == reference_model.predict(x_test)).mean() >= 0.995
    assert (
        np.median(
            np.abs(
                model_under_test.decision_function(x_test)
                - reference_model.decision_function(x_test)
            )
        )
        < 1e-3
    )


DEGENERATE_CASES = {
    "constant columns": lambda x, y: (np.c_[x, np.full((len(x), 2), 7.0)], y),
    "more columns than rows": lambda x, y: (np.tile(x[:20], 10), y[:20]),
    "duplicate rows": lambda x, y: (np.tile(x[:90], (4, 1)), np.r_[np.tile(y[:90], 3), 1 - y[:90]]),
    "a class of one row": lambda x, y: (x, np.r_[2, y[1:]]),
    "a large offset": lambda x, y: (x + 1e4, y),
    "tiny values": lambda x, y: (x * 1e-9, y),
    "two rows": lambda x, y: (x[:2], np.array([0, 1])),
}


@pytest.mark.parametrize("case", DEGENERATE_CASES)
def test_degenerate_inputs_match_svc(case):
    x, y = DEGENERATE_CASES[case](*make_data(400)[:2])
    model_under_test = SVMClassifier(probability=True).fit(x, y)
    assert (model_under_test.predict(x) == SVC().fit(x, y).predict(x)).mean() >= 0.99
    np.testing.assert_allclose(model_under_test.predict_proba(x).sum(1), 1, atol=1e-5)


@pytest.mark.parametrize("cost", [1e-4, 1e4])
def test_extreme_costs_match_svc(cost):
    x, y = make_moons(1500, noise=0.3, random_state=0)
    model_under_test, reference_model = SVMClassifier(cost).fit(x, y), SVC(C=cost).fit(x, y)
    assert np.abs(model_under_test.dual_coef_).sum() == pytest.approx(
        np.abs(reference_model.dual_coef_).sum(), rel=0.01
    )
    assert cost < 1 or (model_under_test.predict(x) == reference_model.predict(x)).mean() >= 0.995


@pytest.mark.parametrize("classes", [2, 3])
def test_probabilities_are_calibrated(classes):
    x, y, x_test, truth = make_data(1200, classes)
    probabilities = SVMClassifier(probability=True).fit(x, y).predict_proba(x_test)
    assert probabilities.max(1).mean() == pytest.approx(
        (probabilities.argmax(1) == truth).mean(), abs=0.04
    )
    assert log_loss(truth, probabilities) < 0.7 * np.log(classes)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("cost", [0.01, 3.0])
def test_gradients_pass_through_fit_and_prediction(kernel, cost):
    x, y, x_test, _ = make_data(14, seed=2)
    inputs = [torch.tensor(a[:, :3] + 0.1, requires_grad=True) for a in (x, x_test[:3])]

    def decide(x, x_test):
        return SVMClassifier(cost, kernel, 0.7, tol=1e-7).fit(x, y).decision_function(x_test)

    assert torch.autograd.gradcheck(decide, inputs, atol=1e-4, fast_mode=True)


def test_the_shared_grid_equals_grid_search_over_svc():
    x, y, *_ = make_data(900, classes=3)
    folds, grid = np.arange(len(y)) % 3, {"C": [10.0, 0.3], "gamma": [0.1, 1.0]}
    search = GridSearchCV(SVC(), grid, cv=PredefinedSplit(folds)).fit(x, y)
    scores = cross_validate_svm(SVMClassifier(), x, y, grid["C"], grid["gamma"], folds)
    np.testing.assert_allclose(
        scores.mean(2).T.ravel(), search.cv_results_["mean_test_score"], atol=0.003
    )


def test_classifier_works_in_a_pipeline_under_grid_search():
    x, y, x_test, _ = make_data(300)
    model_under_test, reference_model = (
        GridSearchCV(
            make_pipeline(StandardScaler(), model), {f"{name}__C": [0.01, 3]}, scoring="roc_auc"
        ).fit(x, y)
        for name, model in [("svmclassifier", SVMClassifier()), ("svc", SVC())]
    )
    assert model_under_test.best_score_ == pytest.approx(reference_model.best_score_, abs=1e-3)
    assert (
        pickle.loads(pickle.dumps(model_under_test)).predict(x_test)
        == reference_model.predict(x_test)
    ).mean() >= 0.995


@pytest.mark.parametrize("classes", [2, 3])
def test_low_rank_fallback_warns_and_approximates_exact_solver(monkeypatch, caplog, classes):
    x, y, x_test, _ = make_data(1500, classes)
    exact = SVMClassifier().fit(x, y)
    monkeypatch.setattr(svm, "fits_in_memory", lambda x: False)
    assert SVMClassifier().fit(x[:300], y[:300]).solver_ == "low_rank" and "rank" in caplog.text
    mapped = SVMClassifier(rank=600, probability=True).fit(x, y)
    assert (mapped.predict(x_test) == exact.predict(x_test)).mean() > 0.98
    assert (mapped.predict_proba(x_test).argmax(1) == exact.predict(x_test)).mean() > 0.93


def test_the_low_rank_head_trains_behind_an_encoder():
    torch.manual_seed(0)
    x, y = (torch.tensor(a) for a in make_circles(300, noise=0.05, factor=0.4, random_state=0))
    x = torch.cat([x.float(), torch.randn(300, 6)], 1)
    encoder = torch.nn.Linear(8, 4)
    head = LowRankSVM(encoder(x[:30]), 2)
    optimiser = torch.optim.Adam([*encoder.parameters(), *head.parameters()], 0.03)
    for _ in range(200):
        optimiser.zero_grad()
        head.loss(head(encoder(x)), y).backward()
        optimiser.step()
    assert (torch.jit.script(head)(encoder(x)).argmax(1) == y).float().mean() > 0.97


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("rank", [None, 50])
def test_tensors_stay_on_their_device_and_the_machine_exports(kernel, rank):
    x, y, x_test, _ = (torch.tensor(a) for a in make_data(1300 if kernel == "rbf" else 200, 3))
    with torch.device("meta"):
        model = SVMClassifier(kernel=kernel, probability=True, rank=rank).fit(x, y)
        probabilities, labels = model.predict_proba(x_test), model.predict(x_test)
    exported = torch.jit.load(io.BytesIO(torch.jit.script(model.module_).save_to_buffer()))
    torch.testing.assert_close(exported.probabilities(x_test), probabilities)
    assert torch.equal(exported.classify(x_test), labels)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: SVMClassifier().predict(x), "not fitted"),
        (lambda x, y: SVMClassifier().fit(x, y * 0), "two or more classes"),
        (lambda x, y: SVMClassifier().fit(x * np.nan, y), "NaN"),
        (lambda x, y: SVMClassifier().fit(x, y[1:]), "each of the"),
        (lambda x, y: SVMClassifier(C=-1).fit(x, y), "C=-1"),
        (lambda x, y: SVMClassifier(kernel="chi2").fit(-x, y), "negative"),
        (lambda x, y: SVMClassifier().fit(x, y).predict(x[:, 1:]), "11 features"),
    ],
)
def test_invalid_input_raises_value_error_with_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(*make_data(50)[:2])
