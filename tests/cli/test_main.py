import shutil
import subprocess
import sys

import pytest
import yaml

from skyvigil import TASKS
from skyvigil.cli.arguments import Command, list_verbs
from skyvigil.cli.composing import compose_job
from skyvigil.engine.settings import read_documented_keys, resolve_settings

SMALL_FRAME_OPTIONS = ["size_px=64", "stars=5", "frames=3"]


def test_help_needs_neither_torch_nor_hydra():
    program = """
import sys
from skyvigil.cli.main import main
main(["neo", "predict", "--help"])
assert not {"torch", "hydra", "astropy"} & set(sys.modules)
"""
    printed = subprocess.run(
        [sys.executable, "-c", program], check=True, capture_output=True, text=True
    ).stdout
    assert "threshold_sigma=4.0" in printed and "in sigma" in printed


@pytest.mark.parametrize(
    ("task", "verb"), [(task, verb) for task in TASKS for verb in list_verbs(task)]
)
def test_every_config_composes_and_documents_its_keys(task, verb):
    composed = compose_job(Command(task, verb))
    top_level_settings = {
        key: value for key, value in composed.items() if not isinstance(value, dict)
    }
    assert top_level_settings.items() <= resolve_settings(f"{task}/{verb}", {}).items()
    assert top_level_settings.keys() <= read_documented_keys(f"{task}/{verb}").keys()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("noe predict", "'neo'"),
        ("neo find", "predict"),
        ("neo", "verb"),
        ("neo predict", "Name a folder"),
        ("neo predict nowhere", "nowhere does not exist"),
        ("neo predict .", "holds no .fits"),
        ("neo predict . treshold_sigma=3", "'threshold_sigma'"),
        ("neo predict . --out", "key=value"),
        ("neo predict . threshold_sigma=high", "must be a number"),
        ("neo predict . method=best", "classic or default"),
        ("neo predict . device=tpu", "auto or cpu or cuda"),
        ("neo predict . checkpoint=no.pt", "no.pt is not a file"),
        ("neo simulate seed=1,2", "Add -m"),
        ("neo simulate seed=[1", "Cannot read"),
        ("neo simulate frames=5000 size_px=16384", "memory"),
    ],
)
def test_invalid_input_exits_2_with_cause_and_writes_nothing(run, tmp_path, line, message):
    assert message in run(*line.split(), code=2)
    assert [path.name for path in tmp_path.rglob("*")] in ([], ["outputs"])


def test_paths_bypass_hydra_override_grammar(run, frames, tmp_path):
    special_name = "l'été, [a]=${b} (1)"
    shutil.copytree(frames, special_name)
    run("neo", "predict", special_name, f"out={special_name}/résultats", "seed=1")
    config = yaml.safe_load(
        (tmp_path / special_name / "résultats/config.yaml").read_text(encoding="utf-8")
    )
    assert (config["paths"], config["out"]) == ([special_name], f"{special_name}/résultats")


def test_sweep_writes_each_job_to_a_subdirectory(run, tmp_path):
    run("neo", "simulate", "seed=1,2", *SMALL_FRAME_OPTIONS, "-m", "out=o")
    first, second = ((tmp_path / f"o/{job}/frame_0000.fits").read_bytes() for job in (0, 1))
    assert first != second
    run("neo", "simulate", "seed=2", *SMALL_FRAME_OPTIONS, "out=again")
    assert (tmp_path / "again/frame_0000.fits").read_bytes() == second


def test_default_output_is_a_new_dated_directory(run, tmp_path):
    printed = run("neo", "simulate", *SMALL_FRAME_OPTIONS) + run(
        "neo", "simulate", *SMALL_FRAME_OPTIONS
    )
    directories = list((tmp_path / "outputs").iterdir())
    assert len(directories) == 2 and all(directory.name in printed for directory in directories)


def test_the_demo_finds_its_movers(run, tmp_path):
    assert "default: 5 of 5 movers, 0 false" in run("demo", "out=o")
    assert (tmp_path / "o/neo/predict/report.html").exists()
