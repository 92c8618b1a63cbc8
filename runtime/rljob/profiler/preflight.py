"""A sweep's preflight: checks the job for each model and dataset, and keeps the setups that can work."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from rljob.driver.preflight import Plan, preflight
from rljob.errors import UserError
from rljob.models.checks import check_trainable
from rljob.models.resolve import load_config
from rljob.producer.engines import engine_name
from rljob.profiler.setups import Axes, Setup, Workload, axes_of, digest, job_for, laid_out, plan_setups
from rljob.usercode import local_modules
from rljob_api.job import Spec
from rljob_api.profile import ProfileSpec
from rljob_api.recommendation import Layout

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepPlan:
    """A profile that has passed the preflight."""

    spec: ProfileSpec
    axes: Axes  # with the models' revisions pinned
    setups: list[Setup]
    left_out: list[tuple[Setup, str]]
    jobs: dict[tuple[str, str], Plan]  # by model and dataset
    inputs: dict[tuple[str, str], str]  # likewise: a digest of the code, environment and rows behind a measurement

    def job_of(self, setup: Setup) -> Plan:
        job = self.jobs[setup.workload[:2]]
        return replace(job, spec=setup.spec.model_copy(update={"rewards": job.spec.rewards}))  # which are pinned too

    @property
    def recommended_for(self) -> Workload:
        """The recommendation's workload: of each axis, the job's own value if it is there, and else the first."""
        axes = self.axes
        spec = self.spec
        own_model = spec.model.model_dump(exclude={"revision"})
        models = [name for name, model in axes.models.items() if model.model_dump(exclude={"revision"}) == own_model]
        datasets = [name for name, dataset in axes.datasets.items() if not dataset.source and not dataset.prompt_tokens]
        algorithms = [name for name, algorithm in axes.algorithms.items() if algorithm == spec.algorithm]
        batches = [batch for batch in axes.prompts_per_step if batch == spec.training.prompts_per_step]
        return Workload(
            [*models, *axes.models][0],
            [*datasets, *axes.datasets][0],
            [*algorithms, *axes.algorithms][0],
            [*batches, *axes.prompts_per_step][0],
        )


def prepare(spec: ProfileSpec, code_folder: str | None, resuming: bool = False) -> SweepPlan:
    """A sweep's preflight: the job's own for each model and dataset, and then the choice of setups."""
    _check_sweep(spec)
    axes = axes_of(spec)
    _check_handed_on(spec, axes, resuming)
    jobs: dict[tuple[str, str], Plan] = {}
    for model in axes.models:
        checked: dict[str | None, Plan] = {}  # by dataset, with None for all that have no source
        for name, dataset in axes.datasets.items():
            source = name if dataset.source else None
            if source not in checked:
                with _blamed(spec, model, source):
                    checked[source] = preflight(_plain(spec.job, axes, model, name), code_folder)
            jobs[model, name] = checked[source]
        pinned = [each.spec.model for each in checked.values()]  # any dataset's images imply `model.images`
        axes = replace(axes, models=axes.models | {model: max(pinned, key=lambda each: each.images)})
        for algorithm in list(axes.algorithms)[1:]:
            with _blamed(spec, model, algorithm):
                check_trainable(_plain(spec.job, axes, model, name, algorithm))

    verdicts: dict[tuple[object, ...], str | None] = {}

    def obstacle(setup: Setup) -> str | None:
        if setup.load_key not in verdicts:
            verdicts[setup.load_key] = _unsupported(setup)
        tokens = (setup.dataset.prompt_tokens or 0) + (setup.dataset.answer_tokens or 0)
        context = jobs[setup.workload[:2]].context_length
        too_long = f"An episode has {tokens} tokens, and the model's context {context}." if tokens > context else None
        return verdicts[setup.load_key] or too_long

    setups, left_out = plan_setups(spec.job, axes, obstacle)
    if not setups:
        raise UserError(f"sweep: no setup can work. The first is {left_out[0][0]}: {left_out[0][1]}")
    every = spec.sweep.model_copy(update={"algorithms": list(axes.algorithms.values())})
    modules = local_modules(spec.model_copy(update={"sweep": every}), code_folder) if code_folder else {}
    inputs = {key: _inputs(job, modules, bool(axes.datasets[key[1]].prompt_tokens)) for key, job in jobs.items()}
    return SweepPlan(spec, axes, setups, left_out, jobs, inputs)


def _inputs(job: Plan, modules: dict[str, str], synthetic: bool) -> str:
    spec = job.spec
    fields = spec.model_dump(mode="json", include={"code", "env", "env_from"})
    if synthetic:
        return digest([fields, modules])
    # These decide the answers' lengths, which training is then measured with.
    answers = spec.model_dump(mode="json", include={"agent": True, "rollout": {"stop"}})
    return digest([fields, modules, answers, job.data.train.rows_fingerprint])


def _check_sweep(spec: ProfileSpec) -> None:
    if any(algorithm.name == "sft" for algorithm in (spec.algorithm, *(spec.sweep.algorithms or ()))):
        raise UserError("A sweep measures rollouts, so it cannot measure sft. Name another preset.")
    if spec.sweep.timeout_seconds >= spec.progress_deadline_seconds:
        log.warning(
            "On a cluster, a hang ends the attempt unless progressDeadlineSeconds is over sweep.timeoutSeconds."
        )
    if spec.sweep.accelerators and bool(spec.engine_pods.gpus) != bool(spec.consumers.gpus):
        raise UserError("sweep.accelerators is set, but only one of producers and consumers has `gpus`. Remove it.")


def _check_handed_on(spec: ProfileSpec, axes: Axes, resuming: bool) -> None:
    """Refuses settings that only a recommended job would use, if there will be none and the sweep has no results."""
    fields = ", ".join(spec.handed_on)
    if not fields:
        return
    if {"generate", "train"} <= set(axes.phases):
        log.info("Not used by the measurements, and passed on to the recommended job: %s", fields)
    elif not resuming:
        removal = " ".join(f"--set {field}=null" for field in spec.handed_on)
        raise UserError(
            f"{fields}: only a recommended job would use this, and with sweep.phases [{', '.join(axes.phases)}] there "
            f"is none. Remove it ({removal}), or measure both generate and train."
        )


def _plain(job: Spec, axes: Axes, model: str, dataset: str, algorithm: str | None = None) -> Spec:
    """The job with the largest batch, and without its own layouts, which need not suit each model."""
    workload = Workload(model, dataset, algorithm, max(axes.prompts_per_step))
    spec = laid_out(job_for(job, axes, workload), "generate", Layout())
    return laid_out(spec, "train", Layout(), job.training.max_tokens_per_microbatch)


def _unsupported(setup: Setup) -> str | None:
    """Why the setup does not suit its model, if so."""
    try:
        if setup.phase != "generate":
            check_trainable(setup.spec)
            return None
        engine_name(setup.spec)
    except UserError as error:
        return str(error)
    heads = getattr(load_config(setup.spec.model).get_text_config(), "num_attention_heads", 1)
    return f"tensor does not divide the model's {heads} attention heads." if heads % setup.layout.tensor else None


@contextmanager
def _blamed(spec: ProfileSpec, *values: str | None) -> Iterator[None]:
    """Adds the setups' values to an error, which names only the job's field that an axis has filled."""
    try:
        yield
    except UserError as error:
        sweep = spec.sweep
        if not (sweep.models or sweep.datasets or sweep.algorithms or sweep.files.model_fields_set):
            raise
        raise UserError(f"In the sweep's setups with {' and '.join(filter(None, values))}: {error}") from None
