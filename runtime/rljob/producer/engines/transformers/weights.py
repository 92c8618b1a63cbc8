"""The transformers engine's weights: patched on their device, or reloaded from a copy on the host."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rljob.models.loading import named_tensors
from rljob.models.offload import host_buffers
from rljob.producer.engines.base import PATCH_FAILED, some_of
from rljob.weights.format import TensorSlice
from rljob.weights.placement import ParameterWriter
from rljob_api.rollout import Rollout

log = logging.getLogger(__name__)


class ModelWeights:
    """A model's weights. The copy on the host is made when it is first needed, and takes every update from then on."""

    def __init__(self, model: Any, device: torch.device, rollout: Rollout) -> None:
        self.is_discarded = False  # the model's tensors are those of the copy, and the device holds none
        self._model = model
        self._device = device
        self._may_patch = rollout.patch_weights
        self._may_keep_copy = rollout.discard_weights
        self._writer = ParameterWriter(model)  # into the model's tensors, wherever they are
        self._copies: list[Tensor] = []
        self._copy_writer: ParameterWriter | None = None

    def write(self, slices: Sequence[TensorSlice], checksums: Mapping[str, int]) -> None:
        """Applies a version. ValueError if its tensors then lack their checksums, and no reload mends that."""
        if not self._may_patch:
            self.discard()
        if self._copy_writer:
            self._copy_writer.write(slices)
        is_patch = not self.is_discarded
        if is_patch:
            self._writer.write(slices)
        self.restore()
        dtypes = {each.name: each.dtype for each in slices}
        wrong = self._writer.mismatched(checksums, dtypes)
        if wrong and is_patch and self._copy_writer:
            log.warning(PATCH_FAILED, some_of(wrong))
            self._may_patch = False
            self.write([], {})
            wrong = self._writer.mismatched(checksums, dtypes)
        if wrong:
            raise ValueError(f"{some_of(wrong)} did not match the trainer's checksum")

    def discard(self) -> None:
        """Frees the device's memory."""
        tensors = list(named_tensors(self._model).values())
        if not self._copies:
            self._copies = list(map(Tensor.copy_, host_buffers(tensors, self._device), tensors))
        for tensor, copy in zip(tensors, self._copies, strict=True):
            tensor.data = copy
        self._copy_writer = self._copy_writer or ParameterWriter(self._model)
        self._writer = self._copy_writer  # the other's views would keep the device's memory
        self.is_discarded = True

    def restore(self) -> None:
        """Reloads weights that were discarded."""
        if not self.is_discarded:
            return
        for tensor in named_tensors(self._model).values():
            tensor.data = tensor.data.to(self._device, copy=True)
        self._writer = ParameterWriter(self._model)
        if self._may_patch and not self._may_keep_copy:
            self._copies = []
            self._copy_writer = None
        self.is_discarded = False
