"""Runs micro-batches through a network, over its pipeline stages if it has several.

torch's own schedules need micro-batches of one shape. These have none of the padding that this would take, and every
stage knows their shapes from its share.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from rljob.consumer.microbatch import Microbatch
from rljob.consumer.model import Network, Output

LossFunction = Callable[[Microbatch, Output], Tensor]


@torch.no_grad()
def measure(network: Network, batches: list[Microbatch]) -> list[Output]:
    layout, outputs = network.layout, []
    for batch in batches:
        received = None if layout.is_first else layout.exchange(layout.stage - 1, receive=network.hidden_like(batch))
        output = network(batch, received)
        if not layout.is_last:
            layout.exchange(layout.stage + 1, send=output.hidden)
        outputs.append(output._replace(hidden=None))
    if batches:  # FSDP has no state before its first pass
        network.release()
    return outputs


def accumulate_gradients(network: Network, batches: list[Microbatch], loss_of: LossFunction) -> None:
    """One forward, one backward: a stage holds the activations of at most as many micro-batches as stages remain."""
    layout = network.layout
    ahead = layout.stages - layout.stage - 1
    waiting: deque[tuple[Microbatch, Tensor | None, Tensor | None, Tensor]] = deque()
    to_previous: Tensor | None = None

    for turn in range(len(batches) + ahead):
        batch = batches[turn] if turn < len(batches) else None
        received = to_next = from_next = None
        if not layout.is_first:
            received = layout.exchange(layout.stage - 1, to_previous, network.hidden_like(batch) if batch else None)
        if batch:
            output = network(batch, None if received is None else received.requires_grad_())
            to_next = output.hidden
            # FSDP averages over data-parallel ranks, whose losses are parts of one sum.
            waiting.append((batch, received, to_next, loss_of(batch, output) * (layout.shards // layout.sequence)))
        due = waiting.popleft() if turn >= ahead else None
        if not layout.is_last:
            from_next = layout.exchange(layout.stage + 1, to_next, network.hidden_like(due[0]) if due else None)
        if due:
            _, inputs, hidden, loss = due
            # A stage before the last has a loss of its own only in its routers.
            (loss if hidden is None or from_next is None else loss + (hidden * from_next).sum()).backward()
            to_previous = None if inputs is None else inputs.grad
    if not layout.is_first:
        layout.exchange(layout.stage - 1, to_previous)
    network.reconcile_gradients()
