"""A version's boxes while they are tensors. They are apart from the format, which is imported before torch may be."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rljob.weights.format import Index

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class StoredShard(NamedTuple):
    """A box of one of the checkpoint's tensors, as a trainer rank holds it: what it makes slices of."""

    name: str
    shape: Index  # of the whole tensor
    offset: Index
    values: Tensor  # the box. It may be a view of the master weights, with any strides
    dtype: torch.dtype  # in which it is published
    is_frozen: bool = False  # True if it never changes, as with a vision tower


def bits_of(tensor: Tensor) -> Tensor:
    """A view of a tensor as signed integers of the same width."""
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def split(values: Tensor, offset: Index, limit: int) -> Iterator[tuple[Tensor, Index]]:
    """Cuts a box into views of at most `limit` elements, each with its offset. Rows stay whole where they fit."""
    if values.numel() <= limit:
        yield values, offset
        return
    dim = next(dim for dim, size in enumerate(values.shape) if size > 1)
    step = max(1, limit // (values.numel() // values.shape[dim]))
    for number, part in enumerate(values.split(step, dim)):
        yield from split(part, (*offset[:dim], offset[dim] + number * step, *offset[dim + 1 :]), limit)
