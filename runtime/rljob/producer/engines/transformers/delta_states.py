"""The cache of a batch's delta nets. Unlike keys and values, a row's state does not grow with its tokens."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rljob.models.delta_net import convolve, filters_of
from rljob.models.delta_rule import DeltaInputs, delta_step


class DeltaStates:
    """Each row's state in each delta net. Rows are in the decoder's order."""

    def __init__(self) -> None:
        self.row_bytes = 0
        self._rows = 0  # that there is room for
        # By layer: the last queries, keys and values before the convolution, [rows, taps - 1, heads, width], and the
        # recurrence's state, [rows, heads, key width, width].
        self._layers: dict[int, list[Tensor]] = {}

    def reserve(self, rows: int) -> None:
        if rows > self._rows:
            for caches in self._layers.values():
                caches[:] = (pad(each, (0, 0, 0, 0, 0, 0, 0, rows - self._rows)) for each in caches)
            self._rows = rows

    def remove(self, row: int, last: int) -> None:
        """Frees a row. The last row takes its place."""
        if not last:  # an idle engine holds no cache
            self._layers = {}
            self._rows = 0
        for cache in chain(*self._layers.values()):
            cache[row] = cache[last]

    def copy(self, row: int) -> dict[int, list[Tensor]]:
        return {index: [cache[row : row + 1].clone() for cache in caches] for index, caches in self._layers.items()}

    def prefill(self, layer: Any, inputs: DeltaInputs, rows: slice, after: dict[int, list[Tensor]]) -> Tensor:
        """Mixes one prompt, or its rest `after` a row's `copy`, and starts these rows from its state."""
        blanks = [each.new_zeros(1, layer.conv_kernel_size - 1, *each.shape[1:]) for each in inputs[:3]]
        *histories, first = after.get(layer.layer_idx) or [*blanks, inputs.blank_states(1)]
        windows = [torch.cat([old, new[None]], dim=1) for old, new in zip(histories, inputs[:3], strict=True)]
        tokens = len(inputs.query)
        output, state = layer.delta_rule(_convolved(layer, inputs, windows), [tokens], first)
        states = [*(each[:, tokens:] for each in windows), state]
        if layer.layer_idx not in self._layers:
            self._layers[layer.layer_idx] = [each.new_zeros(self._rows, *each.shape[1:]) for each in states]
            self.row_bytes = sum(cache[0].nbytes for cache in chain(*self._layers.values()))
        for cache, each in zip(self._layers[layer.layer_idx], states, strict=True):
            cache[rows] = each
        return output

    def decode(self, layer: Any, inputs: DeltaInputs) -> Tensor:
        """Mixes one more token of each row."""
        *histories, state = (cache[: len(inputs.query)] for cache in self._layers[layer.layer_idx])
        windows = [torch.cat([old, new[:, None]], dim=1) for old, new in zip(histories, inputs[:3], strict=True)]
        for history, window in zip(histories, windows, strict=True):
            history.copy_(window[:, 1:])
        return delta_step(_convolved(layer, inputs, windows), state)


def _convolved(layer: Any, inputs: DeltaInputs, windows: list[Tensor]) -> DeltaInputs:
    pairs = zip(windows, filters_of(layer), strict=True)
    query, key, value = (convolve(layer, window, filters).flatten(0, 1) for window, filters in pairs)
    return inputs._replace(query=query, key=key, value=value)
