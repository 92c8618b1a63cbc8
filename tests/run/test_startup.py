import os
import shutil
import stat
from pathlib import Path

import pytest

from rljob.cluster import startup


def test_the_logs_that_a_crash_leaves_are_private(monkeypatch):
    def init(folder, **others):
        made.append(Path(folder))
        made[0].mkdir(exist_ok=True)
        made[0].chmod(0o777)  # as Ray does

    made = []
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(startup, "start_embedded", init)
    with pytest.raises(RuntimeError), startup.embedded_ray(on_cpus=False):
        raise RuntimeError
    (ours,) = (folder for folder in (made[0], made[0].parent) if folder.name.startswith("rljob-"))
    mode = stat.S_IMODE(ours.stat().st_mode)
    shutil.rmtree(ours)
    assert mode == 0o700
