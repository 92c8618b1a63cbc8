"""Pipeline parallelism: the stages, and the schedules that run micro-batches through them, or through the only one.

torch's own schedules need micro-batches of one shape. These need no padding, since every stage has the micro-batches.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rljob.consumer.microbatch import Microbatch
from rljob.consumer.model import ModelOutput, ShardedModel
from rljob.consumer.parallel.dims import ParallelDims
from rljob.consumer.parallel.fsdp import last_backward
from rljob.consumer.parallel.gradients import reduce_gradients
from rljob.models.families import family_of
from rljob.models.loading import decoder_of

LossFunction = Callable[[Microbatch, ModelOutput], Tensor]


class StagePlaceholder(nn.Module):
    """Stands in for a module of another stage, so that the others keep their names."""

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden


def keep_own_stage(lm: PreTrainedModel, dims: ParallelDims) -> None:
    """Drops the modules of other stages. The last stage keeps a tied embedding, as its head."""
    decoder = decoder_of(lm)
    parts = family_of(decoder.config).parts
    assert parts  # the preflight refuses other families
    layers = decoder.get_submodule(parts.layers)
    for index in range(len(layers)):
        if index * dims.stages // len(layers) != dims.stage:
            layers[index] = StagePlaceholder()
    if not dims.is_last_stage:
        decoder.set_submodule(parts.final_norm, StagePlaceholder())
        lm.set_output_embeddings(None)
    head = lm.get_output_embeddings()
    is_head = head is not None and head.weight is lm.get_input_embeddings().weight
    if not dims.is_first_stage and not is_head:
        decoder.set_submodule(parts.embedding, StagePlaceholder())


@torch.no_grad()
def forward_only(model: ShardedModel, batches: Sequence[Microbatch]) -> list[ModelOutput]:
    """Each micro-batch's output, with no gradient. A collective."""
    dims = model.dims
    outputs = []
    for batch in batches:
        received = None if dims.is_first_stage else model.hidden_like(batch)
        dims.send_recv(dims.stage - 1, receive=received)
        output = model.run(batch, received)
        dims.send_recv(dims.stage + 1, send=output.hidden)
        outputs.append(output._replace(hidden=None))
    if batches:  # FSDP has no state before its first pass
        model.end_passes()
    return outputs


def accumulate_gradients(model: ShardedModel, batches: Sequence[Microbatch], loss_of: LossFunction) -> None:
    """Computes the gradient of the micro-batches' summed losses. A collective."""
    forward_backward(model, batches, loss_of)
    reduce_gradients(model)


def forward_backward(model: ShardedModel, batches: Sequence[Microbatch], loss_of: LossFunction) -> None:
    """Runs the micro-batches on the 1F1B schedule, which leaves the gradients for `reduce_gradients`. A collective.

    A stage warms up with one forward pass for each later stage. It then alternates one forward and one backward pass,
    so it never holds more activations than that.
    """
    dims = model.dims
    warmup = dims.stages - dims.stage - 1
    in_flight: deque[tuple[Tensor | None, Tensor | None, Tensor]] = deque()  # a pass's input, output and loss
    input_gradient = None
    for tick in range(len(batches) + warmup):
        hidden = None
        if tick < len(batches):
            batch = batches[tick]
            received = None if dims.is_first_stage else model.hidden_like(batch).requires_grad_()
            dims.send_recv(dims.stage - 1, input_gradient, received)
            output = model.run(batch, received)
            hidden = output.hidden
            in_flight.append((received, hidden, loss_of(batch, output)))
        else:
            dims.send_recv(dims.stage - 1, input_gradient)
        if tick < warmup:
            dims.send_recv(dims.stage + 1, hidden)
            continue
        inputs, outputs, loss = in_flight.popleft()
        if outputs is not None:  # a stage before the last, which has a loss of its own only in its routers
            output_gradient = outputs.new_empty(outputs.shape)
            dims.send_recv(dims.stage + 1, hidden, output_gradient)
            loss = loss + (outputs * output_gradient).sum()
        with last_backward(model) if tick == len(batches) + warmup - 1 else nullcontext():
            loss.backward()
        input_gradient = None if inputs is None else inputs.grad
    dims.send_recv(dims.stage - 1, input_gradient)
