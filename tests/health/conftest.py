import pytest
from health_helpers import ROLES, build_pump_table

from skyvigil import health


@pytest.fixture(scope="session")
def pump():
    """A diagnosis model of `build_pump_table`, with window features."""
    return health.train(build_pump_table(), model="pls_svm", folds=3, **ROLES)


@pytest.fixture(scope="session")
def spacecraft():
    """A diagnosis model trained on simulated runs without magnetometer faults."""
    training_faults = ["gyro_bias", "wheel_friction", "magnetorquer", "star_loss"]
    options = {"features": "all", "scaling": "standard", "folds": 3}
    return health.train(
        runs=60, rows=80, faults=training_faults, min_severity=0.3, model="forest", **options
    )
