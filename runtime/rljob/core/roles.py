"""The models that training needs, and whose ranks hold each of them."""

from typing import Literal

from rljob.core.recipe import recipe_of
from rljob_api.job import Spec
from rljob_api.model import Model
from rljob_api.roles import CONSUMER, CRITIC, REFERENCE, Consumers

Part = Literal["policy", "reference", "critic"]

PARTS: dict[str, Part] = {CONSUMER: "policy", REFERENCE: "reference", CRITIC: "critic"}
"""By the role that exists for it."""


def own_pods(spec: Spec) -> dict[Part, Consumers]:
    """The parts that have pods of their own, beginning with the policy."""
    return {PARTS[name]: role for name, role in spec.worker_roles.items() if isinstance(role, Consumers)}


def host_of(spec: Spec, part: Part) -> Part:
    """The policy's ranks also hold every part that has no pods of its own."""
    return part if part in own_pods(spec) else "policy"


def models_in(spec: Spec, host: Part) -> dict[Part, Model]:
    """What this part's ranks load. A reference that is the policy with its adapter off needs no loading."""
    recipe, reference = recipe_of(spec), spec.reference and spec.reference.model
    models: dict[Part, Model] = {"policy": spec.model}
    if recipe.has_reference and (reference or not spec.model.lora or host == "reference"):
        models["reference"] = reference or spec.model.model_copy(update={"lora": None})
    if recipe.has_critic:
        models["critic"] = (spec.critic and spec.critic.model) or spec.model
    return {part: model for part, model in models.items() if host_of(spec, part) == host}
