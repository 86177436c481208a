"""The moving-window filters against scipy's."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage

from skyvigil.flight.data import filters


@pytest.mark.parametrize("length", [3, 4, 200])
def test_filters_agree_with_scipy(length):
    values = np.random.default_rng(length).normal(size=(length, 3))
    column, flags = values[:, 0], values[:, 0] > 0.5
    for size in (1, 2, 5, 12):
        expected = ndimage.uniform_filter1d(values, size, 0)
        np.testing.assert_allclose(filters.compute_moving_mean(values, size), expected, atol=1e-12)
    for each in (column, flags):
        expected = ndimage.median_filter(each, 5, mode="mirror")
        np.testing.assert_array_equal(filters.compute_median_of_five(each), expected, strict=True)
        for radius in (0, 1, 2, 6, 11):
            expected = ndimage.maximum_filter1d(each, 2 * radius + 1)
            np.testing.assert_array_equal(filters.compute_moving_maximum(each, radius), expected)


def test_prediction_does_not_import_scipy(checkpoint, flights):
    program = (
        "import sys, skyvigil.flight.api; skyvigil.flight.predict(*sys.argv[1:]); "
        "assert 'scipy' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", program, flights / "flight_4.csv", checkpoint], check=True
    )
