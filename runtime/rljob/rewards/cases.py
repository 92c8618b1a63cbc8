"""The `code` reward's test cases: the layouts that datasets have, how each is run, and when its output matches."""

import json
import math
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from rljob.rewards.asserts import PythonTest, read_test
from rljob.sandbox import Program, Result, Sandbox, arguments_text

_TOLERANCE = 1e-6
_NOISE = 1e-12  # an expected value below this is 0 with a rounding error
_LONGEST_INTEGER = 4000  # digits; Python refuses to convert many more, since that takes quadratic time
_NUMBER = re.compile(
    r"[-+]?(?:0|[1-9][0-9]*|(?=\.[0-9]))(?:\.(?P<places>[0-9]+))?(?P<exponent>[eE](?(places)[-+]?|[-+])[0-9]{1,3})?"
)
_SEPARATOR = re.compile(r"([\s,()\[\]])")
_HAS_DECIMAL = re.compile(r"[0-9]\.[0-9]")
_INTEGER_KEY = re.compile(r"0|-?[1-9][0-9]{0,99}")
_COMPRESSED = re.compile(r"eJ[A-Za-z0-9+/]{20,}={0,2}")
_NAME_KEYS = ("fn_name", "func_name")
_CALL_TYPES = ("functional", "function_call")


@dataclass(frozen=True)
class OutputTest:
    """Standard input, and what the program should print."""

    stdin: str
    expected: str


@dataclass(frozen=True)
class CallTest:
    """The arguments of a function, and what it should return."""

    function: str  # "" if the test does not say
    arguments: list[Any]
    expected: Any
    may_be_wrapped: bool = False  # as APPS and TACO wrap the results of some problems in a list


Case = PythonTest | OutputTest | CallTest


def cases_in(tests: Any) -> list[Case]:
    """The cases in a row's answer. Raises ValueError, with the remedy, for any that could not judge a program."""
    if isinstance(tests, str) and tests.lstrip().startswith(("[", "{")):
        tests = _from_json(tests, "the tests start as JSON does, but are")
    if isinstance(tests, str) and _COMPRESSED.fullmatch(tests):
        raise ValueError("the tests are compressed, as LiveCodeBench's private ones are. Decode them in data.transform")
    if isinstance(tests, dict) and {"inputs", "outputs"} <= tests.keys():
        return _from_columns(tests)
    return [_case(test) for test in (tests if isinstance(tests, list) and tests else [tests])]


def function_named_in(row: Any) -> str:
    """The `fn_name` or `func_name` of a row or a test, or of its `metadata`, where LiveCodeBench has it."""
    if not isinstance(row, dict):
        return ""
    metadata = row.get("metadata")
    if isinstance(metadata, str) and any(key in metadata for key in _NAME_KEYS):
        try:
            metadata = json.loads(metadata)
        except (ValueError, RecursionError):
            metadata = None
    places = [row, metadata] if isinstance(metadata, dict) else [row]
    names = [place.get(key) for place in places for key in _NAME_KEYS]
    return next((name for name in names if name and isinstance(name, str)), "")


def _from_columns(tests: dict[str, Any]) -> list[Case]:
    inputs = tests["inputs"]
    outputs = tests["outputs"]
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise ValueError("the tests' `inputs` and `outputs` should be lists of the same length")
    if not inputs:
        raise ValueError("the tests' `inputs` are empty. Add a test, or leave the row out with data.transform")
    pairs = zip(inputs, outputs, strict=True)
    if function := function_named_in(tests):
        return [_call(function, arguments, expected) for arguments, expected in pairs]
    return [OutputTest(_joined(stdin), _joined(expected)) for stdin, expected in pairs]


def _case(test: Any) -> Case:
    if isinstance(test, str):
        try:
            return read_test(test)
        except ValueError as fault:
            raise ValueError(f"the test {test!r:.60} {fault}") from None
    if isinstance(test, dict) and {"input", "output"} <= test.keys():
        kind = test.get("testtype") or test.get("type")
        function = function_named_in(test)
        if kind in _CALL_TYPES or (function and not str(kind).startswith("stdin")):
            return _call(function, test["input"], test["output"])
        if isinstance(test["input"], str) and isinstance(test["output"], str):
            return OutputTest(test["input"], test["output"])
    raise ValueError(f"a test is Python with asserts, or `input` and `output` as text, but not {test!r:.100}")


def _joined(lines: Any) -> str:
    if isinstance(lines, str):
        return lines
    if isinstance(lines, list) and all(isinstance(line, str) for line in lines):
        return "".join(line.removesuffix("\n") + "\n" for line in lines)
    raise ValueError(f"an input or output is text or a list of lines, but not {lines!r:.60}. For a call, add `fn_name`")


def _call(function: str, arguments: Any, expected: Any) -> CallTest:
    """LiveCodeBench has text: a line of JSON for each argument. APPS and TACO have a list of the arguments."""
    if function and not function.isidentifier():
        raise ValueError(f"the tests call {function!r:.60}, which is not the name of a function. Fix it")
    if isinstance(arguments, str):
        lines = [line for line in arguments.split("\n") if line.strip()]
        complaint = "each line of a call's input is an argument, but {!r:.60} is"
        values = [_from_json(line, complaint.format(line)) for line in lines]
        if isinstance(expected, str):
            expected = _from_json(expected, f"a call's output is its result, but {expected!r:.60} is")
        return CallTest(function, values, expected)
    if not isinstance(arguments, list):
        raise ValueError(f"a call's input is a list of its arguments, but not {arguments!r:.60}. Put it in a list")
    if odd := _not_json([arguments, expected]):
        raise ValueError(f"a call's input and output are JSON's values, but {odd[0]!r:.60} is not. Write an assert")
    is_wrapped = isinstance(expected, list) and len(expected) == 1
    return CallTest(function, [_with_integer_keys(each) for each in arguments], expected, is_wrapped)


def _not_json(value: Any) -> list[Any]:
    """The parts of a value that JSON does not have, such as a date from YAML or Parquet."""
    if isinstance(value, list | dict):
        return [odd for each in (value.values() if isinstance(value, dict) else value) for odd in _not_json(each)]
    return [] if isinstance(value, str | int | float | None) else [value]


def _with_integer_keys(argument: Any) -> Any:
    """JSON made text of them. APPS's and TACO's harnesses undo that too."""
    if isinstance(argument, dict) and all(_INTEGER_KEY.fullmatch(str(key)) for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def _from_json(text: str, complaint: str) -> Any:
    try:
        is_short = len(text) < _LONGEST_INTEGER
        return json.loads(text, parse_int=None if is_short else lambda digits: int(_integer_or_decimal(digits)))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{complaint} not valid JSON ({error}). Fix that") from None


def _integer_or_decimal(digits: str) -> int | Decimal:
    """A long integer is read as a Decimal, which takes linear time."""
    return int(digits) if len(digits) < _LONGEST_INTEGER else Decimal(digits)


def same_result(result: Any, expected: Any) -> bool:
    """Whether they are equal as JSON's values, with a tolerance where a float is expected."""
    if isinstance(expected, list):
        return isinstance(result, list) and len(result) == len(expected) and all(map(same_result, result, expected))
    if isinstance(expected, dict):
        wanted = {str(key): value for key, value in expected.items()}
        has_keys = isinstance(result, dict) and result.keys() == wanted.keys()
        return has_keys and all(same_result(result[key], value) for key, value in wanted.items())
    if isinstance(expected, float) and type(result) in (int, float):
        return _same_word(repr(result), repr(expected), True)
    return bool(result == expected)


def first_difference(output: str, expected: str, prints_decimals: bool) -> str | None:
    """Where the output is wrong. Space at the ends of lines does not count.

    `prints_decimals` says whether any of the problem's answers has a decimal. Then `2.0` may stand for `2`.
    """
    lines = _lines(output)
    wanted = _lines(expected)
    for number, (line, right) in enumerate(zip(lines, wanted, strict=False), 1):
        if line != right and not _same_numbers(line, right, prints_decimals):
            return f"line {number} of the output is {line!r:.80}, not {right!r:.80}"
    return None if len(lines) == len(wanted) else f"the output has {len(lines)} lines, not {len(wanted)}"


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().splitlines()]


def _same_numbers(line: str, right: str, prints_decimals: bool) -> bool:
    words = _SEPARATOR.split(line)
    wanted = _SEPARATOR.split(right)
    pairs = zip(words, wanted, strict=False)
    return len(words) == len(wanted) and all(_same_word(word, each, prints_decimals) for word, each in pairs)


def _same_word(word: str, right: str, prints_decimals: bool) -> bool:
    if word == right:
        return True
    given = _NUMBER.fullmatch(word)
    wanted = _NUMBER.fullmatch(right)
    if not (given and wanted):
        return False
    if not (wanted["places"] or wanted["exponent"]):
        return prints_decimals and Decimal(word) == Decimal(right)
    value = Decimal(word)
    target = Decimal(right)
    are_whole = value == value.to_integral_value() and target == target.to_integral_value()
    if are_whole and not (given["exponent"] or wanted["exponent"]):
        return value == target
    places = math.inf if wanted["exponent"] else len(wanted["places"])
    return math.isfinite(target) and abs(float(value) - float(target)) <= _tolerance(abs(float(target)), places)


def _tolerance(size: float, places: float) -> float:
    """One in a million, absolute or relative, for an expected value of this size with this many decimal places."""
    tolerance = _TOLERANCE * max(1, size)
    rounding = 0.5001 * 10**-places
    if places < 4:
        tolerance = min(tolerance, rounding)  # prices that are a cent apart differ
    elif places < 6:
        tolerance = max(tolerance, rounding)  # LeetCode's answers have five places
    return min(tolerance, size / 10) if size > _NOISE else tolerance  # small values differ


def names_in(case: Case, function: str) -> str:
    """Text with the names that the case takes from the program."""
    if isinstance(case, CallTest):
        return f"Solution {case.function or function}"
    return case.source if isinstance(case, PythonTest) else ""


class CaseRunner:
    """One program's run through a row's cases, each in a fresh sandbox."""

    def __init__(self, sandbox: Sandbox, program: Program, cases: list[Case], function: str) -> None:
        self._sandbox = sandbox
        self._program = program
        self._function = function
        outputs = [case.expected for case in cases if isinstance(case, OutputTest)]
        self._prints_decimals = any(map(_HAS_DECIMAL.search, outputs))
        # If every result is a list of one, that may or may not be a wrapper. The first test that passes settles it.
        is_open = all(case.may_be_wrapped for case in cases if isinstance(case, CallTest))
        self._unwrapping = [True, False] if is_open else [False]

    async def failure(self, case: Case) -> str | None:
        """Why the program fails the case, if it does."""
        if isinstance(case, OutputTest):
            return await self._wrong_output(case)
        if isinstance(case, CallTest):
            return await self._wrong_result(case)
        result = await self._run(checks=case.source, subjects=case.subjects, takes_changes=case.takes_changes)
        return result.error

    async def _wrong_output(self, case: OutputTest) -> str | None:
        result = await self._run(stdin=case.stdin, output_bytes=2 * len(case.expected) + Program.output_bytes)
        return result.error or first_difference(result.output, case.expected, self._prints_decimals)

    async def _wrong_result(self, case: CallTest) -> str | None:
        room = 6 * len(arguments_text([case.expected])) + Program.output_bytes
        function = case.function or self._function
        result = await self._run(call=function, stdin=arguments_text(case.arguments), output_bytes=room)
        if result.error:
            return result.error
        try:
            returned = json.loads(result.output, parse_int=_integer_or_decimal)
        except (ValueError, RecursionError):
            return "the program ended before the call returned"
        for unwraps in self._unwrapping:
            if same_result(returned, case.expected[0] if unwraps else case.expected):
                self._unwrapping = [unwraps]
                return None
        return f"the call returned {result.output:.200}, which is wrong"

    async def _run(self, **how: Any) -> Result:
        """Keeps only an error's last line. What comes before it is the program's debugging."""
        result = await self._sandbox.run(replace(self._program, **how))
        return Result(result.output, result.error and result.error.rpartition("\n")[2])
