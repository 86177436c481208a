"""Measure the figures of docs/performance.md anew: `all.py [NAME ...]`, by default all of them.

Each stands after a comment `<!-- MODULE.FUNCTION -->`, and is what that function here returns. A
NAME is one of those, or a module. Set SKYVIGIL_BENCH_DEVICE to cpu or cuda to choose the device.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from common import HERE, NO_DATA

PAGE = HERE.parents[1] / "docs/performance.md"
ENDINGS = {0: "rewritten", NO_DATA: "kept, since SKYVIGIL_DATA names no folder"}
CALL = "import pathlib, {0}; pathlib.Path('figures.md').write_text({0}.{1}(), encoding='utf-8')"


def measure(name: str) -> int:
    """Rewrite one part of the page, from a process and a folder of its own."""
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-c", CALL.format(*name.split("."))]
        code = subprocess.call(line, cwd=folder, env=os.environ | {"PYTHONPATH": str(HERE)})
        if not code:
            figures = Path(folder, "figures.md").read_text(encoding="utf-8")
            before, start, rest = PAGE.read_text(encoding="utf-8").partition(f"<!-- {name} -->\n")
            after = rest[rest.index("<!-- end -->") :]
            PAGE.write_text(f"{before}{start}{figures}\n{after}", encoding="utf-8")
    print(f"{name}: {ENDINGS.get(code, 'failed')}", flush=True)
    return code


def main(wanted: list[str]) -> None:
    names = re.findall(r"<!-- (\w+\.\w+) -->", PAGE.read_text(encoding="utf-8"))
    chosen = [name for name in names if not wanted or {name, name.partition(".")[0]} & set(wanted)]
    if not chosen:
        sys.exit(f"{__doc__}\nThe names are {', '.join(names)}.")
    sys.exit(bool({measure(name) for name in chosen} - {0, NO_DATA}))


if __name__ == "__main__":
    main(sys.argv[1:])
