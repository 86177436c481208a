"""Every failure gives a one-line message and leaves no partial result."""

import resource
from pathlib import Path

import pytest
import torch

from skyvigil import pol
from skyvigil.cli.main import main
from skyvigil.engine.archives import save_tensors

SHIPPED_CHECKPOINT = Path(pol.__file__).with_name("network.ckpt")
FLIGHT_OPTIONS = ["flights=1", "seconds=40"]


@pytest.fixture(scope="module")
def history_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("histories")
    assert (
        main(["pol", "simulate", "satellites=3", "days=60", "changes=1", f"out={directory}"]) == 0
    )
    return directory


def assert_one_line_error_and_no_output(printed, expected_text, tmp_path):
    assert expected_text in printed and printed.count("\n") == 1
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize(
    "line",
    [
        ["pol", "export"],
        ["pol", "simulate", "satellites=1"],
        ["neo", "simulate", "size_px=128"],
        ["health", "simulate", "runs=12"],
        ["flight", "simulate", *FLIGHT_OPTIONS],
        ["flight", "train", "model=arx", "{flights}"],
    ],
)
def test_full_disk_exits_2_and_leaves_no_output(run, tmp_path, line):
    run("flight", "simulate", *FLIGHT_OPTIONS, "out=flights")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        printed = run(*(argument.format(flights="flights") for argument in line), "out=o", code=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_one_line_error_and_no_output(printed, "free space on its disk", tmp_path)


def test_failed_save_preserves_the_existing_file(tmp_path):
    path, limits = tmp_path / "model.ckpt", resource.getrlimit(resource.RLIMIT_FSIZE)
    save_tensors(path, torch.ones(3))
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError):
            save_tensors(path, torch.ones(10_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and len(torch.load(path)) == 3


def test_unwritable_output_directory_exits_2(run, tmp_path, history_directory):
    (tmp_path / "file").touch()
    assert_one_line_error_and_no_output(
        run("pol", "predict", history_directory, "out=file/o", code=2), "file", tmp_path
    )


def test_interrupt_exits_130_and_leaves_no_output(run, tmp_path, history_directory, monkeypatch):
    def raise_interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("skyvigil.pol.reporting.report.write_report", raise_interrupt)
    assert_one_line_error_and_no_output(
        run("pol", "predict", history_directory, "out=o", code=130), "interrupted", tmp_path
    )


@pytest.mark.parametrize("task", ["neo", "health", "pol", "flight"])
def test_incompatible_or_damaged_checkpoint_exits_2(run, tmp_path, task):
    stored = torch.load(SHIPPED_CHECKPOINT, weights_only=True)
    torch.save(stored | {"task": "other"}, "other.ckpt")
    torch.save(stored | {"task": task, "format": 99}, "newer.ckpt")
    Path("truncated.ckpt").write_bytes(SHIPPED_CHECKPOINT.read_bytes()[:9999])
    flipped = bytearray(SHIPPED_CHECKPOINT.read_bytes())
    flipped[len(flipped) // 2] ^= 1
    Path("flipped.ckpt").write_bytes(flipped)
    causes = {"other": "holds a other model", "newer": "Upgrade"}
    for name, expected_text in (
        causes | dict.fromkeys(("truncated", "flipped"), "damaged")
    ).items():
        printed = run(task, "export", f"checkpoint={name}.ckpt", "out=o", code=2)
        assert_one_line_error_and_no_output(printed, expected_text, tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("task", ["neo", "health", "pol", "flight"])
def test_cuda_without_a_gpu_exits_2(run, tmp_path, task):
    assert_one_line_error_and_no_output(
        run(task, "train", "device=cuda", "out=o", code=2), "no GPU", tmp_path
    )


def test_fail_on_finding_exits_3(run, tmp_path, history_directory):
    assert "fail_on=node" in run(
        "pol", "predict", history_directory, "fail_on=node", "out=o", code=3
    )
    assert (tmp_path / "o/nodes.csv").exists()
    run("pol", "predict", history_directory, "model=snict", "fail_on=[burn]")
    assert "node or burn" in run("pol", "predict", history_directory, "fail_on=fault", code=2)
