"""Tests of the commands in the documentation.

`sh` blocks run at reduced size. `console` blocks run in full on real data, and their output is
compared. The commands in `text` blocks are only parsed.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from skyvigil.cli.arguments import parse_command

DOCS = Path(__file__).parents[1] / "docs"
# These replace the documented options, to keep the tests short.
SIZE_OVERRIDES = {
    "neo simulate": ["size_px=192", "stars=60"],
    "neo evaluate": ["baselines=false"],
    "neo train": ["sequences=10", "size_px=96", "diverse=false", "frames=4", "batch_size=8"],
    "health simulate": ["runs=18", "rows=40"],
    "health train": [
        "model=forest",
        "folds=3",
        "max_rows=1500",
        "features=instant",
        "scaling=standard",
    ],
    "health simulate rul": ["runs=9", "rows=40"],
    "health train rul": ["folds=3"],
    "flight train": ["updates=10"],
}
PAGES_WITH_RUNNABLE_PYTHON = {"neo.md", "pol.md", "flight.md", "deployment.md"}
REAL_DATA_LINKS = {
    "neo.md": ("asteroid2713", "neo/luxembourg"),
    "health.md": ("opssat", "health/opssat"),
    "pol.md": ("Fengyun-2E.tle", "pol/fengyun/Fengyun-2E.tle"),
    "flight.md": ("f3a", "flight/f3a"),
}
# Measured figures differ a little between processors; dates and names do not.
NUMBER_PATTERN = re.compile(r"(?<= )\d+(?:\.\d+)?(?=[ %,;]|\.?$|\. )")


def read_code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def matches_documented_line(printed, documented):
    if NUMBER_PATTERN.sub("", printed) != NUMBER_PATTERN.sub("", documented):
        return False
    return all(
        float(actual)
        == pytest.approx(float(expected), rel=0.12, abs=0.05 if "." in expected else 2)
        for actual, expected in zip(
            NUMBER_PATTERN.findall(printed), NUMBER_PATTERN.findall(documented), strict=True
        )
    )


@pytest.mark.parametrize("name", REAL_DATA_LINKS)
def test_console_blocks_match_output_on_real_data(run, real_data, name):
    Path(REAL_DATA_LINKS[name][0]).symlink_to(real_data / REAL_DATA_LINKS[name][1])
    lines = "".join(
        text for language, text in read_code_blocks(DOCS / name) if language == "console"
    ).splitlines()
    assert lines[0].startswith("$") and not lines[-1].startswith("$")
    for line in lines:
        if line.startswith("$ skyvigil"):
            printed = run(*shlex.split(line)[2:])
        else:
            assert any(
                matches_documented_line(printed_line, line) for printed_line in printed.splitlines()
            ), printed


def extract_commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [arguments[1:] for arguments in lines if arguments[:1] == ["skyvigil"]]


@pytest.mark.parametrize(
    "page",
    [path for path in sorted(DOCS.glob("*.md")) if read_code_blocks(path)],
    ids=lambda path: path.name,
)
def test_documented_commands_succeed(run, frames, page):
    for name in ("night1", "night2"):
        shutil.copytree(frames, name)
    for language, block in read_code_blocks(page):
        if language == "python" and page.name in PAGES_WITH_RUNNABLE_PYTHON:
            exec(block, {})
        for arguments in extract_commands(block) if language else ():
            assert parse_command(arguments).verb
            if language == "sh":
                size_overrides = SIZE_OVERRIDES.get(
                    " ".join(arguments[:2]) + " rul" * ("experiment=rul" in arguments), []
                )
                overridden_prefixes = tuple(
                    argument.partition("=")[0] + "=" for argument in size_overrides
                )
                run(
                    *(
                        argument
                        for argument in arguments
                        if not argument.startswith(overridden_prefixes)
                    ),
                    *size_overrides,
                )
