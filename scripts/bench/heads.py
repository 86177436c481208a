"""The SVM and PLS heads beside their peers, which the `bench` extra installs."""

import resource
import time

import numpy as np
from common import table
from sklearn.cross_decomposition import PLSRegression
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.svm import SVC

from skyvigil.heads import PLSRegressor, SVMClassifier, cross_validate_svm


def measure_best_time(function, *arguments):
    """The result, and the best time of as many runs as fit in about three seconds."""
    times = []
    while sum(times) < 3 and len(times) < 20:
        start = time.perf_counter()
        result = function(*arguments)
        times.append(time.perf_counter() - start)
    return result, min(times)


def make_dataset(row_count):
    x, y = make_classification(2 * row_count, 75, n_informative=30, flip_y=0.02, random_state=2027)
    x /= x.std(0)
    return x[:row_count], y[:row_count], x[row_count:], y[row_count:]


def _benchmark_svm(row_count):
    from sklearnex.svm import SVC as INTEL_SVC

    x, y, x_test, _ = make_dataset(row_count)
    fits = [
        measure_best_time(estimator_class().fit, x, y)
        for estimator_class in (SVMClassifier, SVC, INTEL_SVC)
    ]
    labels, times = zip(
        *(measure_best_time(model.predict, x_test) for model, _ in fits), strict=True
    )
    agreement = f"{(labels[0] == labels[1]).mean():.2%} of labels the same"
    return [
        [f"RBF SVM, fit {row_count:,} x 75", *(seconds for _, seconds in fits), ""],
        ["its prediction", *times, agreement],
    ]


def _benchmark_grid():
    from sklearnex.svm import SVC as INTEL_SVC

    x, y, *_ = make_dataset(20000)
    folds, costs, gammas = np.arange(len(y)) % 5, [0.1, 1.0, 10.0], [0.003, 0.01, 0.03]
    scores, skyvigil_s = measure_best_time(
        cross_validate_svm, SVMClassifier(), x, y, costs, gammas, folds
    )
    search = GridSearchCV(
        INTEL_SVC(), {"C": costs, "gamma": gammas}, cv=PredefinedSplit(folds), refit=False
    )
    peer_s = measure_best_time(search.fit, x, y)[1]
    best = f"best accuracy {scores.mean(2).max():.4f} and {search.best_score_:.4f}"
    return ["3 x 3 grid on 5 folds, 20,000 x 75", skyvigil_s, "", peer_s, best]


def _benchmark_pls(row_count):
    from ikpls.numpy import PLS

    rng = np.random.default_rng(2027)
    factors = rng.normal(size=(row_count, 20))
    x = factors @ rng.normal(size=(20, 1150)) + rng.normal(size=(row_count, 1150))
    y = factors @ rng.normal(size=20) + rng.normal(size=row_count)
    (model, skyvigil_s), (reference_model, reference_s) = (
        measure_best_time(m(10).fit, x, y) for m in (PLSRegressor, PLSRegression)
    )
    fastest_s = min(measure_best_time(PLS(algorithm=number).fit, x, y, 10)[1] for number in (1, 2))
    max_error = np.abs(model.predict(x[:500]) - reference_model.predict(x[:500])).max()
    agreement = f"predictions within {max_error:.0e}"
    return [
        f"PLS, 10 components, {row_count:,} x 1,150",
        skyvigil_s,
        reference_s,
        fastest_s,
        agreement,
    ]


def peer():
    return table(
        "job | skyvigil | scikit-learn | scikit-learn-intelex, or ikpls | agreement",
        [
            *_benchmark_svm(20_000),
            *_benchmark_svm(500),
            _benchmark_grid(),
            _benchmark_pls(100_000),
            _benchmark_pls(500),
        ],
    )


def million():
    x, y, x_test, truth = make_dataset(1_000_000)
    model, seconds = measure_best_time(SVMClassifier().fit, x, y)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return (
        f"A million rows train on a kernel map in {seconds:.0f} s and {gigabytes:.1f} GB, to an "
        f"accuracy of {model.score(x_test[:50000], truth[:50000]):.3f}."
    )
