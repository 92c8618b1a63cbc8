"""`rljob run`."""

import asyncio
import logging
import os
import signal
import sys

from rljob.cli.display import live_progress, summary
from rljob.cli.launch import Launch, connected, fitted, handling_signals
from rljob.cli.records import copying_live_output, keep_log_if_own, keeping_log_and_report
from rljob.driver.loop import train
from rljob.driver.preflight import Plan, is_finished, preflight
from rljob.driver.protocols import Cluster
from rljob.driver.resuming import check_model_is_there, check_resumable, check_room, check_same_run
from rljob.driver.run_folder import Holder, Lease, RunFolder
from rljob.driver.status import Monitor
from rljob.profiler.capacity import warn_of_memory
from rljob_api.driver import JOB_UID_ENV, RECOVERY_ENV
from rljob_api.errors import ExitCode
from rljob_api.job import RLJob

log = logging.getLogger(__name__)


def run_job(job: RLJob, output: str | None, launch: Launch) -> None:
    """Checks the job against its run folder, trains what is left to train, and prints the summary."""
    managed = launch.managed
    monitor = launch.monitor
    retries: int | None = job.spec.backoff_limit
    if managed:
        retries = None if os.environ.get(RECOVERY_ENV) else 0
    monitor.update(recovers_in_place=retries != 0)
    cluster_job = f"{job.metadata.get('namespace')}/{job.name}" if managed else None
    run = RunFolder(output or os.path.join("runs", job.name), cluster_job)
    holder = Holder(f"`rljob run` of {job.name}")
    if managed:
        holder = Holder(f"the RLJob {cluster_job}", owner=f"{cluster_job} {os.environ.get(JOB_UID_ENV, '')}")
    lease = Lease(run, holder)
    lease.check_free()
    keep_log_if_own(run)
    plan = preflight(fitted(job.spec) if launch.fit else job.spec, launch.folder, run)
    check_same_run(plan, run)
    if is_finished(plan, run):
        check_model_is_there(run)
        monitor.finish(run.finished_step or 0, str(run.root / "model"))
        log.info("%s is already finished. Raise training.steps or training.epochs to train it further.", run.root)
    else:
        start = check_resumable(plan, run, is_retry=managed)
        run.check_writable()
        check_room(plan, run, start, is_retry=managed)
        needs = warn_of_memory(plan, local=launch.address is None)
        with lease.held(), keeping_log_and_report(run):
            monitor.update(stage="Starting", needs=needs)
            with connected(plan, launch.address, managed) as cluster, live_progress(monitor), copying_live_output():
                asyncio.run(_train(plan, run, cluster, monitor, retries))
    print(summary(job.name, run), file=launch.stdout)


async def _train(plan: Plan, run: RunFolder, cluster: Cluster, monitor: Monitor, retries: int | None) -> None:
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
