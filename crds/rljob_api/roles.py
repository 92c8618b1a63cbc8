"""`spec.producers`, `spec.consumers`, and the pods of the other roles."""

from pydantic import Field

from rljob_api.pods import Pods
from rljob_api.section import Section, is_unset, rule

# The roles that can have pods. A reward model's is `reward_role`.
PRODUCER = "producer"
CONSUMER = "consumer"
REFERENCE = "reference"
CRITIC = "critic"
TEACHER = "teacher"
VISION = "vision"

MODEL_SECTIONS = (REFERENCE, CRITIC, TEACHER)
"""The spec's sections with a `model` that reads the policy's episodes, and a `role` of the section's name."""


def reward_role(index: int) -> str:
    return f"reward-{index}"


class Parallelism(Section):
    """Model parallelism: how an engine is split over a pod's accelerators."""

    tensor: int = Field(1, ge=1, le=64)
    """Tensor parallelism (TP): the accelerators, or ranks on CPUs, that share each layer."""


class ConsumerParallelism(Parallelism):
    """Model parallelism: how one copy of the model is split. Data parallelism, with FSDP, takes the other ranks."""

    pipeline: int = Field(1, ge=1, le=64)
    """Pipeline parallelism (PP), on a 1F1B schedule: the stages that the layers are divided into."""
    sequence: int = Field(1, ge=1, le=64)
    """Ulysses sequence (context) parallelism: the ranks that share each micro-batch's tokens."""
    replicate: int = Field(1, ge=1, le=4096, exclude_if=lambda copies: copies == 1)
    """Hybrid sharding (HSDP): the replicas of the sharded model. FSDP shards each over its own ranks, and replicas
    all-reduce their gradients once an update. With one for each pod of a stage, no weights travel between pods."""
    expert: int = Field(1, ge=1, le=4096, exclude_if=lambda ranks: ranks == 1)
    """Expert parallelism (EP), for a mixture: the ranks that divide each layer's experts, and send each other tokens by
    all-to-all. It takes no further ranks: they are among those that shard one replica of a stage."""

    @property
    def ranks_per_copy(self) -> int:
        return self.tensor * self.pipeline * self.sequence


class Role(Pods):
    """Pods of one kind."""

    replicas: int = Field(1, ge=1, le=4096)
    """How many pods."""
    gpus: int = Field(0, ge=0, le=64)
    """Accelerators in each pod. With 0 the pod works on its CPUs."""

    @property
    def ranks_per_pod(self) -> int:
        return max(1, self.gpus)

    @property
    def ranks(self) -> int:
        return self.replicas * self.ranks_per_pod


class Autoscale(Section):
    """Autoscaling: on Kubernetes, resizes the producers within these bounds, to what keeps the consumers busy."""

    min_replicas: int = Field(1, ge=1, le=4096)
    """The fewest pods."""
    max_replicas: int = Field(ge=1, le=4096)
    """The most pods."""

    @rule(
        "minReplicas must not exceed maxReplicas",
        cel="self.minReplicas <= self.maxReplicas",
        broken_by={"minReplicas": 3, "maxReplicas": 2},
    )
    def is_a_range(self) -> bool:
        return self.min_replicas <= self.max_replicas

    def clamp(self, replicas: int) -> int:
        return min(max(replicas, self.min_replicas), self.max_replicas)


class Producers(Role):
    """The rollout workers: the pods that generate and score groups."""

    replicas: int = Field(1, ge=0, le=4096)
    """How many pods. With 0, training waits. With `autoscale`, how many a job starts with."""
    parallelism: Parallelism = Field(default_factory=Parallelism)
    autoscale: Autoscale | None = None
    colocate: bool = False
    """Colocation (a hybrid engine): the producers have no pods, and take turns on the consumers' accelerators."""
    offload: bool = Field(False, exclude_if=is_unset)
    """With `colocate`, each side frees all its weights and state for the other's turn. Otherwise what fits stays on
    the accelerators."""

    @rule(
        "parallelism.tensor must divide gpus: an engine's accelerators are in one pod",
        cel="self.colocate || self.parallelism.tensor == 1 || "
        "(self.gpus > 0 && self.gpus % self.parallelism.tensor == 0)",
        broken_by={"gpus": 4, "parallelism": {"tensor": 3}},
    )
    def engines_fill_pod(self) -> bool:
        return self.colocate or self.ranks_per_pod % self.parallelism.tensor == 0

    @rule(
        "with colocate the producers live in the consumers' pods: remove every other field but parallelism and offload",
        cel="!self.colocate || self.replicas == 1 && self.gpus == 0 && !has(self.autoscale) && !has(self.pool) && "
        "!has(self.resources) && !has(self.sharedMemory) && !has(self.podTemplate)",
        broken_by={"colocate": True, "replicas": 2, "gpus": 1, "pool": "spot", "autoscale": {"maxReplicas": 2}},
    )
    def has_no_pods_if_colocated(self) -> bool:
        own = (self.autoscale, self.pool, self.resources, self.shared_memory, self.pod_template)
        return not self.colocate or ((self.replicas, self.gpus) == (1, 0) and all(field is None for field in own))

    @rule(
        "offload is for colocated producers: set colocate, or remove it",
        cel="self.colocate || !has(self.offload) || !self.offload",
        broken_by={"offload": True},
    )
    def offloads_only_if_colocated(self) -> bool:
        return self.colocate or not self.offload


class Consumers(Role):
    """The trainers: the pods that compute gradients and update the weights."""

    parallelism: ConsumerParallelism = Field(default_factory=ConsumerParallelism)

    @rule(
        "parallelism's tensor * pipeline * sequence must divide the ranks, which are replicas * gpus (or replicas)",
        cel="(self.replicas * (self.gpus > 0 ? self.gpus : 1)) % "
        "(self.parallelism.tensor * self.parallelism.pipeline * self.parallelism.sequence) == 0",
        broken_by={"replicas": 2, "gpus": 3, "parallelism": {"tensor": 2, "pipeline": 2}},
    )
    def layout_divides_ranks(self) -> bool:
        return self.ranks % self.parallelism.ranks_per_copy == 0

    @rule(
        "parallelism.replicate must divide the data-parallel ranks: all ranks / (tensor * pipeline * sequence)",
        cel="!has(self.parallelism.replicate) || (self.replicas * (self.gpus > 0 ? self.gpus : 1)) % "
        "(self.parallelism.tensor * self.parallelism.pipeline * self.parallelism.sequence * "
        "self.parallelism.replicate) == 0",
        broken_by={"replicas": 2, "gpus": 4, "parallelism": {"tensor": 2, "replicate": 8}},
    )
    def replicas_divide_ranks(self) -> bool:
        split = self.parallelism
        return split.replicate == 1 or self.ranks % (split.ranks_per_copy * split.replicate) == 0

    @rule(
        "parallelism.expert must divide the ranks of one replica of a stage: all ranks / (pipeline * replicate)",
        cel="!has(self.parallelism.expert) || (self.replicas * (self.gpus > 0 ? self.gpus : 1)) % "
        "(self.parallelism.pipeline * self.parallelism.expert * "
        "(has(self.parallelism.replicate) ? self.parallelism.replicate : 1)) == 0",
        broken_by={"replicas": 2, "gpus": 4, "parallelism": {"pipeline": 2, "expert": 8}},
    )
    def experts_divide_ranks(self) -> bool:
        split = self.parallelism
        return split.expert == 1 or self.ranks % (split.pipeline * split.replicate * split.expert) == 0

    @property
    def data_parallel(self) -> int:
        return self.ranks // self.parallelism.ranks_per_copy

    @property
    def shards(self) -> int:
        """The ranks over which FSDP shards the weights: those of one replica that have different tokens."""
        return self.data_parallel * self.parallelism.sequence // self.parallelism.replicate

    @property
    def expert_shards(self) -> int:
        """The ranks over which FSDP shards an expert. Under expert parallelism, tensor ranks hold no copies."""
        split = self.parallelism
        return self.shards if split.expert == 1 else self.shards * split.tensor // split.expert

    @property
    def grid(self) -> dict[str, int]:
        """The ranks along each axis. They are numbered with the last axis fastest, whose ranks talk the most."""
        split = self.parallelism
        copies = self.data_parallel
        return {"pipeline": split.pipeline, "data": copies, "sequence": split.sequence, "tensor": split.tensor}

    def coordinates(self, rank: int) -> dict[str, int]:
        """A rank's place on each axis of the grid."""
        places = {}
        for axis, size in reversed(self.grid.items()):
            rank, places[axis] = divmod(rank, size)
        return places
