"""The RLJob kind."""

from typing import Any, Literal

from pydantic import Field

from rljob_api.agent import Agent
from rljob_api.algorithm import Algorithm, Critic, Reference, VisionEncoder
from rljob_api.data import Data
from rljob_api.driver import role_resource
from rljob_api.lifecycle import Lifecycle
from rljob_api.model import Model
from rljob_api.outputs import Checkpoint, Tracking
from rljob_api.pods import EnvVar, NodePool, Pods, Scheduling, Storage
from rljob_api.rewards import Code, Reward
from rljob_api.roles import CONSUMER, CRITIC, PRODUCER, REFERENCE, VISION, Consumers, Producers, Role, reward_role
from rljob_api.rollout import Evaluation, Rollout
from rljob_api.section import Section, rule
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
_LEAST: dict[str, Any] = {
    "model": {"name": "org/model"},
    "training": {"steps": 1},
    "agent": {"environment": {"class": "a:B"}},
}


def role_field(role: str) -> str:
    """Where in the spec a role's pods are described."""
    fields = {PRODUCER: "producers", CONSUMER: "consumers", VISION: "visionEncoder.role"}
    name, _, index = role.partition("-")
    return fields.get(role) or (f"rewards[{index}].role" if index else f"{name}.role")


class Spec(Lifecycle):
    """What to train, on what, and where."""

    model: Model
    """The policy: the model to train."""
    data: Data = Field(default_factory=Data)
    """The prompts to train and evaluate on."""
    rewards: list[Reward] = Field(default_factory=list, max_length=32)
    """Reward functions and reward models. An episode's reward is their weighted sum."""
    agent: Agent = Field(default_factory=Agent)
    """Multi-turn rollouts: tools and an environment, which answer the model between its turns."""
    sandbox: Literal["auto", "none"] = "auto"
    """Where model-written code runs. `auto` is a sidecar on Kubernetes and bubblewrap elsewhere. With `none` it runs
    with the job's own files, secrets and network."""
    code: Code = Field(default_factory=Code)
    """The user's own Python modules."""
    algorithm: Algorithm = Field(default_factory=Algorithm)
    """The RL algorithm: how rewards become gradients."""
    reference: Reference | None = None
    """The reference model: the frozen model that `algorithm.kl` compares the policy with."""
    critic: Critic | None = None
    """The critic, or value model, which predicts returns for the `gae` advantage, as in `ppo`."""
    vision_encoder: VisionEncoder | None = None
    """The vision tower: the frozen part of a vision-language model that encodes images for training."""
    rollout: Rollout = Field(default_factory=Rollout)
    """The rollouts: how training episodes are generated."""
    training: Training
    """The length of the run and the optimiser."""
    evaluation: Evaluation = Field(default_factory=Evaluation)
    """When and how `data.eval` is scored."""
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    """Checkpointing: when the run's state is saved."""
    tracking: Tracking = Field(default_factory=Tracking)
    """What is recorded besides `metrics.jsonl`."""
    producers: Producers = Field(default_factory=Producers)
    """The rollout workers: the pods that generate and score groups."""
    consumers: Consumers = Field(default_factory=Consumers)
    """The trainers: the pods that compute gradients and update the weights."""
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
    """Where the run folder is. A job on a cluster needs a claim or a URL."""
    scheduling: Scheduling = Field(default_factory=Scheduling)
    """How the job competes for nodes."""
    image: str | None = Field(None, max_length=1024, pattern=r"^\S+$")
    """The image of every pod. The chart's runtime image if left out."""
    env: list[EnvVar] = Field(default_factory=list, max_length=256)
    """Environment variables of every pod."""
    env_from: list[dict[str, Any]] = Field(default_factory=list, max_length=32)
    """Secrets and ConfigMaps whose keys become environment variables of every pod, such as `secretRef: {name: s3}`."""
    pod_template: dict[str, Any] | None = None
    """A strategic merge patch for every pod, applied before the role's own. Our container is named `main`."""

    @rule(
        "a job needs data.train and rewards, unless it has an environment",
        cel="has(self.agent.environment) || size(self.data.train) > 0 && "
        "(size(self.rewards) > 0 || self.data.train.all(s, has(s.agent) && has(s.agent.environment)))",
        broken_by={"model": {"name": "org/model"}, "training": {"steps": 1}, "rewards": [{"type": "math"}]},
    )
    def has_something_to_learn(self) -> bool:
        is_scored = self.rewards or all(source.agent and source.agent.environment for source in self.data.train)
        return bool(self.agent.environment or (self.data.train and is_scored))

    @rule(
        "with producers.colocate, rollout.maxStaleness must be 0 and producers.parallelism.tensor must divide "
        "consumers.gpus",
        cel="!self.producers.colocate || (!has(self.rollout.maxStaleness) || self.rollout.maxStaleness == 0) && "
        "(self.consumers.gpus > 0 ? self.consumers.gpus : 1) % self.producers.parallelism.tensor == 0",
        broken_by=_LEAST
        | {"producers": {"colocate": True, "parallelism": {"tensor": 2}}, "rollout": {"maxStaleness": 1}},
    )
    def can_take_turns(self) -> bool:
        fills_pod = self.consumers.ranks_per_pod % self.producers.parallelism.tensor == 0
        return not self.producers.colocate or (not self.rollout.max_staleness and fills_pod)

    @rule(
        "producers.autoscale cannot be used with scheduling.queue, which admits a job at one size",
        cel="!(has(self.producers.autoscale) && has(self.scheduling.queue))",
        broken_by=_LEAST | {"producers": {"autoscale": {"maxReplicas": 2}}, "scheduling": {"queue": "team"}},
    )
    def can_autoscale(self) -> bool:
        return not (self.producers.autoscale and self.scheduling.queue)

    @property
    def staleness_bound(self) -> int:
        bound = self.rollout.max_staleness
        return int(not self.producers.colocate) if bound is None else bound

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
            PRODUCER: None if self.producers.colocate else self.producers,
            CONSUMER: self.consumers,
            REFERENCE: self.reference.role if self.reference else None,
            CRITIC: self.critic.role if self.critic else None,
            VISION: self.vision_encoder.role if self.vision_encoder else None,
        }
        roles |= {reward_role(index): reward.role for index, reward in enumerate(self.rewards)}
        return {name: role for name, role in roles.items() if role}

    def ray_resources(self, role: str) -> dict[str, int]:
        """What each pod of a role is marked with: one unit for each of its workers."""
        return {
            role_resource(role): self.engines_per_pod if role == PRODUCER else self.worker_roles[role].ranks_per_pod
        }

    @property
    def needs_sandbox(self) -> bool:
        agents = self.data.agents(self.agent).values()
        has_interpreter = any(tool.builtin for agent in agents for tool in agent.tools)
        return self.sandbox != "none" and (has_interpreter or any(reward.type == "code" for reward in self.rewards))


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
