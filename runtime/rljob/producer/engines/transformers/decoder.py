"""Continuous batching for a transformers model: one token at a time, over rows that join and leave.

transformers has its own, but a request there has no seed. Here each row draws from its own generator, so the seed alone
decides a sample, whatever else is in the batch. New kinds of model are left to `PlainDecoder`, or to vLLM.
"""

import asyncio
import copy
import itertools
import logging
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rljob.core.episode import SamplingParams, StopReason
from rljob.core.pictures import Picture
from rljob.errors import UserError
from rljob.models.delta_net import adapt_delta_nets, delta_nets_of
from rljob.models.delta_rule import DeltaInputs
from rljob.models.families import SCORE_OPTIONS, other_layer_types, sees_images
from rljob.models.routing import RoutingRecorder
from rljob.models.softmax import Softmax
from rljob.producer.engines.base import Limits, Request
from rljob.producer.engines.transformers.delta_states import DeltaStates
from rljob.producer.engines.transformers.images import PromptImages

log = logging.getLogger(__name__)

_ATTENTION = "rljob_decode"
_BLOCK = 64  # the cache grows by this many tokens at a time


def padded(length: int) -> int:
    """The tokens of cache that a row of this length takes."""
    return -(-length // _BLOCK) * _BLOCK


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
        self._spans: list[slice] = []  # of a prompt, in which tokens attend in both directions
        self._masks: dict[int | None, Tensor] = {}
        self._rows = torch.empty(0)  # [rows]
        self._positions = torch.empty(0)  # [rows, new tokens]

    @property
    def state_tokens(self) -> int:
        """How many tokens of cache weigh as much as a row's recurrent state."""
        return self._states.row_bytes // self.token_bytes

    def reserve(self, rows: int, length: int) -> None:
        """Makes room for a batch that is about to become this large."""
        self._states.reserve(rows)
        if rows > self._capacity[0] or length > self._capacity[1]:
            self._capacity = (rows, padded(length))
            for layer in self._layers:
                layer[:] = map(self._allocate, layer, layer)

    def prefill(self, prompt: Sequence[int], copies: int, images: PromptImages | None = None) -> Tensor:
        """Appends that many rows. Returns the next logits, [1, vocabulary]."""
        self._joining = slice(len(self._lengths), len(self._lengths) + copies)
        self._lengths += [len(prompt)] * copies
        self._shifts += [images.shift if images else 0] * copies
        self.reserve(len(self._lengths), max(self._lengths))
        return self._forward([list(prompt)], [list(range(len(prompt)))], images)

    def decode(self, tokens: Sequence[int]) -> Tensor:
        """Extends each row by its token. Returns the logits, [rows, vocabulary]."""
        positions = [[length] for length in self._lengths]
        self._joining = None
        self._lengths = [length + 1 for length in self._lengths]
        self.reserve(len(self._lengths), max(self._lengths))
        return self._forward([[token] for token in tokens], positions)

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
        return self._model(**inputs, use_cache=False, logits_to_keep=1, rljob_decoder=self).logits[:, -1]

    def _mix(self, layer: Any, inputs: DeltaInputs) -> Tensor:
        if self._joining is None:
            return self._states.decode(layer, inputs)
        return self._states.prefill(layer, inputs, self._joining)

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
        self._layer += 1
        rows, heads, length, _ = query.shape
        if self._joining is not None:
            keys[self._joining, :, :length] = key
            values[self._joining, :, :length] = value
            if not softmax.is_plain:
                return softmax.attend_in_blocks(query, key, value, scale=scale, window=window).transpose(1, 2)
            mask = self._mask(length, window, query.dtype) if self._spans or (window and window < length) else None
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
    """Does the same row by row, with the model's own attention and cache. It is slow, and assumes little."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._caches: list[tuple[Any, int]] = []  # each with the shift of its positions
        config = model.config.get_text_config()
        self.token_bytes = 2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize
        self.state_tokens = 0

    def reserve(self, rows: int, length: int) -> None:
        pass

    def prefill(self, prompt: Sequence[int], copies: int, images: PromptImages | None = None) -> Tensor:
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


def make_decoder(model: Any) -> Decoder:
    """The batched decoder, if on a few tokens it agrees with the model as it came."""
    for notice in adapt_delta_nets(model, model.dtype, model.device, backward=False):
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
    logits = torch.cat([decoder.prefill(range(10, 18), 1), decoder.decode([18])]).float()
    decoder.remove(0)
    return logits - logits.mean(-1, keepdim=True)


@dataclass(eq=False)
class Row:
    """A request, and what has been sampled for it."""

    request: Request
    max_length: int  # with the prompt
    images: PromptImages | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    routed_experts: list[NDArray] = field(default_factory=list)  # each [tokens, layers, top k]
    stop_reason: StopReason | None = None
    abandoned: bool = False  # set by the event loop at any moment
    finished: asyncio.Event = field(default_factory=asyncio.Event)  # which only the event loop touches

    def __post_init__(self) -> None:
        self.random = random.Random(self.request.seed)

    @property
    def broken(self) -> bool:
        return bool(self.logprobs) and not math.isfinite(self.logprobs[-1])


class Batch:
    """Admits requests in their order, within a bound on rows and on the cache, and advances them together."""

    def __init__(self, decoder: Decoder, limits: Limits, max_rows: int, max_tokens: int) -> None:
        self.version = 0
        self.recorder: RoutingRecorder | None = None
        self._decoder = decoder
        self._limits = limits
        self._max_rows = max_rows
        self._max_tokens = max_tokens
        self._waiting: dict[tuple[tuple[Picture, ...], tuple[int, ...]], list[Row]] = {}  # by prompt
        self._running: list[Row] = []  # in the decoder's order

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    @torch.inference_mode()
    def step(self, arrivals: Iterable[Row]) -> list[Row]:
        """Gives every running row one more token, and returns the rows that have left."""
        for row in arrivals:
            self._waiting.setdefault((row.request.images, tuple(row.request.tokens)), []).append(row)
        left = []
        logits = [self._decoder.decode([row.tokens[-1] for row in self._running])] if self._running else []
        if self.recorder and self._running:
            for row, experts in zip(self._running, self.recorder.take(), strict=True):
                row.routed_experts.append(experts[None])
        joining = self._admit()
        if joining:
            rows = self._running + [row for group in joining for row in group]
            self._decoder.reserve(len(rows), max(len(row.request.tokens) + len(row.tokens) for row in rows))
            for group in joining:
                after_prompt = self._decoder.prefill(group[0].request.tokens, len(group), group[0].images)
                logits.append(after_prompt.expand(len(group), -1))
                if self.recorder:
                    routed = self.recorder.take()
                    for row in group:
                        row.routed_experts.append(routed[row.request.routing_start - len(row.request.tokens) :])
            self._running = rows
        if logits:
            self._extend(torch.cat(logits))
        for index, row in reversed(list(enumerate(self._running))):
            if row.stop_reason or row.abandoned or row.broken:
                left.append(row)
                self._decoder.remove(index)
                self._running[index] = self._running[-1]
                self._running.pop()
        return left

    def _admit(self) -> list[list[Row]]:
        """The rows that join now, by prompt. Equal prompts wait until they all fit, so that they share one prefill."""
        joining = []
        taken = len(self._running)
        longest = max((row.max_length for row in self._running), default=0)
        while self._waiting:
            prompt = next(iter(self._waiting))
            group = [row for row in self._waiting[prompt] if not row.abandoned]
            longest = max([longest, *(row.max_length for row in group)])
            row_tokens = padded(longest or 1) + self._decoder.state_tokens
            room = max(1, min(self._max_rows, self._max_tokens // row_tokens)) - taken
            if len(group) > room:
                if not taken:  # they will never fit at once
                    joining.append(group[:room])
                    self._waiting[prompt] = group[room:]
                break
            del self._waiting[prompt]
            if group:
                joining.append(group)
            taken += len(group)
        return joining

    def _extend(self, logits: Tensor) -> None:
        rows = self._running
        picks = sample(logits, [row.request.sampling for row in rows], [row.random.random() for row in rows])
        for row, token, logprob, mask in zip(rows, *picks, strict=True):
            row.tokens.append(token)
            row.logprobs.append(logprob)
            if row.request.sampling.keeps_masks:
                row.masks.append(mask)
            row.versions.append(self.version)
            row.stop_reason = self._limits.stop_reason(row.request, row.tokens)


def sample(
    logits: Tensor, settings: Sequence[SamplingParams], draws: Sequence[float]
) -> tuple[list[int], list[float], list[bytes]]:
    """A token, its log-probability and any mask for each row of `logits` [rows, vocabulary], by its uniform draw."""
    temperatures = [each.temperature for each in settings]
    temperature = torch.tensor(temperatures, device=logits.device)[:, None]
    greedy = temperature == 0
    logprobs = (logits.float() / temperature.masked_fill(greedy, 1)).log_softmax(-1)
    masks = [b""] * len(settings)
    for row, each in enumerate(settings):
        if each.temperature and (each.top_k or each.top_p < 1):
            logprobs[row] = truncated(logprobs[row], each.top_k, each.top_p)
        if each.keeps_masks:
            masks[row] = logprobs[row].isfinite().nonzero().int().cpu().numpy().tobytes()
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)  # float32 would round rare tokens away
    points = cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, points, right=True).clamp_(max=logits.shape[1] - 1)
    if 0 in temperatures:
        tokens = torch.where(greedy, logits.argmax(-1, keepdim=True), tokens)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), masks


def truncated(logprobs: Tensor, top_k: int, top_p: float) -> Tensor:
    """The log-probabilities [vocabulary] under top-k and then top-p: normalised over the kept tokens, else -inf.

    As in vLLM, top-k keeps the ties of its last token, and top-p keeps the token with which the sum reaches it.
    """
    if 0 < top_k < len(logprobs):
        logprobs = logprobs.masked_fill(logprobs < logprobs.topk(top_k).values[-1], -torch.inf).log_softmax(-1)
    if top_p < 1:
        probabilities, order = logprobs.double().exp().sort(descending=True, stable=True)
        is_beyond = probabilities.cumsum(-1) - probabilities >= top_p
        logprobs = logprobs.masked_fill(is_beyond.scatter(-1, order, is_beyond), -torch.inf).log_softmax(-1)
    return logprobs
