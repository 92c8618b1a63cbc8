"""How a decoder layer runs, which may change between passes."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class LayerForward:
    """Takes the place of a layer's `forward`, and so runs inside FSDP's hooks."""

    def __init__(self, layer: nn.Module) -> None:
        self.is_recomputed = False  # activation checkpointing
        self._plain = layer.forward
        layer.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_recomputed and torch.is_grad_enabled():
            return checkpoint(self._plain, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
        return self._plain(*args, **kwargs)
