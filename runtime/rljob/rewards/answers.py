"""Checks a row's answer against the built-in rewards that will read it."""

import re
from collections.abc import Callable
from typing import Any

from rljob.errors import UserError
from rljob.rewards import code, final_answer, text
from rljob_api.job import Spec

_LIST_AS_TEXT = re.compile(r"""\s*\[\s*["']""")
_PLAIN_NUMBER = re.compile(r"-?\d{1,99}(?:\.\d{1,99})?")
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,(?:\d\d?|\d{4,})\s*")
_QUANTITY = re.compile(r"\S+ \([^\d()]+\)")
_MOST_WORDS = 4


def answer_check(spec: Spec, source: str) -> Callable[[Any], str | None]:
    """A function of one answer, which raises UserError or may return a notice."""
    types = {reward.type for reward in spec.rewards if reward.applies_to(source)}
    is_compared = bool(types & {"math", "exact"})

    def check(answer: Any) -> str | None:
        try:
            if "code" in types:
                code.cases_in(answer)
            if is_compared and not isinstance(answer, str):
                text.answers(answer)
            if "math" in types:
                for right in [answer] if isinstance(answer, str) else text.answers(answer):
                    maths_answer(right)
        except ValueError as error:
            raise UserError(f"{error}.") from None
        if is_compared and isinstance(answer, str) and _LIST_AS_TEXT.match(answer):
            return (
                "the answer looks like a list, but is text, and so is one answer, brackets and all. "
                "For several right answers, parse it with data.transform, or use JSON Lines."
            )
        if "math" in types and isinstance(answer, str) and _DECIMAL_COMMA.fullmatch(answer):
            return (
                f"the answer {answer.strip()!r} may be a decimal or a list of two, so `math` accepts both. "
                "Write a point for a decimal, or a space after a list's comma."
            )
        return None

    return check


def lenient_answer_check(spec: Spec, source: str) -> Callable[[Any], str | None]:
    """For a run that has begun, whose rows cannot change any more. Such a row's prompt fails, and is never scored."""
    check = answer_check(spec, source)

    def lenient(answer: Any) -> str | None:
        try:
            return check(answer)
        except UserError as error:
            return f"{error} The run began with such rows, so it goes on, and their prompts will be given up."

    return lenient


def maths_answer(answer: str) -> str:
    """The result in a row's answer, which may be a whole solution. Raises ValueError if `math` could not score it."""
    if _PLAIN_NUMBER.fullmatch(number := answer.rpartition("#### ")[2]):  # spares a million rows a minute's search
        return number
    result = final_answer.normalised(answer).strip()
    problem = None
    if final_answer.is_marked(result):
        try:
            return final_answer.Finder().find(result)
        except final_answer.NoAnswer as why:
            problem = f"has no final result: {why}"
    elif len(result) > final_answer.LONGEST_ANSWER or _is_prose(result):
        problem = "is prose with no marked result"
    elif result.lower() in ("nan", "null", "n/a") or not re.search(r"[\w∞∅]", result):
        problem = "stands for a missing value"
    if problem:
        raise ValueError(
            f"the answer {answer!r:.60} {problem}, so `math` cannot score it. "
            "Give the result alone or in \\boxed{}, or leave the row out with data.transform"
        )
    return result


def _is_prose(answer: str) -> bool:
    """Whether it is a sentence, and not a value, a quantity such as "14 (toy cars)" or a name such as "no solution"."""
    if _QUANTITY.fullmatch(answer):
        return False
    number = re.search(r"\d", answer)
    opening = final_answer.prose_words(answer[: number.start()].partition("$")[0]) if number else []
    return len(opening) > 1 or len(final_answer.prose_words(answer)) > _MOST_WORDS
