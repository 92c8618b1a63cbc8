"""The `exact` and `regex` rewards, and how they and `math` read a pattern and a row's answer."""

import re
from typing import Any

from rljob.core.reasoning import after_reasoning


class NoAnswer(Exception):
    """The text commits to no answer. The message says why."""


def exact(completion: str, answer: Any, ignore_case: bool = False, pattern: str | None = None) -> dict[str, Any]:
    """1 if what follows the reasoning, or what `pattern` last finds there, is an answer, but for space at its ends."""
    fold = str.casefold if ignore_case else str
    rights = [fold(right.strip()) for right in answers(answer)]
    try:
        text = searched_by(pattern, completion)
        given = text if pattern is None else last_match(pattern, text)
    except NoAnswer as why:
        return {"reward": 0.0, "read": None, "why": str(why)}
    return {"reward": float(fold(given.strip()) in rights), "read": given.strip()}


def regex(completion: str, pattern: str) -> dict[str, Any]:
    """1 if the pattern is anywhere in the completion. That takes in the reasoning, whose format it may check."""
    found = re.search(pattern, completion, re.DOTALL)
    return {"reward": float(found is not None), "read": found[0] if found else None}


def searched_by(pattern: str | None, completion: str) -> str:
    """What follows the reasoning. If anything does, a pattern that names a reasoning tag gets the whole completion."""
    result = after_reasoning(completion)
    if completion.strip() and not result.strip():
        raise NoAnswer("nothing follows its reasoning")
    spelt = re.sub(r"[\\?]", "", pattern or "")
    return completion if result.strip() and after_reasoning(spelt) != spelt else result


def last_match(pattern: str, text: str) -> str:
    """The pattern's first group, or the whole match if it has none."""
    found = [match[min(1, match.re.groups)] for match in re.finditer(pattern, text, re.DOTALL)]
    if not found or found[-1] is None:
        raise NoAnswer("the pattern was not found")
    return found[-1]


def answers(answer: Any) -> list[str]:
    """Each right answer as text."""
    given = answer if isinstance(answer, list) else [answer]
    for one in given:
        if isinstance(one, dict | list):
            raise ValueError(
                f"an answer is text or a number, but not {one!r:.60}. Set answerField to a part, as in answer.text"
            )
    whole = [int(one) for one in given if isinstance(one, float) and one.is_integer()]  # pandas saves 7 as 7.0
    lower = [str(one).lower() for one in given if isinstance(one, bool)]  # as JSON and YAML spell it
    if not (found := [str(one) for one in given + whole + lower if one is not None and str(one).strip()]):
        raise ValueError("the row has no answer")
    return found
