"""Writes published pieces into a transformers model, whose parameters may be named and fused unlike its checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from rljob.weights.format import TensorSlice


@dataclass(frozen=True)
class _Place:
    """Where a checkpoint's tensor lies in the model."""

    elements: torch.Tensor  # a flat view of a parameter
    order: torch.Tensor | None = None  # each element's index in that view, unless they are in the same order


class Parameters:
    def __init__(self, model: Any) -> None:
        self._places: dict[str, _Place] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            tensor.data = tensor.data.contiguous()
            self._places |= _locate(model, name, tensor.data)

    def write(self, pieces: Sequence[TensorSlice]) -> None:
        for piece in pieces:
            place = self._places[piece.name]
            positions: Any = piece.positions()
            if not isinstance(positions, slice):
                positions = torch.from_numpy(positions).to(place.elements.device)
            if place.order is not None:
                positions = place.order[positions]
            # from_numpy would warn that the array is read-only.
            values = torch.from_dlpack(piece.values).view(getattr(torch, piece.dtype))
            place.elements[positions] = values.to(place.elements)


def _locate(model: Any, name: str, tensor: torch.Tensor) -> dict[str, _Place]:
    """Converts the elements' indices as saving the model would convert the elements."""
    elements = tensor.view(-1)
    stand_in = tensor.to("meta")
    (saved_name, saved), *others = revert_weight_conversion(model, {name: stand_in}).items()
    if saved is stand_in and not others:
        return {saved_name: _Place(elements)}
    indices = torch.arange(len(elements), device=tensor.device).view(tensor.shape)
    places = {}
    for saved_name, saved in revert_weight_conversion(model, {name: indices}).items():
        order = saved.flatten()
        in_order = bool((order.diff() == 1).all())
        places[saved_name] = _Place(elements[order[0] : order[-1] + 1]) if in_order else _Place(elements, order)
    return places
