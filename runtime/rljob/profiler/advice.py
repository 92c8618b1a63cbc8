"""What a sweep's results so far come to: the ranking, the recommendation and its job."""

from dataclasses import dataclass
from itertools import product
from typing import Any

from rljob.profiler.folder import Line
from rljob.profiler.plan import Workload, job_for
from rljob.profiler.prepare import SweepPlan
from rljob.profiler.recommend import rank, recommended_job
from rljob.usercode import local_modules
from rljob_api.pods import bytes_of
from rljob_api.recommendation import Recommendation

_ROWS = 20  # of the ranking, for each workload


@dataclass(frozen=True)
class Advice:
    ranking: dict[Workload, list[Recommendation]]
    recommendation: Recommendation | None
    why_none: str | None

    @property
    def rows(self) -> list[Line]:
        return [
            {"rank": place, **workload._asdict(), **choice.model_dump(mode="json", exclude={"manifest_path"})}
            for workload, choices in self.ranking.items()
            for place, choice in enumerate(choices, 1)
        ]


def advise(plan: SweepPlan, results: list[Line], manifest_path: str) -> Advice:
    axes, sweep = plan.axes, plan.spec.sweep
    if sweep.memory_limit:  # it may have been lowered since they were measured
        limit = bytes_of(sweep.memory_limit)
        fitting = [line for line in results if line.get("peak_memory_bytes", 0) <= limit]
        results = [line | {"memory_bytes": min(limit, line.get("memory_bytes", 0))} for line in fitting]
    workloads = (
        Workload(*each) for each in product(axes.models, axes.datasets, axes.algorithms, axes.prompts_per_step)
    )
    ranking = {each: rank(plan.spec.job, each, results, sweep.accelerators)[:_ROWS] for each in workloads}
    if choices := ranking[plan.recommended_for]:
        return Advice(ranking, choices[0].model_copy(update={"manifest_path": manifest_path}), None)
    return Advice(ranking, None, _why_none(plan, results))


def job_manifest(plan: SweepPlan, choice: Recommendation, metadata: dict[str, Any]) -> dict[str, Any]:
    """An RLJob that runs from any folder: its paths are absolute, and it holds the user's modules."""
    workload = plan.recommended_for
    spec = recommended_job(job_for(plan.spec.job, plan.axes, workload), choice)
    # The run must not be given the sweep's own folder.
    fields = spec.model_dump(mode="json", exclude_defaults=True, exclude={"suspend": True, "storage": {"path"}})
    if (folder := plan.jobs[workload[:2]].code_folder) and (modules := local_modules(spec, folder)):
        fields["code"] = fields.get("code", {}) | {"files": spec.code.files | modules}
    kept = {key: metadata[key] for key in ("name", "namespace") if metadata.get(key)}
    return {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": kept, "spec": fields}


def _why_none(plan: SweepPlan, results: list[Line]) -> str:
    workload = plan.recommended_for
    for phase, keys in (("generate", Workload._fields[:2]), ("train", Workload._fields)):
        if phase not in plan.axes.phases:
            return f"A recommendation needs the {phase} phase. Add it to sweep.phases."
        wanted = {"phase": phase} | {key: getattr(workload, key) for key in keys}
        if not any("error" not in line and all(line[key] == wanted[key] for key in wanted) for line in results):
            return f"No {phase} setup of {workload.model} on {workload.dataset} has been measured within the limits."
    return "No measured layout fits in sweep.accelerators beside an engine. Raise it."
