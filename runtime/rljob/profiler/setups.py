"""A sweep's setups: its axes, and their combinations in the order of measurement."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from typing import Any, Literal, NamedTuple, TypeVar

import fsspec

from rljob.core.batching import microbatch_tokens
from rljob.core.recipe import recipe_of
from rljob.core.roles import models_of
from rljob.errors import UserError
from rljob_api.algorithm import Algorithm
from rljob_api.data import Data, distinct_names
from rljob_api.job import Spec
from rljob_api.manifest import make_paths_absolute, validated
from rljob_api.model import Model
from rljob_api.profile import Dataset, ProfileSpec, Sweep, SweepPhase
from rljob_api.recommendation import Layout
from rljob_api.roles import MODEL_SECTIONS, ConsumerParallelism, Parallelism

T = TypeVar("T")
Line = dict[str, Any]  # of a sweep's files: a setup, or a setup with its result
Failure = Literal["out_of_memory", "crash", "timeout", "skipped"]

PHASES: tuple[SweepPhase, ...] = ("generate", "inference", "train")
_MAX_FILE_BYTES = 2**20
MAX_SETUPS = 5000
MAX_SPLIT = 64  # the most that a role's `parallelism` takes

# What a measurement depends on. A result is kept across a change to anything else.
_SHARED: dict[str, Any] = {
    "model": True,
    "rollout": {"samples_per_prompt", "max_new_tokens", "max_episode_tokens", "temperature", "top_p", "top_k"},
}
_GENERATING: dict[str, Any] = _SHARED | dict.fromkeys(("rollout", "rewards", "agent", "producers"), True)
_TRAINING: dict[str, Any] = _SHARED | dict.fromkeys(("algorithm", "consumers", *MODEL_SECTIONS), True)
_TRAINING["training"] = {
    "updates_per_step",
    "passes_per_step",
    "max_tokens_per_microbatch",
    "activation_checkpointing",
    "sync_every_microbatch",
    "offload",
}


@dataclass(frozen=True)
class Axes:
    """The values that a sweep varies, with defaults filled in. The dicts are keyed by the names that results carry."""

    models: dict[str, Model]
    datasets: dict[str, Dataset]
    algorithms: dict[str, Algorithm]
    prompts_per_step: list[int]
    max_tokens_per_microbatch: list[int]
    layouts: list[Layout]  # empty for every factorisation
    phases: list[SweepPhase]


def axes_of(spec: ProfileSpec) -> Axes:
    sweep = with_files_read(spec.sweep)
    datasets = _distinct(sweep.datasets or [Dataset()])
    given = [dataset.name for dataset in datasets if dataset.name]
    repeated = [name for name in given if given.count(name) > 1]
    if repeated:
        raise UserError(f"sweep.datasets: two are named {repeated[0]!r}. Give each its own name.")
    names = distinct_names((dataset.name, _dataset_name(dataset, spec.data)) for dataset in datasets)
    return Axes(
        _named(sweep.models or [spec.model], lambda model: os.path.basename(model.name) + "+lora" * bool(model.lora)),
        dict(zip(names, datasets, strict=True)),
        _named(sweep.algorithms or [spec.algorithm], lambda algorithm: algorithm.name),
        _distinct(sweep.prompts_per_step or [spec.training.prompts_per_step]),
        _distinct(sweep.max_tokens_per_microbatch or [microbatch_tokens(spec)]),
        _distinct(sweep.layouts),
        [phase for phase in PHASES if phase in (sweep.phases or PHASES)],
    )


def with_files_read(sweep: Sweep) -> Sweep:
    """The sweep with the values from `sweep.files` added to its axes."""
    fields = sweep.model_dump(mode="json", exclude_defaults=True)
    for axis, location in fields.pop("files", {}).items():
        fields[axis] = [*fields.get(axis, []), *_read_axis(axis, location)]
    return validated(Sweep, fields, "sweep, with its files")


def _read_axis(axis: str, location: str) -> Iterator[Any]:
    field = f"sweep.files.{axis}"
    try:
        filesystem, path = fsspec.url_to_fs(location) if "://" in location else (fsspec.filesystem("file"), location)
        with filesystem.open(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except Exception as error:  # each store's client has errors of its own
        raise UserError(f"{field}: cannot read {location} ({type(error).__name__}). Check the path.") from None
    if not content.strip() or len(content) > _MAX_FILE_BYTES:
        raise UserError(f"{field}: {location} is empty or over 1 MiB. Write one JSON value on each line.")
    for number, line in enumerate(content.splitlines(), 1):
        if not line.strip():
            continue
        where = f"{field}: {location}, line {number}"
        try:
            part = {axis: [json.loads(line)]}
        except (ValueError, RecursionError):
            raise UserError(f"{where} is not JSON. Write one value on each line, and text in quotes.") from None
        validated(Sweep, part, where)
        if "://" not in location:
            make_paths_absolute({"sweep": part}, os.path.dirname(location))
        yield from part[axis]


def _dataset_name(dataset: Dataset, data: Data) -> str:
    if dataset.prompt_tokens:
        return f"{dataset.prompt_tokens}+{dataset.answer_tokens}"
    return (Data(train=[dataset.source]) if dataset.source else data).source_names[0]


def _distinct(values: Sequence[T]) -> list[T]:
    return [value for index, value in enumerate(values) if value not in values[:index]]


def _named(values: Sequence[T], name: Callable[[T], str]) -> dict[str, T]:
    values = _distinct(values)
    return dict(zip(distinct_names((None, name(value)) for value in values), values, strict=True))


class Workload(NamedTuple):
    """What a job does. The rest of a setup changes only how fast."""

    model: str
    dataset: str
    algorithm: str | None  # generation has none
    prompts_per_step: int


@dataclass(frozen=True)
class Setup:
    """One combination of the axes' values, for one phase. It gets one result."""

    phase: SweepPhase
    workload: Workload
    layout: Layout
    max_tokens_per_microbatch: int | None
    dataset: Dataset
    spec: Spec  # the job, with this setup's values

    @cached_property
    def id(self) -> str:
        fields = self.spec.model_dump(mode="json", include=_GENERATING if self.phase == "generate" else _TRAINING)
        prompts = self.dataset if self.dataset.prompt_tokens else self.spec.data.model_copy(update={"eval": []})
        return digest([self.description, fields, prompts.model_dump(mode="json"), self.spec.image])

    @cached_property
    def episodes(self) -> str:
        """A key that is the same for all setups whose episodes are alike, whatever their phase."""
        return digest([self.workload.dataset, self.spec.model_dump(mode="json", include=_SHARED)])

    @property
    def description(self) -> dict[str, Any]:
        sizes = {"max_tokens_per_microbatch": self.max_tokens_per_microbatch, "layout": self.layout.model_dump()}
        return {"phase": self.phase, **self.workload._asdict(), **sizes}

    @property
    def line(self) -> dict[str, Any]:
        return {"id": self.id, **self.description}

    @property
    def load_key(self) -> tuple[object, ...]:
        """What its workers must load. Setups with the same key run one after the other, on the same workers."""
        if self.phase == "generate":  # a producer is built for its sources' agents and rewards
            return self.workload.model, self.dataset.source and self.workload.dataset, None, self.layout
        return self.workload.model, None, self.workload.algorithm, self.layout

    def __str__(self) -> str:
        *names, prompts = self.workload
        size = f"micro-batch {self.max_tokens_per_microbatch}" if self.max_tokens_per_microbatch else None
        return f"{self.phase} " + ", ".join(filter(None, [*names, f"{prompts} prompts", size, str(self.layout)]))


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def factorisations(ranks: int) -> list[Layout]:
    """Every layout of these ranks, from the plainest on."""
    divisors = [size for size in range(1, MAX_SPLIT + 1) if ranks % size == 0]
    splits = sorted((split for split in product(divisors, repeat=3) if ranks % math.prod(split) == 0), key=math.prod)
    return [Layout(data=ranks // (t * p * s), tensor=t, pipeline=p, sequence=s) for p, s, t in splits]


def plan_setups(
    job: Spec, axes: Axes, obstacle: Callable[[Setup], str | None]
) -> tuple[list[Setup], list[tuple[Setup, str]]]:
    """The setups in their order, and those that are left out, with the reason. `obstacle` knows the models."""
    pods = {phase: job.engine_pods if phase == "generate" else job.consumers for phase in axes.phases}
    ranks = {phase: role.replicas * role.ranks_per_pod for phase, role in pods.items()}
    if 0 in ranks.values():
        raise UserError("producers.replicas is 0, so nothing can generate. Raise it, or set sweep.phases without it.")
    for layout in axes.layouts:
        if layout.ranks not in ranks.values():
            counts = ", ".join(f"{phase} has {count}" for phase, count in ranks.items())
            raise UserError(
                f"sweep.layouts: {layout} uses {layout.ranks} ranks, but {counts}. "
                "Make data x tensor x pipeline x sequence equal to a role's ranks."
            )
    candidates = list(islice(_candidates(job, axes, ranks), MAX_SETUPS + 1))
    if len(candidates) > MAX_SETUPS:
        raise UserError(f"The sweep has over {MAX_SETUPS:,} setups. List sweep.layouts, or shorten another axis.")
    judged = [(setup, _misfit(setup, ranks[setup.phase]) or obstacle(setup)) for setup in candidates]
    return [setup for setup, reason in judged if not reason], [(setup, reason) for setup, reason in judged if reason]


def must_fail(setup: Setup, failed: Setup, failure: Failure, while_loading: bool) -> bool:
    """Whether `setup` asks for at least the memory, or the time, that `failed` did not have."""
    if failure not in ("out_of_memory", "timeout") or setup.load_key != failed.load_key:
        return False
    if while_loading:
        return True
    tokens = setup.max_tokens_per_microbatch or 0
    failed_tokens = failed.max_tokens_per_microbatch or 0
    return (
        setup.workload.dataset == failed.workload.dataset
        and setup.phase in (failed.phase, "train")
        and setup.workload.prompts_per_step >= failed.workload.prompts_per_step
        and (tokens >= failed_tokens if failure == "out_of_memory" else tokens == failed_tokens)
    )


def job_for(job: Spec, axes: Axes, workload: Workload) -> Spec:
    """The job with the workload's values, and without the roles that its algorithm has no use for."""
    source = axes.datasets[workload.dataset].source
    spec = job.model_copy(
        update={
            "model": axes.models[workload.model],
            "data": job.data.model_copy(update={"train": [source]}) if source else job.data,
            "algorithm": axes.algorithms[workload.algorithm or next(iter(axes.algorithms))],
            "training": job.training.model_copy(update={"prompts_per_step": workload.prompts_per_step}),
        }
    )
    return spec.model_copy(update={name: None for name in MODEL_SECTIONS if name not in models_of(spec)})


def laid_out(spec: Spec, phase: SweepPhase, layout: Layout, max_tokens_per_microbatch: int | None = None) -> Spec:
    """The job with this layout for the phase's role."""
    if phase == "generate":
        split = {"parallelism": Parallelism(tensor=layout.tensor)}
        return spec.model_copy(update={"producers": spec.producers.model_copy(update=split)})
    replicas = replicas_in(spec, layout)
    expert = math.gcd(spec.consumers.parallelism.expert, layout.ranks // (layout.pipeline * replicas))
    parallelism = ConsumerParallelism(**layout.model_dump(exclude={"data"}), replicate=replicas, expert=expert)
    consumers = spec.consumers.model_copy(update={"parallelism": parallelism})
    training = spec.training.model_copy(update={"max_tokens_per_microbatch": max_tokens_per_microbatch})
    return spec.model_copy(update={"consumers": consumers, "training": training})


def replicas_in(spec: Spec, layout: Layout) -> int:
    """The job's `parallelism.replicate`, or as much of it as divides this layout's data-parallel ranks."""
    return math.gcd(spec.consumers.parallelism.replicate, layout.data)


def _candidates(job: Spec, axes: Axes, ranks: dict[SweepPhase, int]) -> Iterator[Setup]:
    """All setups. Generation is first, since it finds the lengths, and what takes new workers changes least often."""
    batches = sorted(axes.prompts_per_step)
    sizes = sorted(axes.max_tokens_per_microbatch)

    def layouts(phase: SweepPhase) -> list[Layout]:
        if phase not in ranks:
            return []
        fitting = [layout for layout in axes.layouts if layout.ranks == ranks[phase]]
        return axes.layouts if fitting else factorisations(ranks[phase])

    def setup(phase: SweepPhase, workload: Workload, layout: Layout, size: int | None) -> Setup:
        spec = laid_out(job_for(job, axes, workload), phase, layout, size)
        return Setup(phase, workload, layout, size, axes.datasets[workload.dataset], spec)

    datasets = sorted(axes.datasets, key=lambda name: axes.datasets[name].source is not None)
    for model, layout, dataset, batch in product(axes.models, layouts("generate"), datasets, batches):
        yield setup("generate", Workload(model, dataset, None, batch), layout, None)
    phases = [phase for phase in axes.phases if phase != "generate"]
    for model, algorithm, layout in product(axes.models, axes.algorithms, layouts(phases[0]) if phases else []):
        for dataset, phase, batch, size in product(axes.datasets, phases, batches, sizes):
            if phase == "train" or algorithm == next(iter(axes.algorithms)):  # a forward pass is the same in all
                yield setup(phase, Workload(model, dataset, algorithm, batch), layout, size)


def _misfit(setup: Setup, ranks: int) -> str | None:
    """Why the setup does not suit the role's pods, if so."""
    layout = setup.layout
    updates = recipe_of(setup.spec).updates
    if layout.ranks != ranks:
        return f"It uses {layout.ranks} ranks, and this phase has {ranks}."
    if setup.phase != "generate":
        too_few = setup.workload.prompts_per_step < updates
        return f"training.updatesPerStep is {updates}, and each update needs a group." if too_few else None
    if layout.sequence > 1 or layout.pipeline > 1:
        return f"Engines have no {'sequence' if layout.sequence > 1 else 'pipeline'} parallelism."
    pod = setup.spec.engine_pods.ranks_per_pod
    if pod % layout.tensor:
        return f"An engine's ranks are in one pod, which has {pod}."
    return None
