"""The start-up check that a layout of model parallelism leaves a model's outputs and gradients as they are.

No rank can hold the undivided model, so a miniature of it stands in. That is loaded, divided and run as the model will
be, on the role's own ranks, and each rank compares its part with transformers' own forward and backward pass.
"""

import gc
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from rljob.consumer.build import build_model
from rljob.consumer.grouped_products import check_grouped_products
from rljob.consumer.microbatch import Microbatch
from rljob.consumer.model import ModelOutput, ShardedModel
from rljob.consumer.parallel.dims import ParallelDims, global_offset, local_shard
from rljob.consumer.parallel.pipeline import accumulate_gradients
from rljob.consumer.self_check import gradient_errors
from rljob.core.batching import LOSS_WEIGHTS, PrefixTree, Trajectory
from rljob.core.episode import LOSS_MASK, ROOT, Node
from rljob.core.roles import NamedModel, parallelism_field, trainer_roles
from rljob.errors import UserError, first_line, is_out_of_memory
from rljob.models.miniature import VOCABULARY, write_miniature
from rljob.weights.format import box_at
from rljob_api.job import Spec
from rljob_api.model import Model

# In float32, with room for kernels that multiply in TF32. A wrong cut is off by tens of percent.
_OUTPUT_TOLERANCE = 5e-3  # on the mean difference of log-probabilities
_GRADIENT_TOLERANCE = 0.02  # on the difference's norm, relative to the gradient's

_RANDOM = np.random.default_rng(0)
_PROMPT, *_BRANCHES = (_RANDOM.integers(1, VOCABULARY, size=count, dtype=np.int32) for count in (7, 5, 10))


class _Reference(NamedTuple):
    """What the undivided miniature gives."""

    logprobs: Tensor  # [trained]
    gradients: dict[str, Tensor]  # of their sum


def check_layout(named: NamedModel, spec: Spec, dims: ParallelDims) -> None:
    """Raises UserError unless the role's layout is exact for this model. A collective.

    A rank that meets an error raises at once. The others may be waiting for it, and the driver ends them.
    """
    split = trainer_roles(spec)[named.role].parallelism
    sizes = {"tensor": split.tensor, "pipeline": split.pipeline, "sequence": split.sequence, "expert": split.expert}
    asked = ", ".join(f"{name}: {size}" for name, size in sizes.items() if size > 1)
    if not asked:
        return

    def refusal(reason: str) -> UserError:
        return UserError(
            f"{parallelism_field(named.role)} has {asked}, but that is not exact for {named.model.name!r}: {reason}. "
            "Use another kind of parallelism, or none: the weights are sharded over all ranks anyway."
        )

    @contextmanager
    def refusing(what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if _is_the_machines(error):
                raise
            raise refusal(f"{what} ({first_line(error)})") from error

    unfit = "transformers cannot run the miniature of it on which a layout is checked"
    broken = "a miniature of it fails when it is divided"
    with tempfile.TemporaryDirectory() as folder:
        with refusing(unfit):
            whole = write_miniature(named.model, split, folder).to(dims.device)
        source = {"name": folder, "dtype": "float32", "trustRemoteCode": named.model.trust_remote_code}
        miniature = NamedModel("miniature", Model.model_validate(source), named.role, named.column, learning_rate=0.0)
        with refusing(broken):
            model = build_model(miniature, spec, dims)
            check_grouped_products(model)
    model.compiler = None
    with refusing(unfit):  # only now, as building has kept transformers from kernels that cannot do float32
        reference = _undivided(whole, spec.rollout.temperature)
    with refusing(broken):  # `sequence` divides only packed rows. The model's own check compares those with plain ones
        reason = _difference(model, reference, packed=split.sequence > 1)
    if reason:
        raise refusal(reason)
    del whole, model, reference
    gc.collect()  # hooks make cycles, and no memory plan counts a miniature


def _is_the_machines(error: Exception) -> bool:
    """Whether an error comes from memory, the disk or the network, and so says nothing about the model."""
    return is_out_of_memory(error) or isinstance(error, OSError | dist.DistError) or "gloo" in str(error).lower()


def _undivided(lm: PreTrainedModel, temperature: float) -> _Reference:
    """Runs each branch as a row of its own."""
    logprobs = []
    for branch in _BRANCHES:
        row = torch.tensor([*_PROMPT, *branch], dtype=torch.int64, device=lm.device)
        logits = lm(input_ids=row[None, :-1], use_cache=False).logits[0, -len(branch) :]  # [branch, vocabulary]
        logprobs.append((logits / temperature).log_softmax(-1).gather(1, row[-len(branch) :, None]).squeeze(1))
    torch.cat(logprobs).sum().backward()
    gradients = {
        f"lm.{name}": torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in lm.named_parameters(remove_duplicate=False)
    }
    return _Reference(torch.cat(logprobs).detach(), gradients)


def _difference(model: ShardedModel, reference: _Reference, packed: bool) -> str | None:
    """How the divided miniature differs by more than rounding, or None. Every rank gives the same answer."""
    dims = model.dims
    nodes = [Node(ROOT, branch, {LOSS_MASK: np.ones(len(branch), bool)}) for branch in _BRANCHES]
    episode = Trajectory(0, nodes, len(reference.logprobs), {LOSS_WEIGHTS: 1.0}, {})
    batch = Microbatch([PrefixTree(_PROMPT, [episode])], dims, packed)
    copies = dims.ranks_per_stage // (dims.tensor * dims.sequence)  # that each run the same episode
    gaps = [0.0]

    def loss_of(batch: Microbatch, output: ModelOutput) -> Tensor:
        if dims.is_last_stage:
            gaps.append((output.scores - reference.logprobs).abs().mean().item())
        return output.scores.sum() / copies

    accumulate_gradients(model, [batch], loss_of)
    if reason := next(filter(None, dims.all_gather(batch.segments and batch.segments.unsupported_reason)), None):
        return f"its tokens cannot be divided, because {reason}"
    gap = np.max(dims.all_gather(gaps[-1]))
    if not gap <= _OUTPUT_TOLERANCE:  # or is NaN
        return f"a miniature's log-probabilities differ by {gap:.2g} from the undivided ones"
    parameters = model.trained_parameters()
    expected = {name: _own_part(reference.gradients[name], each) for name, each in parameters.items()}
    found = {name: local_shard(each.grad) for name, each in parameters.items() if each.grad is not None}
    for kind, share in gradient_errors(model, expected, found).items():
        if not share <= _GRADIENT_TOLERANCE:
            return f"a miniature's gradients differ by {share:.0%} from the undivided ones, in {kind}"
    return None


def _own_part(whole: Tensor, parameter: Tensor) -> Tensor:
    """The values at this rank's shard of a parameter, which may have rows of padding."""
    padded = whole.new_zeros(parameter.shape)
    padded[box_at((0,) * whole.ndim, whole.shape)] = whole
    return padded[box_at(global_offset(parameter), local_shard(parameter).shape)]
