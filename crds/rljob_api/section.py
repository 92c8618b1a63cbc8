"""What every part of a manifest has in common."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel

Check = Callable[[Any], bool]


class Rule(NamedTuple):
    """A condition on several fields, which the API server checks in CEL and `rljob run` in Python."""

    message: str
    cel: str
    broken_by: dict[str, Any]
    holds: Check


def rule(message: str, *, cel: str, broken_by: dict[str, Any]) -> Callable[[Check], Check]:
    """Marks a method of a section as a rule. The method says whether the rule holds.

    `broken_by` is a whole section, as in a manifest, that breaks the rule. A test gives it, and each part of it, to
    pydantic and to a real API server, and demands the same verdicts. In CEL a field is absent exactly when it is None
    in Python, and a rule may only loop over lists, maps and texts that have a `max_length`.
    """

    def mark(holds: Check) -> Check:
        vars(holds)["rule"] = Rule(message, cel, broken_by, holds)
        return holds

    return mark


@cache
def rules_of(section: type) -> list[Rule]:
    """The rules of a section and its bases. A subclass replaces a rule by giving its own the same name."""
    members = {name: member for base in reversed(section.__mro__) for name, member in vars(base).items()}
    rules = (getattr(member, "rule", None) for member in members.values() if callable(member))
    return [each for each in rules if isinstance(each, Rule)]


def _publish_rules(schema: dict[str, Any], section: type) -> None:
    for each in rules_of(section):
        schema.setdefault("x-kubernetes-validations", []).append({"rule": each.cel, "message": each.message})


class Section(BaseModel):
    """A part of a manifest: frozen, with no unknown fields, camelCase outside and snake_case inside.

    The docstring under a field is its description in the CRD. A field without one has that of the section it holds.
    """

    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        json_schema_extra=_publish_rules,
    )

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for each in rules_of(type(self)):
            if not each.holds(self):
                raise ValueError(each.message)
        return self


class Record(Section):
    """What a program writes, and not a user. Its reader may be older than its writer, and ignores new fields."""

    model_config = ConfigDict(extra="ignore", validate_by_name=True)


def is_unset(value: Any) -> bool:
    """Whether to leave a field out of dumps, so that it changes no digest by which a sweep knows its results."""
    return value is None or value is False
