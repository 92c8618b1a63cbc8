"""Parses the JSON of an episode's requests. Most of each repeats the one before it, and is not parsed again."""

from typing import Any, NamedTuple

import msgspec
import pydantic_core

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])  # finds where each value ends, and builds none


class _Field(NamedTuple):
    """One field of a body."""

    text: bytes
    value: Any


class BodyParser:
    """The bodies that it returns share their repeated parts, so they must not be changed."""

    def __init__(self) -> None:
        self._last: dict[str, _Field] = {}

    def parse(self, raw: bytes) -> Any:
        """Raises ValueError unless it is JSON."""
        try:
            texts = _FIELDS.decode(raw)
            self._last = {name: _field(bytes(text), self._last.get(name)) for name, text in texts.items()}
        except (ValueError, RecursionError):
            return _from_json(raw)  # whose error has its place in the whole body
        return {name: each.value for name, each in self._last.items()}


def _field(text: bytes, last: _Field | None) -> _Field:
    if last and text == last.text:
        return last
    if last and isinstance(last.value, list):
        unclosed = last.text[:-1].rstrip()
        if text.startswith(unclosed) and text.startswith(b",", len(unclosed)):
            return _Field(text, last.value + _from_json(b"[" + text[len(unclosed) + 1 :]))
    return _Field(text, _from_json(text))


def _from_json(text: bytes) -> Any:
    return pydantic_core.from_json(text, allow_inf_nan=False, cache_strings="keys")
