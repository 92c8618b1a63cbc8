"""`rljob run` and `rljob eval`."""

import asyncio
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from rljob.cli.errors import Ending
from rljob.cli.launch import connected, fitted, handling_signals, is_managed, monitored, only_producing
from rljob.errors import UserError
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
        from rljob.driver.preflight import is_finished, preflight
        from rljob.driver.resuming import check_model_is_there, check_resumable, check_room, check_same_run
        from rljob.driver.run_folder import Holder, Lease, RunFolder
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
    from rljob.driver.loop import train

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


def evaluate_job(manifest: Path, overrides: Sequence[str], model: str | None, fit: bool, address: str | None) -> None:
    if model:
        name = os.path.abspath(model) if os.path.exists(model) else model
        # A model that a run exported has its adapter merged in.
        replaced = [f"model.name={json.dumps(name, ensure_ascii=False)}", "model.revision=null", "model.lora=null"]
        overrides = [*overrides, *replaced]
    job = load_job(manifest, overrides)
    if not job.spec.data.eval:
        raise UserError("data.eval is empty, so there is nothing to evaluate on. Add a source to it.")
    from rljob.driver.loop import evaluate
    from rljob.driver.preflight import preflight
    from rljob.driver.status import Monitor
    from rljob.stats.catalogue import set_scores

    spec = only_producing(job.spec)
    with redirect_stdout(sys.stderr):
        plan = preflight(fitted(spec) if fit else spec, str(manifest.absolute().parent))
        with connected(plan, address, managed=False) as cluster:
            values = asyncio.run(evaluate(plan, cluster, Monitor("", job.name)))
    for set_name, (score,) in set_scores([{"step": 0, **values}], spec.evaluation.samples_per_prompt).items():
        print(f"Reward on {set_name}: {score}", file=sys.stderr)
    print(json.dumps(values))
