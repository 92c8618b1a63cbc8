"""A checksum of a tensor's bits that any device computes exactly, and that adds up over the tensor's shards.

It is the sum, modulo 2**64, of `bits[i, j, ...] * first[i] * second[j] * ...`, where each dimension has a fixed table
of odd random multipliers. So neither the order of summation nor the division into boxes matters. One wrong element
always changes it. Several, or values in the wrong places, go unnoticed only by chance: in a matrix of 16-bit values,
less than once in 2**40 times.
"""

from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rljob.cpu_tuning import CHECKSUM_ELEMENTS
from rljob.weights.format import Index
from rljob.weights.tensors import bits_of, split

_SCRATCH_ELEMENTS = 2**22  # of eight bytes


def checksum(values: Tensor, offset: Index | None = None) -> Tensor:
    """The checksum, int64 [], of a box that begins at `offset` in its whole tensor. It does not wait for the device.

    `values` has the dimensions of the checkpoint's tensor, in their order, and may have any strides.
    """
    limit = CHECKSUM_ELEMENTS if values.is_cpu else _SCRATCH_ELEMENTS
    scratch = values.new_empty(min(values.numel(), limit), dtype=torch.int64)
    total = scratch.new_zeros(())
    for bits, starts in split(bits_of(values), offset or (0,) * values.ndim, limit):
        terms = scratch[: bits.numel()].view(bits.shape).copy_(bits)
        for dim in reversed(range(bits.ndim)):
            stop = starts[dim] + bits.shape[dim]
            terms = terms.mul_(_multipliers(dim, stop.bit_length(), values.device)[starts[dim] : stop]).sum(-1)
        total += terms
    return total


def add_checksums(checksums: Iterable[int]) -> int:
    """The checksum of several boxes together. It wraps around as an int64 does."""
    return (sum(checksums) + 2**63) % 2**64 - 2**63


@cache
def _multipliers(dim: int, power: int, device: torch.device) -> Tensor:
    """The start of a dimension's table, int64 [2**power]. NumPy keeps a bit generator's stream the same for good."""
    return torch.from_numpy(np.random.PCG64(dim).random_raw(2**power).view(np.int64) | 1).to(device)
