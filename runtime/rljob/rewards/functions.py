"""Calls a reward function with what it asks for, and checks what it returns."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Literal

from rljob import usercode
from rljob.errors import UserError
from rljob.rewards import peers

INPUTS = ("completion", "row", "answer", "messages", "tokens", "stop_reason", "container", "args")

RewardInputs = dict[str, Any]
"""What is known of one episode, by name: all of `INPUTS` but `args`, and for the peers' styles its `source`, its
`replies`, which are the messages after the prompt, and the `step` of the weights that sampled it."""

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


@dataclass(frozen=True)
class RewardFunction:
    """A reward's function, and how it is called."""

    function: Callable[..., Any]
    style: Literal["rljob", "verl", "trl", "slime"]
    args: dict[str, Any]
    positional: list[str]
    named: list[str]  # for TRL's style, the parameters that it declares

    @property
    def needs_container(self) -> bool:
        if self.style != "rljob" or "container" in self.args or "container" not in (*self.positional, *self.named):
            return False
        return inspect.signature(self.function).parameters["container"].default is inspect.Parameter.empty

    def call(self, episode: RewardInputs) -> Any:
        if self.style == "slime":
            return self.function(SimpleNamespace(**self.args), peers.slime_sample(episode, self.function))
        if self.style == "verl":
            episode = peers.verl_inputs(episode, "ground_truth" in inspect.signature(self.function).parameters)
        inputs = episode | {"args": self.args} | self.args
        if "container" not in inputs and "container" in (*self.positional, *self.named):
            if self.needs_container:
                raise ValueError("it asks for `container`, which only an episode of an agent with one has")
            inputs["container"] = inspect.signature(self.function).parameters["container"].default
        return self.function(*(inputs[name] for name in self.positional), **{name: inputs[name] for name in self.named})

    def call_on_group(self, episodes: list[RewardInputs], notes: list[dict[str, Any]]) -> Any:
        signature = inspect.signature(self.function)
        inputs = peers.trl_inputs(episodes, signature, notes) | self.args
        for name in self.named:
            if name not in inputs and signature.parameters[name].default is signature.empty:
                columns = ", ".join(map(str, episodes[0]["row"]))
                raise ValueError(
                    f"it asks for the column {name!r}, but the row has {columns}. Add it in data.transform"
                )
        if not _takes_any_name(signature):
            inputs = {name: inputs[name] for name in self.named if name in inputs}
        return self.function(**inputs)


def prepare(reference: str, args: dict[str, Any], field: str) -> Callable[..., Any]:
    """A function from some episodes' inputs to their `RewardResult`s. It is async if the user's is.

    A function in TRL's style gives None, unless it is told that the episodes are a whole group.
    """
    reward = load(reference, args, field)
    declared = inspect.signature(reward.function).parameters
    reads_the_answer = "answer" in declared or (reward.style != "rljob" and any(map(_names_an_answer, declared)))
    reads_the_row = reward.style == "slime" or "row" in (*reward.positional, *reward.named)

    def call(episodes: list[RewardInputs], is_whole_group: bool) -> Any:
        if reward.style != "trl":
            return reward.call(episodes[0])
        for episode in episodes:
            episode["notes"] = {}
        return reward.call_on_group(episodes, [each["notes"] for each in episodes]) if is_whole_group else None

    def finish(returned: Any, episodes: list[RewardInputs], is_whole_group: bool) -> list[RewardResult] | None:
        if reward.style != "trl":
            results = [as_result(returned, "reward" if reward.style == "rljob" else "score")]
        elif is_whole_group:
            results = _group_results(returned, [each["notes"] for each in episodes])
        else:
            return None
        return [replace(each, reads_the_answer=reads_the_answer, reads_the_row=reads_the_row) for each in results]

    return usercode.followed_by(call, finish, usercode.is_async(reward.function))


def load(reference: str, args: dict[str, Any], field: str) -> RewardFunction:
    """Imports a reward's function, and tells its style by its parameters. Raises UserError unless it can be called."""
    function = usercode.load(reference, f"{field}.function")
    if not callable(function) or inspect.isclass(function):
        raise UserError(f"{field}.function is {reference!r}, which is not a function.")
    if _is_factory(function, args):
        try:
            function = function(**args)
        except Exception as error:
            raise UserError(f"{field}: {reference} failed on {field}.args: {usercode.describe(error)}") from None
        if not callable(function):
            raise UserError(f"{field}: {reference} reads no completion, and returned {function!r:.60}, not a function.")
        args = {}
    signature = inspect.signature(function)
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    names = [name for name, each in signature.parameters.items() if name not in args and each.kind not in variable]
    if peers.is_for_slime(names):
        return RewardFunction(function, "slime", args, [], [])
    if peers.is_for_trl(names):
        if not _takes_any_name(signature):
            _check_args(args, list(signature.parameters), names, field)
        return RewardFunction(function, "trl", args, [], [*names, *args.keys() & signature.parameters.keys()])
    if peers.is_for_verl(names):
        return RewardFunction(function, "verl", args, *_verl_parameters(signature, reference, args, field))
    return RewardFunction(function, "rljob", args, *_parameters(signature, reference, args, field))


def _is_factory(function: Callable[..., Any], args: dict[str, Any]) -> bool:
    """Whether it makes a reward from its settings, as `trl.rewards.get_soft_overlong_punishment` does."""
    signature = inspect.signature(function)
    if {*INPUTS, *peers.VERL_INPUTS, *peers.TRL_INPUTS} & signature.parameters.keys():
        return False
    if "Callable" in str(signature.return_annotation):
        return True
    has_settings_only = all(
        name in args or each.default is not each.empty for name, each in signature.parameters.items()
    )
    return has_settings_only and getattr(function, "__name__", "").startswith(("get_", "make_"))


def _takes_any_name(signature: inspect.Signature) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())


def _verl_parameters(
    signature: inspect.Signature, reference: str, args: dict[str, Any], field: str
) -> tuple[list[str], list[str]]:
    """What to pass by position and what by name. A first parameter of any other name takes the text."""
    known = [*peers.VERL_INPUTS, *args]
    declared = [
        each for each in signature.parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    positional = []
    if "solution_str" not in signature.parameters and declared[0].name not in known:
        positional = ["solution_str"]
    elif "solution_str" not in signature.parameters and not _takes_any_name(signature):
        raise UserError(f"{field}: {reference} asks for `ground_truth`, but not for the text. Name it `solution_str`.")
    for parameter in declared[len(positional) :]:
        if parameter.name not in known and parameter.default is parameter.empty:
            raise UserError(
                f"{field}: {reference} asks for `{parameter.name}`. Set it in {field}.args, or use only "
                f"{', '.join(peers.VERL_INPUTS)}."
            )
    taken = known if _takes_any_name(signature) else signature.parameters
    named = [name for name in known if name in taken and name not in positional]
    _check_args(args, named, [name for name in signature.parameters if name not in peers.VERL_INPUTS], field)
    return positional, named


def _parameters(
    signature: inspect.Signature, reference: str, args: dict[str, Any], field: str
) -> tuple[list[str], list[str]]:
    """What to pass by position and what by name."""
    known = [*INPUTS, *args]
    declared = signature.parameters
    unasked = ["args"] if "container" in args else ["args", "container"]  # which `**` does not take
    positional: list[str] = []
    named: list[str] = []
    for index, parameter in enumerate(declared.values()):
        required = parameter.default is parameter.empty
        if parameter.kind is parameter.VAR_KEYWORD:
            named += [name for name in known if name not in (*positional, *named, *unasked)]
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
    if "args" not in (*positional, *named):
        _check_args(args, positional + named, [name for name in declared if name not in INPUTS], field)
    return positional, named


def _check_args(args: dict[str, Any], passed: list[str], settings: list[str], field: str) -> None:
    if unused := [name for name in args if name not in passed]:
        known = ", ".join(settings) or "none"
        raise UserError(f"{field}.args.{unused[0]} is not a setting of this reward. It has {known}.")


def _names_an_answer(name: str) -> bool:
    return name.rpartition("_")[2].removesuffix("s") in _ANSWER_WORDS


def _would_starve(parameter: inspect.Parameter, taken: list[str]) -> bool:
    """Whether it is meant for the completion or the answer, and with its default would give one score for ever."""
    is_empty = parameter.default is None or (isinstance(parameter.default, str) and not parameter.default)
    if _names_an_answer(parameter.name):
        return is_empty and not {"row", "answer"} & {*taken}
    is_for_text = parameter.name in _NOT_COMPLETIONS or is_empty
    return is_for_text and not {"completion", "messages", "tokens", "stop_reason", "container"} & {*taken}


def _stands_in(parameter: inspect.Parameter, index: int) -> bool:
    """Whether it is `completion` or `row` by another name. A wrong guess would score nonsense in silence."""
    if parameter.kind is parameter.KEYWORD_ONLY:
        return False
    return parameter.name not in _NOT_COMPLETIONS if index == 0 else index == 1 and parameter.name in _ROW_NAMES


def _group_results(returned: Any, notes: list[dict[str, Any]]) -> list[RewardResult]:
    if not hasattr(returned, "__len__") or isinstance(returned, str | dict) or len(returned) != len(notes):
        raise ValueError(
            f"it returned {returned!r:.100}, not a list with a reward for each of {len(notes)} completions"
        )
    return [as_result(own | {"reward": reward}) for reward, own in zip(returned, notes, strict=True)]


def as_result(result: Any, key: str = "reward") -> RewardResult:
    """Checks what a reward returned. In a dict, the reward is under `key`."""
    named = dict(result) if isinstance(result, dict) else {key: result}
    if key not in named:
        raise ValueError(f"it returned {result!r:.100}, which has no `{key}` key")
    named["reward"] = named.pop(key)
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
