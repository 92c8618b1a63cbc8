"""The page docs/models.md, from the table that the tests take their cases from."""

import runpy
from pathlib import Path
from typing import Any

TABLE = Path(__file__).resolve().parent.parent / "tests/support/family_table.py"

INTRODUCTION = """\
# Model families

A job can train any decoder-only model that transformers loads from safetensors. This table says what a test shows for
each family, and the tests take their cases from the same table. They run on CPUs, in float32, on two-layer models with
random weights that have the family's own features, such as windows, sinks and shared experts. None has run on a GPU.
"""
KEY = """\
**yes**: it works, and CI tests it on every change. yes: it works, and `make test-nightly` tests it. no: it does not
work, for a reason below. ?: it is not refused, and not tested. An empty cell does not apply.
"""
OTHERS = """\
## Other families

A family that is not listed trains on text. At start-up the trainer checks its packed path, and takes plain rows with
a notice if that is not exact. Its layout is [proved or refused](parallelism.md#the-start-up-check) then too.
"""


def cell(column: Any, family: str) -> str:
    if family in column.tested:
        return "**yes**" if family in (*column.quick, *column.slow) else "yes"
    if family in column.lacking:
        return "no"
    return "?" if family in column.applies_to else ""


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:], ""])


def model_reference() -> str:
    names = runpy.run_path(str(TABLE))
    families: dict[str, str] = names["ROWS"]
    columns = list(names["COLUMNS"].values())
    cells = [[name, f"`{family}`", *(cell(each, family) for each in columns)] for family, name in families.items()]
    tests = [[each.title, each.shows, f"`tests/{each.test}`"] for each in columns if each.tested]
    reasons = [[families[family], each.title, why] for each in columns for family, why in each.lacking.items()]
    parts = [INTRODUCTION, table(["Family", "`model_type`", *(each.title for each in columns)], cells), KEY]
    parts += ["## What each column's test shows\n", table(["Column", "Shows", "Test"], tests)]
    if reasons:
        parts += ["## What does not work\n", table(["Family", "Column", "Why"], reasons)]
    return "\n".join([*parts, OTHERS])
