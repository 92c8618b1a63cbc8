"""Estimates each worker's peak memory from the model's config, and compares it with what the worker will have."""

import json
import logging
import math
import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

import psutil

from rljob.consumer.memory import CONTEXT_BYTES, Bytes, RankMemory
from rljob.core.batching import StepSizes, microbatch_tokens, min_microbatches
from rljob.core.colocation import Demand, TrainerState, choose_residency
from rljob.core.recipe import recipe_of
from rljob.core.roles import TRAINER_ROLES
from rljob.driver.preflight import Plan
from rljob.models.chat import Chat
from rljob.models.shape import Shape, number_bytes
from rljob.producer.engines import TransformersArguments
from rljob.producer.engines.base import CPU_CACHE_BYTES, reserved_bytes
from rljob.producer.engines.vllm.launch import VLLM_CPU_CACHE_BYTES, VLLM_SHARE
from rljob.profiler.gauge import GIB, MIB, gib
from rljob_api.job import Spec, role_field
from rljob_api.pods import ACCELERATOR_MEMORY_ENV, Pods, bytes_of
from rljob_api.roles import CONSUMER, PRODUCER, VISION, Consumers, Role, reward_role

log = logging.getLogger(__name__)

PROCESS_BYTES = 790 * MIB  # Python with torch, transformers and Ray
_PROMPTS_SAMPLED = 64
_TRAINING_REMEDIES = {
    "activations": "Add sequence ranks, or leave out training.maxTokensPerMicrobatch and activationCheckpointing.",
    "optimiser": "Add ranks, lower parallelism.replicate, set training.offload or use model.lora.",
    "gathered": "Add pipeline or tensor parallelism, or leave out training.syncEveryMicrobatch.",
}


@dataclass(frozen=True)
class Estimate:
    """The bytes of one rank or engine, by their use. Without an accelerator, both kinds are in the host's memory."""

    pods: Role
    device: Bytes
    host: Bytes
    workers_per_pod: int
    shared: float = 0  # of the host's bytes, those that all of a pod's workers map

    @property
    def parts(self) -> Bytes:
        """What counts towards the peak."""
        return self.device if self.pods.gpus else _summed(self.device, self.host)

    @property
    def peak(self) -> int:
        return round(sum(self.parts.values()))

    @property
    def pod_peak(self) -> int:
        """The peak of a pod's host memory."""
        each = sum(self.host.values()) if self.pods.gpus else self.peak
        return round(self.workers_per_pod * (each - self.shared) + self.shared)

    @property
    def sharded(self) -> int:
        """The part that shrinks in proportion as data-parallel ranks are added."""
        return round(sum(self.parts.get(use, 0) for use in ("weights", "optimiser", "published")))


def estimate_roles(spec: Spec, prompt: int, answer: int, engine: str) -> dict[str, Estimate]:
    """Each role's estimate, for episodes with this many tokens of prompt, and of all that follows it."""
    estimates = {PRODUCER: _engine(spec, prompt, answer, engine)} if spec.has_producers else {}
    for name, role in spec.worker_roles.items():
        if name in TRAINER_ROLES:
            estimates[name] = estimate_rank(spec, prompt, answer, name)
        elif name == VISION:
            estimates[name] = _frozen(role, Shape.of(spec.model).tower * number_bytes(spec.model, role))
    for index, reward in enumerate(spec.rewards):
        if reward.model and reward.role:
            weights = Shape.of(reward.model).parameters * number_bytes(reward.model, reward.role)
            estimates[reward_role(index)] = _frozen(reward.role, weights)
    return estimates


def estimate_rank(spec: Spec, prompt: int, answer: int, name: str = CONSUMER, room: int | None = None) -> Estimate:
    """One rank of a role that runs a trainer, under the memory plan that it would choose with this much `room`."""
    memory = RankMemory(spec, name)
    role = memory.role
    sizes = _step_sizes(spec, role, prompt, answer)
    device, host = _runtime(role)
    device |= memory.state | memory.passes(memory.plan(room, sizes), sizes)
    for model in memory.models:
        # A checkpoint is written from a copy, and a version from another. The last one may be kept here too.
        copies = 12 * model.trained + (1 if spec.training.weight_delta == "device" else 2) * model.published
        host = _summed(host, {"copies": copies, "versions": _versions(model.width) * model.published})
        if spec.training.offload:
            host = _summed(host, {"optimiser": 8 * model.trained})
    return Estimate(role, device, host, role.ranks_per_pod)


def _step_sizes(spec: Spec, role: Consumers, prompt: int, answer: int) -> StepSizes:
    """Those of a step in which every episode has these lengths."""
    sequence = role.parallelism.sequence
    samples = spec.rollout.samples_per_prompt
    budget = max(microbatch_tokens(spec, role) * sequence, prompt + answer)
    # An update is divided into equal micro-batches, of whole groups or of pieces that each repeat the prompt.
    episodes = spec.training.prompts_per_step / recipe_of(spec).updates * samples
    at_least = role.data_parallel * min_microbatches(role)
    branches = max(1, min(samples, (budget - prompt) // answer, math.ceil(episodes / at_least)))
    piece = prompt + branches * answer
    pieces = episodes / branches
    count = max(at_least, math.ceil(pieces / (budget // piece) / role.data_parallel) * role.data_parallel)
    return StepSizes(
        budget=microbatch_tokens(spec, role),
        largest=math.ceil(pieces / count) * piece / sequence,
        longest=(prompt + answer) / sequence,
        keys_per_token=1 + branches * prompt / piece,
    )


def _engine(spec: Spec, prompt: int, answer: int, engine: str) -> Estimate:
    pods = spec.engine_pods
    tensor = spec.producers.parallelism.tensor
    shape = Shape.of(spec.model)
    width = number_bytes(spec.model, pods)
    weights = shape.parameters * width / tensor + _reward_weights(spec)
    batch = spec.rollout.engine_args.get("max_batch_size", TransformersArguments().max_batch_size)
    rows = min(_groups_per_engine(spec) * spec.rollout.samples_per_prompt, batch)
    # On an accelerator an engine sizes its KV cache to the room that is left, and needs only one episode's.
    cache = (prompt + answer) * 2 * shape.layers * shape.keys * width / tensor
    if not pods.gpus:
        cache = VLLM_CPU_CACHE_BYTES if engine == "vllm" else min(rows * cache, CPU_CACHE_BYTES)
    device, host = _runtime(pods)
    device |= {"weights": weights, "cache": cache, "activations": rows * shape.vocabulary * 24}
    # vLLM is updated from a host buffer, and oneDNN packs float32 weights.
    host["copies"] = shape.parameters * width * (engine == "vllm" or not pods.gpus)
    host["versions"] = _versions(width) * (shape.layers * shape.adapter * 4 or shape.parameters * width)
    return Estimate(pods, device, host, spec.engines_per_pod, shared=host["versions"])


def _reward_weights(spec: Spec) -> int:
    """The bytes of the reward models that live in each producer."""
    models = [reward.model for reward in spec.rewards if reward.model and not reward.role]
    return sum(Shape.of(model).parameters * number_bytes(model, spec.engine_pods) for model in models)


def _groups_per_engine(spec: Spec) -> int:
    return math.ceil(spec.training.prompts_per_step / max(1, spec.engine_pods.replicas * spec.engines_per_pod))


def colocated_demand(spec: Spec, prompt: int, answer: int, context: int, engine: str) -> Demand:
    """What the two sides ask of an accelerator that they share. `context` is the model's, in tokens."""
    memory = RankMemory(spec)
    sizes = _step_sizes(spec, memory.role, prompt, answer)
    trained = sum(model.trained for model in memory.models)
    policy = memory.models[0]
    share = policy.width / spec.producers.parallelism.tensor  # of each number's bytes, on one accelerator
    token_bytes = 2 * policy.shape.layers * policy.shape.keys * share
    arguments = spec.rollout.engine_args
    asked_cache = arguments.get("kv_cache_memory_bytes") or token_bytes * (arguments.get("max_batch_tokens") or 0)
    return Demand(
        state={
            TrainerState.WEIGHTS: 4 * trained,
            TrainerState.MOMENTS: 0 if spec.training.offload else 8 * trained,
            TrainerState.FROZEN: sum(model.width * model.frozen for model in memory.models),
            TrainerState.PUBLISHED: memory.state["published"],
        },
        training=memory.room_for(memory.plan(None, sizes), sizes),
        engine_weights=policy.shape.parameters * share,
        reward_weights=_reward_weights(spec),
        step_cache=token_bytes * _groups_per_engine(spec) * (prompt + spec.rollout.samples_per_prompt * answer),
        episode_cache=token_bytes * spec.longest_episode(context),
        reserved=reserved_bytes(spec, "cuda"),
        usable_share=VLLM_SHARE,
        takes_share=engine == "vllm",
        asked_share=float(arguments["gpu_memory_utilization"]) if "gpu_memory_utilization" in arguments else None,
        asked_cache=float(asked_cache),
    )


def _frozen(pods: Role, weights: int) -> Estimate:
    device, host = _runtime(pods)
    return Estimate(pods, device | {"weights": weights}, host, pods.ranks_per_pod)


def _runtime(pods: Role) -> tuple[Bytes, Bytes]:
    return {"runtime": CONTEXT_BYTES * bool(pods.gpus)}, {"runtime": PROCESS_BYTES}


def _versions(width: int) -> int:
    """The snapshots in the object store. In bfloat16 few weights change in a step, and later versions are deltas."""
    return 3 if width == 4 else 1


def _summed(first: Bytes, second: Bytes) -> Bytes:
    return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}


@dataclass(frozen=True)
class Need:
    """A role's estimate beside the memory that it will have, as `rljob check` prints it."""

    role: str
    estimate: Estimate
    room: int | None  # of one accelerator, if the role has them and their size is known
    warnings: list[str]

    def __str__(self) -> str:
        estimate = self.estimate
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in estimate.parts.items() if size >= GIB / 20)
        if not estimate.pods.gpus:
            worker = "engine" if self.role == PRODUCER else "rank"
            return f"{self.role}: {gib(estimate.peak)} for each {worker} ({parts})"
        room = f" of {gib(self.room)}" if self.room else ""
        host = f"{gib(estimate.pod_peak)} of host memory for each pod"
        return f"{self.role}: {gib(estimate.peak)}{room} on each accelerator ({parts}), and {host}"


def episode_tokens(plan: Plan) -> tuple[int, int]:
    """A typical prompt's tokens, and the most that can follow it."""
    spec = plan.spec
    rows = plan.data.train
    conversations = [rows.prompt(position).messages for position in range(min(_PROMPTS_SAMPLED, len(rows)))]
    prompt = round(statistics.mean(Chat(spec.model).count_tokens(list(filter(None, conversations))) or [1]))
    if spec.is_supervised:  # the count is of whole conversations
        return 1, prompt
    agents = spec.data.agents(spec.agent).values()
    turns = max(agent.max_turns if agent.is_multi_turn else 1 for agent in agents)
    longest = min(spec.rollout.max_episode_tokens or plan.context_length, plan.context_length)
    return prompt, max(1, min(turns * spec.rollout.max_new_tokens, longest - prompt))


def needs(plan: Plan, local: bool) -> list[Need]:
    """What each role needs. With `local`, this machine stands in for sizes that the manifest does not give."""
    spec = plan.spec
    lengths = episode_tokens(plan)
    estimates = estimate_roles(spec, *lengths, plan.engine)
    found = []
    for role, estimate in estimates.items():
        room = _accelerator_bytes(spec, role, estimate.pods, local) if estimate.pods.gpus else None
        if room and role == CONSUMER and spec.takes_turns:
            estimates[role] = _colocated_rank(plan, *lengths, room)
        elif room and role in TRAINER_ROLES:
            estimates[role] = estimate_rank(spec, *lengths, role, room)
        found.append(Need(role, estimates[role], room, list(_warnings(plan, role, estimates, room, local))))
    return found


def _colocated_rank(plan: Plan, prompt: int, answer: int, room: int) -> Estimate:
    """A consumer rank, with the sleeping engine on its accelerator and what it offloads on its host."""
    demand = colocated_demand(plan.spec, prompt, answer, plan.context_length, plan.engine)
    residency = choose_residency(plan.spec, demand, room)
    engine = residency.beside_trainer(demand)
    rank = estimate_rank(plan.spec, prompt, answer, CONSUMER, round(room - engine))
    offloaded = sum(demand.state[part] for part in residency.offloaded)
    return replace(rank, device=rank.device | {"engine": engine}, host=rank.host | {"offloaded": offloaded})


def warn_of_memory(plan: Plan, local: bool) -> None:
    for need in needs(plan, local):
        for warning in need.warnings:
            log.warning("%s", warning)


def _warnings(plan: Plan, role: str, estimates: dict[str, Estimate], room: int | None, local: bool) -> Iterator[str]:
    spec = plan.spec
    estimate = estimates[role]
    field = role_field(role)
    remedy = "Give it larger accelerators, or a smaller model."
    if role in TRAINER_ROLES:
        remedy = _TRAINING_REMEDIES.get(max(estimate.device, key=estimate.device.__getitem__), "Add ranks.")
    elif role == PRODUCER and plan.engine == "vllm":
        remedy = "Raise producers.parallelism.tensor."
        room = room and int(room * float(spec.rollout.engine_args.get("gpu_memory_utilization", VLLM_SHARE)))
    if room and estimate.peak > room:
        yield f"{field} will probably not fit: about {gib(estimate.peak)} on accelerators with {gib(room)}. {remedy}"
    if spec.producers.colocate and role == PRODUCER:
        return
    pod = estimate.pod_peak + (estimates[PRODUCER].pod_peak if spec.takes_turns and role == CONSUMER else 0)
    limit = estimate.pods.resources and estimate.pods.resources.limits.get("memory")
    if limit and pod > bytes_of(limit):
        yield f"{field} will probably not fit: about {gib(pod)} in a pod. Raise resources.limits.memory from {limit}."
    total = psutil.virtual_memory().total
    if not limit and local and not estimate.pods.gpus and pod > total:
        yield f"{field} will probably not fit on this machine: about {gib(pod)} of its {gib(total)}. {remedy}"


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
