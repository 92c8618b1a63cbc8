"""`rljob eval`."""

import asyncio
import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from rljob.cli.machine import connected, fitted, only_producing
from rljob.errors import UserError
from rljob_api.manifest import load_job


def evaluate_job(manifest: Path, overrides: Sequence[str], model: str | None, fit: bool, address: str | None) -> None:
    if model:
        name = os.path.abspath(model) if os.path.exists(model) else model
        # A model that a run exported has its adapter merged in.
        replaced = [f"model.name={json.dumps(name, ensure_ascii=False)}", "model.revision=null", "model.lora=null"]
        overrides = [*overrides, *replaced]
    job = load_job(manifest, overrides)
    if not job.spec.data.eval:
        raise UserError("data.eval is empty, so there is nothing to evaluate on. Add a source to it.")
    from rljob.driver.attempts import evaluate
    from rljob.driver.preflight import preflight
    from rljob.driver.status import Monitor
    from rljob.stats.evaluations import set_scores

    spec = only_producing(job.spec)
    with redirect_stdout(sys.stderr):
        plan = preflight(fitted(spec) if fit else spec, str(manifest.absolute().parent))
        with connected(plan, address, managed=False) as cluster:
            values = asyncio.run(evaluate(plan, cluster, Monitor("", job.name)))
    for set_name, (score,) in set_scores([{"step": 0, **values}], spec.evaluation.samples_per_prompt).items():
        print(f"Reward on {set_name}: {score}", file=sys.stderr)
    print(json.dumps(values))
