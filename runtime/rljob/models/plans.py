"""Where a model may be cut, by its own plans in transformers: `base_model_tp_plan` and `base_model_pp_plan`.

A plan only says where. That the model then computes the same is shown at start-up, by `consumer/layout_check.py`.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from rljob.models.families import family_of, stated
from rljob.models.loading import unwrapped
from rljob.models.lora import LoraLinear
from rljob.models.recurrent import unpackable_reason
from rljob_api.roles import ConsumerParallelism

LAYERS = "layers"  # what every plan calls the decoder's list of layers


class Split(Enum):
    """What tensor parallelism does to a linear layer."""

    COLUMNS = auto()  # each rank gives its share of the outputs
    GATHERED_COLUMNS = auto()  # and the shares are then all-gathered
    ROWS = auto()  # each rank takes its share of the inputs, and the outputs are all-reduced
    ROWS_OF_WHOLE = auto()  # which it cuts out of the whole inputs

    @property
    def dim(self) -> int:
        """The dimension of the weight that is divided."""
        return 0 if self in (Split.COLUMNS, Split.GATHERED_COLUMNS) else 1


_SPLITS = {
    "colwise": Split.COLUMNS,
    "colwise_gather_output": Split.GATHERED_COLUMNS,
    "colwise_rep": Split.GATHERED_COLUMNS,
    "rowwise": Split.ROWS,
    "rowwise_split_input": Split.ROWS_OF_WHOLE,
    "rowwise_rep": Split.ROWS_OF_WHOLE,
}
# These only ask for a gradient to be summed over the ranks, which `reduce_gradients` does for every copy.
_WHOLE_STYLES = ("replicated_with_grad_allreduce", "mla_kv_a_proj")
_EXPERTS = re.compile(r"\.experts(\.|$)")  # the routed ones, which only expert parallelism divides


class TensorPlan(NamedTuple):
    """A plan's entries for the layers that a model has. Paths start at the decoder."""

    linears: dict[str, Split]
    vectors: list[str]  # parameters with a value for each head, such as sinks. A rank holds all and reads its own
    unknown: dict[str, str]  # the style of each entry that cannot be carried out


class PipelinePlan(NamedTuple):
    """The names of the decoder's modules around its layers."""

    first: list[str]  # of the first stage, such as the embedding
    last: list[str]  # of the last stage, ending with the final norm


def text_decoder(lm: PreTrainedModel) -> PreTrainedModel:
    """The module that the plans describe: embedding, layers and final norm, even where a tower stays beside them."""
    return lm.get_decoder() if "text_config" in lm.config.sub_configs else lm.base_model


def tensor_plan(lm: PreTrainedModel) -> TensorPlan:
    """How tensor parallelism divides the decoder's layers. The embedding, the head and routed experts stay whole."""
    decoder = text_decoder(lm)
    styles = {**(decoder.config.base_model_tp_plan or {}), **family_of(decoder.config).tensor_plan}
    plan = TensorPlan({}, [], {})
    for path, part in (*decoder.named_modules(), *decoder.named_parameters()):
        style = styles.get(re.sub(r"\.\d+(?=\.|$)", ".*", path))
        if not style or style in _WHOLE_STYLES or not path.startswith(f"{LAYERS}.") or _EXPERTS.search(path):
            continue
        if style in _SPLITS and isinstance(part, nn.Linear | LoraLinear):
            plan.linears[path] = _SPLITS[style]
        elif style == "colwise" and isinstance(part, nn.Parameter) and part.ndim == 1:
            plan.vectors.append(path)
        else:
            plan.unknown[path] = style
    return plan


def split_linears(lm: PreTrainedModel) -> Iterator[tuple[nn.Linear, Split]]:
    """The linear layers that tensor parallelism divides, with those of an adapter."""
    decoder = text_decoder(lm)
    for path, split in tensor_plan(lm).linears.items():
        layer = decoder.get_submodule(path)
        if not isinstance(layer, LoraLinear):
            yield layer, split
            continue
        yield layer.frozen_linear, split
        if split == Split.COLUMNS:  # the matrix that meets a share of the activations is divided too
            yield layer.lora_B, split
        elif split == Split.ROWS:
            yield layer.lora_A, split


def pipeline_plan(config: PreTrainedConfig) -> PipelinePlan | None:
    """From a decoder's config. None if it has no plan."""
    names = list(config.base_model_pp_plan or family_of(config).pipeline_plan)
    if LAYERS not in names:
        return None
    return PipelinePlan(names[: names.index(LAYERS)], names[names.index(LAYERS) + 1 :])


def stage_layers(stage: int, stages: int, layers: int) -> range:
    """The layers of one pipeline stage."""
    return range(-(-stage * layers // stages), -(-(stage + 1) * layers // stages))


def layout_problem(lm: PreTrainedModel, split: ConsumerParallelism) -> str | None:
    """Why a layout cannot divide a model, with the remedy, as the words that follow `parallelism` in a message."""
    config = text_decoder(lm).config
    if split.pipeline > 1 and (problem := _pipeline_problem(lm, split.pipeline)):
        return f".pipeline is {split.pipeline}{problem}"
    if split.tensor > 1 and (problem := _tensor_problem(lm, split.tensor)):
        return f".tensor is {split.tensor}{problem}"
    if split.sequence > 1 and (problem := _sequence_problem(lm, split.sequence)):
        return f".sequence is {split.sequence}{problem}"
    heads = stated(config, "num_attention_heads")
    if heads % (split.tensor * split.sequence):
        return (
            f": tensor times sequence is {split.tensor * split.sequence}. "
            f"Make it a divisor of the model's {heads} attention heads."
        )
    return None


def _pipeline_problem(lm: PreTrainedModel, stages: int) -> str | None:
    decoder = text_decoder(lm)
    plan = pipeline_plan(decoder.config)
    if not plan or not {*plan.first, LAYERS, *plan.last} <= dict(decoder.named_children()).keys():
        return _impossible(f"transformers has no pipeline plan for a {decoder.config.model_type} model")
    for name, _ in decoder.named_parameters():
        if name.partition(".")[0] not in (*plan.first, LAYERS, *plan.last):
            return _impossible(f"the model's pipeline plan gives its {unwrapped(name)} to no stage")
    layers = len(decoder.get_submodule(LAYERS))
    return f". Use at most the {layers} layers." if stages > layers else None


def _tensor_problem(lm: PreTrainedModel, ranks: int) -> str | None:
    decoder = text_decoder(lm)
    plan = tensor_plan(lm)
    if plan.unknown:
        path, style = next(iter(plan.unknown.items()))
        return _impossible(f"the model's plan divides its {path} as {style!r}, which the trainer cannot do")
    if not plan.linears:
        return _impossible(f"transformers has no tensor-parallel plan for a {decoder.config.model_type} model")
    key_heads = stated(decoder.config, "num_key_value_heads")
    if key_heads % ranks:
        return f". Use a divisor of the model's {key_heads} key-value heads."
    for path, split in plan.linears.items():
        width = decoder.get_submodule(path).weight.shape[split.dim]
        if width % ranks:
            return f". Use a divisor of the {width} {'inputs' if split.dim else 'outputs'} of the model's {path}."
    return None


def _sequence_problem(lm: PreTrainedModel, ranks: int) -> str | None:
    config = text_decoder(lm).config
    if reason := unpackable_reason(lm):
        return _impossible(f"only packed episodes can be divided, and the model cannot pack them, because {reason}")
    heads = stated(config, "linear_num_value_heads")
    return f". Use a divisor of the model's {heads} linear-attention heads." if heads % ranks else None


def _impossible(reason: str) -> str:
    return f", but {reason}. Remove it: the weights are sharded over all ranks anyway."
