"""`rljob profile`."""

import asyncio
import logging
import os
from contextlib import redirect_stdout
from functools import partial
from typing import Any

from rljob.cli.display import live_progress
from rljob.cli.launch import Launch, connected, fitted, handling_signals
from rljob.cli.manifest import as_yaml
from rljob.driver.changes import by_path
from rljob.driver.status import Monitor
from rljob.errors import Interrupted, UserError
from rljob.profiler.measure import Bench
from rljob.profiler.preflight import SweepPlan, prepare
from rljob.profiler.recommend import Advice, advise, job_manifest
from rljob.profiler.sweep import JOB, SweepFolder, SweepRunner, settled
from rljob.profiler.tables import left_out_lines, print_tables
from rljob.redaction import HIDDEN, public_spec
from rljob_api.profile import RLProfile

log = logging.getLogger(__name__)


def run_profile(profile: RLProfile, output: str | None, launch: Launch) -> None:
    """Measures the setups that the sweep's folder has no result for, and prints the tables."""
    monitor = launch.monitor
    folder = SweepFolder(output or os.path.join("runs", f"{profile.name}.profile"))
    spec = fitted(profile.spec) if launch.fit else profile.spec
    plan = prepare(spec, launch.folder, resuming=bool(folder.results))
    for line in left_out_lines(plan):
        log.info("%s", line)
    if not launch.managed:  # a person has run this again, and may have mended the cause
        folder.forget_crashes()
    folder.write_plan({"name": profile.name}, [setup.line for setup in plan.setups])
    record = partial(_record, profile, plan, folder, monitor)
    record()
    if waiting := [setup for setup in plan.setups if setup.id not in settled(plan, folder)]:
        log.info("Measuring %d of %d setups", len(waiting), len(plan.setups))
        monitor.update(stage="Starting")
        with connected(plan.job_of(waiting[0]), launch.address, launch.managed) as cluster, live_progress(monitor):
            from rljob.cluster.bench import RayBench

            bench = RayBench(cluster.placement, plan.spec.sweep)
            asyncio.run(_sweep(SweepRunner(plan, folder, monitor, record), bench, launch.managed))
    advice = record()
    results = list(settled(plan, folder).values())
    if all("error" in line for line in results):
        raise UserError(f"No setup could be measured. The first was {plan.setups[0]}: {results[0]['error']}")
    monitor.update(stage="Done", remaining_seconds=0, recommendation=advice.recommendation)
    if advice.why_none:
        log.warning("%s", advice.why_none)
    with redirect_stdout(launch.stdout):
        print_tables(plan, results, advice)


def _record(profile: RLProfile, plan: SweepPlan, folder: SweepFolder, monitor: Monitor) -> Advice:
    """Writes the results so far, and all that follows from them."""
    results = list(settled(plan, folder).values())
    folder.write_results(results)
    advice = advise(plan, results, str(folder.root / JOB))
    if advice.recommendation:
        folder.root.write(JOB, _public_yaml(job_manifest(plan, advice.recommendation, profile.metadata)).encode())
    else:
        folder.root.remove(JOB)
    summary = {
        "name": profile.name,
        "spec": plan.spec.model_dump(mode="json"),
        "finished": len(results) == len(plan.setups),
        "left_out": [setup.line | {"reason": reason} for setup, reason in plan.left_out],
        "ranking": advice.rows,
        "recommendation": advice.recommendation and advice.recommendation.model_dump(mode="json"),
        "no_recommendation": advice.why_none,
    }
    folder.write_summary(summary)
    monitor.update(step=len(results), total_steps=len(plan.setups), last_checkpoint=len(results) or None)
    return advice


def _public_yaml(manifest: dict[str, Any]) -> str:
    """Whoever reads the sweep's folder must not get its secrets."""
    public = public_spec(manifest["spec"])
    given = dict(by_path(manifest["spec"]))
    hidden = [f"#   {path}\n" for path, value in by_path(public) if value != given[path]]
    heading = [f"# Put your own values back in place of {HIDDEN} in:\n", *hidden] if hidden else []
    return "".join([*heading, as_yaml(manifest | {"spec": public})])


async def _sweep(runner: SweepRunner, bench: Bench, managed: bool) -> None:
    sweeping = asyncio.ensure_future(runner.run(bench))
    try:
        with handling_signals(lambda _: sweeping.cancel()):
            await sweeping
    except asyncio.CancelledError:
        if not managed:  # the operator also stops us when a setup has got its pod killed
            runner.forgive()
        raise Interrupted from None
    finally:
        bench.discard()
