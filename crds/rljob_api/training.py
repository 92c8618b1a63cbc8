"""`spec.training`: the length of the run, the batch sizes and the optimiser."""

from typing import Annotated, Literal

from pydantic import Field

from rljob_api.section import Section, is_unset, rule

WeightDelta = Literal["device", "offload", "host"]


class Schedule(Section):
    """The learning-rate schedule: how the rate changes over the run."""

    type: Literal["constant", "linear", "cosine"] = "constant"
    """The decay. `linear` and `cosine` fall towards zero at the last step."""
    warmup_steps: int = Field(0, ge=0)
    """Learning-rate warm-up: steps over which the rate first rises from zero."""
    warmup_ratio: float | None = Field(None, ge=0, le=1, exclude_if=is_unset)
    """The warm-up as a share of the run's steps, rounded up, in place of `warmupSteps`."""
    min_ratio: float | None = Field(None, ge=0, lt=1, exclude_if=is_unset)
    """The minimum learning rate, as a share of the peak: a decay falls towards this, and not towards zero."""

    @rule(
        "set warmupSteps or warmupRatio, not both",
        cel="self.warmupSteps == 0 || !has(self.warmupRatio)",
        broken_by={"warmupSteps": 5, "warmupRatio": 0.1},
    )
    def has_one_warmup(self) -> bool:
        return not self.warmup_steps or self.warmup_ratio is None

    @rule(
        "minRatio needs a decay: set type to linear or cosine",
        cel="!has(self.minRatio) || self.type != 'constant'",
        broken_by={"minRatio": 0.1},
    )
    def decays_to_its_minimum(self) -> bool:
        return self.min_ratio is None or self.type != "constant"


class Optimizer(Section):
    """AdamW's settings."""

    weight_decay: float = Field(0.0, ge=0)
    """Decoupled weight decay: each update shrinks the weights by this times the learning rate."""
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field([0.9, 0.999], min_length=2, max_length=2)
    """Adam's betas: the decay rates of the moving averages of the gradient and of its square."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Gradient clipping: a gradient with a larger norm is scaled down to this one. 0 turns that off."""


class Training(Section):
    """The length of the run and the optimiser."""

    steps: int | None = Field(None, ge=1)
    """How many steps to train. Set this or `epochs`."""
    epochs: int | None = Field(None, ge=1)
    """How many times to go through the training data. The last step takes the groups that are left."""
    prompts_per_step: int = Field(16, ge=1)
    """The batch size, in prompts: the groups trained on in one step."""
    updates_per_step: int | None = Field(None, ge=1)
    """Mini-batches in a step: its groups are divided into this many, with an optimiser update after each. If left out
    it is 1, or 4 for `dapo`, `gspo` and `cispo`, whose clips act only from a step's second update on."""
    passes_per_step: int | None = Field(None, ge=1, le=1024, exclude_if=is_unset)
    """PPO epochs: how many times a step goes through its mini-batches, in the same order. 1 if left out."""
    learning_rate: float = Field(1e-6, ge=0)
    """The peak learning rate."""
    schedule: Schedule = Field(default_factory=Schedule)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    max_tokens_per_microbatch: int | None = Field(None, ge=1)
    """The micro-batch size: tokens that a rank computes at once. Gradients are accumulated, so it changes only memory
    and speed. A longer episode goes alone. If left out it is 1024 on CPUs, and on accelerators 16384, or less where
    that is faster than recomputing. Running out of memory lowers it in either case."""
    activation_checkpointing: bool | None = None
    """Gradient checkpointing: recomputes each layer in the backward pass. If left out, only as many layers are
    recomputed as memory requires."""
    sync_every_microbatch: bool | None = Field(None, exclude_if=lambda value: value is None)
    """Whether FSDP gathers the weights and reduces the gradients for every micro-batch, which takes the least memory,
    or once for each update. If left out, accelerators do each of the two once where memory allows."""
    compile: bool | None = Field(None, exclude_if=lambda value: value is None)
    """Compiles the layers and the LM head with `torch.compile`, which fuses all but their matrix products. The result
    is checked at start-up. On for accelerators if left out."""
    flash_attention: int | None = Field(None, ge=2, le=4, exclude_if=is_unset)
    """The trainer's version of FlashAttention. 2 comes with torch. If left out, 3 or else 4 is used where it is
    installed and passes the start-up check."""
    prefetch: bool = True
    """Packs the next step's micro-batches, and sends them to the ranks, while this step trains. It needs a
    `rollout.maxStaleness` above 0, and does not change what a step trains on."""
    offload: bool = False
    """CPU offload of the optimiser's state, to host memory. It frees 8 bytes a parameter on the accelerators."""
    weight_delta: WeightDelta = "device"
    """How a rank finds each weight version's delta. `device` compares with the last published weights, which stay on
    the accelerator: 2 bytes a parameter of its shard in bfloat16. `offload` keeps those in host memory and brings them
    over for the comparison. `host` copies the weights to the host and compares them there, which is much slower."""
    seed: int = Field(0, ge=0)
    """Seeds the order of the data and all sampling."""

    @rule(
        "set either steps or epochs",
        cel="has(self.steps) != has(self.epochs)",
        broken_by={"steps": 1, "epochs": 1},
    )
    def has_one_length(self) -> bool:
        return (self.steps is None) != (self.epochs is None)
