"""Processes and files go with their parent, and only `lifetime` sees to that."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

import rljob
from rljob.processes.lifetime import Watchdog

SLEEP = [sys.executable, "-c", "import time; time.sleep(60)"]
# It leaves an orphan in another session, under another title, as Ray's and vLLM's processes do.
LIBRARY = """
import os, time, setproctitle
if os.fork():
    os._exit(0)
os.setsid()
setproctitle.setproctitle("worker")
print(os.getpid(), flush=True)
time.sleep(60)
"""


def parent(script, *arguments):
    head = f"import subprocess, sys\nfrom rljob.processes.lifetime import *\nSLEEP, LIBRARY = {SLEEP}, {LIBRARY!r}\n"
    command = [sys.executable, "-c", f"{head}{script}\nsys.stdin.read()", *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_a_wrapped_command_dies_with_its_parent():
    program = [sys.executable, "-uc", "import os, time; print(os.getpid()); time.sleep(60)"]
    with parent(f"subprocess.Popen(dying_with_parent({program}))") as process:
        child = int(process.stdout.readline())
        process.kill()
    assert eventually(lambda: not is_alive(child))


def test_a_tree_and_its_files_go_when_the_owners_group_and_children_are_killed(tmp_path):
    folder = tmp_path / "folder"
    (folder / "inner").mkdir(parents=True)
    file = tmp_path / "file"
    file.touch()
    script = """
watchdog = Watchdog([sys.argv[1]])
watchdog.add_paths([sys.argv[2]])
with watchdog.watching():
    subprocess.run([sys.executable, "-c", LIBRARY])
"""
    with parent(script, folder, file) as process:
        orphan = int(process.stdout.readline())
        for child in psutil.Process(process.pid).children():
            child.kill()
        os.killpg(process.pid, signal.SIGKILL)
    assert eventually(lambda: not is_alive(orphan) and not list(tmp_path.iterdir()))


def test_closing_kills_only_the_watched_and_spares_an_inner_watchdog(tmp_path):
    watchdog = Watchdog()
    with watchdog.watching():
        watched = parent("watchdog = Watchdog([sys.argv[1]]); print(flush=True)", tmp_path)
    with watched, subprocess.Popen(SLEEP) as other:
        watched.stdout.readline()
        watchdog.close()
        watchdog.close()
        assert watched.wait(20) == -signal.SIGKILL
        assert other.poll() is None
        other.kill()
    assert eventually(lambda: not tmp_path.exists())


def test_a_process_may_end_by_itself_within_the_grace_period():
    watchdog = Watchdog(grace_seconds=30)
    with subprocess.Popen(["sleep", "1"], env=os.environ | watchdog.env) as process:
        watchdog.close()
    assert process.returncode == 0


def test_a_dismissed_watchdog_leaves_everything(tmp_path):
    watchdog = Watchdog([tmp_path])
    with subprocess.Popen(SLEEP, env=os.environ | watchdog.env) as process:
        watchdog.dismiss()
        assert process.poll() is None and tmp_path.exists()
        process.kill()


def test_no_other_module_has_its_own_way_to_die_with_a_parent():
    own_way = re.compile(r"PDEATHSIG|prctl\(1\b|getppid|parent_process|killpg|process_iter|rm -rf")
    package = Path(rljob.__file__).parent
    found = {str(path.relative_to(package)) for path in package.rglob("*.py") if own_way.search(path.read_text())}
    found -= {"containers/harbor.py"}  # whose `rm` clears an old reward, inside a container
    assert found == {"processes/lifetime.py"}
