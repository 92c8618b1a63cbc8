import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.user_modules import own_modules  # noqa: F401

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def python_with():
    """`python_with(requirement)` is the Python of a virtual environment, for a package that clashes with ours."""

    def python(requirement):
        home = Path(os.environ.get("RLJOB_TEST_VENVS") or ROOT / ".tools/venvs") / requirement.partition("=")[0]
        if not (home / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
            subprocess.run([home / "bin/pip", "install", "--quiet", requirement], check=True)
            (home / "installed").touch()
        return str(home / "bin/python")

    return python
