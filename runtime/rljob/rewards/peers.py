"""Reward functions as verl, TRL and slime call them: how to tell each, and what it is given."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any

from rljob import stats

VERL_INPUTS = ("data_source", "solution_str", "ground_truth", "extra_info")
TRL_INPUTS = ("completions", "completion_ids", "prompts")

_Message = dict[str, Any]  # `core.episode` would bring NumPy into every reward's process
_TEXTS = re.compile(r"(typing\.)?([lL]ist|(collections\.abc\.)?Sequence)\[str\]")


def is_for_verl(names: Collection[str]) -> bool:
    """Whether a function with these parameters is a `compute_score`. verl's own name the text in several ways."""
    if "solution_str" in names:
        return "completion" not in names
    return "ground_truth" in names and not {"completion", "row", "answer", "messages"} & {*names}


def is_for_trl(names: Sequence[str]) -> bool:
    """Whether a function with these parameters scores a list of completions."""
    return "completion" not in names and ("completions" in names or bool({*names[:1]} & {*TRL_INPUTS}))


def is_for_slime(names: Sequence[str]) -> bool:
    """Whether a function with these parameters is what `--custom-rm-path` names."""
    return list(names) == ["args", "sample"]


def slime_sample(episode: dict[str, Any], function: Callable[..., Any]) -> Any:
    """The episode as a `Sample`: of that class, if the function's module has one, since it may check."""
    replies = episode["replies"]
    sample = inspect.unwrap(function).__globals__.get("Sample", SimpleNamespace)(
        prompt=_text(episode["messages"][: -len(replies)]),
        response=_text(replies),
        response_length=len(episode["tokens"]),
        label=episode["row"].get("label") if episode["answer"] is None else episode["answer"],
        metadata=episode["row"].get("metadata") or {},
    )
    sample.tool_call_count = sum(message["role"] == "tool" for message in replies)
    return sample


def verl_inputs(episode: dict[str, Any], needs_answer: bool) -> dict[str, Any]:
    """`solution_str` is all that follows the prompt, with tools' results."""
    row = episode["row"]
    answer = episode["answer"]
    holders = [each for each in (row.get("reward_model"), row) if isinstance(each, dict) and "ground_truth" in each]
    if answer is None and holders:
        answer = holders[0]["ground_truth"]
    elif answer is None and needs_answer:
        raise ValueError("it asks for `ground_truth`, but the row has no answer. Set data.answerField")
    extra_info = row.get("extra_info") or {}
    if isinstance(extra_info, dict):
        extra_info = extra_info | {"num_turns": len(episode["replies"]) + 1}
    return {
        "data_source": row.get("data_source", episode["source"]),
        "solution_str": _text(episode["replies"]),
        "ground_truth": answer,
        "extra_info": extra_info,
    }


def trl_inputs(
    episodes: Sequence[dict[str, Any]], signature: inspect.Signature, notes: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """A list for each column, with an item for each episode. What the function logs as extra goes into `notes`."""

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for own, value in zip(notes, values, strict=False):
            own[column] = str(value)

    def as_asked(name: str, conversations: list[list[_Message]]) -> list[Any]:
        annotation = signature.parameters[name].annotation if name in signature.parameters else ""
        return [_text(each) if _TEXTS.fullmatch(str(annotation)) else _Messages(each) for each in conversations]

    columns = [name for name in episodes[0]["row"] if name not in ("prompt", "completion")]
    return {name: [each["row"].get(name) for each in episodes] for name in columns} | {
        "prompts": as_asked("prompts", [each["messages"][: -len(each["replies"])] for each in episodes]),
        "completions": as_asked("completions", [each["replies"] for each in episodes]),
        "completion_ids": [each["tokens"] for each in episodes],
        "trainer_state": SimpleNamespace(global_step=episodes[0]["step"]),
        "log_extra": log_extra,
        "log_metric": stats.scalar,
    }


def _text(messages: list[_Message]) -> str:
    return "\n".join(message["content"] for message in messages)


class _Messages(list[_Message]):
    """A conversation that cannot be searched as if it were text, which would find nothing and say nothing."""

    def __contains__(self, item: object) -> bool:
        if isinstance(item, str):
            raise TypeError("this is a list of messages. For text, annotate the parameter as list[str]")
        return super().__contains__(item)
