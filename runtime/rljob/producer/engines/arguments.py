"""Checks `rollout.engineArgs` and the model against an engine, without importing an engine."""

import ast
import difflib
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rljob.errors import UserError
from rljob.models.families import family_of, rope_limit, uses_longrope
from rljob.models.resolve import load_config
from rljob_api.job import Spec

_VLLM_MIN_TEMPERATURE, _VLLM_MAX_TEMPERATURE = 0.01, 2
_VLLM_REFUSED = {
    "it would break the tokens or log-probabilities that training relies on": (
        "logprobs_mode max_logprobs logits_processors *generation_config watermark_config speculative_config spec_* "
        "disable_sliding_window skip_tokenizer_init tokens_only runner convert diffusion_config mm_processor_cache_* "
        "return_sampling_mask mm_encoder_only max_num_queued_*"
    ),
    "it follows from spec.model": (
        "model model_weights tokenizer *revision dtype trust_remote_code hf_config_path hf_overrides load_format "
        "config_format mm_processor_kwargs"
    ),
    "it follows from spec.producers": (
        "*_parallel_size data_parallel_* nnodes node_rank master_* device_ids distributed_executor_backend "
        "enable_sleep_mode"
    ),
    "it would get in the way of weight updates": (
        "worker_extension_cls weight_transfer_config kv_transfer_config enable_lora enable_eplb"
    ),
}


class TransformersArguments(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    max_batch_size: int = Field(256, ge=1)
    max_batch_tokens: int | None = Field(None, ge=1)


def transformers_arguments(spec: Spec) -> TransformersArguments:
    try:
        return TransformersArguments.model_validate(spec.rollout.engine_args)
    except ValidationError as error:
        name = error.errors()[0]["loc"][0]
        raise UserError(
            f"rollout.engineArgs.{name} is {error.errors()[0]['input']!r}, but the transformers engine takes only "
            f"{' and '.join(TransformersArguments.model_fields)}, as positive whole numbers. "
            "Change it, or set rollout.engine to vllm if it is one of vLLM's arguments."
        ) from None


def check_vllm_arguments(spec: Spec) -> None:
    if spec.rollout.temperature < _VLLM_MIN_TEMPERATURE:
        raise UserError(
            f"rollout.temperature is {spec.rollout.temperature}, but vLLM would sample at {_VLLM_MIN_TEMPERATURE} "
            "and disagree with the trainer. Raise it."
        )
    for field, section in (("rollout", spec.rollout), ("evaluation", spec.evaluation)):
        if section.temperature > _VLLM_MAX_TEMPERATURE:
            raise UserError(
                f"{field}.temperature is {section.temperature}, but vLLM takes at most {_VLLM_MAX_TEMPERATURE}. "
                "Lower it, or set rollout.engine to transformers."
            )
    length, episode = spec.rollout.engine_args.get("max_model_len"), spec.rollout.max_episode_tokens
    if isinstance(length, int) and length > 0 and not (episode and episode <= length):
        raise UserError(
            f"rollout.engineArgs.max_model_len is {length}, so a longer prompt or conversation would fail its group. "
            f"Set rollout.maxEpisodeTokens to at most {length}, which ends episodes there."
        )
    known = _vllm_argument_names() if spec.rollout.engine_args else []
    for name in spec.rollout.engine_args:
        for reason, patterns in _VLLM_REFUSED.items():
            if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
                raise UserError(f"rollout.engineArgs.{name} cannot be set, because {reason}. Remove it.")
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
            remedy = f"Did you mean {close[0]}?" if close else "Remove it."
            raise UserError(f"rollout.engineArgs.{name} is not one of vLLM's engine arguments. {remedy}")


def check_vllm_model(spec: Spec) -> None:
    """What the model's config gives away. The engine checks every tensor as it starts."""
    config = load_config(spec.model)
    if family_of(config).vllm_drops_attention_bias and config.attention_bias:
        raise ignored_by_vllm(spec, "the bias of each attention output (o_proj.bias)")
    limit = rope_limit(config)
    length = spec.rollout.engine_args.get("max_model_len")
    if limit is None or not uses_longrope(config) or length is None:
        return
    if not (isinstance(length, int) and 0 < length <= limit.tokens):
        raise UserError(
            f"rollout.engineArgs.max_model_len is {length}, but with over {limit.tokens} vLLM gives every token "
            f"LongRoPE's long factors, and disagrees with the trainer. Remove it, or set it to at most {limit.tokens}."
        )


def ignored_by_vllm(spec: Spec, tensors: str) -> UserError:
    return UserError(
        f"rollout.engine: vLLM does not load {tensors} of {spec.model.name!r}, so it would sample from another model "
        "than the one that is trained. Set rollout.engine to transformers."
    )


def _vllm_argument_names() -> list[str]:
    """Read from vLLM's source, because importing it takes many seconds, and a GPU that the preflight lacks."""
    package = find_spec("vllm")
    assert package and package.origin
    source = ast.parse((Path(package.origin).parent / "engine" / "arg_utils.py").read_bytes())
    classes = [node for node in source.body if isinstance(node, ast.ClassDef) and node.name.endswith("EngineArgs")]
    return [ast.unparse(field.target) for node in classes for field in node.body if isinstance(field, ast.AnnAssign)]
