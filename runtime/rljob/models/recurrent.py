"""Packing for recurrent layers whose state we cannot hand to a branch, such as Mamba's, or LFM2's convolutions.

Such a layer's own code runs on each branch with a copy of its ancestors, so no episode sees another. The rest of the
model still computes a shared prompt once.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rljob.models.delta_net import delta_nets_of
from rljob.models.families import other_layer_types
from rljob.models.loading import layers_of
from rljob.models.segments import Segments, all_to_all

_RECURRENT_TYPES = {"linear_attention", "conv"}
_TOKENWISE_TYPES = {"mlp", "moe"}  # layers that read no other token


def unpackable_reason(lm: PreTrainedModel) -> str | None:
    """Why the layers of a whole model cannot take `segments`, or None. The start-up check may find another reason."""
    config = lm.config.get_text_config()
    others = other_layer_types(config) - _TOKENWISE_TYPES
    if others - _RECURRENT_TYPES or (others and not delta_nets_of(lm) and not _mixers_of(lm)):
        return f"it has {min(others - _RECURRENT_TYPES or others)} layers"
    # transformers denies the first to a model with recurrent layers, whatever its attention is.
    is_replaceable = lm._supports_attention_backend or (others and lm._can_set_attn_implementation())
    return None if is_replaceable else "its attention cannot be replaced"


def adapt_recurrent_layers(lm: PreTrainedModel) -> None:
    """Has a whole model's recurrent layers take `segments`. Delta nets have their own way."""
    if delta_nets_of(lm):
        return
    for layer, mixer in _mixers_of(lm).items():
        mixer.forward = MethodType(_forward, mixer)
        layer.register_forward_pre_hook(_segments_as_mask, with_kwargs=True)


def _mixers_of(lm: PreTrainedModel) -> dict[nn.Module, nn.Module]:
    """Each recurrent layer's child that reads across tokens, known by its short convolution. Empty if one has none."""
    config = lm.config.get_text_config()
    layers = layers_of(lm)
    if not other_layer_types(config) or len(layers) != len(config.layer_types):
        return {}
    mixers = {}
    for layer, kind in zip(layers, config.layer_types, strict=True):
        if kind in _RECURRENT_TYPES:
            found = [child for child in layer.children() if any(isinstance(x, nn.Conv1d) for x in child.modules())]
            if len(found) != 1:
                return {}
            mixers[layer] = found[0]
    return mixers


def _segments_as_mask(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Not every layer hands its mixer unknown keywords, but each hands it the mask, which a packed row lacks."""
    if kwargs.get("segments") is None:
        return args, kwargs
    return args, kwargs | {"attention_mask": kwargs["segments"]}


@torch.compiler.disable  # or each tree would be compiled
def _forward(mixer: nn.Module, hidden_states: Tensor, attention_mask: Any = None, **others: Any) -> Tensor:
    """From [rows, tokens, hidden] to the same."""
    if not isinstance(attention_mask, Segments):
        return type(mixer).forward(mixer, hidden_states, attention_mask=attention_mask, **others)
    segments = attention_mask
    ranks = segments.ranks
    if ranks:  # each rank takes the whole row
        hidden_states = all_to_all(hidden_states.expand(ranks.size(), -1, -1), ranks, scatter=0, gather=1)

    def last_outputs(*path: Tensor) -> Tensor:
        return type(mixer).forward(mixer, torch.cat(path, dim=1))[:, -path[-1].shape[1] :].clone()

    pieces = hidden_states.split(segments.lengths, dim=1)
    paths = ([pieces[part] for part in segments.context(index)] for index in range(len(pieces)))
    # Computed again in the backward pass, since a micro-batch's budget has no room for the prompt's copies.
    outputs = [checkpoint(last_outputs, *path, use_reentrant=False, preserve_rng_state=False) for path in paths]
    output = torch.cat(outputs, dim=1)
    return output.chunk(ranks.size(), dim=1)[ranks.rank()] if ranks else output
