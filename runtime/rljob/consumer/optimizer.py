"""AdamW on this rank's shards of a model's parameters, and the learning rate's schedule."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, wait

import torch
from torch.optim.adamw import adamw

from rljob.consumer.checkpoint import Shard
from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.dims import global_offset, leading_box, local_shard
from rljob.models.offload import host_buffers, wait_for
from rljob_api.training import Schedule, Training

LENDING_SECONDS = 600  # that an update waits for a checkpoint of offloaded moments, before it goes on with a copy


def schedule_factor(schedule: Schedule, step: int, total_steps: int) -> float:
    """The share of the peak learning rate at a step, which counts from 1. No step has a rate of zero."""
    # Rounded first, since 0.07 * 100 is a little over 7.
    warmup = schedule.warmup_steps or math.ceil(round((schedule.warmup_ratio or 0) * total_steps, 6))
    if step <= warmup:
        return step / warmup
    progress = min(1.0, (step - 1 - warmup) / max(1, total_steps - warmup))
    decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule.type]
    floor = schedule.min_ratio or 0.0
    return floor + (1 - floor) * decay


class Optimizer:
    """AdamW with gradient clipping. It works on plain local tensors, so that one fused kernel serves every mesh."""

    def __init__(self, model: ShardedModel, training: Training) -> None:
        self.model = model
        self.settings = training.optimizer
        self.offload = training.offload  # the moments live on the host
        self.updates = 0
        self.savings: list[Future[None]] = []  # since the last update. They read offloaded moments where they are
        shards = {name: local_shard(parameter) for name, parameter in model.trained_parameters().items()}
        both = [*shards.values()] * 2
        blank = host_buffers(both, model.dims.device) if self.offload else map(torch.empty_like, both)
        zeros = [each.zero_() for each in blank]
        self.moments = {name: zeros[index :: len(shards)] for index, name in enumerate(shards)}

    def gradient_norm(self) -> float:
        """The norm of the whole model's gradient. A collective. It is not finite if any rank's gradient is not."""
        norms = [
            torch.linalg.vector_norm(torch.linalg.vector_norm(local_shard(parameter.grad), dim=-1))
            for name, parameter in self.model.trained_parameters().items()
            if parameter.grad is not None and self.model.is_primary(name, parameter)
        ]
        (squares,) = self.model.dims.all_reduce(torch.stack(norms).double().square().sum() if norms else 0)
        return math.sqrt(squares)

    def update(self, learning_rate: float, gradient_norm: float) -> None:
        device = self.model.dims.device
        if self.offload and wait(self.savings, LENDING_SECONDS).not_done:
            for pair in self.moments.values():
                pair[:] = map(torch.Tensor.copy_, host_buffers(pair, device), pair)
        self.savings.clear()
        limit = self.settings.max_grad_norm
        divisor = torch.full((), gradient_norm / limit, device=device) if limit and gradient_norm > limit else None
        parameters = {name: each for name, each in self.model.trained_parameters().items() if local_shard(each).numel()}
        # Offloaded moments come to the device one parameter at a time.
        batches = [[name] for name in parameters] if self.offload else [list(parameters)]
        for names in batches:
            first, second = ([self.moments[name][i].to(device, non_blocking=True) for name in names] for i in range(2))
            adamw(
                [local_shard(parameters[name]) for name in names],
                [local_shard(parameters[name].grad) for name in names],  # type: ignore[arg-type]
                first,
                second,
                [],
                list(torch.full((len(names),), float(self.updates), device=device)),
                fused=True,
                grad_scale=divisor,
                amsgrad=False,
                beta1=self.settings.betas[0],
                beta2=self.settings.betas[1],
                lr=learning_rate,
                weight_decay=self.settings.weight_decay,
                eps=1e-8,
                maximize=False,
            )
            if self.offload:
                for on_host, on_device in zip(self.moments[names[0]], first + second, strict=True):
                    on_host.copy_(on_device, non_blocking=True)
        if self.offload:
            wait_for(device)
        self.updates += 1

    def shards(self, primary_only: bool) -> Iterator[Shard]:
        """This rank's shards of the weights and moments, as a checkpoint names them, sharing their memory."""
        for name, tensor in self.model.tensors().items():
            weights = local_shard(tensor)
            if not weights.numel() or (primary_only and not self.model.is_primary(name, tensor)):
                continue
            moments = [leading_box(each, weights.shape) for each in self.moments.get(name, [])]  # without any padding
            states = zip(("", "/exp_avg", "/exp_avg_sq"), [weights, *moments], strict=False)
            for suffix, values in states:
                key = f"{self.model.name}/{name}{suffix}"
                is_lent = self.offload and bool(suffix)
                yield Shard(key, tuple(tensor.shape), global_offset(tensor), values, is_lent)
