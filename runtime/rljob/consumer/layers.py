"""How a decoder layer runs, which may change between passes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rljob.consumer.compiler import Compiler
from rljob.models.routing import Routing, TappedRouter


class LayerForward:
    """Takes the place of a layer's `forward`, and so runs inside FSDP's hooks.

    Activation checkpointing goes around the compiled code, so the same graphs serve with and without it.
    """

    def __init__(self, layer: nn.Module, router: TappedRouter | None = None) -> None:
        self.router = router
        self.is_recomputed = False
        self.compiler: Compiler | None = None  # for the pass under way
        self._layer = layer
        self._forward = type(layer).forward
        layer.forward = self

    def __call__(self, *args: Any, routing: Routing | None = None, **kwargs: Any) -> Any:
        forward = partial(self._run, self.compiler.compile(self._forward) if self.compiler else self._forward, routing)
        if self.is_recomputed and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
        return forward(*args, **kwargs)

    def _run(self, forward: Callable[..., Any], routing: Routing | None, *args: Any, **kwargs: Any) -> Any:
        """Also a recomputation, before which other micro-batches may have passed."""
        if self.router:
            self.router.choose = routing.replay if routing else None
        return forward(self._layer, *args, **kwargs)


def keep_experts_uncompiled(lm: nn.Module) -> None:
    """Has a mixture's experts run between the graphs. The gradient of their product can be traced only in bfloat16."""
    for name, module in lm.named_modules():
        if name.endswith(".experts"):
            module.forward = torch.compiler.disable(module.forward)
