"""The start-up check that a model gives the same outputs and gradients on packed micro-batches as on plain rows."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rljob.consumer.microbatch import Microbatch
from rljob.consumer.model import ModelOutput, ShardedModel
from rljob.consumer.parallel.dims import local_shard
from rljob.consumer.parallel.pipeline import accumulate_gradients, forward_only
from rljob.core.batching import LOSS_WEIGHTS, Pack, PrefixTree, Trajectory
from rljob.core.episode import LOSS_MASK, ROOT, Node

# On the mean difference. In bfloat16 a logit of 16 is rounded to an eighth, and wrong attention is off by over 1.
_OUTPUT_TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 0.25}
# On the difference's norm, relative to the gradient's. bfloat16's rounding makes about 0.05, and a lost gradient 1.
_GRADIENT_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.5}
_GRADIENT_SAMPLE = 2**18  # of a shard's values. A copy of all of them might not fit


class _Trial(NamedTuple):
    """What one way of running the sample gave on this rank."""

    scores: Tensor  # [trained]
    gradients: dict[str, Tensor]  # a sample of each shard, on the host


def packing_unsupported_reason(model: ShardedModel) -> str | None:
    """Why the model must train on plain rows, or None. A collective, which leaves the model as it was."""
    if not model.lm._supports_attention_backend:
        return "its attention cannot be replaced"
    if model.value:  # its zeros would hide any difference
        local_shard(model.value.weight).fill_(model.config.hidden_size**-0.5)
    reason = _compare(model)
    if model.value:
        local_shard(model.value.weight).zero_()
    model.zero_grad()
    model.passes.clear()
    return reason


def _compare(model: ShardedModel) -> str | None:
    head = model.lm.get_output_embeddings()
    if any(model.dims.all_gather(getattr(head, "bias", None) is not None)):
        return "its head has a bias"
    trees = _sample(model.config.vocab_size)
    plain = _run(model, Microbatch(trees, model.dims, packed=False))
    batch = Microbatch(trees, model.dims)
    try:
        packed = _run(model, batch)
    except Exception as error:
        if model.dims.stages > 1:  # the other stages are waiting for this one
            raise
        model.end_passes()
        return f"it fails there ({type(error).__name__}: {str(error).partition(chr(10))[0]})"

    assert batch.segments
    for reason in model.dims.all_gather(batch.segments.unsupported_reason):
        if reason:
            return reason
    gap = np.max(model.dims.all_gather((packed.scores - plain.scores).abs().mean().item()))
    if not gap <= _OUTPUT_TOLERANCE[model.dtype]:  # or is NaN
        return f"its outputs there differ by {gap:.2g}"
    for kind, share in _gradient_errors(model, plain, packed).items():
        if not share <= _GRADIENT_TOLERANCE[model.dtype]:
            return f"its gradients there differ by {share:.0%}, in {kind}"
    return None


def _run(model: ShardedModel, batch: Microbatch) -> _Trial:
    if not model.is_trained:
        return _Trial(forward_only(model, [batch])[0].scores, {})
    scores = []

    def loss_of(batch: Microbatch, output: ModelOutput) -> Tensor:
        scores.append(output.scores.detach())
        return output.scores.sum()

    accumulate_gradients(model, [batch], loss_of)
    gradients = {}
    for name, parameter in model.trained_parameters().items():
        assert parameter.grad is not None
        values = local_shard(parameter.grad).flatten()
        stride = len(values) // _GRADIENT_SAMPLE | 1  # odd, so that it meets many columns
        gradients[name] = values[::stride].cpu() * stride**0.5  # so that the sample has the shard's norm
    model.zero_grad()
    return _Trial(scores[0], gradients)


def _gradient_errors(model: ShardedModel, plain: _Trial, packed: _Trial) -> dict[str, float]:
    """The relative error of each kind of parameter, over all layers and ranks. A collective.

    One parameter's alone would be noisy, as where rounding sends a token to another expert.
    """
    own = []
    for name, expected in plain.gradients.items():
        kind = re.sub(r"\.\d+\.", ".*.", name.removeprefix("lm."))
        own.append((kind, [(packed.gradients[name] - expected).norm().item(), expected.norm().item()]))
    squares: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for entries in model.dims.all_gather(own):
        for kind, norms in entries:
            squares[kind] += np.square(norms)
    # Some gradients are zero but for rounding, such as that of a bias on the keys.
    floor = sum(size for _, size in squares.values()) * torch.finfo(model.dtype).eps + 1e-30
    return {kind: (error / max(size, floor)) ** 0.5 for kind, (error, size) in squares.items()}


def _sample(vocabulary: int) -> Pack:
    """A prompt with two branches, one shorter than it and one longer."""
    random = np.random.default_rng(0)
    short, long, prompt = (random.integers(vocabulary, size=count, dtype=np.int32) for count in (5, 10, 7))
    nodes = [Node(ROOT, tokens, {LOSS_MASK: np.ones(len(tokens), bool)}) for tokens in (short, long)]
    return [PrefixTree(prompt, [Trajectory(0, nodes, len(short) + len(long), {LOSS_WEIGHTS: 0.0}, {})])]
