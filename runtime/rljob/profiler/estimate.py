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

from rljob.core.batching import microbatch_tokens
from rljob.core.recipe import recipe_of
from rljob.core.roles import TRAINER_ROLES, loaded_models
from rljob.driver.preflight import Plan
from rljob.models.chat import Chat
from rljob.models.families import expert_count, experts_per_token, stated
from rljob.models.resolve import load_config
from rljob.profiler.gauge import GIB, MIB, gib
from rljob_api.job import Spec, role_field
from rljob_api.model import Model
from rljob_api.pods import ACCELERATOR_MEMORY_ENV, Pods, bytes_of
from rljob_api.roles import CONSUMER, PRODUCER, VISION, Consumers, Role, reward_role

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

PROCESS_BYTES = 790 * MIB  # Python with torch, transformers and Ray
CONTEXT_BYTES = GIB  # an accelerator's own context, kernels and communicators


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
        text, vision = config.get_text_config(), getattr(config, "vision_config", None)
        hidden, heads = stated(text, "hidden_size", "d_model"), stated(text, "num_attention_heads") or 1
        width = stated(text, "head_dim") or hidden // heads
        queries, keys = heads * width, (stated(text, "num_key_value_heads") or heads) * width
        units = stated(text, "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
        gated = hasattr(text, "rms_norm_eps") or getattr(text, "hidden_act", None) == "silu"
        linears = {"q": (hidden, queries), "k": (hidden, keys), "v": (hidden, keys), "o": (queries, hidden)}
        mlp = dict.fromkeys(("gate", "up", "down")[not gated :], (hidden, units))
        experts = expert_count(config)
        linears |= {} if experts else mlp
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
    device: dict[str, float]
    host: dict[str, float]
    workers_per_pod: int
    shared: float = 0  # of the host's bytes, those that all of a pod's workers map

    @property
    def parts(self) -> dict[str, float]:
        return self.device if self.pods.gpus else _summed(self.device, self.host)

    @property
    def peak(self) -> int:
        return round(sum(self.parts.values()))

    @property
    def pod_peak(self) -> int:
        """Of the host's memory."""
        each = sum(self.host.values()) if self.pods.gpus else self.peak
        return round(self.workers_per_pod * (each - self.shared) + self.shared)

    @property
    def sharded(self) -> int:
        """The part that shrinks in proportion as data-parallel ranks are added."""
        return round(self.parts.get("weights", 0) + self.parts.get("optimiser", 0))


def estimate_roles(spec: Spec, prompt: int, answer: int, engine: str) -> dict[str, Estimate]:
    """For episodes with this many tokens of prompt, and of all that follows it."""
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
    role = spec.worker_roles[name]
    assert isinstance(role, Consumers)
    device, host = _runtime(role)
    passes = []
    for named in loaded_models(spec, name):
        part = named.name
        model = named.model
        shape, width, split = Shape.of(model), _width(model, role), role.parallelism
        shards = role.data_parallel * split.sequence
        layers = math.ceil(shape.layers / split.pipeline)
        layer = shape.divided / split.tensor + shape.experts
        ends = shape.embedding * (1 if shape.tied or split.pipeline > 1 or part == "critic" else 2)
        held = (layers * layer + ends) / shards
        trained = 0 if part == "reference" else layers * shape.adapter / shards if model.lora else held
        frozen = (held if part == "reference" or model.lora else 0) + (shape.tower if part == "policy" else 0)
        moments = {"optimiser": 8 * trained}
        device = _summed(device, {"weights": 4 * trained + width * frozen, "optimiser": 4 * trained})
        device, host = (device, _summed(host, moments)) if spec.training.offload else (_summed(device, moments), host)
        # A checkpoint is written from a copy. The publisher keeps two of the weights.
        published = trained * (4 if model.lora else width) if part == "policy" else 0
        host = _summed(host, {"copies": 12 * trained + 2 * published, "versions": _versions(width) * published})
        # FSDP holds the embedding and the head whole, and two layers. A whole gradient is reduced in float32.
        gathered = width * (ends + 2 * layer) + (0 if frozen >= held else (width + 4) * max(ends, layer))
        if shards > 1 and not role.gpus:  # measured: malloc keeps about two of each layer's buffers
            gathered += 2 * width * held * shards
        is_sharded = shards > 1 or (width < 4 and bool(trained))
        passes.append({"gathered": gathered * is_sharded, **_pass(spec, role, shape, width, prompt, answer, part)})
    return Estimate(role, _summed(device, max(passes, key=lambda each: sum(each.values()))), host, role.ranks_per_pod)


def _pass(
    spec: Spec, role: Consumers, shape: Shape, width: int, prompt: int, answer: int, part: str
) -> dict[str, float]:
    """One micro-batch on its way through one network."""
    split, samples = role.parallelism, spec.rollout.samples_per_prompt
    budget = max(microbatch_tokens(spec) * split.sequence, prompt + answer)
    # A step is divided into equal micro-batches, of whole groups or of pieces that each repeat the prompt.
    groups = spec.training.prompts_per_step / recipe_of(spec).updates
    at_least = role.data_parallel * (1 if split.pipeline == 1 else 2 * split.pipeline)
    branches = max(1, min(samples, (budget - prompt) // answer, math.ceil(groups * samples / at_least)))
    piece, pieces = prompt + branches * answer, groups * samples / branches
    count = max(at_least, math.ceil(pieces / (budget // piece) / role.data_parallel) * role.data_parallel)
    packed = math.ceil(pieces / count)
    tokens, sampled = packed * piece / split.sequence, packed * branches * answer / split.sequence
    keys = packed * (prompt + branches * (prompt + answer)) / split.sequence  # each branch gathers its prompt's

    norms = 2 * shape.hidden * (4 + 2 * width)
    layer = tokens * norms + width * (tokens * (3 * shape.queries + shape.mlp) + 2 * keys * shape.keys) / split.tensor
    # The first stage has a micro-batch in flight for each stage, which comes to all the layers again.
    recompute = bool(role.gpus) if (asked := spec.training.activation_checkpointing) is None else asked
    kept = 0 if part == "reference" else shape.layers * (tokens * shape.hidden * width if recompute else layer)
    chunk = min(sampled / split.tensor * shape.vocabulary, 2**28 if role.gpus else 2**26)
    return {"activations": kept + layer + (0 if part == "critic" else chunk * 8)}


def _engine(spec: Spec, prompt: int, answer: int, engine: str) -> Estimate:
    pods, tensor, shape = spec.engine_pods, spec.producers.parallelism.tensor, Shape.of(spec.model)
    width, arguments = _width(spec.model, pods), spec.rollout.engine_args
    weights = shape.parameters * width / tensor
    judges = [reward.model for reward in spec.rewards if reward.model and not reward.role]
    judging = sum(Shape.of(model).parameters * _width(model, pods) for model in judges)
    groups = math.ceil(spec.training.prompts_per_step / max(1, pods.replicas * spec.engines_per_pod))
    rows = min(groups * spec.rollout.samples_per_prompt, arguments.get("max_batch_size", 256))
    episode = (prompt + answer) * 2 * shape.layers * shape.keys * width / tensor
    # On an accelerator an engine sizes its cache to the room that is left, and needs only one episode's.
    cache = episode if pods.gpus else GIB if engine == "vllm" else min(rows * episode, 2 * GIB)
    device, host = _runtime(pods)
    device |= {"weights": weights + judging, "cache": cache, "activations": rows * shape.vocabulary * 24}
    # vLLM is updated from a mirror, and oneDNN packs float32 weights.
    host["copies"] = shape.parameters * width * (engine == "vllm" or not pods.gpus)
    host["versions"] = _versions(width) * (shape.layers * shape.adapter * 4 or shape.parameters * width)
    return Estimate(pods, device, host, spec.engines_per_pod, shared=host["versions"])


def _frozen(pods: Role, weights: int) -> Estimate:
    device, host = _runtime(pods)
    return Estimate(pods, device | {"weights": weights}, host, pods.ranks_per_pod)


def _runtime(pods: Role) -> tuple[dict[str, float], dict[str, float]]:
    return {"runtime": CONTEXT_BYTES * bool(pods.gpus)}, {"runtime": PROCESS_BYTES}


def _versions(width: int) -> int:
    """Whole ones in the object store. In bfloat16 few weights change in a step, and the later ones are small."""
    return 3 if width == 4 else 1


def _width(model: Model, pods: Role) -> int:
    return 4 if model.dtype == "float32" or (model.dtype == "auto" and not pods.gpus) else 2


def _summed(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}


log = logging.getLogger(__name__)

_PROMPTS_SAMPLED = 64
_VLLM_SHARE = 0.9  # of an accelerator, unless `gpu_memory_utilization` says otherwise
_TRAINING_REMEDIES = {
    "activations": "Lower training.maxTokensPerMicrobatch, set training.activationCheckpointing or add sequence ranks.",
    "optimiser": "Add ranks, set training.offload or use model.lora.",
    "gathered": "Add pipeline or tensor parallelism.",
}


@dataclass(frozen=True)
class Need:
    role: str
    estimate: Estimate
    room: int | None  # of one accelerator, if the role has them and their size is known
    warnings: list[str]

    def __str__(self) -> str:
        estimate, worker = self.estimate, "engine" if self.role == PRODUCER else "rank"
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in estimate.parts.items() if size >= GIB / 20)
        if not estimate.pods.gpus:
            return f"{self.role}: {gib(estimate.peak)} for each {worker} ({parts})"
        room = f" of {gib(self.room)}" if self.room else ""
        host = f"{gib(estimate.pod_peak)} of host memory for each pod"
        return f"{self.role}: {gib(estimate.peak)}{room} on each accelerator ({parts}), and {host}"


def episode_tokens(plan: Plan) -> tuple[int, int]:
    """A typical prompt's tokens, and the most that can follow it."""
    spec, rows = plan.spec, plan.data.train
    conversations = [rows.prompt(position).messages for position in range(min(_PROMPTS_SAMPLED, len(rows)))]
    prompt = round(statistics.mean(Chat(spec.model).count_tokens(list(filter(None, conversations))) or [1]))
    agents = spec.data.agents(spec.agent).values()
    turns = max(agent.max_turns if agent.tools or agent.environment else 1 for agent in agents)
    longest = min(spec.rollout.max_episode_tokens or plan.context_length, plan.context_length)
    return prompt, max(1, min(turns * spec.rollout.max_new_tokens, longest - prompt))


def needs(plan: Plan, local: bool) -> list[Need]:
    """With `local`, this machine stands in for sizes that the manifest does not give."""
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
    spec, estimate = plan.spec, estimates[role]
    field = role_field(role)
    remedy = "Give it larger accelerators, or a smaller model."
    if role in TRAINER_ROLES:
        remedy = _TRAINING_REMEDIES.get(max(estimate.device, key=estimate.device.__getitem__), "Add ranks.")
    elif role == PRODUCER and plan.engine == "vllm":
        remedy = "Raise producers.parallelism.tensor."
        room = room and int(room * float(spec.rollout.engine_args.get("gpu_memory_utilization", _VLLM_SHARE)))
    if room and estimate.peak > room:
        yield f"{field} will probably not fit: about {gib(estimate.peak)} on accelerators with {gib(room)}. {remedy}"
    if spec.producers.colocate and role == PRODUCER:
        return
    pod = estimate.pod_peak + (estimates[PRODUCER].pod_peak if spec.producers.colocate and role == CONSUMER else 0)
    limit = estimate.pods.resources and estimate.pods.resources.limits.get("memory")
    if limit and pod > bytes_of(limit):
        yield f"{field} will probably not fit: about {gib(pod)} in a pod. Raise resources.limits.memory from {limit}."
    elif not limit and local and not estimate.pods.gpus and pod > (total := psutil.virtual_memory().total):
        yield f"{field} will probably not fit on this machine: about {gib(pod)} of its {gib(total)}. {remedy}"


def _accelerator_bytes(spec: Spec, role: str, pods: Pods, local: bool) -> int | None:
    told = json.loads(os.environ.get(ACCELERATOR_MEMORY_ENV) or "{}")
    if size := told.get(CONSUMER if role == PRODUCER and spec.producers.colocate else role):
        return int(size)
    for pool in spec.node_pools:
        if pool.name == pods.pool and pool.accelerator_memory:
            return bytes_of(pool.accelerator_memory)
    if not local:
        return None
    import torch

    # Unlike asking for the free memory, this makes no context on the device.
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else None
