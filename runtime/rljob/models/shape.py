"""A model's sizes, from which memory is estimated. They are read off the model itself, built on the meta device."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig

from rljob.models.experts import fused_experts
from rljob.models.families import deepstack_layers, experts_per_token, sees_images, stated
from rljob.models.loading import empty_model, layers_of, towers_of
from rljob.models.lora import add_adapter
from rljob.models.plans import split_linears
from rljob.models.resolve import compute_dtype, load_config
from rljob_api.model import Model
from rljob_api.roles import Role

_STATE_SIZES = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")  # of a delta net
_MIXERS = ("linear_attn", "mamba", "mixer", "conv")  # what families call a recurrent module in attention's place


class Weight(NamedTuple):
    """One parameter."""

    shape: tuple[int, ...]
    tensor_dim: int | None = None  # the dimension that tensor parallelism divides
    is_expert: bool = False  # it is [experts, ...]
    is_adapter: bool = False


def count(weights: Iterable[Weight]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


@dataclass(frozen=True)
class Layer:
    """One of the decoder's layers. Its widths are in numbers for each token."""

    weights: tuple[Weight, ...]
    queries: int  # 0 where it is recurrent
    keys: int  # or values
    recurrent: int  # the outputs of a recurrent mixer's linear layers
    units: int  # of the MLP that every token goes through: a dense layer's, or the shared experts'
    routes: int  # the experts that a token goes to
    expert_units: int  # of each
    active: int  # the parameters that one token meets


@dataclass(frozen=True)
class Shape:
    """A model's parameters, by where they lie, and the widths of what passes through them."""

    layers: tuple[Layer, ...]
    embedding: Weight
    head: Weight | None  # None where it is tied to the embedding
    towers: tuple[Weight, ...]
    others: tuple[Weight, ...]  # such as the final norm
    sees_images: bool
    hidden: int
    is_gated: bool  # its MLPs are
    key_heads: int
    latent: int  # what multi-head latent attention can cache of a token in place of keys and values, or 0
    state: int  # the numbers of one sequence's state in a recurrent layer
    features: int  # the numbers that the tower makes for one of an image's tokens

    @staticmethod
    def of(model: Model) -> "Shape":
        return _shape(model.model_dump_json(), load_config(model).to_json_string())

    @property
    def vocabulary(self) -> int:
        return self.embedding.shape[0]

    @property
    def parameters(self) -> int:
        """Without an adapter's."""
        inside = [weight for layer in self.layers for weight in layer.weights if not weight.is_adapter]
        return count([*inside, self.embedding, *filter(None, [self.head]), *self.towers, *self.others])

    @property
    def adapter(self) -> int:
        return count(weight for layer in self.layers for weight in layer.weights if weight.is_adapter)

    def cached(self, tensor: int, is_latent: bool) -> float:
        """The numbers that one of an engine's ranks caches for a token. Ranks beyond the key heads hold copies."""
        keys = [layer.keys for layer in self.layers if layer.keys]
        return len(keys) * self.latent if is_latent and self.latent else 2 * sum(keys) / min(tensor, self.key_heads)

    def state_bytes(self, tensor: int) -> float:
        """Those of one sequence's recurrent state, which is float32, on one of an engine's ranks."""
        return 4 * self.state * sum(layer.recurrent > 0 for layer in self.layers) / tensor


@lru_cache(32)
def _shape(model_json: str, config_json: str) -> Shape:
    """`config_json` only tells the cache of a folder that has changed."""
    model = Model.model_validate_json(model_json)
    with torch.device("meta"):  # its buffers too, as a driver's node may refuse even to reserve a layer's experts
        lm = empty_model(model, torch.float32)
    text = lm.config.get_text_config()
    base = set(lm.parameters())
    if model.lora:
        add_adapter(lm, model.lora)
    divided: dict[torch.Tensor, int] = {}
    for linear, split in split_linears(lm):
        divided[linear.weight] = split.dim
        if linear.bias is not None and split.dim == 0:
            divided[linear.bias] = 0
    experts = {parameter for module in fused_experts(lm).values() for parameter in module.parameters()}
    left = {
        parameter: Weight(tuple(parameter.shape), divided.get(parameter), parameter in experts, parameter not in base)
        for parameter in lm.parameters()
    }

    def take(parameters: Iterable[nn.Parameter]) -> tuple[Weight, ...]:
        return tuple(left.pop(parameter) for parameter in parameters if parameter in left)

    layers = tuple(_layer(module, take(module.parameters()), text) for module in layers_of(lm))
    [embedding] = take([lm.get_input_embeddings().weight])
    head = take([lm.get_output_embeddings().weight])
    towers = take(each for name in towers_of(lm) for each in lm.base_model.get_submodule(name).parameters())
    hidden = stated(text, "hidden_size", "d_model")
    return Shape(
        layers=layers,
        embedding=embedding,
        head=head[0] if head else None,
        towers=towers,
        others=tuple(left.values()),
        sees_images=sees_images(lm.config),
        hidden=hidden,
        is_gated=hasattr(text, "rms_norm_eps") or getattr(text, "hidden_act", None) == "silu",
        key_heads=stated(text, "num_key_value_heads", "num_attention_heads") or 1,
        latent=stated(text, "kv_lora_rank") and stated(text, "kv_lora_rank") + stated(text, "qk_rope_head_dim"),
        state=math.prod(stated(text, name) for name in _STATE_SIZES),
        features=hidden * (1 + deepstack_layers(lm.config)),
    )


def _layer(module: nn.Module, weights: tuple[Weight, ...], config: PreTrainedConfig) -> Layer:
    hidden = stated(config, "hidden_size", "d_model")
    heads = stated(config, "num_attention_heads") or 1
    head_size = stated(config, "qk_head_dim", "head_dim") or hidden // heads
    mixers = [child for name, child in module.named_children() if name in _MIXERS]
    is_attention = not mixers or hasattr(module, "self_attn")
    own = [weight for weight in weights if not weight.is_adapter]
    routed = [weight for weight in own if weight.is_expert]
    units = stated(config, "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
    routes = experts = 0
    if routed:
        routes = experts_per_token(config)
        experts = routed[0].shape[0]
        shared = [each for name, each in module.named_parameters() if "shared" in name and each.ndim == 2]
        units = sum(each.numel() for each in shared) // (3 * hidden)
    return Layer(
        weights=weights,
        queries=is_attention * heads * head_size,
        keys=is_attention * (stated(config, "num_key_value_heads") or heads) * head_size,
        recurrent=sum(each.out_features for mixer in mixers for each in mixer.modules() if isinstance(each, nn.Linear)),
        units=units,
        routes=routes,
        expert_units=count(routed) // (3 * hidden * max(1, experts)),
        active=count(own) - count(routed) + count(routed) * routes // max(1, experts),
    )


def classifier_parameters(model: Model) -> int:
    """Those of a reward model, which need not be a decoder."""
    with torch.device("meta"):
        config = load_config(model)
        classifier = AutoModelForSequenceClassification.from_config(config, trust_remote_code=model.trust_remote_code)
    return classifier.num_parameters()


def compiles_lean(hidden: int) -> bool:
    """Whether compiled layers give up about a quarter of their activations, for about 20 / hidden of their time."""
    return hidden >= 2048


def number_bytes(model: Model, pods: Role) -> int:
    """The bytes of one number of the dtype that the model computes in, on these pods."""
    return compute_dtype(model, "cuda" if pods.gpus else "cpu").itemsize
