"""What a rank publishes of the policy: its own shards, as boxes of the checkpoint's tensors."""

from collections.abc import Iterator

from torch import Tensor
from torch.distributed.tensor import DTensor

from rljob.consumer.export import gathered, stage_tensors
from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.dims import ParallelDims, global_offset, is_expert_parallel, local_shard
from rljob.weights.format import Index
from rljob.weights.tensors import StoredShard


def published_shards(policy: ShardedModel) -> Iterator[StoredShard]:
    """This rank's boxes, the same every time. A collective only for the tensors of `gathered_names`."""
    for name, tensor in stage_tensors(policy).items():
        dtype = policy.dtype if name in policy.files.parameters else tensor.dtype
        for key, shape, offset, values in _stored_boxes(policy, name, tensor):
            if values.numel():
                yield StoredShard(key, shape, offset, values, dtype, is_frozen=name in policy.files.towers)


def gathered_names(policy: ShardedModel) -> list[str]:
    """This stage's sharded tensors that only as a whole convert to the checkpoint's layout."""
    if policy.lora:
        return []
    tensors = {name.removeprefix("lm."): tensor for name, tensor in policy.tensors().items()}
    sharded = [name for name, tensor in tensors.items() if local_shard(tensor).shape != tensor.shape]
    return [name for name in sharded if policy.files.stored_views(name) is None]


def _stored_boxes(policy: ShardedModel, name: str, tensor: Tensor) -> Iterator[tuple[str, Index, Index, Tensor]]:
    """This rank's share of one tensor: for each stored tensor its name and shape, and the box's offset and values."""
    if policy.lora:
        yield name, tuple(tensor.shape), *_own_rows(policy.dims, tensor)
    elif (views := policy.files.stored_views(name)) is None:
        for key, whole in policy.files.as_stored(name, gathered(policy, name, tensor)).items():
            offset, values = _own_rows(policy.dims, whole)
            yield key, tuple(whole.shape), offset, values.clone()  # so that the whole tensor is freed
    else:
        offset, values = _own_rows(policy.dims, tensor)
        for key, view in views.items():
            if box := view.part_in(values, offset):
                yield key, view.shape, *box


def _own_rows(dims: ParallelDims, tensor: Tensor) -> tuple[Index, Tensor]:
    """The offset and values of what this rank publishes of its shard. Ranks with the same shard divide its rows."""
    divided = set()
    if isinstance(tensor, DTensor):
        axes = zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True)
        divided = {axis for axis, placement in axes if not placement.is_replicate()}
    mesh = dims.expert_mesh if is_expert_parallel(tensor) else dims.mesh
    copy = 0
    copies = 1
    for dim, axis in enumerate(mesh.mesh_dim_names or ()):
        if axis != "pipeline" and axis not in divided:
            copy = copy * mesh.size(dim) + mesh.get_local_rank(dim)
            copies *= mesh.size(dim)
    shard = local_shard(tensor)
    if not shard.ndim:
        return (), shard if copy == 0 else shard.new_empty(0)
    first, *others = global_offset(tensor)
    start = len(shard) * copy // copies
    stop = len(shard) * (copy + 1) // copies
    return (first + start, *others), shard[start:stop]
