import os
import socket
from pathlib import Path

import hypothesis
import pytest

from skyvigil.cli.main import main

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("SKYVIGIL_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("SKYVIGIL_DATA does not name the directory of real data")
    return directory.resolve()


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse_network_access(*args, **kwargs):
        raise AssertionError("the product must not use the network")

    def connect_unix_socket_only(self, address):
        # Worker processes pass tensors over a Unix socket.
        return connect(self, address) if self.family == socket.AF_UNIX else refuse_network_access()

    connect = socket.socket.connect
    monkeypatch.setattr(socket.socket, "connect", connect_unix_socket_only)
    monkeypatch.setattr(socket, "getaddrinfo", refuse_network_access)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command in an empty directory, check its exit code, and return its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, code=0):
        exit_code = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert exit_code == code, captured.err
        return captured.out + captured.err

    return run_command


@pytest.fixture(scope="session")
def frames(tmp_path_factory):
    """A directory of five simulated frames with three movers. Tests must not change it."""
    directory = tmp_path_factory.mktemp("frames")
    options = ["size_px=256", "stars=90", "movers=3", "min_snr=15", "seed=3"]
    assert main(["neo", "simulate", f"out={directory}", *options]) == 0
    return directory
