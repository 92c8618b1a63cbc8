"""Runs the real `rljob` command on small jobs, for tests and benchmarks."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from rljob.stats.catalogue import look_up
from rljob.storage import Folder
from support.tiny import spec_fields

# A random two-layer model writes no answers, but it can learn this.
LETTERS = """
def score(completion):
    return sum(character.isascii() and character.isalpha() for character in completion) / 8
"""


def write_job(folder, model, reward=LETTERS, **sections):
    sections = {"rewards": [{"type": "python", "function": "scoring:score", "name": "letters"}]} | sections
    job = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": "small"}}
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "scoring.py").write_text(reward)
    Path(folder, "job.yaml").write_text(json.dumps(job | {"spec": spec_fields(model, **sections)}))
    return Path(folder, "job.yaml")


class Command:
    """`rljob ARGUMENTS`, started in `folder`, where its output goes too. Leaving the block kills it."""

    def __init__(self, folder, *arguments, env=None):
        self.folder = Path(folder).resolve()
        stem = self.folder / f"command-{len(list(self.folder.glob('command-*.err')))}"
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rljob", *map(str, arguments)],
                cwd=folder,
                stdout=out,
                stderr=err,
                env=os.environ | (env or {}),
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def finish(self, code=0, seconds=400):
        with self:
            assert self.process.wait(seconds) == code, f"exit {self.process.returncode}\n{self.stderr[-6000:]}"
        return self

    def until(self, condition, seconds=240):
        """Waits for `condition()` to be true while the command runs, and returns it."""
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.stderr[-6000:]
            time.sleep(0.05)
        return found

    def descendants(self, title=""):
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if title in " ".join(process.cmdline()) and process.status() != psutil.STATUS_ZOMBIE:
                        found.append(process)
        return found


def survivors(folder, seconds=20):
    """The processes that still work in a command's folder, after some time to end."""
    deadline = time.monotonic() + seconds
    while True:
        found = [p for p in psutil.process_iter(["cwd", "cmdline"]) if p.info["cwd"] == str(Path(folder).resolve())]
        if not found or time.monotonic() > deadline:
            return [" ".join(process.info["cmdline"] or [])[:200] for process in found]
        time.sleep(0.2)


def read_log(run, name="metrics.jsonl"):
    folder = Folder(str(run))
    return [json.loads(line) for line in folder.read(name).split(b"\n")[:-1]] if folder.has(name) else []


def last_step(run):
    return max((line["step"] for line in read_log(run)), default=0)


def assert_each_once(run, steps, prompts_per_step, rows=10):
    """Each step is logged once, with known keys, and no prompt is settled twice or passed over."""
    assert [line["step"] for line in read_log(run) if line["step"]] == list(range(1, steps + 1))
    assert {key for line in read_log(run) for key in line if not look_up(key)} == {"step"}
    ledger = read_log(run, "ledger.jsonl")
    assert len({(line["epoch"], line["row"]) for line in ledger}) == len(ledger)
    assert sum(line["outcome"] == "trained" for line in ledger) == steps * prompts_per_step
    assert [line["epoch"] for line in sorted(ledger, key=lambda line: line["epoch"])] == [
        position // rows for position in range(len(ledger))
    ]
