"""Compares each role's estimate with the memory that it will have: on an accelerator, in a pod and in its store.

Where nobody has set a pod's requests, the operator takes them from here.
"""

import json
import logging
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from rljob.core.colocation import choose_residency
from rljob.core.roles import TRAINER_ROLES
from rljob.driver.preflight import Plan
from rljob.models.download import missing_models
from rljob.models.resolve import WEIGHTS_INDEX, load_config, model_folder
from rljob.models.shape import Shape, classifier_parameters
from rljob.producer.engines.vllm.launch import VLLM_SHARE
from rljob.profiler.estimate import (
    Estimate,
    colocated_demand,
    episode_tokens,
    estimate_driver,
    estimate_rank,
    estimate_roles,
)
from rljob.profiler.gauge import GIB, MIB, gib
from rljob_api.job import Spec, role_field
from rljob_api.model import Model
from rljob_api.pods import ACCELERATOR_MEMORY_ENV, MAX_NEED, POD_MEMORY_ENV, PodMemory, PodNeed, Pods, bytes_of
from rljob_api.roles import CONSUMER, PRODUCER

log = logging.getLogger(__name__)

DRIVER = "driver"
_REQUEST_SLACK = GIB  # the estimate is not exact enough to warn of less
_SPILLING_THRESHOLD = 0.8  # Ray begins to spill when its store is this full
_SMALL_DOWNLOAD = 4 * GIB  # any node has room for less
_SCRATCH_BYTES = 2 * GIB  # an allowance for compilers' caches and logs
_TRAINING_REMEDIES = {
    "activations": "Add sequence ranks, or leave out training.maxTokensPerMicrobatch and activationCheckpointing.",
    "optimiser": "Add ranks, lower parallelism.replicate, set training.offload or use model.lora.",
    "gathered": "Add pipeline, tensor or expert parallelism, or leave out training.syncEveryMicrobatch.",
}


@dataclass(frozen=True)
class Need:
    """A role's estimate beside the memory that it will have, as `rljob check` prints it."""

    role: str
    estimate: Estimate
    room: int | None  # of one accelerator, if the role has them and their size is known
    pod_bytes: int  # the peak of a pod's host memory. 0 for colocated producers, which the consumers' includes
    warnings: list[str]
    store_bytes: int = 0  # the smallest object store in which a pod spills nothing
    least_pod_bytes: int = 0  # `pod_bytes` without the copies that Ray drops on a smaller node

    def __str__(self) -> str:
        estimate = self.estimate
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in estimate.parts.items() if size >= GIB / 20)
        if not estimate.pods.gpus:
            worker = {PRODUCER: " for each engine", DRIVER: ""}.get(self.role, " for each rank")
            return f"{self.role}: {gib(estimate.peak)}{worker} ({parts})"
        room = f" of {gib(self.room)}" if self.room else ""
        host = f", and {gib(self.pod_bytes)} of host memory for each pod" if self.pod_bytes else ""
        return f"{self.role}: {gib(estimate.peak)}{room} on each accelerator ({parts}){host}"


def needs(plan: Plan, local: bool, on_pods: bool = False) -> list[Need]:
    """What each role needs, and last the driver.

    With `local`, this machine stands in for sizes that the manifest does not give. With `on_pods`, pods are taken to be
    as the manifest has them, unless the operator has said what they are.
    """
    spec = plan.spec
    lengths = episode_tokens(plan)
    estimates = estimate_roles(spec, *lengths, plan.engine) | {DRIVER: estimate_driver(plan, *lengths)}
    accelerated = {role: each.pods for role, each in estimates.items() if each.pods.gpus}
    rooms = {role: _accelerator_bytes(spec, role, pods, local) for role, pods in accelerated.items()}
    for role, room in rooms.items():
        if room and role == CONSUMER and spec.takes_turns:
            estimates[role] = _colocated_rank(plan, *lengths, room)
        elif room and role in TRAINER_ROLES:
            estimates[role] = estimate_rank(spec, *lengths, role, room)

    found = []
    for role, estimate in estimates.items():
        warnings = list(_accelerator_warnings(plan, role, estimate, rooms.get(role)))
        pod_bytes = store_bytes = least_bytes = 0
        if not (role == PRODUCER and spec.producers.colocate):
            sharing = [estimate, *([estimates[PRODUCER]] if role == CONSUMER and spec.takes_turns else [])]
            store_bytes = round(_pinned_bytes(sharing) / _SPILLING_THRESHOLD)
            pod = _pod_memory(spec, role, on_pods)
            if pod:
                pod = pod.model_copy(update={"store": max(pod.store, min(store_bytes, pod.largest_store))})
            pod_bytes = _pod_bytes(sharing, pod)
            least_bytes = round(sum(each.outside_store + each.pinned for each in sharing))
            if pod:
                warnings += _pod_warnings(role, pod_bytes, _pinned_bytes(sharing), pod)
            elif local and not estimate.pods.gpus and pod_bytes > (total := psutil.virtual_memory().total):
                warnings.append(
                    f"{_field(role)} will probably not fit on this machine: about {gib(pod_bytes)} of its "
                    f"{gib(total)}. {_remedy(plan, role, estimate)}"
                )
        found.append(Need(role, estimate, rooms.get(role), pod_bytes, warnings, store_bytes, least_bytes))
    return found


def warn_of_memory(plan: Plan, local: bool) -> dict[str, PodNeed]:
    """Logs each role's warnings. Returns what each role's pods need, for the operator, unless the run is local."""
    found = needs(plan, local)
    for need in found:
        for warning in need.warnings:
            log.warning("%s", warning)
    return {need.role: _pod_need(plan.spec, need) for need in found if need.pod_bytes and not local}


def _pod_need(spec: Spec, need: Need) -> PodNeed:
    sizes = {"memory": need.least_pod_bytes, "store": need.store_bytes, "disk": _disk_bytes(spec, need.role)}
    return PodNeed(**{name: min(math.ceil(size / MIB), MAX_NEED) for name, size in sizes.items()})


def _disk_bytes(spec: Spec, role: str) -> int:
    """What a pod writes to its node's disk if the job has no cache, or 0 if that is too little to ask for."""
    roles = [role, PRODUCER] if role == CONSUMER and spec.takes_turns else [role]
    models = {(model.name, model.revision): model for each in roles for model in missing_models(spec, each)}
    downloads = sum(_stored_bytes(spec, model) for model in models.values())
    return downloads + _SCRATCH_BYTES if downloads > _SMALL_DOWNLOAD else 0


def _stored_bytes(spec: Spec, model: Model) -> int:
    """The size of a model's weights on the hub. Only a model in several files states it."""
    index = Path(model_folder(model, weights=False), WEIGHTS_INDEX)
    if index.is_file() and (size := json.loads(index.read_bytes()).get("metadata", {}).get("total_size")):
        return int(size)
    is_classifier = any(reward.model == model for reward in spec.rewards)
    parameters = classifier_parameters(model) if is_classifier else Shape.of(model).parameters
    return parameters * getattr(load_config(model).dtype, "itemsize", 4)


def _colocated_rank(plan: Plan, prompt: int, answer: int, room: int) -> Estimate:
    """A consumer rank, with the sleeping engine on its accelerator and what it offloads on its host."""
    demand = colocated_demand(plan.spec, prompt, answer, plan.context_length, plan.engine)
    residency = choose_residency(plan.spec, demand, room)
    engine = residency.beside_trainer(demand)
    rank = estimate_rank(plan.spec, prompt, answer, CONSUMER, round(room - engine))
    offloaded = sum(demand.state[part] for part in residency.offloaded)
    return replace(rank, device=rank.device | {"engine": engine}, host=rank.host | {"offloaded": offloaded})


def _pinned_bytes(sharing: list[Estimate]) -> int:
    """The least that the store of a pod with these roles must hold."""
    return round(sum(estimate.pinned for estimate in sharing))


def _pod_bytes(sharing: list[Estimate], pod: PodMemory | None) -> int:
    """The peak of a pod's host memory. Ray keeps the copies that it has fetched for as long as its store has room."""
    fetched = max(estimate.fetched for estimate in sharing)
    store = max(_pinned_bytes(sharing), min(fetched, pod.store) if pod else fetched)
    return round(sum(estimate.outside_store for estimate in sharing) + store)


def _field(role: str) -> str:
    return DRIVER if role == DRIVER else role_field(role)


def _remedy(plan: Plan, role: str, estimate: Estimate) -> str:
    if role == DRIVER:
        return "Lower training.promptsPerStep or rollout.maxStaleness."
    if role in TRAINER_ROLES:
        return _TRAINING_REMEDIES.get(max(estimate.device, key=estimate.device.__getitem__), "Add ranks.")
    if role == PRODUCER and plan.engine == "vllm":
        return "Raise producers.parallelism.tensor."
    return "Give it larger accelerators, or a smaller model."


def _accelerator_warnings(plan: Plan, role: str, estimate: Estimate, room: int | None) -> Iterator[str]:
    if room and role == PRODUCER and plan.engine == "vllm":
        room = int(room * float(plan.spec.rollout.engine_args.get("gpu_memory_utilization", VLLM_SHARE)))
    if room and estimate.peak > room:
        yield (
            f"{_field(role)} will probably not fit: about {gib(estimate.peak)} on accelerators with {gib(room)}. "
            f"{_remedy(plan, role, estimate)}"
        )


def _pod_warnings(role: str, peak: int, pinned: int, pod: PodMemory) -> Iterator[str]:
    field = _field(role)
    if pod.limit and peak > pod.limit:
        yield (
            f"{field} will probably not fit: about {gib(peak)} in a pod. "
            f"Raise {field}.resources.limits.memory from {gib(pod.limit)}."
        )
    elif peak > pod.request + _REQUEST_SLACK and not pod.request_follows:
        yield (
            f"{field} may be evicted, or land on too small a node: about {gib(peak)} in a pod. "
            f"Raise {field}.resources.requests.memory from {gib(pod.request)}."
        )
    if pinned > pod.store:
        limit = f", and its memory limit to {gib(2 * pinned)}" if pod.limit and pod.limit < 2 * pinned else ""
        yield (
            f"{field} will spill to the node's disk, which is slow: about {gib(pinned)} in an object store of "
            f"{gib(pod.store)}. Raise {field}.sharedMemory to {gib(pinned * 4 // 3)}{limit}."
        )


def _pod_memory(spec: Spec, role: str, on_pods: bool) -> PodMemory | None:
    """The memory of one of a role's pods: from the operator, which knows the chart's defaults, or from the manifest."""
    told = json.loads(os.environ.get(POD_MEMORY_ENV) or "{}")
    if role in told:
        return PodMemory.model_validate(told[role])
    pods, gpus = (spec.driver, 0) if role == DRIVER else (spec.worker_roles[role], spec.worker_roles[role].gpus)
    is_limited = pods.resources and "memory" in pods.resources.limits
    if not (on_pods or is_limited):
        return None
    pod = PodMemory.of(pods, gpus)
    # The driver's pod is made before there is an estimate.
    return PodMemory.within(pod.request, pod.limit, pod.store) if role == DRIVER else pod


def _accelerator_bytes(spec: Spec, role: str, pods: Pods, local: bool) -> int | None:
    """The memory of one of the role's accelerators, from the operator, its node pool or this machine."""
    told = json.loads(os.environ.get(ACCELERATOR_MEMORY_ENV) or "{}")
    size = told.get(CONSUMER if role == PRODUCER and spec.producers.colocate else role)
    if size:
        return int(size)
    for pool in spec.node_pools:
        if pool.name == pods.pool and pool.accelerator_memory:
            return bytes_of(pool.accelerator_memory)
    if not local:
        return None
    import torch

    # Unlike asking for the free memory, this makes no context on the device.
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else None
