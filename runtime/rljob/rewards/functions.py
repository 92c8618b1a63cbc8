"""Calls a reward function with what it asks for, and checks what it returns."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from rljob import usercode
from rljob.errors import UserError

INPUTS = ("completion", "row", "answer", "messages", "tokens", "stop_reason", "args")

_ROW_NAMES = ("example", "sample", "item", "record", "entry", "data", "doc", "fields", "r", "_", "_row")
# Other libraries' rewards use these names for other things.
_NOT_COMPLETIONS = ("completions", "prompts", "prompt", "data_source", "solution_str", "ground_truth", "pattern")
# The last word of a name such as ground_truth or gold_answers.
_ANSWER_WORDS = ("answer", "truth", "gt", "solution", "target", "reference", "label", "gold", "expected")

LARGEST_REWARD = 1e12  # beyond this, the squares in a standard deviation and a gradient's norm come near overflow
_NOTE_CHARACTERS = 1000


@dataclass(frozen=True)
class RewardResult:
    """What one reward made of one episode."""

    reward: float | None  # None where the reward does not apply
    parts: dict[str, float] = field(default_factory=dict)  # other numbers, which become stats
    notes: dict[str, str | None] = field(default_factory=dict)  # all else, such as the answer that it read
    reads_the_answer: bool = False  # whether the user's function asks for it, a sign that it judges correctness
    reads_the_row: bool = False  # a weaker sign


def prepare(reference: str, args: dict[str, Any], field: str) -> Callable[..., Any]:
    """A function of the inputs, by name, which returns a `RewardResult`. It is async if the user's is."""
    function = usercode.load(reference, f"{field}.function")
    positional, named = parameters(function, reference, args, field)

    def call(inputs: dict[str, Any]) -> Any:
        inputs = inputs | {"args": args} | args
        return function(*(inputs[name] for name in positional), **{name: inputs[name] for name in named})

    reads_the_answer = "answer" in inspect.signature(function).parameters
    reads_the_row = "row" in (*positional, *named)

    def finish(result: Any, inputs: dict[str, Any]) -> RewardResult:
        return replace(as_result(result), reads_the_answer=reads_the_answer, reads_the_row=reads_the_row)

    return usercode.followed_by(call, finish, usercode.is_async(function))


def parameters(function: Any, reference: str, args: dict[str, Any], field: str) -> tuple[list[str], list[str]]:
    """What to pass by position and what by name."""
    if not callable(function) or inspect.isclass(function):
        raise UserError(f"{field}.function is {reference!r}, which is not a function.")
    known = [*INPUTS, *args]
    declared = inspect.signature(function).parameters
    positional: list[str] = []
    named: list[str] = []
    for index, parameter in enumerate(declared.values()):
        required = parameter.default is parameter.empty
        if parameter.kind is parameter.VAR_KEYWORD:
            named += [name for name in known if name not in (*positional, *named, "args")]
        elif parameter.kind is parameter.VAR_POSITIONAL:
            positional += INPUTS[len(positional) : 2]
        elif parameter.name in known:
            by_position = parameter.kind is not parameter.KEYWORD_ONLY and len(positional) == index
            (positional if by_position else named).append(parameter.name)
        elif required and _stands_in(parameter, index) and INPUTS[index] not in declared:
            positional.append(INPUTS[index])
        elif required or _would_starve(parameter, [*positional, *declared]):
            raise UserError(
                f"{field}: {reference} asks for `{parameter.name}`. Set it in {field}.args, or use only "
                f"{', '.join(INPUTS)}. A reward scores one completion: def score(completion, row) -> float, "
                "or def score(completion, answer) for the row's answer."
            )
    unused = [name for name in args if name not in (*positional, *named)]
    if unused and "args" not in (*positional, *named):
        settings = ", ".join(name for name in declared if name not in INPUTS) or "none"
        raise UserError(f"{field}.args.{unused[0]} is not a setting of this reward. It has {settings}.")
    return positional, named


def _would_starve(parameter: inspect.Parameter, taken: list[str]) -> bool:
    """Whether it is meant for the completion or the answer, and with its default would give one score for ever."""
    is_empty = parameter.default is None or (isinstance(parameter.default, str) and not parameter.default)
    if parameter.name.rpartition("_")[2].removesuffix("s") in _ANSWER_WORDS:
        return is_empty and not {"row", "answer"} & {*taken}
    is_for_text = parameter.name in _NOT_COMPLETIONS or is_empty
    return is_for_text and not {"completion", "messages", "tokens", "stop_reason"} & {*taken}


def _stands_in(parameter: inspect.Parameter, index: int) -> bool:
    """Whether it is `completion` or `row` by another name. A wrong guess would score nonsense in silence."""
    if parameter.kind is parameter.KEYWORD_ONLY:
        return False
    return parameter.name not in _NOT_COMPLETIONS if index == 0 else index == 1 and parameter.name in _ROW_NAMES


def as_result(result: Any) -> RewardResult:
    """Checks what a reward returned."""
    named = result if isinstance(result, dict) else {"reward": result}
    if "reward" not in named:
        raise ValueError(f"it returned {result!r:.100}, which has no `reward` key")
    if named["reward"] is None and named.get("error"):
        raise ValueError(f"it gave no reward, and the error {str(named['error'])[:200]!r}")
    numbers: dict[str, float] = {}
    notes: dict[str, str | None] = {}
    for name, value in named.items():
        is_number = hasattr(value, "__float__") and not isinstance(value, str)
        if is_number and abs(value) <= LARGEST_REWARD:
            numbers[str(name)] = float(value)
        elif is_number or (name == "reward" and value is not None):
            raise ValueError(
                f"it returned {result!r:.100}, but a reward and its parts must be finite numbers, "
                f"of at most {LARGEST_REWARD:g} in size"
            )
        elif name != "reward":
            notes[str(name)] = None if value is None else str(value)[:_NOTE_CHARACTERS]
    reward = numbers.pop("reward", None)
    return RewardResult(reward, {} if reward is None else numbers, notes)
