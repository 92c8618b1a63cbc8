"""Routing replay: an engine records the experts that each token went to, and the trainer sends it to the same.

Only the choice is replayed. The experts' weights in the mixture come from the trainer's own router, with a gradient.
Families weigh in many ways, but all choose by one `topk` over the experts, so that call is what is tapped.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from rljob.errors import UserError
from rljob.models.families import expert_count, experts_per_token
from rljob.models.loading import decoder_of, layers_of

Choose = Callable[[int, Tensor], Tensor]
"""From a layer's index and its router's own choice, [tokens, top k], to the choice that holds."""


class TappedRouter(TorchFunctionMode):
    """Takes the place of a router's `forward`. While `choose` is set, that has the last word on the experts."""

    def __init__(self, router: nn.Module, layer: int, experts: int) -> None:
        super().__init__()
        self.choose: Choose | None = None
        self._layer = layer
        self._experts = experts
        self._forward = router.forward
        self._choices = 0  # in the call under way
        router.forward = torch.compiler.disable(self._run)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if not self.choose:
            return self._forward(*args, **kwargs)
        self._choices = 0
        with self:
            result = self._forward(*args, **kwargs)
        if self._choices != 1:
            raise _cannot_replay("its router does not choose by one top-k")
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self._experts,):
            return result  # such as DeepSeek's choice among groups of experts
        assert self.choose
        self._choices += 1
        chosen = self.choose(self._layer, result.indices)
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))


def tap_routers(lm: PreTrainedModel) -> dict[nn.Module, TappedRouter]:
    """Taps the router of each layer that has one, and returns them by their layers. The model must be whole."""
    routers = {}
    for index, layer in enumerate(layers_of(lm)):
        for block in layer.modules():
            children = dict(block.named_children())
            for name in children.keys() & {"gate", "router"} if "experts" in children else ():
                routers[layer] = TappedRouter(children[name], index, expert_count(lm.config))
    if not routers:
        raise _cannot_replay("no router was found beside its experts")
    return routers


class RoutingRecorder:
    """An engine's side: collects what the routers of a transformers model choose."""

    def __init__(self, lm: PreTrainedModel) -> None:
        self._shape = decoder_of(lm).config.num_hidden_layers, experts_per_token(lm.config)
        self._dtype = np.min_scalar_type(expert_count(lm.config) - 1)
        self._chosen: dict[int, list[Tensor]] = {}
        for router in tap_routers(lm).values():
            router.choose = self._record

    def _record(self, layer: int, own: Tensor) -> Tensor:
        self._chosen.setdefault(layer, []).append(own)
        return own

    def take(self) -> NDArray:
        """The experts of the tokens since the last call, [tokens, layers, top k]. A dense layer's are 0, as in vLLM."""
        chosen = torch.stack([torch.cat(each) for each in self._chosen.values()], dim=1)
        experts = np.zeros((len(chosen), *self._shape), self._dtype)
        experts[:, list(self._chosen)] = chosen.cpu().numpy()
        self._chosen = {}
        return experts


@dataclass(eq=False)
class Routing:
    """The trainer's side, for one micro-batch. It reaches the layers as the model's keyword argument `routing`."""

    places: Tensor  # [routed]: the tokens that an engine has routed, which leaves out padding
    experts: Tensor  # [routed, layers, top k]
    differs: dict[int, Tensor] = field(default_factory=dict)  # by layer, [routed]: the router would choose others

    def replay(self, layer: int, own: Tensor) -> Tensor:
        recorded = self.experts[:, layer].long()
        self.differs[layer] = (own.index_select(0, self.places).sort().values != recorded.sort().values).any(-1)
        return own.index_copy(0, self.places, recorded)

    def require_replayed(self, routers: int) -> None:
        """After a pass through that many routers."""
        if len(self.differs) != routers:
            raise _cannot_replay("its decoder does not hand keyword arguments to its layers")


def _cannot_replay(reason: str) -> UserError:
    return UserError(f"rollout.replayRouting cannot work with this model: {reason}. Remove it.")
