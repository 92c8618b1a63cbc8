"""Estimates the peak memory of each worker and of the driver, from the models' shapes and the job's layout."""

import math
import statistics
from dataclasses import dataclass, replace

import psutil

from rljob.consumer.export import FILE_BYTES
from rljob.consumer.memory import CONTEXT_BYTES, Bytes, RankMemory
from rljob.core.batching import StepSizes, microbatch_tokens, min_microbatches
from rljob.core.colocation import Demand, TrainerState
from rljob.core.images import image_size
from rljob.core.recipe import recipe_of
from rljob.core.roles import TRAINER_ROLES
from rljob.driver.preflight import Plan
from rljob.models.chat import Chat
from rljob.models.families import expert_count, experts_per_token
from rljob.models.resolve import load_config
from rljob.models.shape import Shape, classifier_parameters, count, number_bytes
from rljob.producer.engines import TransformersArguments
from rljob.producer.engines.base import CPU_CACHE_BYTES, reserved_bytes
from rljob.producer.engines.vllm.launch import VLLM_CPU_CACHE_BYTES, VLLM_SHARE
from rljob.profiler.gauge import GIB, MIB
from rljob.weights.format import CHUNKS_AHEAD, MAX_CHUNK_BYTES, MAX_PATCH_BYTES
from rljob_api.job import Spec
from rljob_api.roles import CONSUMER, PRODUCER, VISION, Consumers, Role, reward_role

PROCESS_BYTES = 790 * MIB  # Python with torch, transformers and Ray
_SPARE: Bytes = {"spare": PROCESS_BYTES}  # the process that waits to take a lost rank's place
_ACCELERATOR_LIBRARY_BYTES = 2 * GIB  # an allowance for a process's share of CUDA and NCCL on the host
_VLLM_WORK_BYTES = 4 * GIB  # and one for vLLM's CUDA graphs and the activations of a prefill, on the device
_RAY_NODE_BYTES = 200 * MIB  # the driver's own
_TOKEN_BYTES = 12  # of a group: an id, and its columns
_PROMPTS_SAMPLED = 64

# In snapshots. A rank's deltas go on until they add up to more than one, and a delta is a fifth if a tenth changes.
_DELTAS = 1.2
_ROUTE = 1 + _DELTAS  # what a producer that joins late fetches
LIVE_VERSIONS = _ROUTE + 1  # that, while the next snapshot is published


@dataclass(frozen=True)
class Estimate:
    """The bytes of one rank or engine, by their use. Without an accelerator, both kinds are in the host's memory."""

    pods: Role
    device: Bytes
    host: Bytes  # outside the object store
    workers_per_pod: int
    pinned: float = 0  # what the workers of one pod need of its object store at once
    fetched: float = 0  # what they may have fetched into it from other pods, and is still live

    @property
    def parts(self) -> Bytes:
        """What counts towards the peak."""
        if self.pods.gpus:
            return self.device
        return _summed(self.device, self.host) | {"object store": max(self.pinned, self.fetched)}

    @property
    def peak(self) -> int:
        return round(sum(self.parts.values()))

    @property
    def outside_store(self) -> float:
        """The host memory of a pod's workers."""
        return self.workers_per_pod * sum((self.host if self.pods.gpus else _summed(self.device, self.host)).values())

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
            tower = _frozen(role, count(Shape.of(spec.model).towers) * number_bytes(spec.model, role))
            estimates[name] = replace(tower, host=tower.host | _SPARE)
    for index, reward in enumerate(spec.rewards):
        if reward.model and reward.role:
            weights = classifier_parameters(reward.model) * number_bytes(reward.model, reward.role)
            estimates[reward_role(index)] = _frozen(reward.role, weights)
    return estimates


def estimate_rank(spec: Spec, prompt: int, answer: int, name: str = CONSUMER, room: int | None = None) -> Estimate:
    """One rank of a role that runs a trainer, under the memory plan that it would choose with this much `room`."""
    memory = RankMemory(spec, name)
    role = memory.role
    sizes = _step_sizes(spec, role, prompt, answer)
    device, host = _runtime(role)
    host |= _SPARE
    device |= memory.state | memory.passes(memory.plan(room, sizes), sizes)
    copies = 1 if spec.training.weight_delta == "device" else 2  # of a version: the one that is sent, and the last
    saved = 4 if spec.training.offload else 12  # offloaded moments are written from where they are
    for model in memory.models:
        # A checkpoint is written from a copy. An export gathers a file, and serialises it.
        export = 3 * min(FILE_BYTES, model.published * role.ranks) if role.gpus else 0
        host = _summed(host, {"copies": saved * model.owned + copies * model.published + export})
        if spec.training.offload:
            host = _summed(host, {"optimiser": 8 * model.trained})
    # The ranks of one copy of the model share a batch.
    share = role.data_parallel * role.parallelism.sequence * role.parallelism.tensor
    batches = _batches(spec) * _step_bytes(spec, prompt, answer) / share
    versions = LIVE_VERSIONS * sum(model.published for model in memory.models)
    return Estimate(role, device, host, role.ranks_per_pod, pinned=role.ranks_per_pod * (versions + batches))


def estimate_driver(plan: Plan, prompt: int, answer: int) -> Estimate:
    """This process as it is now, with its data, and then the groups that wait and the batches that it packs."""
    spec = plan.spec
    step = _step_bytes(spec, prompt, answer)
    features = Shape.of(spec.model).features * number_bytes(spec.model, spec.consumers)
    batches = _batches(spec) * step + spec.training.prompts_per_step * _image_tokens(plan) * features
    runtime = max(PROCESS_BYTES, psutil.Process().memory_info().rss) + _RAY_NODE_BYTES
    host = {"runtime": runtime, "groups": (spec.staleness_bound + 1) * step, "batches": batches}
    return Estimate(Role(), {}, host, workers_per_pod=1, pinned=batches)


def _step_bytes(spec: Spec, prompt: int, answer: int) -> int:
    """Those of one step's groups."""
    routing = 0
    if spec.rollout.replay_routing:
        config = load_config(spec.model)
        routing = len(Shape.of(spec.model).layers) * experts_per_token(config) * (1 + (expert_count(config) > 256))
    tokens = spec.training.prompts_per_step * (prompt + spec.rollout.samples_per_prompt * answer)
    return tokens * (_TOKEN_BYTES + routing)


def _batches(spec: Spec) -> int:
    """The steps that are packed at once."""
    return 2 if spec.staleness_bound and spec.training.prefetch else 1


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
    cache = (prompt + answer) * shape.cached(tensor, engine == "vllm") * width + shape.state_bytes(tensor)
    if not pods.gpus:
        cache = VLLM_CPU_CACHE_BYTES if engine == "vllm" else min(rows * cache, CPU_CACHE_BYTES)
    device, host = _runtime(pods)
    device |= {"weights": weights, "cache": cache, "activations": rows * shape.vocabulary * 24}
    # vLLM is updated from a host buffer. The other engine loads through the host, or has oneDNN pack its weights.
    host["copies"] = shape.parameters * width
    version = shape.adapter * 4 or shape.parameters * width
    pinned = _ROUTE * version
    if engine == "vllm":
        workers = tensor if tensor > 1 else 0  # which are processes of their own, as its scheduler is
        host["runtime"] += PROCESS_BYTES + workers * host["runtime"]
        device["runtime"] += _VLLM_WORK_BYTES * bool(pods.gpus)
    if engine == "vllm" and not shape.adapter:  # it holds only the deltas that it patches, and a copy of them
        patches = min(_DELTAS * version, MAX_PATCH_BYTES)
        host["copies"] += patches
        pinned = min(pinned, spec.engines_per_pod * (patches + (CHUNKS_AHEAD + 2) * MAX_CHUNK_BYTES))
    if spec.producers.colocate:  # what the pod's own ranks have published is there already
        pinned *= 1 - 1 / pods.replicas
    return Estimate(pods, device, host, spec.engines_per_pod, pinned, fetched=LIVE_VERSIONS * version)


def _reward_weights(spec: Spec) -> int:
    """The bytes of the reward models that live in each producer."""
    models = [reward.model for reward in spec.rewards if reward.model and not reward.role]
    return sum(classifier_parameters(model) * number_bytes(model, spec.engine_pods) for model in models)


def _groups_per_engine(spec: Spec) -> int:
    return math.ceil(spec.training.prompts_per_step / max(1, spec.engine_pods.replicas * spec.engines_per_pod))


def colocated_demand(spec: Spec, prompt: int, answer: int, context: int, engine: str) -> Demand:
    """What the two sides ask of an accelerator that they share. `context` is the model's, in tokens."""
    memory = RankMemory(spec)
    sizes = _step_sizes(spec, memory.role, prompt, answer)
    trained = sum(model.trained for model in memory.models)
    policy = memory.models[0]
    tensor = spec.producers.parallelism.tensor
    token_bytes = policy.shape.cached(tensor, engine == "vllm") * policy.width
    state = policy.shape.state_bytes(tensor)
    samples = spec.rollout.samples_per_prompt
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
        engine_weights=policy.shape.parameters * policy.width / tensor,
        reward_weights=_reward_weights(spec),
        step_cache=_groups_per_engine(spec) * (token_bytes * (prompt + samples * answer) + samples * state),
        episode_cache=token_bytes * spec.longest_episode(context) + state,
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
    if not pods.gpus:
        return {"runtime": 0}, {"runtime": PROCESS_BYTES}
    return {"runtime": CONTEXT_BYTES}, {"runtime": PROCESS_BYTES + _ACCELERATOR_LIBRARY_BYTES}


def _summed(first: Bytes, second: Bytes) -> Bytes:
    return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}


def episode_tokens(plan: Plan) -> tuple[int, int]:
    """A typical prompt's tokens, and the most that can follow it."""
    spec = plan.spec
    rows = plan.data.train
    conversations = [rows.prompt(position).messages for position in range(min(_PROMPTS_SAMPLED, len(rows)))]
    prompt = round(statistics.mean(Chat(spec.model).count_tokens(list(filter(None, conversations))) or [1]))
    prompt += _image_tokens(plan)
    if spec.is_supervised:  # the count is of whole conversations
        return 1, prompt
    agents = spec.data.agents(spec.agent).values()
    turns = max(agent.max_turns if agent.is_multi_turn else 1 for agent in agents)
    longest = min(spec.rollout.max_episode_tokens or plan.context_length, plan.context_length)
    return prompt, max(1, min(turns * spec.rollout.max_new_tokens, longest - prompt))


def _image_tokens(plan: Plan) -> int:
    """Those that a typical prompt's images add to it."""
    rows = plan.data.train
    images = [rows.prompt(position).images for position in range(min(_PROMPTS_SAMPLED, len(rows)))]
    processor = Chat(plan.spec.model).images if any(images) else None
    if not processor:
        return 0
    return sum(processor.length(image_size(image)) - 1 for own in images for image in own) // len(images)
