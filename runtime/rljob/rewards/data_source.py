"""verl's default reward, in which a row's `data_source` decides where the answer stands and what it scores."""

import re
import string
from typing import Any

from rljob.rewards import math

_TAIL = 300  # verl reads a GSM8K or DAPO answer only in this many last characters
_BOXED = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
_DAPO = ("math_dapo", "math", "math_dapo_reasoning")
_MOST_ANSWER_TAGS = 10


def compute_score(data_source: str, solution_str: str, ground_truth: Any) -> dict[str, Any]:
    """The `score`, whether the answer is right as `acc`, and what was `read`."""
    if data_source == "openai/gsm8k":
        read = _last(r"#### (-?[0-9.,]+)", solution_str[-_TAIL:])
        return _result(read, read is not None and read.replace(",", "") == str(ground_truth))
    if data_source in _BOXED:
        read = _last_box(solution_str)
        return _result(read, _has_value(read, ground_truth))
    if data_source in _DAPO or data_source.startswith("aime"):
        read = _last(r"(?i)answer\s*:\s*(.+)", solution_str[-_TAIL:])
        return _result(read, _has_value(read, ground_truth), wrong=-1.0)
    if data_source == "hiyouga/geometry3k":
        read = _last_box(solution_str)
        bonus = 0.1 if re.match(r"(?s)<think>(?>.*?</think>)(?>.*?\\boxed\{).*\}", solution_str) else 0.0
        return _result(read, _has_value(read, ground_truth), right=0.9 + bonus, wrong=bonus)
    if data_source.startswith("numina_"):
        found = math.score(solution_str, ground_truth)
        return _result(found["read"], found["reward"] == 1)
    if data_source.startswith("searchR1_"):
        return _search_result(solution_str, ground_truth["target"])
    raise ValueError(
        f"there is no default reward for the data_source {data_source!r}. Name a function of your own, or a built-in "
        "reward such as math or code"
    )


def _result(read: str | None, is_right: bool, right: float = 1.0, wrong: float = 0.0) -> dict[str, Any]:
    return {"score": right if is_right else wrong, "acc": is_right, "read": read}


def _last(pattern: str, text: str) -> str | None:
    return next(reversed(re.findall(pattern, text)), None)


def _last_box(text: str) -> str | None:
    """What the last box holds, if it is closed."""
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer("[{}]", rest if box else ""):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()]
    return None


def _has_value(read: str | None, truth: Any) -> bool:
    return read is not None and math.score(read, truth, pattern="(.+)")["reward"] == 1


def _search_result(text: str, targets: Any) -> dict[str, Any]:
    """Exact match, as in open-domain question answering. A flood of answers gets a quarter."""
    read = _last(r"(?s)<answer>(.*?)</answer>", text)
    rights = [targets] if isinstance(targets, str) else targets
    is_flood = max(text.count("<answer>"), text.count("</answer>")) > _MOST_ANSWER_TAGS
    return _result(read, read is not None and _words(read) in map(_words, rights), right=0.25 if is_flood else 1.0)


def _words(answer: str) -> list[str]:
    bare = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(?:an?|the)\b", " ", bare).split()
