"""The start-up checks that a model's fast paths give the plain ones' outputs and gradients.

Packed micro-batches are compared with plain rows, and then compiled code with uncompiled. Each check is a collective,
gives every rank the same answer, and leaves the model as it was.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rljob.consumer.microbatch import Microbatch
from rljob.consumer.model import ModelOutput, ShardedModel
from rljob.consumer.parallel.agreement import is_met_by_all
from rljob.consumer.parallel.dims import local_shard
from rljob.consumer.parallel.fsdp import deferred_sync, discard_passes
from rljob.consumer.parallel.pipeline import accumulate_gradients, forward_only
from rljob.core.batching import LOSS_WEIGHTS, Pack, PrefixTree, Trajectory
from rljob.core.episode import LOSS_MASK, ROOT, Node
from rljob.errors import first_line
from rljob.models.loading import layers_of
from rljob.models.lora import adapter_off

# On the mean difference. In bfloat16 a logit of 16 is rounded to an eighth, and wrong attention is off by over 1.
_OUTPUT_TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 0.25}
# On the difference's norm, relative to the gradient's. bfloat16's rounding makes about 0.05, and a lost gradient 1.
_GRADIENT_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.5}
_GRADIENT_SAMPLE = 2**18  # of a shard's values. A copy of all of them might not fit
_COMPILED_SAMPLE = 4096  # tokens on each rank. Inductor shapes its kernels for the sizes that it sees first
_EPISODE_TOKENS = 20  # that an episode of the sample takes


class _Trial(NamedTuple):
    """What one way of running the sample gave on this rank."""

    outputs: list[Tensor]
    gradients: dict[str, Tensor]  # a sample of each shard, on the host


def packing_unsupported_reason(model: ShardedModel) -> str | None:
    """Why the model must train on plain rows, or None."""
    if model.unpackable_reason:
        return model.unpackable_reason
    trees = _sample(model.config.vocab_size, episodes=1)
    if model.image_reader:
        trees = model.image_reader.with_sample(trees)
    batch = Microbatch(trees, model.dims)
    assert batch.segments
    with _on_trial(model):
        plain = _run(model, Microbatch(trees, model.dims, packed=False))
        try:
            packed = _run(model, batch)
        except Exception as error:
            return f"it fails there ({_recovered(model, error)})"
    return _first_reason(model, batch.segments.unsupported_reason) or _difference(model, plain, packed, "there")


def deferring_unsupported_reason(model: ShardedModel, packed: bool) -> str | None:
    """Why FSDP must gather and reduce for every micro-batch, or None. One layer is tried, as all might not fit."""
    batches = [Microbatch([tree], model.dims, packed) for tree in _sample(model.config.vocab_size, episodes=3)]
    layer = layers_of(model.lm)[-1]
    with _on_trial(model):
        plain = _run(model, *batches)
        try:
            with deferred_sync(model, keeps_weights=True, keeps_gradients=True, only=layer):
                deferred = _run(model, *batches)
        except Exception as error:
            return f"it fails otherwise ({_recovered(model, error)})"
    own = set(layer.parameters())  # among the other layers' gradients, its errors would be too small to show
    expected = {name: plain.gradients[name] for name, each in model.trained_parameters().items() if each in own}
    return _difference(model, plain._replace(gradients=expected), deferred, "otherwise")


def check_compiled(model: ShardedModel, packed: bool, budget: int) -> list[str]:
    """Compiles every kind of pass, on up to `budget` tokens, or leaves the model uncompiled and returns a notice."""
    if not model.compiler:
        return []
    reason = _compiling_unsupported_reason(model, budget) if packed else "plain rows are never compiled"
    if not reason:
        return []
    model.compiler = None
    return [f"The {model.name} runs without torch.compile, which is slower, because {reason}."]


def _compiling_unsupported_reason(model: ShardedModel, budget: int) -> str | None:
    compiler = model.compiler
    assert compiler
    episodes = min(budget, _COMPILED_SAMPLE) * model.dims.sequence // _EPISODE_TOKENS
    batch = Microbatch(_sample(model.config.vocab_size, max(2, episodes)), model.dims)
    with _on_trial(model):
        try:
            plain = _run_every_pass(model, batch)
            model.compiler = compiler
            compiled = _run_every_pass(model, batch)
        except Exception as error:
            error.add_note("The start-up check of torch.compile failed. To go without, set training.compile to false.")
            return f"the check of it fails ({_recovered(model, error)})"
    compiler.is_checked = True
    if failure := _first_reason(model, compiler.failure):
        return f"the compiler fails ({failure})"
    return _difference(model, plain, compiled, "with it")


@contextmanager
def _on_trial(model: ShardedModel) -> Iterator[None]:
    """Has the model run uncompiled and in the least memory, with noise for the zeros that would hide a difference."""
    parameters = model.trained_parameters().items()
    blanks = [local_shard(each) for name, each in parameters if name == "value.weight" or ".lora_B." in name]
    blanks = [shard for shard in blanks if not shard.any()]
    for shard in blanks:  # from one seed, since other ranks may hold copies
        shard.copy_(torch.randn(shard.shape, generator=torch.Generator().manual_seed(0)) * 0.02)
    compiler = model.compiler
    recomputed = model.recomputed_layers
    model.compiler = None
    model.set_recomputed_layers(len(model.layer_forwards))
    try:
        yield
    finally:
        model.compiler = compiler
        model.set_recomputed_layers(recomputed)
        for shard in blanks:
            shard.zero_()
        model.zero_grad()
        model.passes.clear()


def _recovered(model: ShardedModel, error: Exception) -> str:
    """Recovers from an error in a fast path, if the same code has raised it on every rank. Returns its text."""
    if model.dims.stages > 1 or not is_met_by_all(error):  # the others are waiting for this one
        raise error
    discard_passes(model)
    return first_line(error)


def _first_reason(model: ShardedModel, own: str | None) -> str | None:
    return next(filter(None, model.dims.all_gather(own)), None)


def _difference(model: ShardedModel, plain: _Trial, fast: _Trial, where: str) -> str | None:
    """How two trials differ by more than rounding, or None."""
    gaps = [(found - expected).abs().mean().item() for found, expected in zip(fast.outputs, plain.outputs, strict=True)]
    gap = np.max(model.dims.all_gather(gaps))
    if not gap <= _OUTPUT_TOLERANCE[model.dtype]:  # or is NaN
        return f"its outputs {where} differ by {gap:.2g}"
    for kind, share in gradient_errors(model, plain.gradients, fast.gradients).items():
        if not share <= _GRADIENT_TOLERANCE[model.dtype]:
            return f"its gradients {where} differ by {share:.0%}, in {kind}"
    return None


def _run_every_pass(model: ShardedModel, batch: Microbatch) -> _Trial:
    """Passes with no gradient, and with no adapter, have graphs of their own."""
    trial = _run(model, batch)
    if model.is_trained:
        trial.outputs.extend(_compared(*forward_only(model, [batch])))
    if model.lora:
        with adapter_off(model.lm):
            trial.outputs.extend(_compared(*forward_only(model, [batch])))
    return trial


def _run(model: ShardedModel, *batches: Microbatch) -> _Trial:
    if not model.is_trained:
        return _Trial([each for output in forward_only(model, batches) for each in _compared(output)], {})
    outputs = []

    def loss_of(batch: Microbatch, output: ModelOutput) -> Tensor:
        outputs.extend(_compared(output))
        return output.scores.sum() + output.entropy.sum()

    accumulate_gradients(model, batches, loss_of)
    gradients = {}
    for name, parameter in model.trained_parameters().items():
        assert parameter.grad is not None
        values = local_shard(parameter.grad).flatten()
        stride = len(values) // _GRADIENT_SAMPLE | 1  # odd, so that it meets many columns
        gradients[name] = values[::stride].cpu() * stride**0.5  # so that the sample has the shard's norm
    model.zero_grad()
    return _Trial(outputs, gradients)


def _compared(output: ModelOutput) -> list[Tensor]:
    return [output.scores.detach(), output.entropy.detach(), output.load_balancing_loss.detach()]


def gradient_errors(model: ShardedModel, plain: dict[str, Tensor], fast: dict[str, Tensor]) -> dict[str, float]:
    """The relative error of each kind of parameter, over all layers and ranks. A collective.

    One parameter's alone would be noisy, as where rounding sends a token to another expert.
    """
    own = []
    for name, expected in plain.items():
        kind = re.sub(r"\.\d+\.", ".*.", name.removeprefix("lm."))
        own.append((kind, [(fast[name] - expected).norm().item(), expected.norm().item()]))
    squares: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for entries in model.dims.all_gather(own):
        for kind, norms in entries:
            squares[kind] += np.square(norms)
    # Some gradients are zero but for rounding, such as that of a bias on the keys.
    floor = sum(size for _, size in squares.values()) * torch.finfo(model.dtype).eps + 1e-30
    return {kind: (error / max(size, floor)) ** 0.5 for kind, (error, size) in squares.items()}


def _sample(vocabulary: int, episodes: int) -> Pack:
    """For each episode, a prompt with two branches, one shorter than it and one longer."""
    random = np.random.default_rng(0)
    trees = []
    for index in range(episodes):
        short, long, prompt = (random.integers(vocabulary, size=count, dtype=np.int32) for count in (5, 10, 7))
        nodes = [Node(ROOT, tokens, {LOSS_MASK: np.ones(len(tokens), bool)}) for tokens in (short, long)]
        trained = len(short) + len(long)
        trajectory = Trajectory(index, nodes, trained, {LOSS_WEIGHTS: 1 / (trained * episodes)}, {})
        trees.append(PrefixTree(prompt, [trajectory]))
    return trees
