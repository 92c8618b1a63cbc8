"""What a sweep recommends, as its driver reports it and as an RLProfile's status shows it."""

from pydantic import Field

from rljob_api.section import Record, Section


class Layout(Section):
    """How a role's ranks are used. The four numbers multiply to the ranks."""

    data: int = Field(1, ge=1, le=2**18)
    """Data parallelism (DP): copies of the model that take different groups. When generating, these are engines."""
    tensor: int = Field(1, ge=1, le=64)
    """Tensor parallelism (TP): the ranks that share each layer."""
    pipeline: int = Field(1, ge=1, le=64)
    """Pipeline parallelism (PP): the stages that the layers are divided into."""
    sequence: int = Field(1, ge=1, le=64)
    """Ulysses sequence parallelism: the ranks that share each micro-batch's tokens."""

    @property
    def ranks(self) -> int:
        return self.data * self.tensor * self.pipeline * self.sequence

    def __str__(self) -> str:
        return " x ".join(f"{name} {size}" for name, size in self if size > 1) or "data 1"


class Allocation(Record):
    """The size and layout of one role."""

    replicas: int
    """Pods."""
    gpus: int
    """Accelerators in each pod."""
    layout: Layout
    """How the ranks are used. All but `data` go in the role's `parallelism`."""
    seconds: float
    """The role's predicted time for one step."""


class Recommendation(Record):
    """The fastest way to run the job that the sweep found."""

    producers: Allocation
    """The producers' size and layout."""
    consumers: Allocation
    """The consumers' size and layout."""
    max_tokens_per_microbatch: int
    """The micro-batch size."""
    step_seconds: float
    """The predicted time of a step."""
    overlapped: bool
    """Whether generation and training run at the same time, as they do unless `rollout.maxStaleness` is 0."""
    extrapolated: bool
    """Whether a role has another number of ranks than it was measured with."""
    manifest_path: str | None = None
    """An RLJob with these settings, as the pods see it."""
