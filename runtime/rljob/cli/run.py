"""`rljob run`."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rljob.cli.errors import Ending
from rljob.cli.machine import connected, fitted
from rljob.cli.watched import handling_signals, is_managed, monitored
from rljob_api.driver import JOB_UID_ENV
from rljob_api.errors import ExitCode
from rljob_api.manifest import load_job

if TYPE_CHECKING:
    from rljob.driver.preflight import Plan
    from rljob.driver.protocols import Cluster
    from rljob.driver.run_folder import RunFolder
    from rljob.driver.status import Monitor

log = logging.getLogger(__name__)


def run_job(
    manifest: Path,
    overrides: Sequence[str],
    output: str | None,
    fit: bool,
    address: str | None,
    metrics_port: int | None,
    ending: Ending,
) -> None:
    job, managed = load_job(manifest, overrides), is_managed()
    with monitored(job.metadata.get("namespace"), job.name, metrics_port, ending) as monitor:
        # Imported only now, so that a mistake in the manifest is told at once.
        from rljob.cli.display import live_progress, summary
        from rljob.driver.disk import check_room
        from rljob.driver.lease import Holder, Lease
        from rljob.driver.preflight import is_finished, preflight
        from rljob.driver.resuming import check_model_is_there, check_resumable, check_same_run
        from rljob.driver.run_folder import RunFolder
        from rljob.profiler.estimate import warn_of_memory

        cluster_job = f"{job.metadata.get('namespace')}/{job.name}" if managed else None
        run = RunFolder(output or os.path.join("runs", job.name), cluster_job)
        holder = Holder(f"`rljob run` of {job.name}")
        if managed:
            holder = Holder(f"the RLJob {cluster_job}", owner=f"{cluster_job} {os.environ.get(JOB_UID_ENV, '')}")
        lease = Lease(run, holder)
        lease.check_free()
        plan = preflight(fitted(job.spec) if fit else job.spec, str(manifest.absolute().parent), run)
        check_same_run(plan, run)
        if is_finished(plan, run):
            check_model_is_there(run)
            monitor.finish(run.finished_step or 0, str(run.root / "model"))
            log.info("%s is already finished. Raise training.steps or training.epochs to train it further.", run.root)
        else:
            start = check_resumable(plan, run, is_retry=managed)
            run.check_writable()
            check_room(plan, run, start, is_retry=managed)
            warn_of_memory(plan, local=address is None)
            with lease.held():
                monitor.update(stage="Starting")
                with connected(plan, address, managed) as cluster, live_progress(monitor):
                    asyncio.run(_train(plan, run, cluster, monitor, retries=0 if managed else plan.spec.backoff_limit))
    print(summary(job.name, run))


async def _train(plan: "Plan", run: "RunFolder", cluster: "Cluster", monitor: "Monitor", retries: int) -> None:
    from rljob.driver.attempts import train

    stop = asyncio.Event()

    def ask_to_stop(number: int) -> None:
        if not stop.is_set():
            again = " Press Ctrl-C again to quit at once." if number == signal.SIGINT else ""
            log.info("Stopping, once the last trained step is saved.%s", again)
            stop.set()
        elif number == signal.SIGINT:
            sys.stderr.write("\x1b[?25h" if sys.stderr.isatty() else "")  # the live display has hidden the cursor
            os._exit(ExitCode.INTERRUPTED)

    with handling_signals(ask_to_stop):
        await train(plan, run, cluster, monitor, stop, retries)
