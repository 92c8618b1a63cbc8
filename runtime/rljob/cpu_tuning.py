"""All the tuning that only CPUs need: glibc's malloc, and oneDNN for matrix products.

The driver and the actors set malloc up before they import torch, so torch is imported only where it is used.
"""

import ctypes
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

CHECKSUM_ELEMENTS = 2**20  # that a checksum of weights sums at once, so that they stay in the cache
CHUNK_LOGITS = 2**26  # that the LM head computes at once

_MALLOC_ENV = "GLIBC_TUNABLES"  # which is read only at exec
# Small blocks that wait in the tcache or a fast bin would keep the holes on either side of them from merging.
_TUNABLES = ["arena_max=1", "mmap_max=0", f"trim_threshold={2**40}", "hugetlb=1", "tcache_count=0", "mxfast=0"]
_KEEP_MEMORY = ":".join(f"glibc.malloc.{each}" for each in _TUNABLES)
_KEEPS_MEMORY = os.environ.get(_MALLOC_ENV) == _KEEP_MEMORY
_STEPS_BETWEEN_TRIMS = 8
_steps = itertools.count(1)

_ONEDNN_MIN_MULTIPLICATIONS = 2**25  # oneDNN compiles a kernel for each new shape
_TYPICAL_DECODE_ROWS = 32


def configure_malloc() -> None:
    """Has the processes that start from now on keep the memory that they free, as an accelerator's allocator does.

    By default glibc returns each large tensor's pages, and a third of a training step goes into faulting them in again.
    """
    os.environ.setdefault(_MALLOC_ENV, _KEEP_MEMORY)


@contextmanager
def malloc_inherited() -> Iterator[None]:
    """Passes this process's malloc settings to the children that start inside, an engine's, and to no later ones.

    Users' code runs in hundreds of processes, which must not each keep their peak.
    """
    if _KEEPS_MEMORY:
        os.environ[_MALLOC_ENV] = _KEEP_MEMORY
    yield
    if _KEEPS_MEMORY:
        os.environ.pop(_MALLOC_ENV, None)


def trim_now_and_then() -> None:
    """Trims on every few calls, between steps. An aligned tensor does not fit its like's hole, so holes pile up."""
    if _KEEPS_MEMORY and next(_steps) % _STEPS_BETWEEN_TRIMS == 0:
        trim()


def trim() -> None:
    """Returns freed memory to the system."""
    with suppress(AttributeError):  # only glibc keeps freed memory, and has this
        ctypes.CDLL(None).malloc_trim(0)


def product(left: "Tensor", right: "Tensor") -> "Tensor":
    """`left @ right.T` on any device, with no gradient."""
    is_large = left.numel() * len(right) >= _ONEDNN_MIN_MULTIPLICATIONS
    if left.is_cpu and is_large and _suits_onednn(left, "AVX512"):
        return _onednn_linear(left, right, None)
    return left @ right.T


def speed_up_linear_layers(model: "nn.Module") -> None:
    """Has a float32 model that will run on a CPU compute its linear layers, and their gradients, by `product`.

    On AMD's CPUs torch's default, MKL, keeps to AVX2 and runs at half the speed. With AVX2 alone it is the faster.
    """
    for layer in _linear_layers(model):
        if _suits_onednn(layer.weight, "AVX512"):
            layer.__class__ = _layer_class()


def pack_linear_layers(model: "nn.Module") -> None:
    """Has a model decode with weights in oneDNN's own layout, where MKL would rearrange them in every call.

    The packed weights are copies, so call it again whenever the weights change.
    """
    import torch

    for layer in _linear_layers(model):
        if layer.weight.is_cpu and _suits_onednn(layer.weight, "AVX"):
            layer.__class__ = _layer_class()
            layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_DECODE_ROWS)


def _linear_layers(model: "nn.Module") -> list["nn.Module"]:
    """Not a model's own subclasses of `nn.Linear`, which may compute something else."""
    from torch import nn

    return [module for module in model.modules() if type(module) in (nn.Linear, _layer_class())]


def _suits_onednn(tensor: Any, instructions: str) -> bool:
    import torch

    has_instructions = torch.backends.cpu.get_cpu_capability().startswith(instructions)
    return has_instructions and torch.backends.mkldnn.is_available() and tensor.dtype == torch.float32


def _onednn_linear(inputs: "Tensor", weight: "Tensor", bias: "Tensor | None") -> "Tensor":
    import torch

    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


@cache
def _layer_class() -> type:
    import torch

    class OneDnnProduct(torch.autograd.Function):
        """`product` with a gradient, which oneDNN's operator lacks."""

        @staticmethod
        def forward(ctx: Any, inputs: "Tensor", weight: "Tensor") -> "Tensor":
            ctx.save_for_backward(inputs, weight)
            return product(inputs, weight)

        @staticmethod
        def backward(ctx: Any, gradient: "Tensor") -> tuple["Tensor | None", "Tensor | None"]:
            inputs, weight = ctx.saved_tensors
            d_inputs = product(gradient, weight.T) if ctx.needs_input_grad[0] else None
            d_weight = product(gradient.T, inputs.T) if ctx.needs_input_grad[1] else None
            return d_inputs, d_weight

    class OneDnnLinear(torch.nn.Linear):
        """A linear layer that oneDNN computes. With a packed weight it has no gradient."""

        packed: "Tensor | None" = None

        def forward(self, inputs: "Tensor") -> "Tensor":
            if self.packed is not None:
                return _onednn_linear(inputs, self.packed, self.bias)
            outputs = OneDnnProduct.apply(inputs.flatten(0, -2), self.weight).unflatten(0, inputs.shape[:-1])
            return outputs if self.bias is None else outputs + self.bias

    return OneDnnLinear
