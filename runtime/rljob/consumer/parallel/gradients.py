"""The one rule by which the ranks' gradients become the gradient of an update."""

import torch
import torch.distributed as dist

from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.dims import is_expert_parallel, is_tensor_parallel, local_shard


@torch.no_grad()
def reduce_gradients(model: ShardedModel) -> None:
    """Gives every copy of each parameter the gradient of the update's loss. A collective, after its backward passes.

    The update's loss is the sum of its micro-batches' losses, whose token weights were counted over the whole update.
    Each of the sequence x tensor ranks that share a micro-batch computes that micro-batch's whole loss. Nothing scales
    a loss, and each collective's backward is its exact transpose. Therefore:

        gradient = (the sum over all of a parameter's copies, on all ranks) / (sequence x tensor)

    There are copies on FSDP's ranks, in each replica, on the tensor-parallel ranks unless they divide the parameter,
    and on two pipeline stages if it is a tied embedding. Under expert parallelism, an expert's rank has computed the
    gradient of all the tokens that were sent to it, so its copies are only on its own FSDP ranks, and in each replica.
    """
    dims = model.dims
    for name, parameter in model.trained_parameters().items():
        if parameter.grad is None:  # nothing was learned, but the optimiser's momentum goes on
            parameter.grad = torch.zeros_like(parameter)
        gradient = local_shard(parameter.grad)
        if not gradient.numel():
            continue
        if dims.replica_group:
            dist.all_reduce(gradient, group=dims.replica_group)
        if dims.tensor_group and not is_tensor_parallel(parameter):
            dist.all_reduce(gradient, group=dims.tensor_group)
        if name == model.embedding_name and model.tied_stage is not None:
            other = torch.empty_like(gradient)
            dims.send_recv(model.tied_stage, gradient, other)
            gradient += other
        shards = dims.expert_shards if is_expert_parallel(parameter) else dims.shards
        scale = shards / (dims.sequence * dims.tensor)  # FSDP has taken the mean over its ranks, and not the sum
        if scale != 1:
            gradient *= scale
