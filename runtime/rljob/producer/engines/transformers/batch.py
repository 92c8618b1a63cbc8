"""Continuous batching for a transformers model: one token at a time, over rows that join and leave.

transformers has its own, but a request there has no seed. Here each row draws from its own generator, so the seed alone
decides a sample, whatever else is in the batch.
"""

import asyncio
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from numpy.typing import NDArray
from torch import Tensor

from rljob.core.episode import SamplingParams, StopReason
from rljob.core.pictures import Picture
from rljob.models.routing import RoutingRecorder
from rljob.producer.engines.base import Limits, Request
from rljob.producer.engines.transformers.decoder import Decoder, RowCache, padded
from rljob.producer.engines.transformers.images import PromptImages
from rljob.producer.engines.transformers.prefix_cache import PrefixCache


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
    cached_tokens: int = 0  # of its prompt, which were not computed for it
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
        self.prefixes = PrefixCache()  # it gets the room that the running rows leave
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
            caches = [self._cache_for(group) for group in joining]
            longest = max(len(row.request.tokens) + len(row.tokens) for row in rows)
            needed = len(rows) * (padded(longest) + self._decoder.state_tokens)
            self.prefixes.shrink(self._max_tokens - needed - sum(cache.size for cache in caches if cache))
            self._decoder.reserve(len(rows), longest)
            logits += map(self._prefill, joining, caches)
            self._running = rows
        if logits:
            self._extend(torch.cat(logits))
        for index, row in reversed(list(enumerate(self._running))):
            if row.stop_reason or row.abandoned or row.broken:
                left.append(row)
                self._keep_cache(row, index)
                self._decoder.remove(index)
                self._running[index] = self._running[-1]
                self._running.pop()
        self.prefixes.shrink(self._max_tokens - self._decoder.held_tokens)
        return left

    def _cache_for(self, group: list[Row]) -> RowCache | None:
        """Where the rows' one prompt can start from. Each gives up its own, and all must be able to."""
        caches = [self.prefixes.take(row.request) for row in group]
        lengths = [cache.length if cache else 0 for cache in caches]
        return caches[lengths.index(min(lengths))]

    def _prefill(self, group: list[Row], cache: RowCache | None) -> Tensor:
        """Adds the rows of one prompt to the decoder. Returns their logits, [rows, vocabulary]."""
        first, *others = group
        logits = self._decoder.prefill(first.request.tokens, len(group), first.images, cache)
        first.cached_tokens = cache.length if cache else 0
        for row in others:
            row.cached_tokens = len(row.request.tokens)
        if self.recorder:
            routed = self.recorder.take()
            for row in group:
                row.routed_experts.append(routed[row.request.routing_start - len(row.request.tokens) :])
        return logits.expand(len(group), -1)

    def _keep_cache(self, row: Row, index: int) -> None:
        """Keeps it if its episode may call again, unless older weights computed some of it."""
        if row.request.episode is None or row.abandoned or row.broken or row.versions[0] != self.version:
            return
        self.prefixes.shrink(self._max_tokens - self._decoder.held_tokens)
        if cache := self._decoder.copy(index):
            self.prefixes.put(row.request, row.tokens, cache)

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
