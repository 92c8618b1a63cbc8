"""Runs a transformers model over a batch's rows, and owns their cache.

New kinds of model are left to `PlainDecoder`, or to vLLM.
"""

import copy
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rljob.errors import UserError
from rljob.models.delta_net import adapt_delta_nets, delta_nets_of
from rljob.models.delta_rule import DeltaInputs
from rljob.models.families import SCORE_OPTIONS, other_layer_types, sees_images
from rljob.models.softmax import Softmax
from rljob.producer.engines.transformers.delta_states import DeltaStates
from rljob.producer.engines.transformers.images import PromptImages

log = logging.getLogger(__name__)

_ATTENTION = "rljob_decode"
_BLOCK = 64  # the cache grows by this many tokens at a time


def padded(length: int) -> int:
    """The tokens of cache that a row of this length takes."""
    return -(-length // _BLOCK) * _BLOCK


@dataclass(frozen=True)
class RowCache:
    """A copy of one row's cache, from which a longer prompt can go on."""

    length: int
    shift: int
    layers: list[list[Tensor]]  # keys and values, each [1, heads, length, head size]
    states: dict[int, list[Tensor]]  # as `DeltaStates` has them, for one row
    size: int  # the tokens of cache that weigh as much


class BatchedDecoder:
    """Decodes all rows in one pass. It stands in for the model's attention, and owns the cache."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._lengths: list[int] = []
        self._shifts: list[int] = []  # from a row's length to its next position, which images may set apart
        self._capacity = (0, 0)  # rows, tokens
        # By the order of the calls in a pass: keys and values, each [rows, heads, tokens, head size].
        self._layers: list[list[Tensor]] = []
        self._states = DeltaStates()
        self._keywords: dict[str, Any] = {"delta_mixer": self._mix} if delta_nets_of(model) else {}
        self.token_bytes = 0  # of cache, for one token of one row
        # Of the pass under way:
        self._layer = 0
        self._joining: slice | None = None
        self._after: RowCache | None = None  # of the joining prompt's beginning
        self._spans: list[slice] = []  # of a prompt, in which tokens attend in both directions
        self._masks: dict[int | None, Tensor] = {}
        self._rows = torch.empty(0)  # [rows]
        self._positions = torch.empty(0)  # [rows, new tokens]

    @property
    def state_tokens(self) -> int:
        """How many tokens of cache weigh as much as a row's recurrent state."""
        return self._states.row_bytes // self.token_bytes

    @property
    def held_tokens(self) -> int:
        """The size of the cache as it is allocated, in tokens."""
        rows, length = self._capacity
        return rows * (length + self.state_tokens)

    def reserve(self, rows: int, length: int) -> None:
        """Makes room for a batch that is about to become this large."""
        self._states.reserve(rows)
        if rows > self._capacity[0] or length > self._capacity[1]:
            self._capacity = (rows, padded(length))
            for layer in self._layers:
                layer[:] = map(self._allocate, layer, layer)

    def prefill(
        self, prompt: Sequence[int], copies: int, images: PromptImages | None = None, after: RowCache | None = None
    ) -> Tensor:
        """Appends that many rows. Returns the next logits, [1, vocabulary].

        `after` is the cache of the prompt's beginning, with all of its images. Only the rest is then computed.
        """
        self._joining = slice(len(self._lengths), len(self._lengths) + copies)
        self._lengths += [len(prompt)] * copies
        self._shifts += [images.shift if images else 0] * copies
        self.reserve(len(self._lengths), max(self._lengths))
        start = after.length if after else 0
        self._after = after
        logits = self._forward([list(prompt[start:])], [list(range(start, len(prompt)))], None if after else images)
        self._after = None
        return logits

    def decode(self, tokens: Sequence[int]) -> Tensor:
        """Extends each row by its token. Returns the logits, [rows, vocabulary]."""
        positions = [[length] for length in self._lengths]
        self._joining = None
        self._lengths = [length + 1 for length in self._lengths]
        self.reserve(len(self._lengths), max(self._lengths))
        return self._forward([[token] for token in tokens], positions)

    def copy(self, row: int) -> RowCache:
        length = self._lengths[row]
        layers = [[cache[row : row + 1, :, :length].clone() for cache in layer] for layer in self._layers]
        return RowCache(length, self._shifts[row], layers, self._states.copy(row), length + self.state_tokens)

    def remove(self, row: int) -> None:
        """Frees a row. The last row takes its place."""
        last = len(self._lengths) - 1
        freed = self._lengths[row]
        self._lengths[row] = self._lengths[last]
        moved = self._lengths.pop()
        self._shifts[row] = self._shifts[last]
        self._shifts.pop()
        self._states.remove(row, last)
        if not self._lengths:  # an idle engine holds no cache
            self._layers = []
            self._capacity = (0, 0)
        for cache in itertools.chain(*self._layers):
            cache[row, :, :freed] = 0  # a mask would not hide a NaN from the next row
            if row < last:
                cache[row, :, :moved] = cache[last, :, :moved]

    def _forward(
        self, tokens: list[list[int]], positions: list[list[int]], images: PromptImages | None = None
    ) -> Tensor:
        device = self._model.device
        self._layer = 0
        self._masks = {}
        self._rows = torch.arange(len(tokens), device=device)
        self._positions = torch.tensor(positions, device=device)
        self._spans = images.spans if images else []
        inputs = {"position_ids": self._positions} | _inputs(self._model, tokens, images) | self._keywords
        if self._joining is None and any(self._shifts):
            inputs["position_ids"] = self._positions + self._positions.new_tensor(self._shifts)[:, None]
        elif self._after:
            inputs["position_ids"] = self._positions + self._after.shift
        return self._model(**inputs, use_cache=False, logits_to_keep=1, rljob_decoder=self).logits[:, -1]

    def _mix(self, layer: Any, inputs: DeltaInputs) -> Tensor:
        if self._joining is None:
            return self._states.decode(layer, inputs)
        return self._states.prefill(layer, inputs, self._joining, self._after.states if self._after else {})

    def _allocate(self, like: Tensor, old: Tensor | None = None) -> Tensor:
        # Zeros, since a masked position still multiplies its value by 0.
        cache = like.new_zeros(self._capacity[0], like.shape[1], self._capacity[1], like.shape[3])
        if old is not None:
            rows = min(len(old), len(cache))
            length = min(old.shape[2], cache.shape[2])
            cache[:rows, :, :length] = old[:rows, :, :length]
        return cache

    def _mask(self, length: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """The causal mask to add to the scores, [rows, 1, queries, length]."""
        if window not in self._masks:
            distance = self._positions[:, None, :, None] - torch.arange(length, device=self._positions.device)
            hidden = distance < 0
            for span in self._spans:
                hidden[..., span, span] = False
            hidden |= distance >= (window or length)
            self._masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[window]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, softmax: Softmax
    ) -> Tensor:
        """Takes [rows, heads, new tokens, head size], and returns [rows, new tokens, heads, head size]."""
        if self._layer == len(self._layers):
            self._layers.append([self._allocate(key), self._allocate(value)])
            self.token_bytes = sum(cache[0, :, 0].nbytes for layer in self._layers for cache in layer)
        keys, values = self._layers[self._layer]
        if self._after:
            pairs = zip(self._after.layers[self._layer], (key, value), strict=True)
            key, value = (torch.cat(pair, dim=2) for pair in pairs)
        self._layer += 1
        rows, heads, _, _ = query.shape
        if self._joining is not None:
            length = key.shape[2]
            keys[self._joining, :, :length] = key
            values[self._joining, :, :length] = value
            if not softmax.is_plain:
                return softmax.attend_in_blocks(query, key, value, scale=scale, window=window).transpose(1, 2)
            needs_mask = self._after or self._spans or (window and window < length)
            mask = self._mask(length, window, query.dtype) if needs_mask else None
            if not query.is_cpu:  # where SDPA would often serve grouped heads by storing every score
                key, value = (states.repeat_interleave(heads // states.shape[1], dim=1) for states in (key, value))
            return scaled_dot_product_attention(
                query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
            ).transpose(1, 2)
        keys[self._rows, :, self._positions[:, 0]] = key[:, :, 0]
        values[self._rows, :, self._positions[:, 0]] = value[:, :, 0]
        length = max(self._lengths)
        mask = self._mask(length, window, query.dtype)
        if not softmax.is_plain:
            return softmax.attend(query, keys[:rows, :, :length], values[:rows, :, :length], mask, scale).transpose(
                1, 2
            )
        # The heads that share a key pose as that many queries of one head, so the cache is read once and never copied.
        return scaled_dot_product_attention(
            query.reshape(rows, key.shape[1], -1, query.shape[3]),
            keys[:rows, :, :length],
            values[:rows, :, :length],
            mask,
            scale=scale,
        ).reshape(rows, 1, heads, -1)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    extras = [name for name in SCORE_OPTIONS if options.get(name) is not None]
    if extras or attention_mask is not None:
        raise NotImplementedError(f"its attention takes {extras[0] if extras else 'a mask of its own'}")
    if "sliding_window" in options:
        window = options["sliding_window"]
    else:  # some models tell only their mask about the window
        kinds = getattr(module.config, "layer_types", None)
        slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
        window = getattr(module.config, "sliding_window", None) if slides else None
    output = options["rljob_decoder"].attend(query, key, value, options.get("scaling"), window, Softmax.of(options))
    return output.contiguous(), None


AttentionInterface.register(_ATTENTION, _attention)


class PlainDecoder:
    """Does the same row by row, with the model's own attention and cache. It is slow, and assumes little.

    So it keeps no prefix either: not every model's cache takes several tokens at once.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._caches: list[tuple[Any, int]] = []  # each with the shift of its positions
        config = model.config.get_text_config()
        self.token_bytes = 2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize
        self.state_tokens = 0
        self.held_tokens = 0

    def reserve(self, rows: int, length: int) -> None:
        pass

    def prefill(
        self, prompt: Sequence[int], copies: int, images: PromptImages | None = None, after: RowCache | None = None
    ) -> Tensor:
        logits, cache = self._forward(_inputs(self._model, [list(prompt)], images), None)
        self._caches += [(copy.deepcopy(cache), images.shift if images else 0) for _ in range(copies)]
        return logits

    def decode(self, tokens: Sequence[int]) -> Tensor:
        logits = []
        for token, (cache, shift) in zip(tokens, self._caches, strict=True):
            inputs = _inputs(self._model, [[token]], None)
            if shift:
                inputs["position_ids"] = torch.full_like(inputs["input_ids"], cache.get_seq_length() + shift)
            logits.append(self._forward(inputs, cache)[0])
        return torch.cat(logits)

    def copy(self, row: int) -> RowCache | None:
        return None

    def remove(self, row: int) -> None:
        self._caches[row] = self._caches[-1]
        self._caches.pop()

    def _forward(self, inputs: dict[str, Any], cache: Any) -> tuple[Tensor, Any]:
        output = self._model(**inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
        if output.get("past_key_values") is None:
            raise UserError(
                f"model.name: the transformers engine cannot decode a {type(self._model).__name__}, "
                "which keeps no standard cache. Set rollout.engine to vllm."
            )
        return output.logits[:, -1], output.past_key_values


Decoder = BatchedDecoder | PlainDecoder


def _inputs(model: Any, tokens: list[list[int]], images: PromptImages | None) -> dict[str, Any]:
    ids = torch.tensor(tokens, device=model.device)
    return images.inputs(ids) if images else {"input_ids": ids}


def make_decoder(model: Any, use_fla: bool | None) -> Decoder:
    """The batched decoder, if on a few tokens it agrees with the model as it came."""
    for notice in adapt_delta_nets(model, model.dtype, model.device, backward=False, use_fla=use_fla):
        log.warning(notice)
    expected = _probe(PlainDecoder(model))
    config = model.config.get_text_config()
    attention = config._attn_implementation
    text_model = model.get_decoder() if sees_images(model.config) else model
    try:
        others = other_layer_types(config) - ({"linear_attention"} if delta_nets_of(model) else set())
        if others:
            raise NotImplementedError(f"it has {min(others)} layers")
        text_model.set_attn_implementation(_ATTENTION)
        decoder = BatchedDecoder(model)
        error = (_probe(decoder) - expected).norm() / expected.norm()
        if not decoder.token_bytes or error > (1e-3 if model.dtype == torch.float32 else 0.1):
            raise NotImplementedError("its results differ when batched")
    except Exception as reason:  # a model that does things its own way can fail in any way
        log.warning("Generating one sequence at a time, which is slow, because of this model: %s", reason)
        text_model.set_attn_implementation(attention)
        return PlainDecoder(model)
    return decoder


def _probe(decoder: Decoder) -> Tensor:
    """The logits after a prompt, after a decoded token, and after a second prompt that goes on from those."""
    passes = [decoder.prefill(range(10, 18), 1), decoder.decode([18])]
    cache = decoder.copy(0)
    decoder.remove(0)
    passes.append(decoder.prefill(range(10, 22), 1, after=cache))
    decoder.remove(0)
    logits = torch.cat(passes).float()
    return logits - logits.mean(-1, keepdim=True)
