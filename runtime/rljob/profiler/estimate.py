"""Estimates each worker's peak memory from the model's config, and compares it with what the worker will have."""

import json
import logging
import math
import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from rljob.core.batching import microbatch_tokens, min_microbatches, recomputes
from rljob.core.recipe import recipe_of
from rljob.core.roles import POLICY, TRAINER_ROLES, NamedModel, loaded_models
from rljob.driver.preflight import Plan
from rljob.models.chat import Chat
from rljob.models.families import expert_count, experts_per_token, stated
from rljob.models.resolve import compute_dtype, load_config
from rljob.producer.engines import TransformersArguments
from rljob.producer.engines.base import CPU_CACHE_BYTES
from rljob.producer.engines.vllm.launch import VLLM_CPU_CACHE_BYTES, VLLM_SHARE
from rljob.profiler.gauge import GIB, MIB, gib
from rljob_api.job import Spec, role_field
from rljob_api.model import Model
from rljob_api.pods import ACCELERATOR_MEMORY_ENV, Pods, bytes_of
from rljob_api.roles import CONSUMER, PRODUCER, VISION, Consumers, Role, reward_role

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

log = logging.getLogger(__name__)

PROCESS_BYTES = 790 * MIB  # Python with torch, transformers and Ray
CONTEXT_BYTES = GIB  # an accelerator's own context, kernels and communicators
_PROMPTS_SAMPLED = 64
_TRAINING_REMEDIES = {
    "activations": "Lower training.maxTokensPerMicrobatch, set training.activationCheckpointing or add sequence ranks.",
    "optimiser": "Add ranks, set training.offload or use model.lora.",
    "gathered": "Add pipeline or tensor parallelism.",
}


Bytes = dict[str, float]  # by their use


@dataclass(frozen=True)
class Shape:
    """A model's sizes, in parameters or in numbers for each token."""

    layers: int
    hidden: int
    queries: int
    keys: int
    vocabulary: int
    tied: bool
    mlp: int  # the numbers that a token's way through one MLP keeps
    divided: int  # a layer's parameters that tensor parallelism divides
    experts: int  # and those that it does not
    adapter: int  # a layer's LoRA parameters
    tower: int  # the parameters of a vision encoder

    @classmethod
    def of(cls, model: Model, config: "PreTrainedConfig | None" = None) -> "Shape":
        config = config or load_config(model)
        text = config.get_text_config()
        vision = getattr(config, "vision_config", None)
        hidden = stated(text, "hidden_size", "d_model")
        heads = stated(text, "num_attention_heads") or 1
        head_size = stated(text, "head_dim") or hidden // heads
        queries = heads * head_size
        keys = (stated(text, "num_key_value_heads") or heads) * head_size
        units = stated(text, "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
        gated = hasattr(text, "rms_norm_eps") or getattr(text, "hidden_act", None) == "silu"
        linears = {"q": (hidden, queries), "k": (hidden, keys), "v": (hidden, keys), "o": (queries, hidden)}
        mlp = dict.fromkeys(("gate", "up", "down") if gated else ("up", "down"), (hidden, units))
        experts = expert_count(config)
        if not experts:
            linears |= mlp
        targets = [name.rpartition(".")[2] for name in (model.lora and model.lora.target_modules) or ()]
        adapted = [sum(size) for name, size in linears.items() if not targets or f"{name}_proj" in targets]
        return cls(
            layers=stated(text, "num_hidden_layers", "n_layers"),
            hidden=hidden,
            queries=queries,
            keys=keys,
            vocabulary=stated(text, "vocab_size"),
            tied=bool(getattr(config, "tie_word_embeddings", False)),
            mlp=(4 if gated else 2) * units * (experts_per_token(config) if experts else 1),
            divided=sum(map(math.prod, linears.values())),
            experts=experts * len(mlp) * hidden * units,
            adapter=model.lora.rank * sum(adapted) if model.lora else 0,
            tower=12 * stated(vision, "num_hidden_layers", "depth") * stated(vision, "hidden_size") ** 2,
        )

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        return self.layers * (self.divided + self.experts) + self.embedding * (2 - self.tied) + self.tower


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
        return round(self.parts.get("weights", 0) + self.parts.get("optimiser", 0))


def estimate_roles(spec: Spec, prompt: int, answer: int, engine: str) -> dict[str, Estimate]:
    """Each role's estimate, for episodes with this many tokens of prompt, and of all that follows it."""
    estimates = {PRODUCER: _engine(spec, prompt, answer, engine)}
    for name, role in spec.worker_roles.items():
        if name in TRAINER_ROLES:
            estimates[name] = estimate_rank(spec, prompt, answer, name)
        elif name == VISION:
            estimates[name] = _frozen(role, Shape.of(spec.model).tower * _width(spec.model, role))
    for index, reward in enumerate(spec.rewards):
        if reward.model and reward.role:
            weights = Shape.of(reward.model).parameters * _width(reward.model, reward.role)
            estimates[reward_role(index)] = _frozen(reward.role, weights)
    return estimates


def estimate_rank(spec: Spec, prompt: int, answer: int, name: str = CONSUMER) -> Estimate:
    """One rank of a role that runs a trainer: the state of all its models, and the largest of their passes."""
    role = spec.worker_roles[name]
    assert isinstance(role, Consumers)
    split = role.parallelism
    shards = role.data_parallel * split.sequence
    device, host = _runtime(role)
    passes = []
    for named in loaded_models(spec, name):
        shape = Shape.of(named.model)
        width = _width(named.model, role)
        # These are numbers of parameters.
        layers = math.ceil(shape.layers / split.pipeline)
        layer = shape.divided / split.tensor + shape.experts
        ends = shape.embedding * (1 if shape.tied or split.pipeline > 1 or named.has_value_head else 2)
        held = (layers * layer + ends) / shards
        trained = held if named.is_trained else 0.0
        frozen = held - trained
        if named.is_trained and named.model.lora:
            trained = layers * shape.adapter / shards
            frozen = held
        published = 0.0  # bytes
        if named.name == POLICY:
            frozen += shape.tower
            published = trained * (4 if named.model.lora else width)

        device = _summed(device, {"weights": 4 * trained + width * frozen, "optimiser": 4 * trained})
        moments = host if spec.training.offload else device
        moments["optimiser"] = moments.get("optimiser", 0) + 8 * trained
        # A checkpoint is written from a copy. The sender keeps two of the weights.
        host = _summed(host, {"copies": 12 * trained + 2 * published, "versions": _versions(width) * published})
        # FSDP holds the embedding and the head whole, and two layers. A whole gradient is reduced in float32.
        gathered = width * (ends + 2 * layer) + (0 if frozen >= held else (width + 4) * max(ends, layer))
        if shards > 1 and not role.gpus:  # measured: malloc keeps about two of each layer's buffers
            gathered += 2 * width * held * shards
        is_sharded = shards > 1 or (width < 4 and bool(trained))
        activations = _activations(spec, role, named, shape, prompt, answer)
        passes.append({"gathered": gathered * is_sharded, "activations": activations})
    return Estimate(role, _summed(device, max(passes, key=lambda each: sum(each.values()))), host, role.ranks_per_pod)


def _activations(spec: Spec, role: Consumers, named: NamedModel, shape: Shape, prompt: int, answer: int) -> float:
    """The bytes of one micro-batch on its way through one model."""
    from rljob.models.logprobs import chunk_logits

    split = role.parallelism
    samples = spec.rollout.samples_per_prompt
    budget = max(microbatch_tokens(spec) * split.sequence, prompt + answer)
    # An update is divided into equal micro-batches, of whole groups or of pieces that each repeat the prompt.
    episodes = spec.training.prompts_per_step / recipe_of(spec).updates * samples
    at_least = role.data_parallel * min_microbatches(role)
    branches = max(1, min(samples, (budget - prompt) // answer, math.ceil(episodes / at_least)))
    piece = prompt + branches * answer
    pieces = episodes / branches
    count = max(at_least, math.ceil(pieces / (budget // piece) / role.data_parallel) * role.data_parallel)
    packed = math.ceil(pieces / count) / split.sequence
    tokens = packed * piece
    keys = packed * (prompt + branches * (prompt + answer))  # each branch gathers its prompt's

    width = _width(named.model, role)
    norms = 2 * shape.hidden * (4 + 2 * width)
    layer = tokens * norms + width * (tokens * (3 * shape.queries + shape.mlp) + 2 * keys * shape.keys) / split.tensor
    total = layer
    if named.is_trained:  # the first stage has a micro-batch in flight for each stage, which comes to all the layers
        total += shape.layers * (tokens * shape.hidden * width if recomputes(spec, role.gpus > 0) else layer)
    if not named.has_value_head:
        total += 8 * min(packed * branches * answer / split.tensor * shape.vocabulary, chunk_logits(role.gpus > 0))
    return total


def _engine(spec: Spec, prompt: int, answer: int, engine: str) -> Estimate:
    pods = spec.engine_pods
    tensor = spec.producers.parallelism.tensor
    shape = Shape.of(spec.model)
    width = _width(spec.model, pods)
    reward_models = [reward.model for reward in spec.rewards if reward.model and not reward.role]
    weights = shape.parameters * width / tensor
    weights += sum(Shape.of(model).parameters * _width(model, pods) for model in reward_models)
    groups = math.ceil(spec.training.prompts_per_step / max(1, pods.replicas * spec.engines_per_pod))
    batch = spec.rollout.engine_args.get("max_batch_size", TransformersArguments().max_batch_size)
    rows = min(groups * spec.rollout.samples_per_prompt, batch)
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


def _frozen(pods: Role, weights: int) -> Estimate:
    device, host = _runtime(pods)
    return Estimate(pods, device | {"weights": weights}, host, pods.ranks_per_pod)


def _runtime(pods: Role) -> tuple[Bytes, Bytes]:
    return {"runtime": CONTEXT_BYTES * bool(pods.gpus)}, {"runtime": PROCESS_BYTES}


def _versions(width: int) -> int:
    """The snapshots in the object store. In bfloat16 few weights change in a step, and later versions are deltas."""
    return 3 if width == 4 else 1


def _width(model: Model, pods: Role) -> int:
    """The bytes of one number."""
    return compute_dtype(model, "cuda" if pods.gpus else "cpu").itemsize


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
    agents = spec.data.agents(spec.agent).values()
    turns = max(agent.max_turns if agent.tools or agent.environment else 1 for agent in agents)
    longest = min(spec.rollout.max_episode_tokens or plan.context_length, plan.context_length)
    return prompt, max(1, min(turns * spec.rollout.max_new_tokens, longest - prompt))


def needs(plan: Plan, local: bool) -> list[Need]:
    """What each role needs. With `local`, this machine stands in for sizes that the manifest does not give."""
    spec = plan.spec
    estimates = estimate_roles(spec, *episode_tokens(plan), plan.engine)
    found = []
    for role, estimate in estimates.items():
        room = _accelerator_bytes(spec, role, estimate.pods, local) if estimate.pods.gpus else None
        found.append(Need(role, estimate, room, list(_warnings(plan, role, estimates, room, local))))
    return found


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
    pod = estimate.pod_peak + (estimates[PRODUCER].pod_peak if spec.producers.colocate and role == CONSUMER else 0)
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
