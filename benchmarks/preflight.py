"""Times a job's preflight as an RLJob's first attempt, and as a later one. Imports, which both pay, are left out."""

import argparse
import gc
import logging
import os
import statistics
import tempfile
from pathlib import Path

from rljob.driver.preflight import preflight
from rljob.driver.run_folder import RunFolder
from rljob.processes import GC_THRESHOLD
from rljob_api.driver import MANAGED_ENV
from rljob_api.manifest import load_job

ROUNDS = 3


def time_attempt(manifest: Path, overrides: list[str], folder: str) -> float:
    """The CPU seconds of one preflight, with its child processes. It leaves what an attempt that trains would."""
    spec = load_job(manifest, overrides).spec
    run = RunFolder(folder, "benchmark/preflight")
    began = sum(os.times()[:4])
    plan = preflight(spec, str(manifest.parent), run)
    seconds = sum(os.times()[:4]) - began
    run.claim(plan.spec, plan.data.train.fingerprint, plan.data_seed, plan.provenance)
    assert plan.cache
    plan.cache.save(run.root)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    arguments = parser.parse_args()
    os.environ[MANAGED_ENV] = "1"
    gc.set_threshold(GC_THRESHOLD)  # as the command does
    logging.disable(logging.WARNING)
    rounds = []
    for _ in range(1 + ROUNDS):  # the first also imports
        with tempfile.TemporaryDirectory() as folder:
            rounds.append([time_attempt(arguments.manifest.absolute(), arguments.set, folder) for _ in range(2)])
    first, later = map(statistics.median, zip(*rounds[1:], strict=True))
    print(f"First attempt: {first:.2f} CPU-seconds. A later one: {later:.2f}, or {later / first:.2f} of that.")


if __name__ == "__main__":
    main()
