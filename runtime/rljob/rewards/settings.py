"""The `args` of the built-in rewards, which the schema leaves open. Those of a reward model are with the model."""

import re
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, Field, ValidationError

from rljob.errors import UserError
from rljob_api.rewards import Reward
from rljob_api.section import Section

S = TypeVar("S", bound=Section)


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(error) from None
    return pattern


def _is_http(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("it should start with http:// or https://")
    return url


_Pattern = Annotated[str, AfterValidator(_compiles)]


class _Math(Section):
    """The `args` of `math`."""

    pattern: _Pattern | None = None


class _Exact(_Math):
    """The `args` of `exact`."""

    ignore_case: bool = False


class _Regex(Section):
    """The `args` of `regex`."""

    pattern: _Pattern


class _Code(Section):
    """The `args` of `code`."""

    partial_credit: bool = False


class _Harbor(Section):
    """The `args` of `harbor`."""

    key: str | None = None
    env: dict[str, str] = Field(default_factory=dict)


class _Http(Section):
    """The `args` of `http`."""

    url: Annotated[str, AfterValidator(_is_http)]
    headers: dict[str, str] = Field(default_factory=dict)
    retries: int = Field(3, ge=0)
    request_timeout_seconds: float = Field(12, gt=0)


_SETTINGS: dict[str, type[Section]] = {
    "math": _Math,
    "exact": _Exact,
    "regex": _Regex,
    "code": _Code,
    "harbor": _Harbor,
    "http": _Http,
}


def arguments_of(reward: Reward, field: str) -> dict[str, Any]:
    """What its function is called with, under Python's names if it is a built-in one. Raises UserError."""
    if not (settings := _SETTINGS.get(reward.type)):
        return reward.args
    return checked_args(settings, reward.args, f"{field}.args").model_dump(by_alias=False)


def checked_args(settings: type[S], args: dict[str, Any], field: str) -> S:
    """Validates a reward's `args`, and words the first mistake as a UserError."""
    try:
        return settings.model_validate(args)
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] == "missing")  # a misspelling makes both
    name = ".".join([field, *map(str, first["loc"])])
    if first["type"] == "missing":
        raise UserError(f"{name} is missing. A reward of this type needs it.")
    if first["type"] == "extra_forbidden":
        known = ", ".join(str(each.alias) for each in settings.model_fields.values())
        raise UserError(f"{name} is not a setting of this reward. It has {known}.")
    cause = "put it in quotes" if first["type"] == "string_type" else first["msg"].removeprefix("Value error, ")
    shown = "" if first["loc"][0] in ("url", "headers") else f" {first['input']!r}, which is"  # these may hold secrets
    raise UserError(f"{name} is{shown} invalid: {cause[0].lower()}{cause[1:]}.")
