"""The LM head's log-probabilities, in chunks, so that a micro-batch's logits are never all in float32."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from rljob import cpu_tuning

_ACCELERATOR_CHUNK_LOGITS = 2**28  # 1 GiB in float32

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


class LogitScaling(NamedTuple):
    """What happens between the head's product and the softmax: a soft cap, and then a division."""

    temperature: float
    cap: float | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig, temperature: float) -> "LogitScaling":
        """Sampling's temperature, with the model's own cap (Gemma 2) and factor (Granite, Cohere) folded in."""
        stated = config.to_dict()
        factor = (stated.get("logit_scale") or 1) / (stated.get("logits_scaling") or 1)
        cap = stated.get("final_logit_softcapping")
        return cls(temperature / factor, cap / factor if cap else None)

    def apply(self, logits: Tensor) -> Tensor:
        """The softmax's inputs, in float32."""
        logits = logits.float()
        return (torch.tanh(logits / self.cap) * self.cap if self.cap else logits) / self.temperature

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative of `apply`."""
        return (1 - torch.tanh(logits.float() / self.cap).square() if self.cap else 1) / self.temperature


def head_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, scaling: LogitScaling) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities and the entropies, float32 [tokens], from `hidden`, [tokens, hidden]."""
    if scaling.cap:
        return autograd_logprobs(hidden, weight, targets, scaling)
    return _ChunkedLogprobs.apply(hidden, weight, targets, scaling.temperature, _rows(hidden.device, len(weight)))


def fused_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, scaling: LogitScaling, compile: Compile, keep_logits: bool
) -> tuple[Tensor, Tensor]:
    """The same, with one compiled pass over the logits each way. Unless they are kept, they are computed twice."""
    return _FusedLogprobs.apply(hidden, weight, targets, scaling, compile, keep_logits and torch.is_grad_enabled())


def autograd_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    scaling: LogitScaling,
    bias: Tensor | None = None,
    masks: NDArray[np.object_] | None = None,
) -> tuple[Tensor, Tensor]:
    """The same for any head. With `masks`, each log-probability is normalised over its token's `SAMPLING_MASK`."""
    return _in_chunks(hidden, lambda rows: linear(rows, weight, bias), len(weight), targets, scaling, masks)


def logits_logprobs(
    logits: Tensor, targets: Tensor, temperature: float, masks: NDArray[np.object_] | None = None
) -> tuple[Tensor, Tensor]:
    """The same from a model's own logits, which are [tokens, vocabulary]."""
    return _in_chunks(logits, lambda rows: rows, logits.shape[1], targets, LogitScaling(temperature), masks)


def _in_chunks(
    inputs: Tensor,
    to_logits: Callable[[Tensor], Tensor],
    vocabulary: int,
    targets: Tensor,
    scaling: LogitScaling,
    masks: NDArray[np.object_] | None,
) -> tuple[Tensor, Tensor]:
    """Only a chunk's logits are float32 at a time, since the backward pass computes them again."""

    def score(inputs: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
        logs = scaling.apply(to_logits(inputs)).log_softmax(-1)  # [rows, vocabulary]
        chosen = logs.gather(1, targets[chunk, None]).squeeze(1)
        if masks is not None:
            chosen = chosen - logs.masked_fill(_left_out(masks[chunk], logs), -torch.inf).logsumexp(-1)
        return chosen, -(logs.exp() * logs).sum(-1)

    rows = _rows(inputs.device, vocabulary)
    scores = [
        checkpoint(score, each, slice(index * rows, (index + 1) * rows), use_reentrant=False)
        for index, each in enumerate(inputs.split(rows))
    ]
    logprobs, entropy = zip(*scores, strict=True)
    return torch.cat(logprobs), torch.cat(entropy)


def _left_out(masks: NDArray[np.object_], like: Tensor) -> Tensor:
    """True for the tokens that top-p and top-k removed: [rows, vocabulary]."""
    ids = np.frombuffer(b"".join(masks), np.int32)
    rows = np.repeat(np.arange(len(masks)), [len(each) // ids.itemsize for each in masks])
    places = torch.from_numpy(rows * like.shape[1] + ids).to(like.device)
    return like.new_ones(like.numel(), dtype=torch.bool).index_fill_(0, places, False).view_as(like)


def chunk_logits(accelerated: bool) -> int:
    """The most logits that are computed at once."""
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


class _FusedLogprobs(torch.autograd.Function):
    """Logits stay in the weights' dtype, and are float32 only within a kernel. The last chunk's are always kept."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, scaling: LogitScaling, compile: Compile, keep: bool
    ) -> tuple[Tensor, Tensor]:
        rows = _rows(hidden.device, len(weight))
        logprobs, entropy, normalizer = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        ctx.chunks = [slice(start, start + rows) for start in range(0, len(hidden), rows)]
        ctx.kept = deque()
        for chunk in ctx.chunks:
            if not keep:
                ctx.kept.clear()
            ctx.kept.append(cpu_tuning.product(hidden[chunk], weight))
            scores = _run_fused(compile, _scores, scaling, ctx.kept[-1], targets[chunk])
            logprobs[chunk], entropy[chunk], normalizer[chunk] = scores
        ctx.scaling = scaling
        ctx.compile = compile
        ctx.save_for_backward(hidden, weight, targets, entropy, normalizer)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, *saved = ctx.saved_tensors
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for chunk in reversed(ctx.chunks):
            logits = ctx.kept.pop() if ctx.kept else cpu_tuning.product(hidden[chunk], weight)
            columns = (each[chunk] for each in (*saved, d_logprobs, d_entropy))
            d_logits = _run_fused(ctx.compile, _logits_gradient, ctx.scaling, logits, *columns)
            torch.mm(d_logits, weight, out=d_hidden[chunk])
            if d_weight is not None:
                d_weight.addmm_(d_logits.T, hidden[chunk])
            del logits, d_logits  # before the next chunk's are made
        return d_hidden, d_weight, None, None, None, None


def _run_fused(
    compile: Compile, function: Callable[..., Any], scaling: LogitScaling, logits: Tensor, *columns: Tensor
) -> Any:
    """Calls a function of a chunk's logits and its columns, [rows], so that every chunk suits the same graph."""
    torch._dynamo.mark_static(logits, 1)
    fused = compile(function) if len(logits) > 1 else function
    return fused(scaling, logits, *(each.clone(memory_format=torch.contiguous_format) for each in columns))


def _scores(scaling: LogitScaling, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' log-probabilities, the entropies and the logs of the softmax's denominators, each [rows]."""
    scaled = scaling.apply(logits)  # [rows, vocabulary]
    peak = scaled.amax(-1)
    shifted = scaled - peak[:, None]
    odds = shifted.exp()
    total = odds.sum(-1)
    chosen = scaling.apply(logits.gather(1, targets[:, None]).squeeze(1))
    return chosen - peak - total.log(), total.log() - (odds * shifted).sum(-1) / total, peak + total.log()


def _logits_gradient(
    scaling: LogitScaling,
    logits: Tensor,  # [rows, vocabulary], like the result. The others are [rows]
    targets: Tensor,
    entropy: Tensor,
    normalizer: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor,
) -> Tensor:
    logs = scaling.apply(logits) - normalizer[:, None]
    is_chosen = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    factor = d_logprobs[:, None] + d_entropy[:, None] * (logs + entropy[:, None])
    return ((is_chosen * d_logprobs[:, None] - logs.exp() * factor) * scaling.slope(logits)).to(logits.dtype)
