"""`rljob check`."""

import json
import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from rljob_api.job import Spec
from rljob_api.manifest import load_manifest
from rljob_api.profile import ProfileSpec

if TYPE_CHECKING:
    from rljob.driver.preflight import Plan

log = logging.getLogger(__name__)


def check_job(manifest: Path, overrides: Sequence[str], show: int) -> None:
    job, folder = load_manifest(manifest, overrides), str(manifest.absolute().parent)
    with redirect_stdout(sys.stderr):
        plan, verdict = _profile(job.spec, folder) if isinstance(job.spec, ProfileSpec) else _job(job.spec, folder)
    for prompt in islice(plan.data.train.in_file_order(), show):
        tools = {"tools": prompt.tools} if prompt.tools else {}
        shown = {"messages": prompt.messages, **tools, "answer": prompt.answer}
        print(json.dumps(shown, ensure_ascii=False, default=str))
    print(f"{job.name} is ready: {verdict}.", file=sys.stderr)


def _job(spec: Spec, folder: str) -> tuple["Plan", str]:
    from rljob.driver.preflight import preflight
    from rljob.profiler.estimate import needs

    plan = preflight(spec, folder)
    roles = needs(plan, local=True)
    print("Estimated peak memory, in GiB where no unit is given:", *roles, sep="\n  ")
    if any(need.estimate.pods.gpus and not need.room for need in roles):
        print("  To compare this with the accelerators, give the roles a `pool` that has `acceleratorMemory`.")
    for warning in (warning for need in roles for warning in need.warnings):
        log.warning("%s", warning)
    sets = [f"{len(prompts):,} in {name}" for name, prompts in plan.data.eval.items()]
    prompts = ", ".join([f"{len(plan.data.train):,} training prompt{'s' * (len(plan.data.train) != 1)}", *sets])
    return plan, f"{plan.spec.model.name} on the {plan.engine} engine, {prompts}"


def _profile(spec: ProfileSpec, folder: str) -> tuple["Plan", str]:
    from rljob.profiler.prepare import prepare
    from rljob.profiler.tables import left_out_lines

    plan = prepare(spec, folder)
    print(*plan.setups, *left_out_lines(plan), sep="\n")
    return plan.jobs[plan.recommended_for[:2]], f"{len(plan.setups):,} setups, and {len(plan.left_out):,} left out"
