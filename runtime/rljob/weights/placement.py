"""Writes slices into an engine's tensors, on the device that holds them, and takes their checksums there."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rljob.models.conversion import to_checkpoint
from rljob.weights.checksum import checksum
from rljob.weights.format import MAX_GAP, Index, TensorSlice, box_at


class Placement(NamedTuple):
    """A box of a checkpoint's tensor, where an engine holds it: a part of a fused layer, say, or a rank's columns."""

    offset: Index  # in the checkpoint's tensor
    values: Tensor  # a view of the engine's memory, with that tensor's dimensions and any strides

    def write(self, each: TensorSlice) -> None:
        """Takes what a slice has for this box."""
        if each.gaps is None:
            self.copy(each.offset, _values_of(each).view(each.extent))
        elif overlap := self._overlap(each.offset, each.extent):
            _patch(*overlap, each)

    def copy(self, offset: Index, source: Tensor) -> None:
        """Takes what another box, which begins at `offset`, has for this one."""
        if overlap := self._overlap(offset, source.shape):
            target, start = overlap
            target.copy_(source[box_at(start, target.shape)])

    def _overlap(self, offset: Index, extent: Sequence[int]) -> tuple[Tensor, Index] | None:
        """The view of what this box shares with another, and where that begins in the other."""
        starts = np.maximum(self.offset, offset)
        sizes = np.minimum(np.add(self.offset, self.values.shape), np.add(offset, extent)) - starts
        if (sizes <= 0).any():
            return None
        view = self.values[box_at((starts - self.offset).tolist(), sizes.tolist())]
        return view, tuple((starts - offset).tolist())


def _patch(target: Tensor, start: Index, delta: TensorSlice) -> None:
    """Applies a delta to the part of its box that begins at `start`. Only its values and gaps go to the device."""
    assert delta.gaps is not None
    values = _values_of(delta).to(target)  # [changes]
    gaps = torch.from_dlpack(delta.gaps.view(np.int16)).to(target.device)  # few kernels support uint16
    positions = gaps.long().bitwise_and_(MAX_GAP).cumsum_(0)  # [changes], in the delta's box
    if target.shape == delta.extent and target.is_contiguous():
        target.view(-1).index_copy_(0, positions, values)
        return
    indices: list[Tensor] = []  # [dimensions][changes], in the target
    is_inside = torch.ones_like(positions, dtype=torch.bool)
    for dim in reversed(range(target.ndim)):
        indices.insert(0, positions % delta.extent[dim] - start[dim])
        positions = positions // delta.extent[dim]
        is_inside &= (indices[0] >= 0) & (indices[0] < target.shape[dim])
    kept = is_inside.nonzero().squeeze(1)
    target.index_put_(tuple(index[kept] for index in indices), values[kept])


def _values_of(each: TensorSlice) -> Tensor:
    return torch.from_dlpack(each.values).view(dtype_named(each.dtype))  # from_numpy warns of a read-only array


def dtype_named(name: str) -> torch.dtype:
    return getattr(torch, name)


class ParameterWriter:
    """Writes slices into a transformers model, whose parameters may be named and fused unlike its checkpoint."""

    def __init__(self, model: Any) -> None:
        # By the checkpoint's name: a view of a parameter. If the elements are permuted, the view is flat and whole,
        # and each has its index in it.
        self._views: dict[str, Tensor] = {}
        self._indices: dict[str, Tensor] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            tensor.data = tensor.data.contiguous()
            self._locate(model, name, tensor.data)

    def write(self, slices: Iterable[TensorSlice]) -> None:
        for name, own in groupby(slices, lambda each: each.name):
            whole = self._read(name)
            for each in own:
                Placement((0,) * whole.ndim, whole).write(each)
            if name in self._indices:
                self._views[name][self._indices[name]] = whole

    def mismatched(self, checksums: Mapping[str, int], dtypes: Mapping[str, str]) -> list[str]:
        """The tensors that lack their checksums. One that the model has rounded to a narrower dtype cannot be told."""
        found = {}
        for name in checksums:
            held = self._read(name)
            published = dtype_named(dtypes[name])
            if torch.promote_types(published, held.dtype) == held.dtype:
                found[name] = checksum(held.to(published))
        values = torch.stack(list(found.values())).tolist() if found else []
        return [name for name, value in zip(found, values, strict=True) if value != checksums[name]]

    def _read(self, name: str) -> Tensor:
        """A tensor in the checkpoint's layout: a view, unless it is permuted."""
        return self._views[name][self._indices[name]] if name in self._indices else self._views[name]

    def _locate(self, model: Any, name: str, tensor: Tensor) -> None:
        """Converts the elements' indices as saving the model would convert the elements."""
        flat = tensor.view(-1)
        stand_in = tensor.to("meta")
        (key, saved), *others = to_checkpoint(model, name, stand_in).items()
        if saved is stand_in and not others:
            self._views[key] = tensor
            return
        numbered = torch.arange(len(flat), device=tensor.device).view(tensor.shape)
        for key, saved in to_checkpoint(model, name, numbered).items():
            indices = saved.flatten()
            if (indices.diff() == 1).all():
                self._views[key] = flat[indices[0] : indices[-1] + 1].view(saved.shape)
            else:
                self._views[key] = flat
                self._indices[key] = saved
