"""Keeps one test's user modules from the next."""

import os
import sys

import pytest

from rljob import usercode


@pytest.fixture(autouse=True)
def own_modules(monkeypatch):
    before = list(sys.path)
    monkeypatch.setattr(sys, "path", list(before))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    yield
    added = tuple(f"{path}/" for path in sys.path if path not in before)
    if added:
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(added):
                del sys.modules[name]
    usercode.search([])
