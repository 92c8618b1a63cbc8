"""The RLJob kind."""

from typing import Any, Literal

from pydantic import Field

from rljob_api.agent import Agent
from rljob_api.algorithm import Algorithm, Critic, Reference, Teacher, VisionEncoder
from rljob_api.data import Data
from rljob_api.driver import role_resource
from rljob_api.lifecycle import Lifecycle
from rljob_api.model import Model
from rljob_api.outputs import Checkpoint, Tracking
from rljob_api.pods import EnvVar, NodePool, Pods, Scheduling, Storage
from rljob_api.rewards import Code, Reward
from rljob_api.roles import (
    CONSUMER,
    CRITIC,
    PRODUCER,
    REFERENCE,
    TEACHER,
    VISION,
    Consumers,
    Producers,
    Role,
    reward_role,
)
from rljob_api.rollout import Evaluation, Rollout
from rljob_api.section import Section, is_unset, rule
from rljob_api.training import Training

# What may change when. The longest path that leads to a field decides, and any other changes only while suspended.
CHANGES: dict[str, Literal["always", "suspended", "never"]] = {
    "suspend": "always",
    "ttlSecondsAfterFinished": "always",
    "producers.replicas": "always",
    "producers.autoscale": "always",
    "model": "never",
    "data": "never",
    "data.eval": "suspended",
    "data.keepEvalPrompts": "suspended",
    "storage": "never",
}
_MINIMAL_SPEC: dict[str, Any] = {
    "model": {"name": "org/model"},
    "training": {"steps": 1},
    "agent": {"environment": {"class": "a:B"}},
}


def role_field(role: str) -> str:
    """Where in the spec a role's pods are described."""
    if role.startswith("reward-"):
        return f"rewards[{role.removeprefix('reward-')}].role"
    fields = {PRODUCER: "producers", CONSUMER: "consumers", VISION: "visionEncoder.role"}
    return fields.get(role, f"{role}.role")


class Spec(Lifecycle):
    """What to train, on what, and where."""

    model: Model
    """The policy: the model to train."""
    data: Data = Field(default_factory=Data)
    rewards: list[Reward] = Field(default_factory=list, max_length=32)
    """Reward functions and reward models. An episode's reward is their weighted sum."""
    agent: Agent = Field(default_factory=Agent)
    sandbox: Literal["auto", "none"] = "auto"
    """Where model-written code runs. `auto` is a sidecar on Kubernetes and bubblewrap elsewhere. With `none` it runs
    with the job's own files, secrets and network."""
    code: Code = Field(default_factory=Code)
    algorithm: Algorithm = Field(default_factory=Algorithm)
    reference: Reference | None = None
    critic: Critic | None = None
    teacher: Teacher | None = Field(None, exclude_if=is_unset)
    vision_encoder: VisionEncoder | None = None
    rollout: Rollout = Field(default_factory=Rollout)
    training: Training
    evaluation: Evaluation = Field(default_factory=Evaluation)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    tracking: Tracking = Field(default_factory=Tracking)
    producers: Producers = Field(default_factory=Producers)
    consumers: Consumers = Field(default_factory=Consumers)
    driver: Pods = Field(default_factory=Pods)
    """The pod that checks the job and then leads it."""
    head: Pods = Field(default_factory=Pods)
    """The pod of Ray's head."""
    node_pools: list[NodePool] = Field(
        default_factory=list,
        max_length=16,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    )
    """Node pools besides the chart's, where the chart allows them."""
    storage: Storage = Field(default_factory=Storage)
    scheduling: Scheduling = Field(default_factory=Scheduling)
    image: str | None = Field(None, max_length=1024, pattern=r"^\S+$")
    """The image of every pod. The chart's runtime image if left out."""
    env: list[EnvVar] = Field(default_factory=list, max_length=256)
    """Environment variables of every pod."""
    env_from: list[dict[str, Any]] = Field(default_factory=list, max_length=32)
    """Secrets and ConfigMaps whose keys become environment variables of every pod, such as `secretRef: {name: s3}`."""
    pod_template: dict[str, Any] | None = None
    """A strategic merge patch for every pod, applied before the role's own. Our container is named `main`."""

    @rule(
        "a job needs data.train and rewards, or an environment, or a program. sft and a teacher need no rewards",
        cel="has(self.agent.environment) || has(self.agent.program) || size(self.data.train) > 0 && "
        "(size(self.rewards) > 0 || has(self.teacher) || self.algorithm.name == 'sft' || "
        "self.data.train.all(s, has(s.agent) && (has(s.agent.environment) || has(s.agent.program))))",
        broken_by={"model": {"name": "org/model"}, "training": {"steps": 1}, "rewards": [{"type": "math"}]},
    )
    def has_something_to_learn(self) -> bool:
        is_scored = self.rewards or all(each.agent and each.agent.is_self_contained for each in self.data.train)
        has_task = self.data.train and (is_scored or self.teacher or self.is_supervised)
        return bool(self.agent.is_self_contained or has_task)

    @rule(
        "rollout.samplesPerPrompt must be at least 2, but for sft, a teacher or an advantage that compares no group",
        cel="self.rollout.samplesPerPrompt > 1 || has(self.teacher) || has(self.algorithm.advantage) || "
        "self.algorithm.name in ['sft', 'ppo', 'reinforce++']",
        broken_by=_MINIMAL_SPEC | {"rollout": {"samplesPerPrompt": 1}},
    )
    def can_compare_episodes(self) -> bool:
        may_compare_none = self.algorithm.advantage is not None or self.algorithm.name in ("sft", "ppo", "reinforce++")
        return self.rollout.samples_per_prompt > 1 or self.teacher is not None or may_compare_none

    @rule(
        "with producers.colocate, rollout.maxStaleness must be 0 and producers.parallelism.tensor must divide "
        "consumers.gpus",
        cel="!self.producers.colocate || (!has(self.rollout.maxStaleness) || self.rollout.maxStaleness == 0) && "
        "(self.consumers.gpus > 0 ? self.consumers.gpus : 1) % self.producers.parallelism.tensor == 0",
        broken_by=_MINIMAL_SPEC
        | {"producers": {"colocate": True, "parallelism": {"tensor": 2}}, "rollout": {"maxStaleness": 1}},
    )
    def can_colocate(self) -> bool:
        fills_pod = self.consumers.ranks_per_pod % self.producers.parallelism.tensor == 0
        return not self.producers.colocate or (not self.rollout.max_staleness and fills_pod)

    @rule(
        "rollout.whenStale: mask needs a rollout.maxStaleness of at least 1, and so producers that are not colocated",
        cel="!has(self.rollout.whenStale) || self.rollout.whenStale == 'wait' || "
        "!self.producers.colocate && (!has(self.rollout.maxStaleness) || self.rollout.maxStaleness > 0)",
        broken_by=_MINIMAL_SPEC | {"rollout": {"whenStale": "mask", "maxStaleness": 0}},
    )
    def can_overtake(self) -> bool:
        is_synchronous = self.producers.colocate or self.rollout.max_staleness == 0
        return self.rollout.when_stale == "wait" or not is_synchronous

    @rule(
        "producers.autoscale cannot be used with scheduling.queue, which admits a job at one size",
        cel="!(has(self.producers.autoscale) && has(self.scheduling.queue))",
        broken_by=_MINIMAL_SPEC | {"producers": {"autoscale": {"maxReplicas": 2}}, "scheduling": {"queue": "team"}},
    )
    def can_autoscale(self) -> bool:
        return not (self.producers.autoscale and self.scheduling.queue)

    @property
    def is_supervised(self) -> bool:
        return self.algorithm.name == "sft"

    @property
    def is_scored(self) -> bool:
        """Whether a reward, an environment or a program scores any episode."""
        return bool(self.rewards) or any(agent.is_self_contained for agent in self.data.agents(self.agent).values())

    @property
    def has_producers(self) -> bool:
        return not self.is_supervised or bool(self.data.eval)

    @property
    def takes_turns(self) -> bool:
        """Whether there are engines on the consumers' accelerators."""
        return self.producers.colocate and self.has_producers

    @property
    def staleness_bound(self) -> int:
        if self.rollout.max_staleness is not None:
            return self.rollout.max_staleness
        return 0 if self.producers.colocate else 1

    def oldest_version(self, step: int) -> int:
        """The oldest policy version whose tokens get a loss in this step, which trains version `step - 1`."""
        return max(0, step - 1 - self.staleness_bound)

    def evaluation_of(self, name: str) -> Evaluation:
        """The settings of the evaluation set with this name."""
        own = {name: source.evaluation for name, source in self.data.eval_sets.items()}
        return self.evaluation.for_set(own.get(name), self.rollout)

    @property
    def episode_limits(self) -> dict[str, int | None]:
        """The most tokens of an episode in training and in evaluations, by field. None is the model's context."""
        limits = {"rollout.maxEpisodeTokens": self.rollout.max_episode_tokens}
        for index, source in enumerate(self.data.eval):
            own = source.evaluation
            owner = f"data.eval[{index}]." if own and (own.max_episode_tokens or own.max_new_tokens) else ""
            tokens = self.evaluation.for_set(own, self.rollout).max_episode_tokens
            if tokens != self.rollout.max_episode_tokens:
                limits[f"{owner}evaluation.maxEpisodeTokens"] = tokens
        return limits

    def longest_episode(self, context: int) -> int:
        """The tokens that an engine must have room for, for a model with this context."""
        return min(context, max(tokens or context for tokens in self.episode_limits.values()))

    @property
    def trains_tower(self) -> bool:
        """Whether the policy's vision tower learns too."""
        return bool(self.vision_encoder and self.vision_encoder.train)

    @property
    def engine_pods(self) -> Role:
        """The pods that the producers' engines are in."""
        return self.consumers if self.producers.colocate else self.producers

    @property
    def engines_per_pod(self) -> int:
        return self.engine_pods.ranks_per_pod // self.producers.parallelism.tensor

    @property
    def worker_roles(self) -> dict[str, Role]:
        """The roles that have pods of their own, by name."""
        roles: dict[str, Role | None] = {
            PRODUCER: self.producers if self.has_producers and not self.producers.colocate else None,
            CONSUMER: self.consumers,
            REFERENCE: self.reference.role if self.reference else None,
            CRITIC: self.critic.role if self.critic else None,
            TEACHER: self.teacher.role if self.teacher else None,
            VISION: self.vision_encoder.role if self.vision_encoder else None,
        }
        roles |= {reward_role(index): reward.role for index, reward in enumerate(self.rewards)}
        return {name: role for name, role in roles.items() if role}

    def ray_resources(self, role: str) -> dict[str, int]:
        """What each pod of a role is marked with: one unit for each of its workers."""
        workers = self.engines_per_pod if role == PRODUCER else self.worker_roles[role].ranks_per_pod
        return {role_resource(role): workers}

    @property
    def has_containers(self) -> bool:
        return self.has_producers and any(agent.container for agent in self.data.agents(self.agent).values())

    @property
    def needs_sandbox(self) -> bool:
        agents = self.data.agents(self.agent).values()
        has_interpreter = any(tool.builtin == "python" for agent in agents for tool in agent.tools)
        has_scorer = any(agent.environment and agent.environment.uses_sandbox for agent in agents)
        has_tests = any(reward.type == "code" for reward in self.rewards)
        return self.sandbox != "none" and (has_interpreter or has_scorer or has_tests)


class Envelope(Section):
    """What our kinds have around their spec."""

    api_version: Literal["rljob.dev/v1alpha1"]
    kind: str
    metadata: dict[str, Any] = Field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.metadata.get("name") or self.kind.lower()


class RLJob(Envelope):
    """One run of reinforcement learning on a language model."""

    kind: Literal["RLJob"]
    spec: Spec
