"""Runs micro-batches through a network, over its pipeline stages if it has several.

torch's own schedules need micro-batches of one shape. These have none of the padding that this would take, and every
stage knows their shapes from its share.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from rljob.consumer.microbatch import Microbatch
from rljob.consumer.model import ModelOutput, ShardedModel

LossFunction = Callable[[Microbatch, ModelOutput], Tensor]


@torch.no_grad()
def forward_only(network: ShardedModel, batches: list[Microbatch]) -> list[ModelOutput]:
    dims, outputs = network.dims, []
    for batch in batches:
        received = None if dims.is_first_stage else dims.send_recv(dims.stage - 1, receive=network.hidden_like(batch))
        output = network(batch, received)
        if not dims.is_last_stage:
            dims.send_recv(dims.stage + 1, send=output.hidden)
        outputs.append(output._replace(hidden=None))
    if batches:  # FSDP has no state before its first pass
        network.release()
    return outputs


def accumulate_gradients(network: ShardedModel, batches: list[Microbatch], loss_of: LossFunction) -> None:
    """One forward, one backward: a stage holds the activations of at most as many micro-batches as stages remain."""
    dims = network.dims
    ahead = dims.stages - dims.stage - 1
    waiting: deque[tuple[Microbatch, Tensor | None, Tensor | None, Tensor]] = deque()
    to_previous: Tensor | None = None

    for turn in range(len(batches) + ahead):
        batch = batches[turn] if turn < len(batches) else None
        received = to_next = from_next = None
        if not dims.is_first_stage:
            received = dims.send_recv(dims.stage - 1, to_previous, network.hidden_like(batch) if batch else None)
        if batch:
            output = network(batch, None if received is None else received.requires_grad_())
            to_next = output.hidden
            # FSDP averages over data-parallel ranks, whose losses are parts of one sum.
            waiting.append((batch, received, to_next, loss_of(batch, output) * (dims.shards // dims.sequence)))
        due = waiting.popleft() if turn >= ahead else None
        if not dims.is_last_stage:
            from_next = dims.send_recv(dims.stage + 1, to_next, network.hidden_like(due[0]) if due else None)
        if due:
            _, inputs, hidden, loss = due
            # A stage before the last has a loss of its own only in its routers.
            (loss if hidden is None or from_next is None else loss + (hidden * from_next).sum()).backward()
            to_previous = None if inputs is None else inputs.grad
    if not dims.is_first_stage:
        dims.send_recv(dims.stage - 1, to_previous)
    network.reconcile_gradients()
