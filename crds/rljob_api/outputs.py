"""`spec.checkpoint` and `spec.tracking`: what a run writes down."""

from typing import Annotated, Literal

from pydantic import Field

from rljob_api.section import Section, is_unset


class KeepBest(Section):
    """Also keeps the checkpoints that are best by a stat. With an evaluation's stat, every evaluated step is saved."""

    metric: str = Field(min_length=1, max_length=512)
    """A key of `metrics.jsonl`, such as `eval/test/accuracy`. Its value at a checkpoint's own step counts."""
    count: int = Field(1, ge=1)
    """How many of the best to keep, besides the latest. Of equals, the earlier is the better."""
    direction: Literal["highest", "lowest"] = "highest"
    """Which value is best. Use `lowest` for a loss or a length."""


class Checkpoint(Section):
    """Checkpointing: when the run's state is saved. It is also saved after the last step and at SIGTERM."""

    every_steps: int | None = Field(None, ge=1)
    """Saves after every this many steps."""
    every_seconds: float | None = Field(None, gt=0, exclude_if=is_unset)
    """Saves after the first step that ends this long after the last save. If left out, saves as often as costs 1% of
    the time, from every 2 to every 15 minutes."""
    keep: int = Field(2, ge=1)
    """How many of the latest checkpoints to keep."""
    keep_best: KeepBest | None = Field(None, exclude_if=is_unset)
    export_every_steps: int | None = Field(None, ge=1)
    """Writes a model folder to `exports/step-N` after every this many steps. These are never pruned."""
    resume_from: str | None = Field(None, max_length=1024)
    """Another run's folder, or one of its `checkpoints/step-N`, to continue in this job's own folder."""
    allow_restart: bool = False
    """Lets a run that has trained steps, but has no checkpoint that loads, start again from its beginning. Its logs and
    models are kept in `replaced/`. A run that has such a checkpoint resumes as always."""


class EpisodeLog(Section):
    """Which episodes are written to `episodes/`."""

    every_steps: int = Field(10, ge=1)
    """Writes episodes of the first step and of every this many steps."""
    limit: int = Field(64, ge=0)
    """The most episodes of one step. 0 writes none."""


class Wandb(Section):
    """Sends every stat to Weights & Biases. Needs the `wandb` extra, and WANDB_API_KEY in `env` or `envFrom`."""

    project: str = Field("rljob", max_length=128, pattern=r"^[^/\\#?%:]+$")
    """The project that the run belongs to."""
    entity: str | None = Field(None, min_length=1, max_length=128)
    """The user or team that owns the project. The key's own if left out."""
    name: str | None = Field(None, min_length=1, max_length=128)
    """The run's name. The job's if left out."""
    group: str | None = Field(None, min_length=1, max_length=128)
    """A name for runs that belong together."""
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = Field(default_factory=list, max_length=64)
    """The run's tags."""
    mode: Literal["online", "offline"] = "online"
    """`offline` sends nothing, and writes to `wandb/` in the run folder for a later `wandb sync`."""


class Tensorboard(Section):
    """Writes every stat for TensorBoard; `{}` turns it on. Needs the `tensorboard` extra."""

    path: str | None = Field(None, min_length=1, max_length=1024)
    """A folder or an fsspec URL that holds this run's events alone. `tensorboard/` in the run folder if left out."""


class Trace(Section):
    """Tracing: the timeline, the torch profiler and tensors' norms, for slow steps and bad gradients."""

    max_spans: int = Field(20_000, ge=0, le=1_000_000)
    """How many of the latest spans `trace.json` keeps. 0 writes no timeline."""
    profile_steps: list[Annotated[int, Field(ge=1)]] = Field(default_factory=list, max_length=64)
    """Steps that are trained under the torch profiler, which writes to `traces/step-N/`."""
    tensor_steps: list[Annotated[int, Field(ge=1)]] = Field(default_factory=list, max_length=1024)
    """Steps for which each tensor's norm and count of non-finite values are written to `traces/step-N/`."""


class Tracking(Section):
    """What is recorded besides `metrics.jsonl`."""

    episodes: EpisodeLog = Field(default_factory=EpisodeLog)
    wandb: Wandb | None = None
    tensorboard: Tensorboard | None = None
    trace: Trace = Field(default_factory=Trace)
