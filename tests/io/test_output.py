import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skyvigil.io.errors import UserError
from skyvigil.io.files import find_files
from skyvigil.io.manifest import MANIFEST_NAME
from skyvigil.io.output import lock_output_directory, stage_results

NAMES = ["a.csv", "b.csv", "logs/c.csv", "config.yaml"]


def write_run(directory, label, names, overwrite=False, inputs=(), content=None):
    with stage_results(directory, label, overwrite, inputs) as staging_directory:
        for name in names:
            write_file(staging_directory / name, content or label)


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def read_visible_files(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def find_table_names(directory):
    return [path.relative_to(directory).as_posix() for path in find_files(directory, [".csv"], "x")]


def test_an_earlier_run_is_kept_without_overwrite(tmp_path):
    write_run(tmp_path, "one", ["a"])
    with pytest.raises(UserError, match="overwrite=true"):
        write_run(tmp_path, "two", ["a"])
    assert read_visible_files(tmp_path) == {"a": "one"}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("written_name", ["a", "a/nested"])
def test_a_user_file_is_never_replaced(tmp_path, overwrite, written_name):
    write_file(tmp_path / "a", "mine")
    with pytest.raises(UserError, match="already holds a, which no skyvigil run wrote"):
        write_run(tmp_path, "one", [written_name, "b"], overwrite)
    assert read_visible_files(tmp_path) == {"a": "mine"}


def test_overwrite_removes_only_stale_files_of_the_same_verb(tmp_path):
    write_run(tmp_path, "simulate", ["frame"])
    write_run(tmp_path, "predict", ["table", "submission", "logs/old"], overwrite=True)
    write_run(tmp_path, "predict", ["table"], overwrite=True)
    assert read_visible_files(tmp_path) == {"frame": "simulate", "table": "predict"}
    assert not (tmp_path / "logs").exists()


def test_an_edited_result_is_neither_replaced_nor_removed(tmp_path):
    write_run(tmp_path, "train", ["model", "actions"])
    write_file(tmp_path / "actions", "TRAIN")
    with pytest.raises(UserError, match="actions, which has changed"):
        write_run(tmp_path, "train", ["model", "actions"], overwrite=True)
    write_run(tmp_path, "train", ["model"], overwrite=True)
    assert read_visible_files(tmp_path) == {"model": "train", "actions": "TRAIN"}


def test_an_input_reached_through_a_link_is_not_replaced(tmp_path):
    write_run(tmp_path / "frames", "neo-simulate", ["a.fits"])
    (tmp_path / "links").mkdir()
    (tmp_path / "links/b.fits").symlink_to(tmp_path / "frames/a.fits")
    with pytest.raises(UserError, match="is an input"):
        write_run(tmp_path / "frames", "neo-simulate", ["a.fits"], True, [tmp_path / "links"])


def test_an_interrupted_run_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), stage_results(tmp_path / "o", "one", False) as staging:
        (staging / "half").write_text("")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_manifest_entry_cannot_reach_outside_its_directory(tmp_path):
    write_file(tmp_path / "thesis", "mine")
    write_file(tmp_path / "out" / MANIFEST_NAME, json.dumps({"one": ["../thesis"]}))
    write_run(tmp_path / "out", "one", ["a"], overwrite=True)
    assert (tmp_path / "thesis").exists()


def write_format_1_run(directory):
    """As release c8c04cf did: the files, then a manifest of names, then a rename of each."""
    staging_directory = directory / "staging"
    for name in ("model", "actions", "logs/loss"):
        write_file(staging_directory / name, "old")
    manifest = {"train": ["actions", "logs", "model"]}
    write_file(staging_directory / MANIFEST_NAME, json.dumps(manifest))
    for path in list(staging_directory.iterdir()):
        path.replace(directory / path.name)
    staging_directory.rmdir()


def test_a_format_1_run_is_replaced_unless_edited(tmp_path):
    write_format_1_run(tmp_path)
    write_file(tmp_path / "actions", "edited")
    edit_s = (tmp_path / MANIFEST_NAME).stat().st_mtime + 60
    os.utime(tmp_path / "actions", (edit_s, edit_s))
    write_run(tmp_path, "train", ["model"], overwrite=True)
    assert read_visible_files(tmp_path) == {"model": "train", "actions": "edited"}
    with pytest.raises(UserError, match="has changed"):
        write_run(tmp_path, "train", ["actions"], overwrite=True)


def test_a_locked_directory_refuses_another_process(tmp_path):
    program = "import sys, pathlib, skyvigil.io.output as output\n"
    program += "with output.lock_output_directory(pathlib.Path(sys.argv[1])): pass"
    with lock_output_directory(tmp_path):
        write_run(tmp_path, "one", ["a"])
        result = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True)
    assert b"is locked by another skyvigil process" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == [MANIFEST_NAME, "a"]


def test_discovery_skips_results_and_nothing_else(tmp_path, caplog):
    for name in ("own.csv", "day1/own.csv", "day1/report.html", "day2/progress/own.csv"):
        write_file(tmp_path / name, "mine")
    for name in ("run/progress/run.yaml", "run/progress/network/metrics.csv"):
        write_file(tmp_path / name, "training state")
    write_run(tmp_path, "flight-train", ["flights.csv", "training_logs/metrics.csv"])
    write_run(tmp_path / "day2", "flight-predict", ["predictions.csv", "report.html"])
    write_run(tmp_path / "simulated", "flight-simulate", ["1.csv", "truth.csv"])
    (tmp_path / "shortcut").symlink_to(tmp_path / "day1")
    write_file(tmp_path / "flights.csv", "saved again")
    expected = ["day1/own.csv", "day2/progress/own.csv", "own.csv", "simulated/1.csv"]
    assert find_table_names(tmp_path) == expected
    assert "flights.csv is an edited result" in caplog.text
    assert list(find_files(tmp_path / "flights.csv", [".csv"], "x")) == [tmp_path / "flights.csv"]


def test_discovery_handles_a_tree_deeper_than_the_recursion_limit(tmp_path):
    directory = tmp_path
    for _ in range(sys.getrecursionlimit() + 50 if sys.getrecursionlimit() < 1500 else 1500):
        directory /= "d"
        directory.mkdir()
    write_file(directory / "a.csv", "")
    try:
        assert list(find_files(tmp_path, [".csv"], "table")) == [directory / "a.csv"]
    finally:
        # shutil.rmtree is recursive in Python 3.11.
        shutil.rmtree(directory)
        for parent in directory.relative_to(tmp_path).parents[:-1]:
            (tmp_path / parent).rmdir()


RUNS = st.tuples(
    st.sampled_from(["x-simulate", "x-train"]),
    st.sets(st.sampled_from(NAMES), min_size=1),
    st.booleans(),
    st.sets(st.sampled_from([*NAMES, "."]), max_size=1),
)


@given(st.lists(st.sampled_from(NAMES) | RUNS, max_size=8))
def test_no_sequence_of_runs_changes_an_input_or_a_user_file(actions):
    with tempfile.TemporaryDirectory() as name:
        directory, user_files = Path(name), {}
        for index, action in enumerate(actions):
            if isinstance(action, str):
                user_files[action] = f"user {index}"
                write_file(directory / action, user_files[action])
                continue
            label, names, overwrite, input_names = action
            before = after = read_visible_files(directory)
            read_names = input_names & before.keys()
            if "." in input_names:
                with suppress(UserError):
                    read_names = {p.name for p in find_files(directory, [".csv"], "x", False)}
            inputs = [directory / name for name in input_names]
            try:
                write_run(directory, label, names, overwrite, inputs, f"run {index}")
                after = read_visible_files(directory)
                assert all(after[name] == f"run {index}" for name in names)
            except UserError:
                assert read_visible_files(directory) == before
            assert user_files.items() <= after.items()
            assert all(after[name] == before[name] for name in read_names)
