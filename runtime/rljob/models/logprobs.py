"""The LM head's log-probabilities, in chunks, so that a micro-batch's logits never exist all at once."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rljob import cpu_tuning

_ACCELERATOR_CHUNK_LOGITS = 2**28  # 1 GiB in float32


def head_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities and the entropies, float32 [tokens], from `hidden`, [tokens, hidden]."""
    return _ChunkedLogprobs.apply(hidden, weight, targets, temperature, _rows(hidden.device, len(weight)))


def logits_logprobs(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The same from a model's own logits, which are [tokens, vocabulary]. Only a chunk is float32 at a time."""

    def score(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logs = (logits.float() / temperature).log_softmax(-1)
        return logs.gather(1, targets[:, None]).squeeze(1), -(logs.exp() * logs).sum(-1)

    rows = _rows(logits.device, logits.shape[1])
    chunks = zip(logits.split(rows), targets.split(rows), strict=True)
    logprobs, entropy = zip(*(checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
    return torch.cat(logprobs), torch.cat(entropy)


def chunk_logits(accelerated: bool) -> int:
    """The most logits that exist at once."""
    return _ACCELERATOR_CHUNK_LOGITS if accelerated else cpu_tuning.CHUNK_LOGITS


def _rows(device: torch.device, vocabulary: int) -> int:
    return max(1, chunk_logits(device.type != "cpu") // vocabulary)


def _log_softmax(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = cpu_tuning.product(hidden, weight).float()
    if temperature != 1:
        logits /= temperature
    return logits.log_softmax(-1)


class _ChunkedLogprobs(torch.autograd.Function):
    """Keeps the first chunk for the backward pass and computes the others again, so a small batch costs no extra."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, rows: int
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        ctx.chunks = [slice(start, start + rows) for start in range(0, len(hidden), rows)]
        for chunk in reversed(ctx.chunks):
            ctx.kept = None  # frees the last one first
            ctx.kept = _log_softmax(hidden[chunk], weight, temperature)
            logprobs[chunk] = ctx.kept.gather(1, targets[chunk, None]).squeeze(1)
            entropy[chunk] = -ctx.kept.exp().mul_(ctx.kept).sum(-1)
        ctx.temperature = temperature
        ctx.save_for_backward(hidden, weight, targets, entropy)
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, entropy = ctx.saved_tensors
        d_chosen = (torch.zeros_like(entropy) if d_logprobs is None else d_logprobs)[:, None] / ctx.temperature
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] and not ctx.chunks else None
        for chunk in ctx.chunks:
            logs = _log_softmax(hidden[chunk], weight, ctx.temperature) if ctx.kept is None else ctx.kept
            ctx.kept = None
            # d logprob / d logit = chosen - p, and d entropy / d logit = -p (log p + entropy).
            factor = d_chosen[chunk]
            if d_entropy is not None:
                factor = (logs + entropy[chunk, None]).mul_(d_entropy[chunk, None] / ctx.temperature).add_(factor)
            d_logits = logs.exp_().mul_(-factor).scatter_add_(1, targets[chunk, None], d_chosen[chunk]).to(weight.dtype)
            d_hidden[chunk] = cpu_tuning.product(d_logits, weight.T)
            if ctx.needs_input_grad[1]:
                term = cpu_tuning.product(d_logits.T, hidden[chunk].T)
                d_weight = term if d_weight is None else d_weight.add_(term)
        return d_hidden, d_weight, None, None, None
