import pytest

from skyvigil import pol
from skyvigil.cli.main import main


def _simulate(tmp_path_factory, *options):
    output_directory = tmp_path_factory.mktemp("pol")
    assert (
        main(["pol", "simulate", f"out={output_directory}", "changes=1", "days=90", *options]) == 0
    )
    return output_directory


@pytest.fixture(scope="session")
def splid(tmp_path_factory):
    """Twelve SPLID files and their truth. Tests must not change them."""
    return _simulate(tmp_path_factory, "satellites=12")


@pytest.fixture(scope="session")
def tles(tmp_path_factory):
    """Six TLE histories and their truth. Tests must not change them."""
    return _simulate(tmp_path_factory, "satellites=6", "observe=elements", "seed=1")


@pytest.fixture(scope="session")
def marker():
    return pol.load_marker()[0]
