"""The preflight's checks of the models that a job trains or compares with, which need no weights."""

import logging

from rljob import usercode
from rljob.core.recipe import check_recipe, recipe_of
from rljob.core.roles import NamedModel, loaded_models, models_of, parallelism_field, trainer_roles
from rljob.errors import UserError
from rljob.models.experts import check_expert_parallelism
from rljob.models.families import context_length, expert_count, rope_limit, sees_images
from rljob.models.resolve import compute_dtype, load_config, load_tokenizer, resolve_model, within
from rljob.models.vision_checks import check_vision
from rljob_api.job import Spec
from rljob_api.model import Model
from rljob_api.roles import MODEL_SECTIONS, TEACHER

log = logging.getLogger(__name__)


def check_trainable(spec: Spec, stays_text: bool = False) -> Spec:
    """Refuses what cannot train. Returns the spec with its other models resolved, as `spec.model` already is."""
    check_recipe(spec)
    recipe = recipe_of(spec)
    for field, function in (("advantage", recipe.advantage.function), ("loss", recipe.loss.function)):
        if function and not callable(usercode.load(function, f"algorithm.{field}.function")):
            raise UserError(f"algorithm.{field}.function is {function!r}, which is not a function. Name one.")

    spec = check_vision(spec, stays_text)
    if spec.rollout.replay_routing and not expert_count(load_config(spec.model)):
        raise UserError(f"rollout.replayRouting is set, but {spec.model.name!r} has no experts. Remove it.")
    if spec.reference and spec.reference.model and spec.reference.model.lora:
        raise UserError("reference.model.lora is set, but the reference is never trained. Remove it.")
    if spec.teacher and spec.teacher.model.lora:
        raise UserError("teacher.model.lora is set, but the teacher is never trained. Name a run's merged model/.")
    _check_adapter(spec.model)
    for name in MODEL_SECTIONS:
        section = getattr(spec, name)
        if section and section.model:
            model = _resolve_beside(name, section.model, spec.model)
            spec = spec.model_copy(update={name: section.model_copy(update={"model": model})})
    if spec.teacher:
        _check_same_tokens(spec.teacher.model, spec.model)
    for named in models_of(spec).values():
        check_expert_parallelism(spec, named)
        _check_layout(spec, named)
    return spec


def exact_context(spec: Spec) -> int:
    """How much of the policy's context an episode may use, so that every model that reads it is exact."""
    tokens = context_length(load_config(spec.model))
    cause = None
    for named in loaded_models(spec):
        limit = rope_limit(load_config(named.model))
        if limit and limit.tokens < tokens:
            tokens = limit.tokens
            cause = f"the {named.name} {named.model.name!r} uses {limit.scaling}"
    if not cause:
        return tokens
    rollout = spec.rollout
    reason = f"{cause}, whose log-probabilities past {tokens:,} tokens depend on what shares a batch"
    for field, length in spec.episode_limits.items():
        if length and length > tokens:
            raise UserError(f"{field} is {length}, but {reason}. Set {field} to at most {tokens}.")
    if rollout.max_episode_tokens:
        return tokens
    remedy = f"Set rollout.maxEpisodeTokens to at most {tokens}."
    asked = {"rollout.maxNewTokens": rollout.max_new_tokens, "data.maxPromptTokens": spec.data.max_prompt_tokens}
    for field, length in asked.items():
        if length and length >= tokens:
            raise UserError(f"{field} is {length}, but {reason}. {remedy}")
    log.warning("Episodes end at %s tokens, with their prompts, because %s.", f"{tokens:,}", reason)
    return tokens


def _check_layout(spec: Spec, named: NamedModel) -> None:
    """Refuses a layout that cannot split this model."""
    split = trainer_roles(spec)[named.role].parallelism
    if split.ranks_per_copy == 1:
        return
    # Imported here because model code takes seconds to import, and other jobs' preflight needs none.
    import torch

    from rljob.models.loading import empty_model
    from rljob.models.plans import layout_problem

    with torch.device("meta"):
        lm = empty_model(named.model, torch.float32)
    if problem := layout_problem(lm, split):
        raise UserError(parallelism_field(named.role) + problem)


def _resolve_beside(name: str, model: Model, policy: Model) -> Model:
    """Checks a model that reads the policy's episodes, and returns it pinned."""
    with within(name):
        _check_reads_tokens(name, model, policy)
        model = resolve_model(model)
        _check_adapter(model)
    needed = load_config(policy)
    known = load_config(model).get_text_config().vocab_size
    used = needed.get_text_config().vocab_size
    if known < used:
        raise UserError(
            f"{name}.model.name: {model.name!r} knows {known} tokens, and the policy {used}. "
            "Name a model with the policy's tokenizer."
        )
    if sees_images(needed) and (model.name, model.revision) != (policy.name, policy.revision):
        raise UserError(
            f"{name}.model.name is {model.name!r}, but images are encoded once, by the policy's own tower, and another "
            f"model cannot read the result. Remove {name}.model."
        )
    return model.model_copy(update={"images": policy.images})


def _check_same_tokens(teacher: Model, policy: Model) -> None:
    """Each of the policy's ids must mean the same to the teacher, which may know further tokens."""
    with within(TEACHER):
        theirs = {id: token for token, id in load_tokenizer(teacher).get_vocab().items()}
    differing = sorted(
        (id, token) for token, id in load_tokenizer(policy).get_vocab().items() if theirs.get(id) != token
    )
    if differing:
        id, token = differing[0]
        meaning = repr(theirs[id]) if id in theirs else "unknown"
        raise UserError(
            f"teacher.model.name: the tokenizer of {teacher.name!r} differs from the policy's in {len(differing):,} "
            f"tokens. Token {id} is {token!r} to the policy and {meaning} to the teacher. Name a teacher with the "
            "policy's tokenizer, or train on its answers with sft."
        )


def _check_reads_tokens(name: str, model: Model, policy: Model) -> None:
    """Settings that make tokens can only repeat the policy's, as they do where a YAML alias copies its model."""
    settings = model.model_dump(include={"chat_template", "chat_template_args", "images", "image_processor_args"})
    for field, value in settings.items():
        if value and value != policy.model_dump()[field]:
            raise UserError(
                f"model.{field} is set, but the {name} reads the policy's own tokens and images, so it would have no "
                f"effect. Remove it, or move it to model.{field}."
            )


def _check_adapter(model: Model) -> None:
    """Refuses a `lora` that names layers which the model lacks, or a saved adapter that does not fit them."""
    lora = model.lora
    if not lora:
        return
    # Imported here because model code takes seconds to import, and other jobs' preflight needs none.
    import torch

    from rljob.models.loading import empty_model
    from rljob.models.lora import add_adapter, saved_adapter

    with torch.device("meta"):
        needed = add_adapter(empty_model(model, compute_dtype(model, "cpu")), lora)
    if lora.path:
        saved = {name: tuple(each.shape) for name, each in saved_adapter(model).items()}
        if misfits := needed.items() ^ saved.items():
            name, _ = min(misfits)
            raise UserError(
                f"model.lora.path: {name} is {saved.get(name, 'absent')} in {lora.path!r}, but would be "
                f"{needed.get(name, 'absent')} here. Name an adapter of {model.name!r} that adapts all the decoder's "
                "layers alike, and nothing else."
            )
