"""The start-up check that a network gives the same numbers on the tuned path as on plain rows."""

import numpy as np
import torch

from rljob.consumer.microbatch import Microbatch, collate
from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.dims import local_shard
from rljob.consumer.parallel.pipeline import forward_only
from rljob.core.batching import LOSS_WEIGHTS, Pack, PrefixTree, Trajectory
from rljob.core.episode import LOSS_MASK, ROOT, Node

# On the mean difference. In bfloat16 a logit of 16 is rounded to an eighth, and wrong attention is off by over 1.
_TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 0.25}


def packing_unsupported_reason(network: ShardedModel) -> str | None:
    """A collective. All ranks get the same answer."""
    _set_value_head(network, network.config.hidden_size**-0.5)  # its zeros would hide any difference
    objection = _objection(network)
    _set_value_head(network, 0)
    network.passes.clear()  # no step's
    return next(filter(None, network.dims.all_gather(objection)), None)


def _set_value_head(network: ShardedModel, weight: float) -> None:
    if head := getattr(network, "value", None):
        local_shard(head.weight).fill_(weight)


def _objection(network: ShardedModel) -> str | None:
    if not network.lm._supports_attention_backend:
        return "its attention cannot be replaced"
    if network.name != "critic" and getattr(network.lm.get_output_embeddings(), "bias", None) is not None:
        return "its head has a bias"
    trees = _sample(network.config.vocab_size)
    plain = torch.cat([output.scores for output in forward_only(network, collate([trees], network.dims, packed=False))])
    batch = Microbatch(trees, network.dims)
    try:
        (tuned,) = forward_only(network, [batch])
    except Exception as error:
        if network.dims.stages > 1:  # the other stages are waiting for this one
            raise
        network.release()
        return f"it fails there ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
    if batch.segments and batch.segments.objection:
        return batch.segments.objection
    gap = (tuned.scores - plain).abs().mean().item()
    return None if gap <= _TOLERANCE[network.dtype] else f"its outputs there differ by {gap:.2g}"


def _sample(vocabulary: int) -> Pack:
    """Episodes shorter and longer than their prompt."""
    random = np.random.default_rng(0)

    def tokens(count: int) -> np.ndarray:
        return random.integers(vocabulary, size=count, dtype=np.int32)

    trajectories = []
    for index, count in enumerate((5, 10)):
        node = Node(ROOT, tokens(count), {LOSS_MASK: np.ones(count, bool)})
        trajectories.append(Trajectory(index, [node], count, {LOSS_WEIGHTS: 0.0}, {}))
    return [PrefixTree(tokens(7), trajectories)]
