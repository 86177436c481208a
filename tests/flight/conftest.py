import polars as pl
import pytest

from skyvigil import flight
from skyvigil.cli.main import main


@pytest.fixture(scope="session")
def flights(tmp_path_factory):
    """A directory of four simulated flights. Tests must not modify it."""
    output_directory = tmp_path_factory.mktemp("flights")
    assert main(["flight", "simulate", f"out={output_directory}", "seconds=200"]) == 0
    return output_directory


@pytest.fixture(scope="session")
def table(flights):
    """The first 60 s of the flight that is held out from `checkpoint`."""
    return pl.read_csv(flights / "flight_4.csv")[:600]


@pytest.fixture(scope="session")
def checkpoint(flights, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("flight_model")
    training_paths = [str(flights / f"flight_{n}.csv") for n in (1, 2, 3)]
    options = ["updates=600", "members=4", "width=64", "rollout_s=1", f"out={output_directory}"]
    assert main(["flight", "train", *training_paths, *options]) == 0
    return output_directory


@pytest.fixture(scope="session")
def model(checkpoint):
    return flight.Model.load(checkpoint, "cpu")
