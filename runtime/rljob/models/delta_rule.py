"""The gated delta rule's two implementations, torch's and flash-linear-attention's, and the choice between them."""

import inspect
import sys
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rljob.errors import first_line

_CHUNK = 64  # tokens that the rule takes in one step
_PIECE = 16 * _CHUNK  # tokens in one call of transformers' function, whose backward pass is quadratic in its chunks
_TOLERANCE = 0.05  # on a difference's norm, relative to the tensor's


class DeltaInputs(NamedTuple):
    """What a delta net's recurrence reads. A query and key head may serve several value heads."""

    query: Tensor  # [tokens, key heads, key width]
    key: Tensor  # [tokens, key heads, key width]
    value: Tensor  # [tokens, heads, width]
    log_decay: Tensor  # [tokens, heads], float32
    beta: Tensor  # [tokens, heads]: how much of a value is written

    def with_repeated_keys(self) -> "DeltaInputs":
        """With a query and a key for each value head."""
        times = self.value.shape[1] // self.key.shape[1]
        return self._replace(query=self.query.repeat_interleave(times, 1), key=self.key.repeat_interleave(times, 1))

    def blank_states(self, count: int) -> Tensor:
        """The state before a first token, float32 [count, heads, key width, width]."""
        _, heads, width = self.value.shape
        return self.value.new_zeros(count, heads, self.key.shape[2], width, dtype=torch.float32)


DeltaRule = Callable[[DeltaInputs, list[int], Tensor], tuple[Tensor, Tensor]]
"""Takes sequences end to end, their lengths and their first states. Returns [tokens, heads, width], and last states."""


def torch_delta_rule(inputs: DeltaInputs, lengths: list[int], states: Tensor) -> tuple[Tensor, Tensor]:
    """transformers' reference, a sequence at a time."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    rule = inspect.unwrap(torch_chunk_gated_delta_rule)
    outputs = []
    last_states = []
    sequences = (each[None].split(lengths, dim=1) for each in inputs.with_repeated_keys())
    for state, *sequence in zip(states.split(1), *sequences, strict=True):
        for piece in zip(*(each.split(_PIECE, dim=1) for each in sequence), strict=True):
            chunk = min(_CHUNK, piece[0].shape[1])
            output, state = rule(*piece, chunk, state, output_final_state=True, use_qk_l2norm_in_kernel=True)
            outputs.append(output.squeeze(0))
        last_states.append(state)
    return torch.cat(outputs), torch.cat(last_states)


def fla_delta_rule(inputs: DeltaInputs, lengths: list[int], states: Tensor) -> tuple[Tensor, Tensor]:
    """flash-linear-attention's Triton kernels, on all sequences at once."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    bounds = torch.tensor([0, *accumulate(lengths)])
    output, last_states = chunk_gated_delta_rule(
        *(each[None] for each in inputs),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=bounds.to(states.device, non_blocking=True),
        cu_seqlens_cpu=bounds,
    )
    return output.squeeze(0), last_states


def delta_step(inputs: DeltaInputs, states: Tensor) -> Tensor:
    """One more token of each of `len(states)` sequences. It updates the states in place, and has no gradient."""
    query, key, value, log_decay, beta = (each.float() for each in inputs.with_repeated_keys())
    query, key = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (query, key))
    states *= log_decay.exp()[:, :, None, None]
    error = value - (key[:, :, None] @ states).squeeze(2)
    states.addcmul_(key[:, :, :, None], (error * beta[:, :, None])[:, :, None])
    return ((query[:, :, None] @ states).squeeze(2) * query.shape[-1] ** -0.5).to(inputs.value.dtype)


class DeltaShape(NamedTuple):
    """The sizes of a delta net's heads."""

    key_heads: int
    key_width: int
    heads: int
    width: int


def fla_unsupported_reason(shape: DeltaShape, dtype: torch.dtype, device: torch.device, backward: bool) -> str | None:
    """Why flash-linear-attention's kernels cannot stand in for torch on this GPU, or None."""
    if dtype != torch.bfloat16:
        return "they need bfloat16"
    try:
        found = _trial(fla_delta_rule, shape, dtype, device, backward)
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed (rljob's extra `fla` has it)"
    except Exception as error:
        return f"they fail here ({first_line(error)})"
    pairs = zip(found, _trial(torch_delta_rule, shape, dtype, device, backward), strict=True)
    gap = torch.stack([(each - expected).norm() / expected.norm() for each, expected in pairs]).max().item()
    return None if gap <= _TOLERANCE else f"their outputs or gradients differ by {gap:.0%}"


def _trial(
    rule: DeltaRule, shape: DeltaShape, dtype: torch.dtype, device: torch.device, backward: bool
) -> list[Tensor]:
    """A rule's outputs, last states and gradients, on random sequences of one token and of several chunks."""
    generator = torch.Generator().manual_seed(0)
    lengths = [150, 1, 64, 9]

    def noise(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator).to(device)

    tokens = sum(lengths)
    query, key = (noise(tokens, shape.key_heads, shape.key_width).to(dtype) for _ in range(2))
    value = noise(tokens, shape.heads, shape.width).to(dtype)
    log_decay = -0.02 * noise(tokens, shape.heads).abs()  # slow, so that a first state still shows at the end
    inputs = DeltaInputs(query, key, value, log_decay, noise(tokens, shape.heads).sigmoid().to(dtype))
    states = noise(len(lengths), shape.heads, shape.key_width, shape.width)
    leaves = [each.requires_grad_(backward) for each in (*inputs, states)]
    results = list(rule(inputs, lengths, states))
    if backward:
        results += torch.autograd.grad(results, leaves, [noise(*each.shape).to(each.dtype) for each in results])
    return [each.detach().float() for each in results]


def use_torch_functions(model: nn.Module) -> None:
    """Has transformers' own code for this model compute in torch, throughout this process.

    It otherwise calls the kernels of fla, mamba-ssm and causal-conv1d whenever they import, even on a CPU.
    """
    for source in {type(module).__module__ for module in model.modules()}:
        names = vars(sys.modules[source])
        for name, function in list(names.items()):
            if inspect.isfunction(function) and "is_new_implementation" in function.__code__.co_freevars:
                names[name] = inspect.unwrap(function)
