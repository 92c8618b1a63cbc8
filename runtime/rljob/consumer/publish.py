"""What a rank publishes of the policy: its own shards, as boxes of the checkpoint's tensors."""

from collections.abc import Iterator

from torch import Tensor
from torch.distributed.tensor import DTensor

from rljob.consumer.export import gathered, stage_tensors
from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.dims import global_offset, local_shard
from rljob.weights.format import StoredShard


def published_shards(policy: ShardedModel) -> Iterator[StoredShard]:
    """This rank's boxes, the same every time. A collective, but only for the tensors that must be gathered."""
    dims = policy.dims
    for number, (name, tensor) in enumerate(stage_tensors(policy).items()):
        dtype = policy.dtype if name in policy.files.parameters else tensor.dtype
        values = local_shard(tensor)
        offset = global_offset(tensor)
        views = None if policy.lora else policy.files.stored_views(name)
        if views is None and not policy.lora:
            whole = gathered(policy, name, tensor)
            if number % dims.ranks_per_stage == dims.rank_in_stage:
                for key, part in policy.files.as_stored(name, whole).items():
                    yield StoredShard(key, tuple(part.shape), (0,) * part.ndim, part, dtype)
        elif not _speaks_for(policy, name, tensor):
            continue
        elif views is None:
            yield StoredShard(name, tuple(tensor.shape), offset, values, dtype)
        else:
            for key, view in views.items():
                if part_of_view := view.part_in(values, offset):
                    yield StoredShard(key, view.shape, *part_of_view, dtype)


def _speaks_for(policy: ShardedModel, name: str, tensor: Tensor) -> bool:
    """Whether this rank, of all that hold the same shard, is the one to publish it."""
    if isinstance(tensor, DTensor):
        return policy.is_primary(f"lm.{name}", tensor)
    return policy.dims.rank_in_stage == 0
