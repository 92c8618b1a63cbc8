"""`checkpoint.keepBest`: which checkpoints are best by a stat.

The ranking has no state of its own. It is read from `metrics.jsonl`, so it is the same after a resume.
"""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from rljob.errors import UserError
from rljob.stats.catalogue import STATS, look_up
from rljob_api.job import Spec
from rljob_api.outputs import KeepBest


def check_keep_best(spec: Spec) -> None:
    """Refuses a metric that the job will not have."""
    best = spec.checkpoint.keep_best
    if not best:
        return
    problem = f"checkpoint.keepBest.metric is {best.metric!r}"
    sets = list(spec.data.eval_sets)
    found = look_up(best.metric)
    if not found:
        keys = {stat.key.replace("{set}", name) for stat in STATS for name in sets or ["NAME"]}
        close = difflib.get_close_matches(best.metric, [key for key in keys if "{" not in key], n=1)
        remedy = f"Did you mean {close[0]}?" if close else "Name a key of metrics.jsonl, such as eval/NAME/accuracy."
        raise UserError(f"{problem}, which is no stat. {remedy}")
    labels = found[1]
    if "set" not in labels:
        return
    if labels["set"] not in sets:
        raise UserError(f"{problem}, but the sets in data.eval are: {', '.join(sets) or 'none'}. Name one of them.")
    if not spec.evaluation.every_steps:
        raise UserError(f"{problem}, but only the last step is evaluated. Set evaluation.everySteps.")


def ranked_steps(best: KeepBest, lines: Iterable[Mapping[str, Any]], steps: Collection[int]) -> dict[int, float]:
    """Those of the steps that have the stat, with its value. The best is first, and of equals the earliest."""
    values = {line["step"]: line.get(best.metric) for line in lines if line["step"] in steps}
    scored = {step: value for step, value in values.items() if value is not None}
    sign = -1 if best.direction == "highest" else 1
    return dict(sorted(scored.items(), key=lambda each: (sign * each[1], each[0])))


def evaluated_every(spec: Spec) -> int | None:
    """The steps between two evaluations, if those rank the checkpoints. Each such step is then saved."""
    best = spec.checkpoint.keep_best
    return spec.evaluation.every_steps if best and best.metric.startswith("eval/") else None


def steps_to_keep(spec: Spec, ranked: Collection[int], latest: int) -> set[int]:
    """The best steps, and the one whose evaluation may yet make it one. Evaluations run one at a time."""
    assert spec.checkpoint.keep_best
    kept = set(list(ranked)[: spec.checkpoint.keep_best.count])
    every = evaluated_every(spec)
    if every and (evaluating := latest - latest % every) not in ranked:
        kept.add(evaluating)
    return kept
