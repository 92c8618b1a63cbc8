"""What we know of each model family: one table, and the facts that a config states itself.

A family is a `model_type` of transformers. One that is not in the table trains on text, divided by its own plans.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Family:
    """What a family's config does not say."""

    sees_images: bool = False
    """Its decoder reads an image as embeddings in its placeholders' places."""
    images_are_optional: bool = False
    """It does so only under `model.images`. Otherwise it is the text model that `AutoModelForCausalLM` builds."""
    has_mrope: bool = False
    """An image's tokens have positions in two dimensions."""
    attends_within_images: bool = False
    """An image's tokens attend to each other in both directions."""
    vllm_drops_attention_bias: bool = False
    """vLLM's version of it has no bias on the attention's output, whatever the config says."""
    vllm_assumes: Mapping[str, Any] = field(default_factory=dict)
    """Values of the config that vLLM's version of it has built in."""
    reads_longrope_mscale: bool = False
    """transformers takes its LongRoPE attention factor from `*_mscale`, as vLLM does for every family."""
    tensor_plan: Mapping[str, str] = field(default_factory=dict)
    """Entries that its `base_model_tp_plan` lacks."""
    pipeline_plan: tuple[str, ...] = ()
    """The names in a `base_model_pp_plan`, if it has none."""


def _layer_plan(block: str, columns: tuple[str, ...], rows: str) -> dict[str, str]:
    """A block of each layer that is split by columns and then by rows, in the terms of transformers' plans."""
    return {f"layers.*.{block}.{name}": "colwise" for name in columns} | {f"layers.*.{block}.{rows}": "rowwise"}


_ATTENTION = _layer_plan("self_attn", ("q_proj", "k_proj", "v_proj", "sinks"), "o_proj")
_LATENT_ATTENTION = _layer_plan("self_attn", ("q_proj", "q_b_proj", "kv_b_proj"), "o_proj")
_MLP = _layer_plan("mlp", ("gate_proj", "up_proj"), "down_proj")

FAMILIES = {
    "deepseek_v3": Family(tensor_plan=_LATENT_ATTENTION),
    "gemma3": Family(sees_images=True, images_are_optional=True, attends_within_images=True),
    "gpt_oss": Family(tensor_plan=_ATTENTION, vllm_assumes={"swiglu_limit": 7.0}),
    "idefics3": Family(sees_images=True),
    "llava": Family(sees_images=True),
    "phimoe": Family(reads_longrope_mscale=True),
    "qwen2_5_vl": Family(sees_images=True, has_mrope=True),
    "qwen3_5": Family(sees_images=True, images_are_optional=True, has_mrope=True),
    "qwen3_5_moe": Family(sees_images=True, images_are_optional=True, has_mrope=True),
    "qwen3_moe": Family(vllm_drops_attention_bias=True),
    "qwen3_vl": Family(sees_images=True, has_mrope=True),
    "qwen3_vl_moe": Family(sees_images=True, has_mrope=True),
    "qwen3_vl_text": Family(tensor_plan=_ATTENTION | _MLP, pipeline_plan=("embed_tokens", "layers", "norm")),
}

SHOW_IMAGES = "Name a vision-language model. For Qwen3.5 or Gemma 3, set model.images to true."

SCORE_OPTIONS = ("position_bias",)
"""The arguments by which a layer has its attention function alter the scores, which ours do not do."""


def family_of(config: "PreTrainedConfig") -> Family:
    return FAMILIES.get(config.model_type, Family())


def sees_images(config: "PreTrainedConfig") -> bool:
    """Whether the model is trained with its vision tower. `load_config` marks a config for `model.images`."""
    family = family_of(config)
    return family.sees_images and (not family.images_are_optional or "is_shown_images" in vars(config))


def deepstack_layers(config: "PreTrainedConfig") -> int:
    """How many of the decoder's first layers are each followed by features from within the vision tower."""
    return len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None) or ())


def model_class(config: "PreTrainedConfig") -> Any:
    """The auto class that builds the whole model."""
    import transformers

    return transformers.AutoModelForImageTextToText if sees_images(config) else transformers.AutoModelForCausalLM


def attention_for(config: "PreTrainedConfig") -> str | None:
    """transformers' `attn_implementation`. The default, SDPA, would silently leave out a cap on the scores."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def disable_cudnn_attention() -> None:
    """Keeps SDPA from cuDNN in this process, which would compile a plan for each new length."""
    import torch

    torch.backends.cuda.enable_cudnn_sdp(False)


def other_layer_types(config: "PreTrainedConfig | None") -> set[str]:
    """A decoder's types of layer that are not softmax attention, such as linear attention or convolutions."""
    return set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}


def context_length(config: "PreTrainedConfig") -> int:
    """The most tokens that a model reads."""
    names = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    return stated(config.get_text_config(), *names) or 2048


def expert_count(config: "PreTrainedConfig") -> int:
    """The routed experts in a layer of a mixture, or 0."""
    return stated(config.get_text_config(), "num_local_experts", "num_experts", "n_routed_experts")


def experts_per_token(config: "PreTrainedConfig") -> int:
    return stated(config.get_text_config(), "num_experts_per_tok")


def stated(config: "PreTrainedConfig | None", *names: str) -> int:
    """A size for which families have different names: the first that this config states, or 0.

    Where layers differ in it, as Gemma 4's do in their heads, it is the largest.
    """
    if config and config.is_heterogeneous:
        return max(stated(layer, *names) for layer in config.per_layer_config)
    sizes = (getattr(config, name, None) for name in names)
    return next((size for size in sizes if size and isinstance(size, int)), 0)


@dataclass(frozen=True)
class RopeLimit:
    """The longest sequence that gets the same frequencies as every shorter one."""

    tokens: int
    scaling: str  # its name, for messages


def rope_limit(config: "PreTrainedConfig") -> RopeLimit | None:
    """How far a model's RoPE frequencies are free of the sequence's length, or None if they always are.

    Past a threshold, transformers rotates every token of a batch by LongRoPE's long factors, or by dynamic NTK's larger
    base. A token's log-probability then depends on later tokens and on other episodes, and an engine's cache holds keys
    of both kinds. No trainer can reproduce what was sampled, so episodes end at that threshold.
    """
    text = config.get_text_config()
    limits = []
    for rope in _rope_parameters(text):
        kind = rope.get("rope_type", "default")
        if "dynamic" in kind:
            limits.append(RopeLimit(text.max_position_embeddings, "dynamic RoPE"))
        elif kind == "longrope" and _switches(rope):
            original = getattr(text, "original_max_position_embeddings", None)  # which transformers prefers
            limits.append(RopeLimit(original or rope["original_max_position_embeddings"], "LongRoPE"))
    return min(limits, key=lambda limit: limit.tokens, default=None)


def within_rope_limit(config: "PreTrainedConfig", context: int) -> int:
    """The part of a context in which log-probabilities are exact."""
    limit = rope_limit(config)
    return min(context, limit.tokens) if limit else context


def uses_longrope(config: "PreTrainedConfig") -> bool:
    return any(rope.get("rope_type") == "longrope" for rope in _rope_parameters(config.get_text_config()))


def _rope_parameters(config: "PreTrainedConfig") -> list[dict[str, Any]]:
    """The model's one set, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [each for each in parameters.values() if isinstance(each, dict)] or [parameters]


def _switches(longrope: dict[str, Any]) -> bool:
    return any(longrope.get(f"short_{name}") != longrope.get(f"long_{name}") for name in ("factor", "mscale"))
