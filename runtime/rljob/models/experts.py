"""A mixture's experts as transformers has them: one module for a layer, whose tensors are [experts, ...]."""

from typing import TYPE_CHECKING

from rljob.errors import UserError
from rljob.models.families import expert_count

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedConfig


def fused_experts(root: "nn.Module") -> dict[str, "nn.Module"]:
    """Each layer's experts, by their path. Not those that are a list of modules, which shard like any others."""
    named = ((name, module) for name, module in root.named_modules() if name.endswith(".experts"))
    return {name: module for name, module in named if any(each.ndim == 3 for each in module.parameters())}


def has_expert_plan(config: "PreTrainedConfig") -> bool:
    """Whether the model's own plan for expert parallelism is to cut the experts, and to send them their tokens."""
    plan = config.get_text_config().base_model_ep_plan or {}
    return set(plan.values()) == {"grouped_gemm", "ep_dispatch_experts"}


def check_expert_parallelism(config: "PreTrainedConfig", ranks: int, field: str) -> None:
    """Refuses a number of `ranks` that cannot divide this model's experts. `field` is the path to `parallelism`."""
    if ranks == 1:
        return
    experts = expert_count(config)
    if not experts:
        raise UserError(f"{field}.expert is {ranks}, but a {config.model_type} model has no experts. Remove it.")
    if not has_expert_plan(config):
        raise UserError(
            f"{field}.expert is {ranks}, but transformers has no plan by which a {config.model_type} model sends "
            "tokens to its experts. Remove it: the experts are sharded over all ranks anyway."
        )
    if experts % ranks:
        raise UserError(f"{field}.expert is {ranks}. Use a divisor of the model's {experts} experts.")
