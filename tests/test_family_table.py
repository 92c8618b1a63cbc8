"""The table of docs/models.md claims only what a test runs."""

import ast
from pathlib import Path

import pytest

from support.family_table import COLUMNS, ROWS


@pytest.mark.parametrize("name", COLUMNS)
def test_a_columns_test_runs_for_each_family_that_it_claims(name):
    column = COLUMNS[name]
    assert {*column.quick, *column.slow} <= {*column.tested} <= {*column.applies_to} <= ROWS.keys()
    assert column.lacking.keys() <= {*column.applies_to} - {*column.tested}
    if not column.tested:
        return
    file, function = column.test.split("::")
    module = ast.parse(Path(__file__).parent.joinpath(file).read_text())
    (test,) = (node for node in module.body if getattr(node, "name", None) == function)
    decorators = " ".join(map(ast.unparse, test.decorator_list))
    assert f"{name}.cases()" in decorators
    assert "skip" not in decorators and "xfail" not in decorators
