"""The named models that training needs, and the role whose ranks hold each of them."""

from dataclasses import dataclass

from rljob.core.recipe import recipe_of
from rljob_api.algorithm import Critic, Reference
from rljob_api.job import Spec
from rljob_api.model import Model
from rljob_api.roles import CONSUMER, CRITIC, MODEL_SECTIONS, REFERENCE, TEACHER, Consumers

POLICY = "policy"  # every other model is named like the role that can exist for it

TRAINER_ROLES = (CONSUMER, *MODEL_SECTIONS)  # those whose ranks each run a `Trainer`

# The columns that the models' forward passes give, before a step's first update.
OLD_LOGPROBS = "old_logprobs"
REFERENCE_LOGPROBS = "reference_logprobs"
TEACHER_LOGPROBS = "teacher_logprobs"
OLD_VALUES = "old_values"


@dataclass(frozen=True)
class NamedModel:
    """One model of a step: what it loads, where it lives, what it gives and whether it learns."""

    name: str
    model: Model
    role: str  # its own, where the job gives that pods, and otherwise the consumers
    column: str
    learning_rate: float | None = None  # None where it is frozen
    warmup_steps: int = 0  # in which it is not yet updated
    has_value_head: bool = False  # in place of the language model's head
    is_policy_base: bool = False  # it is the policy with its LoRA adapter off, and loads nothing

    @property
    def is_trained(self) -> bool:
        return self.learning_rate is not None


def models_of(spec: Spec) -> dict[str, NamedModel]:
    """All models of the job's algorithm by name, beginning with the policy."""
    recipe = recipe_of(spec)
    critic = spec.critic or Critic()
    reference = spec.reference or Reference()
    models = [NamedModel(POLICY, spec.model, CONSUMER, OLD_LOGPROBS, spec.training.learning_rate, critic.warmup_steps)]
    if recipe.has_reference:
        model = reference.model or spec.model.model_copy(update={"lora": None})
        role = REFERENCE if reference.role else CONSUMER
        is_policy_base = bool(spec.model.lora) and not reference.model and not reference.role
        models.append(NamedModel(REFERENCE, model, role, REFERENCE_LOGPROBS, is_policy_base=is_policy_base))
    if recipe.has_critic:
        model = critic.model or spec.model
        role = CRITIC if critic.role else CONSUMER
        models.append(NamedModel(CRITIC, model, role, OLD_VALUES, critic.learning_rate, has_value_head=True))
    if spec.teacher:
        role = TEACHER if spec.teacher.role else CONSUMER
        models.append(NamedModel(TEACHER, spec.teacher.model, role, TEACHER_LOGPROBS))
    return {each.name: each for each in models}


def loaded_models(spec: Spec, role: str | None = None) -> list[NamedModel]:
    """The models that have weights of their own: all of them, or those on one role's ranks."""
    return [each for each in models_of(spec).values() if not each.is_policy_base and role in (None, each.role)]


def needs_frozen_tower(spec: Spec) -> bool:
    """Whether a model reads images through the tower as it came. Only the policy's own can be trained."""
    return not spec.trains_tower or len(models_of(spec)) > 1


def trainer_roles(spec: Spec) -> dict[str, Consumers]:
    """Those of `TRAINER_ROLES` that have pods in this job, beginning with the consumers."""
    return {name: role for name, role in spec.worker_roles.items() if isinstance(role, Consumers)}


def parallelism_field(role: str) -> str:
    """Where the spec has the layout of one of `TRAINER_ROLES`."""
    return "consumers.parallelism" if role == CONSUMER else f"{role}.role.parallelism"


def learning_roles(spec: Spec) -> list[str]:
    """The roles that hold a trained model."""
    return list(dict.fromkeys(each.role for each in models_of(spec).values() if each.is_trained))
