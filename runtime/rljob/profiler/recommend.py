"""From a sweep's results to predicted step times, a ranking, and the job that runs in the fastest way."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product, starmap
from typing import Any

import numpy as np

from rljob.profiler.preflight import SweepPlan
from rljob.profiler.setups import Line, Workload, job_for, laid_out, replicas_in
from rljob.usercode import local_modules
from rljob_api.job import Spec
from rljob_api.pods import bytes_of
from rljob_api.recommendation import Allocation, Layout, Recommendation

_ROWS = 20  # of the ranking, for each workload
_MEMORY_MARGIN = 0.95  # for a number of ranks that was not measured


class EngineTimes:
    """One layout's measurements, as the time that an engine takes for any number of groups."""

    def __init__(self, results: Sequence[Line]) -> None:
        self.layout = Layout(**results[0]["layout"])
        self.handover = max(result.get("handover_seconds", 0) for result in results)
        points = {1: max(result["group_seconds"] for result in results)}
        points |= {math.ceil(result["prompts_per_step"] / self.layout.data): result["seconds"] for result in results}
        self._groups = sorted(points)
        self._seconds = [points[groups] for groups in self._groups]

    def seconds(self, groups: float) -> float:
        """Interpolates. Beyond the largest batch that was measured, the engine is taken to be full."""
        return float(np.interp(groups, self._groups, self._seconds)) * max(1, groups / self._groups[-1])


def step_seconds(engines: EngineTimes, groups: int, training: float, transfer: float, staleness: int) -> float:
    """Predicts a step. `groups` is an engine's share, and `transfer` the time until it has the new weights."""
    if staleness == 0:
        return engines.seconds(groups) + training + transfer

    def keeps_up(step: float) -> bool:
        # A prompt is admitted `staleness` + 1 steps before the weights that it trains are out. By Little's law, the
        # longer it may take, the more groups an engine has at once.
        allowed = (staleness + 1) * step - training - transfer
        return engines.seconds(groups * max(1, allowed / step)) <= allowed

    low = training
    high = engines.seconds(groups * (staleness + 1)) + training + transfer
    if keeps_up(low):
        return low
    while high > low * 1.0001:
        middle = (low + high) / 2
        if keeps_up(middle):
            high = middle
        else:
            low = middle
    return high


def rank(job: Spec, workload: Workload, results: Sequence[Line], accelerators: int | None) -> list[Recommendation]:
    """For each pair of a measured engine layout and a measured training setup, its best split. Fastest first."""
    measured = [
        result
        for result in results
        if "error" not in result and (result["model"], result["dataset"]) == (workload.model, workload.dataset)
    ]
    by_tensor: dict[int, list[Line]] = {}
    for result in measured:
        if result["phase"] == "generate":
            by_tensor.setdefault(result["layout"]["tensor"], []).append(result)
    trained = [
        result
        for result in measured
        if result["phase"] == "train" and (result["algorithm"], result["prompts_per_step"]) == workload[2:]
    ]
    choices = (
        min(_choices(job, engines, training, accelerators), key=_cost, default=None)
        for engines in map(EngineTimes, by_tensor.values())
        for training in trained
    )
    return sorted(filter(None, choices), key=_cost)


def recommended_job(job: Spec, choice: Recommendation) -> Spec:
    spec = laid_out(job, "generate", choice.producers.layout)
    spec = laid_out(spec, "train", choice.consumers.layout, choice.max_tokens_per_microbatch)
    roles = {"consumers": choice.consumers} | ({} if job.producers.colocate else {"producers": choice.producers})
    sizes = {name: role.model_dump(include={"replicas", "gpus"}) for name, role in roles.items()}
    bounds = job.producers.autoscale
    if bounds:  # or the job would start at another size than was predicted for
        pods = choice.producers.replicas
        wider = {"min_replicas": min(bounds.min_replicas, pods), "max_replicas": max(bounds.max_replicas, pods)}
        sizes["producers"]["autoscale"] = bounds.model_copy(update=wider)
    return spec.model_copy(update={name: getattr(spec, name).model_copy(update=size) for name, size in sizes.items()})


def _cost(choice: Recommendation) -> tuple[float, bool, float]:
    """The sort key. Where one role sets the pace, a measured size wins, and then the other role's reserve."""
    return choice.step_seconds, choice.extrapolated, choice.producers.seconds + choice.consumers.seconds


def _choices(job: Spec, engines: EngineTimes, training: Line, accelerators: int | None) -> Iterator[Recommendation]:
    """Every split of the accelerators between these engines and this training setup in which both fit."""
    layout = Layout(**training["layout"])
    tensor = engines.layout.tensor
    handover = engines.handover + training.get("handover_seconds", 0)
    # An engine's own time to fetch and apply a version is not measured, and is taken to equal that to publish it.
    transfer = 2 * training["publish_seconds"] - training["capture_seconds"] + handover
    staleness = 0 if training.get("shares_cores") else job.staleness_bound  # overlapping makes no more cores
    for producing, consuming in _splits(job, layout.ranks // layout.data, accelerators):
        count = producing // tensor
        growth = layout.ranks / consuming
        consumer_layout = layout.model_copy(update={"data": layout.data * consuming // layout.ranks})
        shard_growth = growth * replicas_in(job, consumer_layout) / replicas_in(job, layout)
        needed = training["peak_memory_bytes"] + training["sharded_bytes"] * (shard_growth - 1)
        room = training["memory_bytes"] * (1 if shard_growth <= 1 else _MEMORY_MARGIN)
        if not count or needed > room or (job.producers.colocate and consuming % tensor):
            continue
        groups = math.ceil(training["prompts_per_step"] / count)
        seconds = training["seconds"] * growth + training["capture_seconds"]
        engine_layout = Layout(data=count, tensor=tensor)
        yield Recommendation(
            producers=_allocation(job.engine_pods.gpus, engine_layout, tensor, engines.seconds(groups)),
            consumers=_allocation(job.consumers.gpus, consumer_layout, 1, seconds),
            max_tokens_per_microbatch=training["max_tokens_per_microbatch"],
            step_seconds=_rounded(step_seconds(engines, groups, seconds, transfer, staleness)),
            overlapped=job.staleness_bound > 0,
            extrapolated=(engine_layout, consumer_layout) != (engines.layout, layout),
        )


def _splits(job: Spec, ranks_per_copy: int, accelerators: int | None) -> Iterator[tuple[int, int]]:
    """The producers' and the consumers' ranks. Consumers fill whole pods, or part of one."""
    pods = job.engine_pods
    consumers = job.consumers
    own = pods.replicas * pods.ranks_per_pod, consumers.ranks
    alike = pods.gpus and consumers.gpus and pods.pool == consumers.pool and not job.producers.colocate
    if not accelerators and not alike:
        yield own
        return
    total = accelerators or sum(own)
    pod = consumers.ranks_per_pod
    fitting = [ranks for ranks in range(ranks_per_copy, total + 1, ranks_per_copy) if ranks < pod or ranks % pod == 0]
    for ranks in fitting:
        yield ranks if job.producers.colocate else total - ranks, ranks


def _allocation(pod: int, layout: Layout, multiple: int, seconds: float) -> Allocation:
    """A role in the largest pods, up to the job's own, that the ranks fill."""
    gpus = max((size for size in range(multiple, pod + 1, multiple) if layout.ranks % size == 0), default=0)
    return Allocation(replicas=layout.ranks // max(1, gpus), gpus=gpus, layout=layout, seconds=_rounded(seconds))


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")


@dataclass(frozen=True)
class Advice:
    """What a sweep's results so far come to: a ranking for each workload, and a recommendation or why there is none."""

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
    axes = plan.axes
    sweep = plan.spec.sweep
    if sweep.memory_limit:  # it may have been lowered since they were measured
        limit = bytes_of(sweep.memory_limit)
        fitting = [line for line in results if line.get("peak_memory_bytes", 0) <= limit]
        results = [line | {"memory_bytes": min(limit, line.get("memory_bytes", 0))} for line in fitting]
    workloads = starmap(Workload, product(axes.models, axes.datasets, axes.algorithms, axes.prompts_per_step))
    ranking = {each: rank(plan.spec.job, each, results, sweep.accelerators)[:_ROWS] for each in workloads}
    choices = ranking[plan.recommended_for]
    if choices:
        return Advice(ranking, choices[0].model_copy(update={"manifest_path": manifest_path}), None)
    return Advice(ranking, None, _why_none(plan, results))


def job_manifest(plan: SweepPlan, choice: Recommendation, metadata: dict[str, Any]) -> dict[str, Any]:
    """An RLJob that runs from any folder: its paths are absolute, and it holds the user's modules."""
    workload = plan.recommended_for
    spec = recommended_job(job_for(plan.spec.job, plan.axes, workload), choice)
    # The run must not be given the sweep's own folder.
    fields = spec.model_dump(mode="json", exclude_defaults=True, exclude={"suspend": True, "storage": {"path"}})
    folder = plan.jobs[workload[:2]].code_folder
    modules = local_modules(spec, folder) if folder else {}
    if modules:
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
