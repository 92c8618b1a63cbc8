"""How images enter a decoder, alike in the trainer and the transformers engine.

Their features replace their placeholders' embeddings. Qwen3-VL adds further features after each of its first layers
(deepstack), and in Gemma 3 an image's tokens attend to each other in both directions.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from rljob.models.families import deepstack_layers

_DEEPSTACK = "rljob_deepstack"  # the keyword argument by which features reach the layers


def image_features(lm: Any, inputs: dict[str, Tensor], like: Tensor) -> Tensor:
    """One image's, [placeholders, 1 + deepstack layers, hidden]. The pixels get the dtype and device of `like`."""
    placed = {name: each.to(like if each.is_floating_point() else like.device) for name, each in inputs.items()}
    output = lm.get_image_features(**placed, return_dict=True)
    levels = [output.pooler_output, *(output.deepstack_features if deepstack_layers(lm.config) else ())]
    return torch.stack([torch.cat(list(tiles)) for tiles in levels], dim=1)


class ImageFeatures:
    """The features of the images in one forward pass."""

    def __init__(self, places: Tensor, values: Tensor) -> None:
        self.places = places  # [placeholders]: indices into the rows' tokens, end to end
        self.values = values  # [placeholders, 1 + deepstack layers, hidden]

    def embedded(self, embeddings: Tensor) -> Tensor:
        """The tokens' embeddings, [rows, tokens, hidden], with the features in their placeholders' places."""
        values = self.values[:, 0].to(embeddings.dtype)
        return embeddings.flatten(0, 1).index_copy(0, self.places, values).view_as(embeddings)

    def for_layers(self) -> dict[str, Any]:
        """The model's keyword arguments, if it has deepstack."""
        return {_DEEPSTACK: self} if self.values.shape[1] > 1 else {}


def take_deepstack(lm: Any) -> None:
    """Has the decoder's layers accept `ImageFeatures.for_layers`.

    transformers does this between layers, and only from pixels. Here a layer adds the features to its own input,
    which holds under any pipeline and stays outside compiled code.
    """
    if deepstack_layers(lm.config):
        for index, layer in enumerate(lm.get_decoder().layers):
            layer.register_forward_pre_hook(partial(_add_deepstack, index), with_kwargs=True)


def _add_deepstack(index: int, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    features = kwargs.pop(_DEEPSTACK, None)
    if not features or not 0 < index < features.values.shape[1]:
        return args, kwargs
    hidden, *others = args
    added = hidden.flatten(0, 1).index_add(0, features.places, features.values[:, index].to(hidden.dtype))
    return (added.view_as(hidden), *others), kwargs


class ImageKeys(NamedTuple):
    """What one image's tokens attend to."""

    places: Tensor  # [keys]: all that came before the image, and last its own tokens
    size: int  # how many those are


def attend_within_images(
    causal: Tensor,  # [tokens, heads, width], like query, key, value and the result
    query: Tensor,
    key: Tensor,
    value: Tensor,
    images: Sequence[ImageKeys],
    scale: float | None,
    window: int | None,
) -> Tensor:
    """Replaces causal attention's output at images' tokens, which also attend to the rest of their own image."""
    places = []
    outputs = []
    for context, size in images:
        if window:
            context = context[-(size + window - 1) :]
        own = context[-size:]
        order = torch.arange(len(context), device=context.device)
        is_seen = order[-size:, None] - order < (window or len(context))  # [size, keys]
        keys, values = (each[context].repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        queries, keys, values = (states.transpose(0, 1).unsqueeze(0) for states in (query[own], keys, values))
        places.append(own)
        output = scaled_dot_product_attention(queries, keys, values, is_seen, scale=scale)
        outputs.append(output.squeeze(0).transpose(0, 1))
    return causal.index_copy(0, torch.cat(places), torch.cat(outputs))


def masks_within_images(config: Any, embeddings: Tensor, is_image: Tensor) -> dict[str, Tensor]:
    """The same for plain rows, as transformers' own mask for each type of layer. `is_image` is [rows, tokens]."""
    from transformers.models.gemma3 import modeling_gemma3 as gemma3

    blocks = gemma3.get_block_sequence_ids_for_mask(is_image)
    return gemma3.create_masks_for_vision_model(config, embeddings, None, None, None, blocks)
