import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from skyvigil.heads import PLSDAClassifier, PLSRegressor, SVMClassifier

VALUES = np.random.default_rng(0).normal(size=(40, 3))
LABELS = (VALUES[:, 0] > 0).astype(int)
COLUMNS = dict(zip("abc", VALUES.T, strict=True))
METHODS = ("predict", "score", "decision_function", "predict_proba", "transform", "monitor")


@pytest.fixture(params=["svm", "pls", "plsda"])
def estimator(request):
    return {
        "svm": SVMClassifier(probability=True),
        "pls": PLSRegressor(),
        "plsda": PLSDAClassifier(n_components=2),
    }[request.param]


def call_method(estimator, method, features):
    return getattr(estimator, method)(features, *[LABELS] * (method == "score"))


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("cba", "must be in the same order as they were in fit"),
        ("abd", "unseen at fit time"),
        ("ab", "seen at fit time, yet now missing"),
    ],
)
def test_every_method_rejects_other_columns_as_sklearn_does(estimator, frame_type, names, message):
    frame = frame_type(COLUMNS)
    invalid_frame = frame_type({name: COLUMNS.get(name, VALUES[:, 2]) for name in names})
    reference = SVC().fit(frame, LABELS)
    with pytest.raises(ValueError, match=message):
        reference.predict(invalid_frame)
    estimator.fit(frame, LABELS)
    np.testing.assert_array_equal(
        estimator.feature_names_in_, reference.feature_names_in_, strict=True
    )
    methods = [method for method in METHODS if hasattr(estimator, method)]
    assert len(methods) >= 4
    for method in methods:
        call_method(estimator, method, frame)
        with pytest.raises(ValueError, match=message):
            call_method(estimator, method, invalid_frame)


def test_names_on_one_side_only_warn_and_a_refit_deletes_them(estimator):
    expected = estimator.fit(pd.DataFrame(COLUMNS), LABELS).predict(pl.DataFrame(COLUMNS))
    with pytest.warns(UserWarning, match="X does not have valid feature names"):
        np.testing.assert_array_equal(estimator.predict(VALUES), expected)
    assert not hasattr(estimator.fit(pd.DataFrame(VALUES), LABELS), "feature_names_in_")
    with pytest.warns(UserWarning, match="was fitted without feature names"):
        estimator.predict(pd.DataFrame(COLUMNS))


def test_mixed_name_types_raise_type_error(estimator):
    with pytest.raises(TypeError, match="string names"):
        estimator.fit(pd.DataFrame(VALUES, columns=["a", "b", 2]), LABELS)


def test_pipeline_with_frame_output_passes_names(estimator):
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), estimator)
    assert pipeline.fit(pd.DataFrame(COLUMNS), LABELS).score(pd.DataFrame(COLUMNS), LABELS) > 0.5
    assert list(estimator.feature_names_in_) == list(COLUMNS)
