"""The RLProfile kind: a job, and the axes along which to measure it.

It has the pods, the driver and the life of an RLJob. The driver's container runs `rljob profile` in place of
`rljob run`, with the same arguments. In its `Progress`, a step is a setup, and each result is a checkpoint.
"""

from typing import Annotated, Literal

from pydantic import Field

from rljob_api.algorithm import Algorithm
from rljob_api.data import NAME_PATTERN, Source
from rljob_api.job import Envelope, Spec
from rljob_api.model import Model
from rljob_api.outputs import Checkpoint, Tracking
from rljob_api.pods import Quantity
from rljob_api.recommendation import Layout
from rljob_api.rollout import Evaluation
from rljob_api.section import Section, rule
from rljob_api.training import Training

SweepPhase = Literal["generate", "inference", "train"]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
File = Annotated[str, Field(min_length=1, max_length=2048)]


class Dataset(Section):
    """Real prompts, or random tokens of set lengths. With only a name, it is the job's own `data.train`."""

    name: str | None = Field(None, max_length=128, pattern=NAME_PATTERN)
    """Its name in the results."""
    source: Source | None = None
    """Real prompts, in place of `data.train`. They are answered and scored as in the job."""
    prompt_tokens: Count | None = None
    """The length of every synthetic prompt."""
    answer_tokens: Count | None = None
    """The length of every synthetic answer."""

    @rule(
        "set promptTokens and answerTokens together, and not with source",
        cel="has(self.promptTokens) == has(self.answerTokens) && !(has(self.promptTokens) && has(self.source))",
        broken_by={"promptTokens": 8, "answerTokens": 8, "source": {"path": "a.csv"}},
    )
    def is_of_one_kind(self) -> bool:
        return bool(self.prompt_tokens) == bool(self.answer_tokens) and not (self.prompt_tokens and self.source)


class AxisFiles(Section):
    """JSON Lines files or URLs with one value of an axis on each line. Their values follow the inline ones."""

    models: File | None = None
    """More of `models`."""
    datasets: File | None = None
    """More of `datasets`."""
    algorithms: File | None = None
    """More of `algorithms`."""
    prompts_per_step: File | None = None
    """More of `promptsPerStep`."""
    max_tokens_per_microbatch: File | None = None
    """More of `maxTokensPerMicrobatch`."""
    layouts: File | None = None
    """More of `layouts`."""
    phases: File | None = None
    """More of `phases`."""


class Sweep(Section):
    """What to measure. Every combination of the axes is a setup. An axis that is left out has the job's own value."""

    models: list[Model] = Field(default_factory=list, max_length=32)
    """Values of `model`."""
    datasets: list[Dataset] = Field(default_factory=list, max_length=32)
    """Real prompts, or synthetic prompt and answer lengths."""
    algorithms: list[Algorithm] = Field(default_factory=list, max_length=32)
    """Values of `algorithm`."""
    prompts_per_step: list[Count] = Field(default_factory=list, max_length=32)
    """Batch sizes: values of `training.promptsPerStep`."""
    max_tokens_per_microbatch: list[Count] = Field(default_factory=list, max_length=32)
    """Micro-batch sizes: values of `training.maxTokensPerMicrobatch`."""
    layouts: list[Layout] = Field(default_factory=list, max_length=256)
    """Each must use exactly the producers' or the consumers' ranks. Every factorisation of them if left out."""
    phases: list[SweepPhase] = Field(default_factory=list, max_length=3)
    """`generate` on the producers; `inference` (a forward pass) and `train` (a step) on consumers. All if left out."""
    files: AxisFiles = Field(default_factory=AxisFiles)
    warmups: int = Field(1, ge=0, le=100)
    """Runs of each setup before the timed ones."""
    repeats: int = Field(3, ge=1, le=1000)
    """Timed runs of each setup."""
    timeout_seconds: float = Field(1800, gt=0)
    """A setup has hung if loading its model, or one of its runs, takes this long."""
    memory_limit: Quantity | None = None
    """What a rank or an engine may use, such as `70Gi`: of its accelerator's memory, or of the host's where it has no
    accelerator. All that there is if left out."""
    accelerators: int | None = Field(None, ge=2, le=2**18)
    """How many the recommendation divides between producers and consumers. As many as the two roles have if left out.
    Without accelerators it counts pods, and the job's own numbers stay if it is left out."""


class ProfileTraining(Training):
    """The optimiser, and the length of the recommended job."""

    steps: int | None = Field(None, ge=1)
    """How many steps the recommended job trains. With neither this nor `epochs`, it trains for one epoch."""

    @rule(
        "set steps or epochs, but not both",
        cel="!(has(self.steps) && has(self.epochs))",
        broken_by={"steps": 1, "epochs": 1},
    )
    def has_one_length(self) -> bool:
        return self.steps is None or self.epochs is None


class ProfileSpec(Spec):
    """A job, and the axes along which to measure it. The measurements run on the job's own pods."""

    training: ProfileTraining = Field(default_factory=ProfileTraining)
    evaluation: Evaluation = Field(default_factory=Evaluation)
    """For the recommended job: when and how `data.eval` is scored. The sweep evaluates nothing."""
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    """For the recommended job: when its state is saved. The sweep saves only its results."""
    tracking: Tracking = Field(default_factory=Tracking)
    """For the recommended job: what is recorded besides `metrics.jsonl`. The sweep sends nothing anywhere."""
    sweep: Sweep = Field(default_factory=Sweep)

    @property
    def job(self) -> Spec:
        training = dict(self.training)
        if not (self.training.steps or self.training.epochs):
            training["epochs"] = 1
        fields = {name: getattr(self, name) for name in Spec.model_fields}
        fields["training"] = Training.model_construct(**training)
        return Spec.model_construct(**fields)

    @property
    def handed_on(self) -> list[str]:
        """The settings that are given and that no measurement uses. They take effect in the recommended job."""
        is_set = {
            "checkpoint": self.checkpoint != Checkpoint(),
            "tracking": self.tracking != Tracking(),
            "evaluation": self.evaluation != Evaluation(),
            "producers.autoscale": self.producers.autoscale is not None,
        }
        return [field for field in is_set if is_set[field]]


class RLProfile(Envelope):
    """Measures a job under several layouts and sizes, and recommends the fastest."""

    kind: Literal["RLProfile"]
    spec: ProfileSpec
