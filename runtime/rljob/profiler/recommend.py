"""From a sweep's results to predicted step times, and the fastest way to run a job."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rljob.profiler.plan import Workload, laid_out
from rljob_api.job import Spec
from rljob_api.recommendation import Allocation, Layout, Recommendation

Result = dict[str, Any]  # a line of results.jsonl

_MEMORY_MARGIN = 0.95  # for a number of ranks that was not measured


class Engines:
    """One layout's measurements, as the time that an engine takes for any number of groups."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.layout = Layout(**results[0]["layout"])
        self.handover = max(result.get("handover_seconds", 0) for result in results)
        points = {1: max(result["group_seconds"] for result in results)}
        points |= {math.ceil(result["prompts_per_step"] / self.layout.data): result["seconds"] for result in results}
        self._groups = sorted(points)
        self._seconds = [points[groups] for groups in self._groups]

    def seconds(self, groups: float) -> float:
        """Beyond the largest batch that was measured, the engine is taken to be full."""
        return float(np.interp(groups, self._groups, self._seconds)) * max(1, groups / self._groups[-1])


def step_seconds(engines: Engines, groups: int, training: float, transfer: float, staleness: int) -> float:
    """`groups` is an engine's share of a step, and `transfer` the time from new weights to an engine that has them."""
    if staleness == 0:
        return engines.seconds(groups) + training + transfer

    def keeps_up(step: float) -> bool:
        # A prompt is admitted `staleness` + 1 steps before the weights that it trains are out. By Little's law, the
        # longer it may take, the more groups an engine has at once.
        allowed = (staleness + 1) * step - training - transfer
        return engines.seconds(groups * max(1, allowed / step)) <= allowed

    low, high = training, engines.seconds(groups * (staleness + 1)) + training + transfer
    if keeps_up(low):
        return low
    while high > low * 1.0001:
        middle = (low + high) / 2
        low, high = (low, middle) if keeps_up(middle) else (middle, high)
    return high


def rank(job: Spec, workload: Workload, results: Sequence[Result], accelerators: int | None) -> list[Recommendation]:
    """For each pair of a measured engine layout and a measured training setup, its best split. Fastest first."""
    measured = [
        result
        for result in results
        if "error" not in result and (result["model"], result["dataset"]) == (workload.model, workload.dataset)
    ]
    by_tensor: dict[int, list[Result]] = {}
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
        for engines in map(Engines, by_tensor.values())
        for training in trained
    )
    return sorted(filter(None, choices), key=_cost)


def recommended_job(job: Spec, choice: Recommendation) -> Spec:
    spec = laid_out(job, "generate", choice.producers.layout)
    spec = laid_out(spec, "train", choice.consumers.layout, choice.max_tokens_per_microbatch)
    roles = {"consumers": choice.consumers} | ({} if job.producers.colocate else {"producers": choice.producers})
    sizes = {name: role.model_dump(include={"replicas", "gpus"}) for name, role in roles.items()}
    if bounds := job.producers.autoscale:  # or the job would start at another size than was predicted for
        pods = choice.producers.replicas
        wider = {"min_replicas": min(bounds.min_replicas, pods), "max_replicas": max(bounds.max_replicas, pods)}
        sizes["producers"]["autoscale"] = bounds.model_copy(update=wider)
    return spec.model_copy(update={name: getattr(spec, name).model_copy(update=size) for name, size in sizes.items()})


def _cost(choice: Recommendation) -> tuple[float, bool, float]:
    """Where one role sets the pace, a measured size wins, and then the other role's reserve."""
    return choice.step_seconds, choice.extrapolated, choice.producers.seconds + choice.consumers.seconds


def _choices(job: Spec, engines: Engines, training: Result, accelerators: int | None) -> Iterator[Recommendation]:
    layout, tensor = Layout(**training["layout"]), engines.layout.tensor
    handover = engines.handover + training.get("handover_seconds", 0)
    # An engine's own time to fetch and apply a version is not measured, and is taken to equal that to publish it.
    transfer = 2 * training["publish_seconds"] - training["capture_seconds"] + handover
    staleness = 0 if training.get("shares_cores") else job.staleness_bound  # overlapping makes no more cores
    for producing, consuming in _splits(job, layout.ranks // layout.data, accelerators):
        count, growth = producing // tensor, layout.ranks / consuming
        needed = training["peak_memory_bytes"] + training["sharded_bytes"] * (growth - 1)
        room = training["memory_bytes"] * (1 if growth <= 1 else _MEMORY_MARGIN)
        if not count or needed > room or (job.producers.colocate and consuming % tensor):
            continue
        groups = math.ceil(training["prompts_per_step"] / count)
        seconds = training["seconds"] * growth + training["capture_seconds"]
        engine_layout = Layout(data=count, tensor=tensor)
        consumer_layout = layout.model_copy(update={"data": layout.data * consuming // layout.ranks})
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
    pods, consumers = job.engine_pods, job.consumers
    own = pods.replicas * pods.ranks_per_pod, consumers.ranks
    alike = pods.gpus and consumers.gpus and pods.pool == consumers.pool and not job.producers.colocate
    if not accelerators and not alike:
        yield own
        return
    total, pod = accelerators or sum(own), consumers.ranks_per_pod
    fitting = [ranks for ranks in range(ranks_per_copy, total + 1, ranks_per_copy) if ranks < pod or ranks % pod == 0]
    for ranks in fitting:
        yield ranks if job.producers.colocate else total - ranks, ranks


def _allocation(pod: int, layout: Layout, multiple: int, seconds: float) -> Allocation:
    """In the largest pods, up to the job's own, that the ranks fill."""
    gpus = max((size for size in range(multiple, pod + 1, multiple) if layout.ranks % size == 0), default=0)
    return Allocation(replicas=layout.ranks // max(1, gpus), gpus=gpus, layout=layout, seconds=_rounded(seconds))


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")
