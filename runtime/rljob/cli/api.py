"""`rljob.run`."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rljob.errors import Interrupted, UserError
from rljob_api.driver import OUTCOME_ENV, Outcome, Progress
from rljob_api.errors import ExitCode


def run(
    manifest: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    fit: bool = False,
    address: str | None = None,
    metrics_port: int | None = None,
) -> Progress:
    """Does what `rljob run` does, and returns how the run ended: its `step`, `reward` and `model_path`.

    The run has a process of its own, so it leaves the caller's signals, environment and Ray alone. Raises UserError
    for a mistake in the job, KeyboardInterrupt once an interrupted run is saved, and RuntimeError for anything else.
    """
    options = [f"--set={override}" for override in overrides] + ["--fit"] * fit
    named = {"output": output or None, "address": address or None, "metrics-port": metrics_port}
    options += [f"--{name}={value}" for name, value in named.items() if value is not None]
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-P", "-m", "rljob", "run", *options, "--", os.fspath(manifest)]
        with subprocess.Popen(command, env=os.environ | {OUTCOME_ENV: file.name}) as process:
            try:
                process.wait()
            except (KeyboardInterrupt, Interrupted):
                process.send_signal(signal.SIGTERM)  # a notebook interrupts only this process
                process.wait()
                raise
        outcome = Outcome.model_validate_json(Path(file.name).read_bytes() or b"{}")
    errors: dict[int, type[BaseException]] = {ExitCode.USER_ERROR: UserError, ExitCode.INTERRUPTED: KeyboardInterrupt}
    if code := process.returncode:
        raise errors.get(code, RuntimeError)(outcome.message or f"rljob ended with exit code {code}.")
    return outcome.progress
