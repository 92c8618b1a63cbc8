"""Tree attention, for a packed micro-batch in which every shared prefix stands once, with Ulysses sequence parallelism.

The micro-batch is one row of segments. A segment attends to itself, causally, and to the whole of its ancestors.
"""

import math
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

BRANCHING = "rljob_branching"


class Segments:
    """The shape of one micro-batch. It reaches the attention function as the model's keyword argument `segments`."""

    def __init__(
        self, lengths: list[int], parents: list[int | None], device: torch.device, ranks: dist.ProcessGroup | None
    ) -> None:
        self.lengths = lengths
        self.parents = parents
        self.device = device
        self.ranks = ranks  # under sequence parallelism, those that each hold an equal stretch of the row
        self.objection: str | None = None  # set by a layer that asked for something that is not computed here

    def context(self, index: int) -> list[int]:
        """The segments whose keys this one reads, in order."""
        path = [index]
        while (parent := self.parents[path[-1]]) is not None:
            path.append(parent)
        return path[::-1]

    @cached_property
    def gathered(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        """Where each segment's keys are in the row, and then the kernel's bounds and maxima for queries and keys."""
        places = torch.arange(sum(self.lengths)).split(self.lengths)
        keys = [torch.cat([places[part] for part in self.context(index)]) for index in range(len(places))]
        lengths = self.lengths, [len(key) for key in keys]
        bounds = torch.tensor([[0, *each] for each in lengths]).cumsum(1).to(self.device, torch.int32)
        return torch.cat(keys).to(self.device), bounds[0].clone(), bounds[1].clone(), max(lengths[0]), max(lengths[1])


def branching_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, width], like key and value
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    segments: Segments,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    segments.objection = segments.objection or _objection(module, attention_mask, options)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))  # [tokens, heads, width]
    if segments.ranks:  # each rank trades its stretch of all heads for the whole row of some heads
        query, key, value = (
            _Trade.apply(states, segments.ranks, 1, 0) for states in _shareable(query, key, value, segments.ranks)
        )
    attend = _all_at_once if _has_kernel(query, value) else _one_by_one
    output = attend(query, key, value, segments, scaling, options.get("sliding_window"))
    if segments.ranks:
        output = _Trade.apply(output, segments.ranks, 0, 1)
    return output.unsqueeze(0), None


AttentionInterface.register(BRANCHING, branching_attention)


def _objection(module: torch.nn.Module, mask: Tensor | None, options: dict[str, Any]) -> str | None:
    """Some of these would show only in long episodes, where the comparison at start-up does not look."""
    config = getattr(module, "config", None)
    kinds = set(getattr(config, "layer_types", None) or ())
    windowed = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if other := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {min(other)} layers"
    if mask is not None or (windowed and "sliding_window" not in options):
        return "it builds its own attention mask"
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        return "it alters the attention scores"
    return None


def _has_kernel(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    suits = query.dtype == torch.bfloat16 and width == value.shape[-1] and width <= 256 and width % 8 == 0
    return suits and query.is_cuda and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _all_at_once(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    # The kernel aligns a segment's last query with its last key, so the parent's keys are visible to every query.
    places, *bounds = segments.gathered
    reach = (window - 1 if window else -1, 0)
    return varlen_attn(query, key[places], value[places], *bounds, scale=scale, window_size=reach, enable_gqa=True)  # type: ignore


def _one_by_one(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    if query.device.type != "cpu":  # where SDPA would serve grouped heads by storing every score
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    queries, keys, values = (states.split(segments.lengths) for states in (query, key, value))
    outputs = []
    for index, own in enumerate(queries):
        context = (torch.cat([pieces[part] for part in segments.context(index)]) for pieces in (keys, values))
        heads_first = (states.transpose(0, 1).unsqueeze(0) for states in (own, *context))
        outputs.append(_attend_to_end(*heads_first, scale=scale, window=window).squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def _attend_to_end(query: Tensor, key: Tensor, value: Tensor, *, scale: float | None, window: int | None) -> Tensor:
    """Causal attention for queries that are the last of the keys' positions, in memory linear in their number."""
    own, everything = query.shape[2], key.shape[2]
    before, window = everything - own, window or everything
    if window >= everything and before <= own:  # a few blank queries cost less than a mask, which skips no block
        padded = pad(query, (0, 0, before, 0)) if before else query
        output = scaled_dot_product_attention(padded, key, value, is_causal=True, scale=scale, enable_gqa=True)
        return output[:, :, before:] if before else output
    # With the queries reversed, the mask depends only on row plus column, so all its rows are views of one line.
    line = query.new_full((own + everything - 1,), -torch.inf)
    line[max(0, everything - window) : everything] = 0
    mask = line.as_strided((own, everything), (1, 1))
    return scaled_dot_product_attention(query.flip(2), key, value, mask, scale=scale, enable_gqa=True).flip(2)


def _shareable(query: Tensor, key: Tensor, value: Tensor, ranks: dist.ProcessGroup) -> tuple[Tensor, Tensor, Tensor]:
    """Repeats key and value heads until they divide among the ranks."""
    times = ranks.size() // math.gcd(ranks.size(), key.shape[1])
    if times == 1:
        return query, key, value
    return query, key.repeat_interleave(times, dim=1), value.repeat_interleave(times, dim=1)


class _Trade(torch.autograd.Function):
    """Scatters one dimension over the ranks and gathers another."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, ranks: dist.ProcessGroup, scatter: int, gather: int) -> Tensor:
        ctx.back = ranks, gather, scatter
        sent = torch.stack(states.chunk(ranks.size(), scatter))
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=ranks)
        return torch.cat(received.unbind(), gather)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Trade.apply(gradient, *ctx.back), None, None, None
