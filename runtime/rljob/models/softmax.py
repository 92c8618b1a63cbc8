"""Attention whose softmax SDPA cannot compute: with soft-capped scores (Gemma 2), or with sinks (gpt-oss)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.utils.checkpoint import checkpoint

_BLOCK_SCORES = 2**26  # computed at once: 256 MiB in float32
_BLOCK_QUERIES = 512  # at most, since a block also computes the hidden half of its own square


class Softmax(NamedTuple):
    """How a layer turns attention scores into weights."""

    cap: float | None = None  # scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # [heads]: a learnt score that joins each query's denominator, and has no value

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Softmax":
        """From the keyword arguments that transformers gives an attention function."""
        sinks = options.get("s_aux")
        return cls(options.get("softcap"), sinks.to_local() if isinstance(sinks, DTensor) else sinks)

    @property
    def is_plain(self) -> bool:
        return self.cap is None and self.sinks is None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        """Attention with every score in memory. All [rows, heads, tokens, width], and `mask` is added to the scores."""
        rows, heads, queries, width = query.shape
        # The heads that share a key pose as more queries of one head, so no key is copied.
        products = query.reshape(rows, key.shape[1], -1, width) @ key.mT
        scores = products.view(rows, heads, queries, -1).float() * (scale or width**-0.5)
        if self.cap:
            scores = torch.tanh(scores / self.cap) * self.cap
        scores = scores + mask
        normalizer = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            normalizer = torch.logaddexp(normalizer, self.sinks.float()[:, None, None])
        weights = (scores - normalizer).exp().to(value.dtype)
        return (weights.view_as(products) @ value).view(rows, heads, queries, -1)

    def attend_in_blocks(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float | None, window: int | None
    ) -> Tensor:
        """Causal attention in linear memory, for queries that are the last of the keys. All [1, heads, tokens, width].

        The backward pass computes each block's scores again.
        """
        reach = window or key.shape[2]

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            places = torch.arange(key.shape[2], device=key.device)
            distance = places[-query.shape[2] :, None] - places
            mask = torch.where((distance < 0) | (distance >= reach), -torch.inf, 0)
            return self.attend(query, key, value, mask, scale)

        size = min(_BLOCK_QUERIES, max(1, _BLOCK_SCORES // (query.shape[1] * reach)))
        start = key.shape[2] - query.shape[2]
        outputs = []
        for block in query.split(size, dim=2):
            seen = slice(max(0, start - reach + 1), start + block.shape[2])
            inputs = block, key[:, :, seen], value[:, :, seen]
            outputs.append(checkpoint(attend, *inputs, use_reentrant=False, preserve_rng_state=False))
            start = seen.stop
        return torch.cat(outputs, dim=2)


class VarlenWithSinks(torch.autograd.Function):
    """torch's variable-length kernel, with sinks. Queries, keys, values and the result are [tokens, heads, width].

    A sink s scales the kernel's output by sigmoid(L - s), where L is the log of its softmax's denominator. Autograd
    cannot take it from there, because the kernel drops L's gradient. But the backward kernel rebuilds the weights from
    the output and the L that it is given, so with those that include the sink it is exact.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        bounds: tuple[Tensor, Tensor, int, int],
        scale: float | None,
        reach: tuple[int, int],
    ) -> Tensor:
        output, plain = varlen_attn(
            query, key, value, *bounds, return_aux=AuxRequest(lse=True), scale=scale, window_size=reach, enable_gqa=True
        )
        normalizer = torch.logaddexp(plain, sinks.float()[:, None])  # [heads, tokens]
        output.mul_((plain - normalizer).exp().T[:, :, None])
        ctx.save_for_backward(query, key, value, sinks, output, normalizer)
        ctx.settings = bounds, scale, reach
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, normalizer = ctx.saved_tensors
        bounds, scale, reach = ctx.settings
        is_causal = reach == (-1, 0)
        no_dropout = torch.zeros(2, dtype=torch.uint64, device=query.device)
        gradients = torch.ops.torch_attn._varlen_attn_backward(
            d_output.contiguous(), query, key, value, output, normalizer, *bounds, is_causal, no_dropout, scale, reach
        )
        sunk = (sinks.float()[:, None] - normalizer).exp()  # [heads, tokens]: each sink's weight
        d_sinks = -(sunk * (d_output.float() * output).sum(-1).T).sum(-1)
        return *gradients, d_sinks.to(sinks.dtype), None, None, None
