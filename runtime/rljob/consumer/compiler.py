"""`torch.compile` for a model's layers and head, in a way that no failure of the compiler ends a job.

Only the number of tokens differs between micro-batches, so one graph serves them all. Attention, which reads the
tree, and collectives run between the graphs. A rank that cannot compile a graph therefore runs it as it is, and still
meets the other ranks in the same collectives.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch.fx import GraphModule
from torch.fx.experimental import _config as shapes_config

from rljob.errors import first_line

log = logging.getLogger(__name__)

_RECOMPILE_LIMIT = 64  # a function has a graph for each kind of layer, with and without gradients and an adapter
_DYNAMO = {
    "suppress_errors": True,  # code that cannot be traced runs as it is
    "nested_graph_breaks": True,  # one graph before attention and one after, and not two more for its module
    "specialize_float": True,
    "skip_fsdp_guards": False,  # or a sharded layer's settings, such as its heads' width, would be variables
    "accumulated_recompile_limit": 2**16,  # which counts all of a process's models, and a sweep builds many
}
_INDUCTOR = {
    "compile_threads": 1,  # or each rank would start a process for each of the node's cores
    "triton.mix_order_reduction_non_strict_mode": True,  # or norms' gradients are compiled again at three lengths
}


class Compiler:
    """Compiles one model's functions, each on its first call."""

    def __init__(self, backend: str | Callable[..., Any] = "inductor", is_lean: bool = False) -> None:
        """If it `is_lean`, norms' and activation functions' outputs are not kept: backward kernels write them again."""
        self._backend = backend
        self._autograd = {
            "force_non_lazy_backward_lowering": True,  # in the backward pass, a failure could not be undone
            "ban_recompute_materialized_backward": not is_lean,
        }
        self.failure: str | None = None  # why a graph could not be compiled
        self.is_checked = False  # by the start-up check, which reports the failures until then
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The compiled function. Layers of one class share theirs. A size of 0 or 1 would be compiled apart."""
        if function not in self._compiled:
            compiled = torch.compile(  # type: ignore[call-overload]
                function, backend=self._lower, dynamic=True, recompile_limit=_RECOMPILE_LIMIT, isolate_recompiles=True
            )
            # Settings hold for one thread, and an accelerator recomputes in another. Duck sizing would take a number
            # of tokens that happens to equal a width for that width.
            compiled = shapes_config.patch(use_duck_shape=False)(compiled)  # type: ignore[attr-defined]
            self._compiled[function] = torch._dynamo.config.patch(_DYNAMO)(compiled)
        return self._compiled[function]

    def _lower(self, graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        """Compiles a graph and its backward graph, or returns it as it is."""
        import torch._inductor.config

        try:
            with torch._functorch.config.patch(self._autograd), torch._inductor.config.patch(_INDUCTOR):
                return lookup_backend(self._backend)(graph, inputs)
        except (RestartAnalysis, SkipFrame):  # Dynamo's own control flow
            raise
        except Exception as error:
            if self.is_checked and not self.failure:
                log.warning("A part of the model runs uncompiled, which is slower: %s", first_line(error))
            self.failure = self.failure or first_line(error)
            return graph.forward
