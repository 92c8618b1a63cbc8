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
from rljob.models.loading import towers_of
from rljob.models.plans import LAYERS, pipeline_plan, stage_layers, text_decoder
from rljob.processes.heartbeat import beat

LossFunction = Callable[[Microbatch, ModelOutput], Tensor]


class StagePlaceholder(nn.Module):
    """Stands in for a module of another stage, so that the others keep their names."""

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden


class _StageEntry(nn.Module):
    """Stands in for the last layer of the stage before, and gives that layer's output.

    A stage runs the decoder's whole forward pass, with what it has received as `inputs_embeds`. What the decoder then
    does to those, such as Granite's scaling, has been done by the first stage, and its result is dropped here.
    """

    def __init__(self, decoder: PreTrainedModel) -> None:
        super().__init__()
        self._received: list[Tensor] = []
        decoder.register_forward_pre_hook(self._keep, with_kwargs=True)

    def _keep(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._received = [kwargs["inputs_embeds"]]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._received.pop()


def _end_after(layer: nn.Module, decoder: PreTrainedModel) -> None:
    """Makes a layer's output the decoder's. What the decoder does between and after layers is a later stage's work."""
    outputs: list[Tensor] = []
    width = decoder.config.hidden_size

    def keep(layer: nn.Module, args: Any, output: Any) -> None:
        if not isinstance(output, Tensor) or output.shape[2:] != (width,):  # the next stage makes room for just that
            raise TypeError("a layer gives more than one hidden state for each token")
        outputs[:] = [output]

    def put(decoder: nn.Module, args: Any, result: Any) -> None:
        result.last_hidden_state = outputs.pop()

    layer.register_forward_hook(keep)
    decoder.register_forward_hook(put)


def keep_own_stage(lm: PreTrainedModel, dims: ParallelDims) -> None:
    """Drops the modules of other stages. The last stage keeps a tied embedding, as its head."""
    decoder = text_decoder(lm)
    plan = pipeline_plan(decoder.config)
    assert plan  # the preflight refuses other models
    layers = decoder.get_submodule(LAYERS)
    own = stage_layers(dims.stage, dims.stages, len(layers))
    for index in range(len(layers)):
        if index not in own:
            layers[index] = _StageEntry(decoder) if index == own.start - 1 else StagePlaceholder()
    if not dims.is_last_stage:
        _end_after(layers[own[-1]], decoder)
        for name in plan.last:
            decoder.set_submodule(name, StagePlaceholder())
        lm.set_output_embeddings(None)
    if not dims.is_first_stage:
        for tower in towers_of(lm):
            setattr(lm.base_model, tower, None)
        head = lm.get_output_embeddings()
        tied = None if head is None else head.weight
        for name in plan.first:
            if not any(parameter is tied for parameter in decoder.get_submodule(name).parameters()):
                decoder.set_submodule(name, StagePlaceholder())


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
        beat()
        input_gradient = None if inputs is None else inputs.grad
    dims.send_recv(dims.stage - 1, input_gradient)
