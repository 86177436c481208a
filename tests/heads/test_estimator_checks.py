import pytest
from sklearn.utils.estimator_checks import check_estimator

from skyvigil.heads import PLSDAClassifier, PLSRegressor, SVMClassifier


# The heads do not subclass BaseEstimator, since importing scikit-learn takes a second.
@pytest.mark.filterwarnings("ignore:Estimator .* does not inherit from")
@pytest.mark.parametrize("estimator_class", [SVMClassifier, PLSRegressor, PLSDAClassifier])
def test_head_passes_scikit_learn_estimator_checks(estimator_class):
    results = check_estimator(estimator_class(), on_fail=None, on_skip=None)
    failures = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert failures == {}
    assert sum(result["status"] == "passed" for result in results) > 50
