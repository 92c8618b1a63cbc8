"""Finds the user's mistakes on a CPU, before any worker starts and without loading weights."""

import logging
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from rljob import usercode
from rljob.data.dataset import AnswerCheck, Datasets, load_data
from rljob.driver.changes import Provenance, by_path
from rljob.driver.container_checks import check_containers
from rljob.driver.eval_results import check_group_by
from rljob.driver.keep_best import check_keep_best
from rljob.driver.preflight_cache import PreflightCache
from rljob.driver.run_folder import RunFolder
from rljob.driver.supervised import Demonstrations
from rljob.errors import UserError
from rljob.models.chat import Chat
from rljob.models.checks import check_trainable, exact_context
from rljob.models.fingerprint import local_fingerprints
from rljob.models.resolve import resolve_model
from rljob.models.reward_model import resolve_reward_models
from rljob.producer.agent import check_agents
from rljob.producer.engines import check_engine_runs, engine_name
from rljob.redaction import remember_secrets
from rljob.rewards.checks import answer_check, check_rewards, lenient_answer_check, try_rewards
from rljob.stats.sinks import check_sinks
from rljob.usercode import user_sources
from rljob_api.driver import MANAGED_ENV
from rljob_api.job import Spec
from rljob_api.rewards import reward_names
from rljob_api.roles import MODEL_SECTIONS, Producers
from rljob_api.rollout import Rollout

log = logging.getLogger(__name__)

_TRIED_ROWS = 200
_FREE_TO_CHANGE = {"suspend", "producers.replicas"}


@dataclass(frozen=True)
class Plan:
    """A job that has passed the preflight."""

    spec: Spec  # with the model's revision pinned
    code_folder: str | None
    context_length: int
    engine: str
    data: Datasets
    data_seed: int
    provenance: Provenance = field(default_factory=Provenance)  # empty unless there is a run folder to keep it
    demonstrations: Demonstrations | None = None  # for sft
    rooms: dict[str, float] = field(default_factory=dict)  # by role: the bytes to plan for, once it has run out
    cache: PreflightCache | None = None  # for the run folder

    @property
    def last_position(self) -> int | None:
        """How many prompts the run has, if it counts epochs."""
        epochs = self.spec.training.epochs
        return None if epochs is None else epochs * len(self.data.train)


def preflight(spec: Spec, code_folder: str | None, run: RunFolder | None = None) -> Plan:
    """Checks a job and loads its data. `run` is the folder that it will write to, which may hold earlier attempts."""
    remember_secrets(spec.model_dump())
    loaded_before = set(sys.modules)
    usercode.install(spec.code, code_folder)
    spec = _without_idle_producers(spec)
    check_rewards(spec)
    _check_filter(spec)
    check_keep_best(spec)
    check_sinks(spec.tracking)
    engine = engine_name(spec)
    earlier = run.record if run else None
    if earlier is None and run and spec.checkpoint.resume_from:
        earlier = locate_fork(spec.checkpoint.resume_from)[0].record
    spec = _pin_revisions(spec, earlier)
    spec = resolve_reward_models(spec.model_copy(update={"model": resolve_model(spec.model)}))
    spec = check_trainable(spec, stays_text=bool(earlier and _began_on_text(earlier)))
    context = exact_context(spec)
    check_engine_runs(spec)
    # The ledger counts places in the order of the data, so that order stays even if the seed is changed.
    seed = earlier["dataSeed"] if earlier else spec.training.seed
    seeded = spec.model_copy(update={"training": spec.training.model_copy(update={"seed": seed})})
    chat = Chat(spec.model)
    tools = check_agents(spec, chat)
    tool_tokens = {source: shown.tokens for source, shown in tools.items()}
    cache = PreflightCache(run.root if run and run.record else None)
    fingerprints = local_fingerprints(spec, cache.weights_digest) if run else {}
    with _outages_pass(spec, run):
        data = load_data(
            seeded,
            cache.counting(chat.count_tokens, spec, fingerprints.get("model")) if run else chat.count_tokens,
            context - 1,
            tool_tokens,
            _answer_check(spec, run),
            images=chat.image_tokens,
            begun_with=earlier["dataFingerprint"] if earlier else None,
        )
    for notice in data.notices:
        log.warning("%s", notice)
    _check_evaluations(spec, data, context)
    provenance = Provenance()
    if run:
        modules = user_sources(spec, code_folder, imported=sys.modules.keys() - loaded_before)
        provenance = Provenance(modules, fingerprints, data.eval_fingerprint)
    plan = Plan(spec, code_folder, context, engine, data, seed, provenance, cache=cache if run else None)
    is_repeat = bool(run and _repeats(plan, run))
    if spec.is_supervised:
        schemas = {source: shown.schemas for source, shown in tools.items()}
        longest = min(spec.rollout.max_episode_tokens or context, context)
        plan = replace(plan, demonstrations=Demonstrations(chat, schemas, longest))
        if not is_repeat:
            _try_demonstrations(plan)
    if not is_repeat and not (run and is_finished(plan, run)):
        first_prompts = {source.name: source[0] for source in data.train.sources if not spec.is_supervised}
        first_prompts |= {name: prompts[0] for name, prompts in data.eval.items()}
        try_rewards(spec, first_prompts, chat.encode, as_producers=_is_like_producers(spec, run))
        check_containers(spec, data, has_begun=bool(run and run.record))
    return plan


def _without_idle_producers(spec: Spec) -> Spec:
    if spec.has_producers:
        return spec
    if spec.producers != Producers() or spec.rollout.model_copy(update={"max_episode_tokens": None}) != Rollout():
        log.warning("sft with no data.eval generates nothing. Of producers and rollout, only maxEpisodeTokens counts.")
    return spec.model_copy(update={"producers": Producers()})


def _try_demonstrations(plan: Plan) -> None:
    """Tokenises some rows of each source. Any other that fails is given up in training, and counted."""
    assert plan.demonstrations
    for source in plan.data.train.sources:
        for index in range(0, len(source), math.ceil(len(source) / _TRIED_ROWS)):
            try:
                plan.demonstrations.group(source[index], version=0)
            except UserError as error:
                raise UserError(f"Row {source.rows[index]} of {source.name}: {str(error).rstrip('.')}.") from None


def _began_on_text(record: dict) -> bool:
    """Whether a run has an `imagesField` but no `model.images`. Earlier releases let Qwen3.5 and Gemma 3 train so."""
    fields = record["spec"]
    has_field = any(path.endswith("imagesField") and value for path, value in by_path(fields["data"]))
    return has_field and not fields["model"].get("images")


def _answer_check(spec: Spec, run: RunFolder | None) -> AnswerCheck:
    """A run that has begun is not refused for its answers, and those of its training rows are checked only once.

    It cannot go on with other training rows. So only other rewards, or another rljob, could judge them otherwise.
    """
    changes = run.changes(spec) if run else {}
    if not (run and run.record) or any(path.startswith("rewards.") for path in changes):
        return answer_check
    if "code" not in run.record or "libraries.rljob" in changes:
        return lenient_answer_check

    def evaluation_only(spec: Spec, source: str) -> Callable[[Any], str | None]:
        return lenient_answer_check(spec, source) if source in spec.data.eval_sets else lambda answer: None

    return evaluation_only


def _repeats(plan: Plan, run: RunFolder) -> bool:
    """Whether this is a later attempt of an RLJob, with the settings, code, models, rows and libraries of the last.

    Its trials of rewards and containers could only warn. On one machine they may refuse a shell that lacks a key.
    """
    if not (run.job and run.record and run.record.get("job") == run.job):
        return False
    has_same_rows = run.record["dataFingerprint"] == plan.data.train.fingerprint
    return has_same_rows and not run.changes(plan.spec, plan.provenance).keys() - _FREE_TO_CHANGE


def _is_like_producers(spec: Spec, run: RunFolder | None) -> bool:
    """Whether a reward that fails here would fail in training.

    On a cluster, producers may have sidecars, volumes and accelerators that the driver's pod lacks. And a later
    attempt may meet a service's passing outage.
    """
    if not os.environ.get(MANAGED_ENV):
        return True
    return not (spec.engine_pods.pod_template or (run and run.record))


def is_finished(plan: Plan, run: RunFolder) -> bool:
    finished = run.record and run.record["finished"]
    if not finished:
        return False
    if plan.last_position is not None:
        return finished["prompts"] >= plan.last_position
    return finished["step"] >= plan.spec.training.steps


def locate_fork(location: str) -> tuple[RunFolder, int | None]:
    """The run that `checkpoint.resumeFrom` names, and the step if it names one."""
    match = re.fullmatch(r"(.*)/checkpoints/step-(\d+)/?", location)
    parent = RunFolder(match[1] if match else location)
    if parent.record is None:
        raise UserError(f"checkpoint.resumeFrom: {location} is not a run folder or one of its checkpoints/step-N.")
    return parent, int(match[2]) if match else None


@contextmanager
def _outages_pass(spec: Spec, run: RunFolder | None) -> Iterator[None]:
    """If data that an earlier attempt has read cannot be fetched now, that is no mistake, and is worth a retry."""
    try:
        yield
    except UserError as error:
        read_before = run and run.record and not any(path.startswith("data.") for path in run.changes(spec))
        cause: BaseException = error
        while cause.__context__:
            cause = cause.__context__
        if read_before and not isinstance(cause, UserError | ValueError):  # those are faults of a row
            raise ConnectionError(str(error)) from error
        raise


def _check_filter(spec: Spec) -> None:
    part = spec.algorithm.filter and spec.algorithm.filter.reward
    names = reward_names(spec.rewards)
    if not part or part in names:
        return
    # The user's own code names further parts only when it runs.
    has_program = any(agent.program for agent in spec.data.agents(spec.agent).values())
    if spec.rewards and not has_program and not any(reward.type in ("python", "http") for reward in spec.rewards):
        raise UserError(f"algorithm.filter.reward is {part!r}, but the rewards are {', '.join(names)}. Name one.")
    log.warning("algorithm.filter.reward: no reward is named %r. Groups without such a part are all kept.", part)


def _check_evaluations(spec: Spec, data: Datasets, context: int) -> None:
    for index, (name, source) in enumerate(spec.data.eval_sets.items()):
        settings = spec.evaluation_of(name)
        if settings.group_by:
            own = f"data.eval[{index}].evaluation.groupBy"
            setting = own if source.evaluation and source.evaluation.group_by else "evaluation.groupBy"
            check_group_by(data.eval[name], settings.group_by, setting, own)
        if not settings.temperature and ((settings.top_p or 1) < 1 or settings.top_k):
            log.warning("%s is evaluated greedily, so topP and topK change nothing. Set evaluation.temperature.", name)
        if (settings.max_new_tokens or 0) >= max(context, spec.rollout.max_new_tokens + 1):
            log.warning("%s: episodes end at the model's context of %d tokens, before maxNewTokens.", name, context)


def _pin_revisions(spec: Spec, record: dict | None) -> Spec:
    """Pins the job's models to the revisions that the run began with, since a hub's main branch may have moved."""
    if record is None:
        return spec
    revisions = {model["name"]: model["revision"] for model in reversed(_models(record["spec"]))}
    fields = spec.model_dump(mode="json")
    for model in _models(fields):
        if model["revision"] in (None, "main"):
            model["revision"] = revisions.get(model["name"], model["revision"])
    return spec.model_validate(fields)


def _models(fields: dict) -> list[dict]:
    sections = [fields, *(fields.get(name) for name in MODEL_SECTIONS), *fields["rewards"]]
    return [section["model"] for section in sections if section and section["model"]]
