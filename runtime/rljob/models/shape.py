"""A model's sizes, read from its config, from which memory is estimated."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rljob.models.families import expert_count, experts_per_token, stated
from rljob.models.resolve import compute_dtype, load_config
from rljob_api.model import Model
from rljob_api.roles import Role

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Shape:
    """A model's sizes, in parameters or in numbers for each token."""

    layers: int
    hidden: int
    queries: int
    keys: int
    vocabulary: int
    tied: bool
    mlp: int  # the numbers that a token's way through one MLP keeps
    fused_mlp: int  # and those that it keeps when it is compiled
    active_units: int  # the width of the MLPs that a token goes through in one layer
    divided: int  # a layer's parameters that tensor parallelism divides
    experts: int  # and those that it does not
    active: int  # a layer's parameters that one token meets
    adapter: int  # a layer's LoRA parameters
    tower: int  # the parameters of a vision encoder

    @classmethod
    def of(cls, model: Model, config: "PreTrainedConfig | None" = None) -> "Shape":
        config = config or load_config(model)
        text = config.get_text_config()
        vision = getattr(config, "vision_config", None)
        hidden = stated(text, "hidden_size", "d_model")
        heads = stated(text, "num_attention_heads") or 1
        head_size = stated(text, "head_dim") or hidden // heads
        queries = heads * head_size
        keys = (stated(text, "num_key_value_heads") or heads) * head_size
        units = stated(text, "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
        gated = hasattr(text, "rms_norm_eps") or getattr(text, "hidden_act", None) == "silu"
        linears = {"q": (hidden, queries), "k": (hidden, keys), "v": (hidden, keys), "o": (queries, hidden)}
        mlp = dict.fromkeys(("gate", "up", "down") if gated else ("up", "down"), (hidden, units))
        experts = expert_count(config)
        if not experts:
            linears |= mlp
        targets = [name.rpartition(".")[2] for name in (model.lora and model.lora.target_modules) or ()]
        adapted = [sum(size) for name, size in linears.items() if not targets or f"{name}_proj" in targets]
        divided = sum(map(math.prod, linears.values()))
        active_units = units * (experts_per_token(config) if experts else 1)
        expert = len(mlp) * hidden * units
        return cls(
            layers=stated(text, "num_hidden_layers", "n_layers"),
            hidden=hidden,
            queries=queries,
            keys=keys,
            vocabulary=stated(text, "vocab_size"),
            tied=bool(getattr(config, "tie_word_embeddings", False)),
            mlp=(4 if gated else 2) * active_units,
            fused_mlp=(3 if gated else 2) * active_units,
            active_units=active_units,
            divided=divided,
            experts=experts * expert,
            active=divided + (experts_per_token(config) * expert if experts else 0),
            adapter=model.lora.rank * sum(adapted) if model.lora else 0,
            tower=12 * stated(vision, "num_hidden_layers", "depth") * stated(vision, "hidden_size") ** 2,
        )

    @property
    def compiles_lean(self) -> bool:
        """Whether compiled layers give up about a quarter of their activations, for about 20 / hidden of their time."""
        return self.hidden >= 2048

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        return self.layers * (self.divided + self.experts) + self.embedding * (2 - self.tied) + self.tower


def number_bytes(model: Model, pods: Role) -> int:
    """The bytes of one number of the dtype that the model computes in, on these pods."""
    return compute_dtype(model, "cuda" if pods.gpus else "cpu").itemsize
