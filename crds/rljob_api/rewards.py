"""`spec.rewards` and `spec.code`."""

import re
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rljob_api.data import NAME_PATTERN, distinct_names
from rljob_api.model import Model
from rljob_api.pods import Quantity, check_memory_limit
from rljob_api.roles import Role
from rljob_api.section import Section, rule


class Reward(Section):
    """One part of an episode's reward."""

    type: Literal["math", "exact", "regex", "code", "harbor", "model", "http", "python"]
    """How the episode is scored."""
    name: str | None = Field(None, max_length=128, pattern=NAME_PATTERN)
    """Its name in stats. The name of the function or of the type if left out."""
    weight: float = 1.0
    """Its factor in the sum of parts. With 0 it is only reported."""
    sources: list[str] | None = Field(None, min_length=1, max_length=128)
    """The names of the sources that it scores. All if left out."""
    function: str | None = Field(None, min_length=1)
    """`module:function`, for type `python`."""
    model: Model | None = None
    """The reward model, for type `model`: a sequence classifier, with its own chat template and tokenizer."""
    role: Role | None = None
    """Pods of its own for `model`, with one copy on each accelerator. Without it, every producer holds a copy."""
    timeout_seconds: float | None = Field(None, gt=0)
    """The longest that one call may take, not counting time in the queue: 60 if left out. A longer call fails its
    group. For type `code` it is the CPU time of one test, 5 if left out, and a longer test is not passed.
    For type `harbor` it replaces each task's own limit. For type `model` it includes the wait for a batch, and there
    is no limit if left out."""
    concurrency: int | None = Field(None, ge=1)
    """The most calls at a time in each producer. If left out, 256 for a sync function and 1,024 for others."""
    memory_limit: Quantity = "2Gi"
    """The memory that a process may take for its calls, beyond what importing the function took.
    Model-written code has the sandbox's own limit."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Settings of the reward. A function receives each under its name."""

    @rule(
        "type python needs a function, as in rewards:score, and no other type takes one",
        cel="(self.type == 'python') == has(self.function)",
        broken_by={"type": "python"},
    )
    def has_function_if_python(self) -> bool:
        return (self.type == "python") == (self.function is not None)

    @rule(
        "type model needs a model, as in {name: org/reward-model}, and no other type takes a model or a role",
        cel="self.type == 'model' ? has(self.model) : !has(self.model) && !has(self.role)",
        broken_by={"type": "math", "model": {"name": "org/model"}, "role": {}},
    )
    def has_model_if_model(self) -> bool:
        return self.model is not None if self.type == "model" else self.model is None and self.role is None

    _check_memory_limit = field_validator("memory_limit")(check_memory_limit)

    def applies_to(self, source: str) -> bool:
        return self.sources is None or source in self.sources


def reward_names(rewards: Sequence[Reward]) -> list[str]:
    return distinct_names((reward.name, (reward.function or reward.type).rpartition(":")[2]) for reward in rewards)


class Code(Section):
    """The user's own Python modules."""

    files: dict[str, str] = Field(default_factory=dict)
    """File names and their text."""
    config_map: str | None = None
    """A ConfigMap whose keys are file names."""

    @model_validator(mode="after")
    def _check_file_names(self) -> Self:
        for name in self.files:
            inside_a_file = any(name.startswith(f"{other}/") for other in self.files)
            if inside_a_file or not re.fullmatch(r"\w[\w.-]{0,200}(/\w[\w.-]{0,200})*", name):
                raise ValueError(f"{name!r} cannot be a file's name. Write it as rewards.py or package/module.py.")
        return self
