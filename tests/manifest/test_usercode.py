import subprocess
import sys

import pytest

from rljob import usercode
from rljob.errors import UserError
from rljob.usercode import local_modules, user_sources
from rljob_api.rewards import Code
from support.tiny import make_spec


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def test_inline_files_come_before_the_folder_here_and_in_child_processes(tmp_path):
    write(tmp_path, {"both.py": "where = 'folder'", "beside.py": "from both import where"})
    usercode.install(Code(files={"both.py": "where = 'inline'"}), str(tmp_path))
    assert usercode.load("beside:where", "field") == "inline"
    assert not (tmp_path / "__pycache__").exists()
    assert subprocess.check_output([sys.executable, "-c", "import beside; print(beside.where)"]) == b"inline\n"


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("mine.score", "should be module:name"),
        ("mine.py:score", "should be module:name"),
        ("absent:score", "Put absent.py beside the manifest"),
        ("mine:scroe", "Did you mean score"),
        ("needy:score", r"No module named 'absent' \(needy.py, line 2\)"),
        ("broken:score", "SyntaxError"),
        ("random:score", "Rename random.py"),
    ],
)
def test_what_does_not_import_is_explained(tmp_path, reference, message):
    write(tmp_path, {"mine.py": "score = 1", "needy.py": "\nimport absent", "broken.py": "def", "random.py": "1 / 0"})
    usercode.install(Code(), str(tmp_path))
    with pytest.raises(UserError, match=f"^field is .*{message}"):
        usercode.load(reference, "field")
    subprocess.run([sys.executable, "-c", "import random"], check=True)


def test_local_modules_are_those_that_the_job_reaches(tmp_path):
    reached = {
        "mine.py": "import json\ndef score():\n    from package import part",
        "package/__init__.py": "",
        "package/part.py": "from .other import x",
        "package/other.py": "import mine",
        "server.py": "",
        "from_inline.py": "",
    }
    write(tmp_path, reached | {"unused.py": "", "package/unused.py": "", "inline.py": "import unused"})
    spec = make_spec(
        rewards=[{"type": "python", "function": "mine:score"}],
        data={"transform": "inline:tidy"},
        agent={"tools": [{"mcp": {"command": ["python", "server.py"]}}]},
        code={"files": {"inline.py": "import from_inline"}},
    )
    assert local_modules(spec, str(tmp_path)) == reached
    assert user_sources(spec, str(tmp_path)).keys() == {*reached, "inline.py"}


def test_the_users_sources_are_found_wherever_python_finds_them(tmp_path):
    """A ConfigMap is a folder on the path. Of an installed package, only what the job names is the job's."""
    write(
        tmp_path, {"mounted/judge.py": "import numpy, helper, rljob.stats", "mounted/helper.py": "", "job/late.py": ""}
    )
    sys.path.append(str(tmp_path / "mounted"))
    usercode.install(Code(), str(tmp_path / "job"))
    __import__("late")
    rewards = [{"type": "python", "function": name} for name in ("judge:score", "yaml.error:Mark", "json:loads")]
    found = user_sources(make_spec(rewards=rewards, image="pytest:latest"), str(tmp_path / "job"), ["late", "pytest"])
    assert list(found) == ["helper.py", "judge.py", "late.py", "yaml/__init__.py", "yaml/error.py"]
