import subprocess
import sys

import pytest

from rljob.plugin import transfer
from rljob.plugin.kubectl import Kubectl


class LocalPod(Kubectl):
    """Runs here what `kubectl exec` would run in the pod."""

    def start(self, *arguments, **options):
        command = arguments[arguments.index("--") + 2 : -1]
        return subprocess.Popen([sys.executable, *command, *self.flags], stdout=subprocess.PIPE, **options)


@pytest.fixture
def session(tmp_path):
    """Opens a connection to a real process of `remote.py`, with this run folder."""
    return lambda folder: transfer.session(LocalPod((str(tmp_path / "activity"),)), "pod", str(folder))


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.nightly)])
def store(request, tmp_path):
    return str(tmp_path / "claim") if request.param == "disk" else request.getfixturevalue("s3")
