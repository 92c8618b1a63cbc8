"""The trees of a packed micro-batch, in the forms that its layers read them, and sequence parallelism's all-to-all.

The micro-batch is one row of segments. A segment follows the whole of its ancestors, which stand before it in the row.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single, wait_tensor

from rljob.models.transfer import to_device
from rljob.models.vision import ImageKeys


class _Varlen(NamedTuple):
    """A micro-batch as the variable-length kernel takes it: each segment with a copy of its ancestors' keys."""

    key_places: Tensor  # [copied keys]: where each is in the row
    query_bounds: Tensor  # [segments + 1]
    key_bounds: Tensor  # [segments + 1]
    most_queries: int
    most_keys: int


class Levels(NamedTuple):
    """A micro-batch as a recurrence takes it: all roots, then all their children, and so on."""

    order: Tensor  # [tokens]: where each is in the row
    inverse: Tensor  # [tokens]: where each of the row's is in that order
    # For each level:
    lengths: list[list[int]]  # of its segments
    parents: list[Tensor]  # [its segments]: indices into the level before. Zeros for the roots


@dataclass(eq=False)
class Segments:
    """The shape of one micro-batch. It reaches the layers as the model's keyword argument `segments`."""

    lengths: list[int]
    parents: list[int | None]
    device: torch.device
    ranks: dist.ProcessGroup | None  # under sequence parallelism, those that each hold an equal shard of the row
    unsupported_reason: str | None = None  # set by a layer that asked for something that is not computed here
    images: list[ImageKeys] = field(default_factory=list)  # whose tokens also attend to their own later ones
    _windows: dict[int, list[Tensor]] = field(default_factory=dict, init=False)

    def context(self, index: int) -> list[int]:
        """The segments that this one reads, in order."""
        path = [index]
        while (parent := self.parents[path[-1]]) is not None:
            path.append(parent)
        return path[::-1]

    @cached_property
    def gathered(self) -> _Varlen:
        keys = [self._places_of(self.context(index)) for index in range(len(self.lengths))]
        key_lengths = [len(each) for each in keys]
        bounds = torch.tensor([[0, *self.lengths], [0, *key_lengths]]).cumsum(1, dtype=torch.int32)
        bounds = bounds.to(self.device, non_blocking=True)  # only so small a copy from pageable memory does not wait
        (key_places,) = to_device(self.device, np.concatenate(keys))
        return _Varlen(key_places, bounds[0].clone(), bounds[1].clone(), max(self.lengths), max(key_lengths))

    @cached_property
    def levels(self) -> Levels:
        ordinals = {None: 0} | {index: ordinal for level in self._by_depth for ordinal, index in enumerate(level)}
        parents = [np.array([ordinals[self.parents[index]] for index in level]) for level in self._by_depth]
        places = self._places_of(list(chain(*self._by_depth)))
        order, inverse, *moved = to_device(self.device, places, places.argsort(), *parents)
        return Levels(order, inverse, [[self.lengths[index] for index in level] for level in self._by_depth], moved)

    def windows(self, history: int) -> list[Tensor]:
        """A micro-batch as a causal convolution takes it: each segment after a copy of the `history` tokens before it.

        Returns their places in the row, where the place after its end stands for zeros. Then, in the order of `levels`,
        which of an unpadded convolution's outputs are the tokens' own.
        """
        if history not in self._windows:
            padded: dict[int | None, NDArray] = {None: np.full(history, sum(self.lengths))}
            for index in chain(*self._by_depth):
                before = padded[self.parents[index]]
                padded[index] = np.concatenate([before[len(before) - history :], self._places[index]])
            del padded[None]
            is_own = np.concatenate([np.arange(len(each)) >= history for each in padded.values()])
            places = np.concatenate(list(padded.values()))
            self._windows[history] = to_device(self.device, places, np.flatnonzero(is_own) - history)
        return self._windows[history]

    @cached_property
    def _by_depth(self) -> list[list[int]]:
        depths = [len(self.context(index)) - 1 for index in range(len(self.lengths))]
        levels: list[list[int]] = [[] for _ in range(max(depths) + 1)]
        for index, depth in enumerate(depths):
            levels[depth].append(index)
        return levels

    @cached_property
    def _places(self) -> list[NDArray]:
        return np.split(np.arange(sum(self.lengths)), np.cumsum(self.lengths)[:-1])

    def _places_of(self, segments: list[int]) -> NDArray:
        return np.concatenate([self._places[index] for index in segments])


def repeat_heads(states: Tensor, ranks: int) -> Tensor:
    """Repeats the heads of [tokens, heads, ...] until they divide among the ranks."""
    times = ranks // math.gcd(ranks, states.shape[1])
    return states if times == 1 else states.repeat_interleave(times, dim=1)


def all_to_all(states: Tensor, ranks: dist.ProcessGroup, scatter: int, gather: int) -> Tensor:
    """Scatters one dimension over the ranks and gathers another, with a gradient."""
    sent = torch.stack(states.chunk(ranks.size(), scatter))  # [ranks, tokens, heads, ...]
    received = wait_tensor(all_to_all_single(sent, None, None, ranks))
    return torch.cat(received.unbind(), gather)
