"""A mixture's experts as transformers has them: one module for a layer, whose tensors are [experts, ...]."""

from typing import TYPE_CHECKING, Any

from rljob.core.roles import POLICY, NamedModel, parallelism_field, trainer_roles
from rljob.errors import UserError
from rljob.models.families import expert_count
from rljob.models.resolve import load_config
from rljob_api.job import Spec

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedConfig

GROUPED = "grouped_mm"
"""transformers' default way to run experts: the tokens are sorted by expert, and each projection is one product."""


def fused_experts(root: "nn.Module") -> dict[str, "nn.Module"]:
    """Each layer's experts, by their path. Not those that are a list of modules, which shard like any others."""
    named = ((name, module) for name, module in root.named_modules() if name.endswith(".experts"))
    return {name: module for name, module in named if any(each.ndim == 3 for each in module.parameters())}


def standard_experts(root: "nn.Module") -> dict[str, Any]:
    """The fused experts that describe themselves to transformers, by `has_gate`, `has_bias` and `is_transposed`."""
    return {name: module for name, module in fused_experts(root).items() if "has_gate" in vars(module)}


def has_expert_plan(config: "PreTrainedConfig") -> bool:
    """Whether the model's own plan for expert parallelism is to cut the experts, and to send them their tokens."""
    plan = config.get_text_config().base_model_ep_plan or {}
    return set(plan.values()) == {"grouped_gemm", "ep_dispatch_experts"}


def check_expert_parallelism(spec: Spec, named: NamedModel) -> None:
    """Refuses a `parallelism.expert` that cannot divide this model's experts."""
    ranks = trainer_roles(spec)[named.role].parallelism.expert
    if ranks == 1:
        return
    field = parallelism_field(named.role)
    config = load_config(named.model)
    experts = expert_count(config)
    if not experts:
        remedy = "Remove it." if named.name in (POLICY, named.role) else f"Give the {named.name} a role of its own."
        raise UserError(
            f"{field}.expert is {ranks}, but the {named.name} {named.model.name!r} has no experts. {remedy}"
        )
    if not has_expert_plan(config):
        raise UserError(
            f"{field}.expert is {ranks}, but transformers has no plan by which a {config.model_type} model sends "
            "tokens to its experts. Remove it: the experts are sharded over all ranks anyway."
        )
    if experts % ranks:
        raise UserError(f"{field}.expert is {ranks}. Use a divisor of the {named.name}'s {experts} experts.")
