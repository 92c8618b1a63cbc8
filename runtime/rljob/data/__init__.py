"""Reads datasets, and makes prompts of their rows. This module says what a row is."""

import functools
import re
from typing import Any

MAX_ROW_SIZE = 16 * 1024 * 1024  # characters
TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE // 2**20} MiB. Keep large content in files of its own."

Row = dict[str, Any]


@functools.lru_cache(maxsize=4096)
def loosely(name: str) -> str:
    """A column's name without what varies between people: case, and spaces, dashes and underscores."""
    return re.sub(r"[\s_\ufeff\u200b-]+", "", name).casefold()


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list):
        return all(map(is_blank, value))
    return value is None or (isinstance(value, float) and value != value)
