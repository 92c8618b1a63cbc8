"""RoPE scalings whose frequencies depend on the sequence's length, and how far they are free of it.

Past a threshold, transformers rotates every token of a batch by other frequencies: LongRoPE's long factors, or dynamic
NTK's larger base. A token's log-probability then depends on later tokens and on other episodes, and an engine's cache
holds keys of both kinds. No trainer can reproduce what was sampled, so episodes end at that threshold.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class RopeLimit:
    """The longest sequence that gets the same frequencies as every shorter one."""

    tokens: int
    scaling: str  # its name, for messages


def rope_limit(config: "PreTrainedConfig") -> RopeLimit | None:
    """None where no length changes the frequencies."""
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
