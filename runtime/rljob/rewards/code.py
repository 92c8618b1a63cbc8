"""The `code` reward: runs the completion's program against the row's test cases, which are its answer."""

from dataclasses import replace
from typing import Any

from rljob.rewards.asserts import PythonTest
from rljob.rewards.blocks import source_in
from rljob.rewards.cases import (
    CallTest,
    Case,
    OutputTest,
    cases_in,
    first_difference,
    function_named_in,
    has_decimals,
    result_in,
    same_result,
)
from rljob.sandbox import Program, Sandbox, arguments_text

_READ_CHARACTERS = 200
_WHY_CHARACTERS = 400


async def score(
    sandbox: Sandbox, completion: str, tests: Any, seconds: float | None, partial_credit: bool, row: Any = None
) -> dict[str, Any]:
    """1 if every test passes, or with `partial_credit` the share that do; what it ran; and the first failure."""
    cases = cases_in(tests)
    function = function_named_in(row)
    source = source_in(completion, " ".join(filter(None, (_names_in(case, function) for case in cases))))
    if not source.strip():
        return {"reward": 0.0, "read": None, "why": "there is no program"}
    trial = _Trial(sandbox, Program(source, seconds=seconds or Program.seconds), cases, function)
    failures: list[str] = []
    for number, case in enumerate(cases, 1):
        if failure := await trial.failure(case):
            failures.append(f"test {number}: {failure}"[:_WHY_CHARACTERS])
            if not partial_credit:
                break
    share = (len(cases) - len(failures)) / len(cases)
    return {
        "reward": share if partial_credit else float(not failures),
        "read": source.strip()[:_READ_CHARACTERS],
        "why": failures[0] if failures else None,
    }


def _names_in(case: Case, function: str) -> str:
    """Text with the names that the case takes from the program."""
    if isinstance(case, CallTest):
        return f"Solution {case.function or function}"
    return case.source if isinstance(case, PythonTest) else ""


class _Trial:
    """One program's run through a row's cases, each in a fresh sandbox."""

    def __init__(self, sandbox: Sandbox, program: Program, cases: list[Case], function: str) -> None:
        self._sandbox = sandbox
        self._program = program
        self._function = function
        self._prints_decimals = has_decimals(cases)
        # If every result is a list of one, that may or may not be a wrapper. The first test that passes settles it.
        is_open = all(case.may_be_wrapped for case in cases if isinstance(case, CallTest))
        self._unwrapping = [True, False] if is_open else [False]

    async def failure(self, case: Case) -> str | None:
        """Why the program fails the case, if it does."""
        if isinstance(case, OutputTest):
            return await self._wrong_output(case)
        if isinstance(case, CallTest):
            return await self._wrong_result(case)
        program = replace(self._program, checks=case.source, subjects=case.subjects, takes_changes=case.takes_changes)
        return _last_line((await self._sandbox.run(program)).error)

    async def _wrong_output(self, case: OutputTest) -> str | None:
        room = 2 * len(case.expected) + Program.output_bytes
        result = await self._sandbox.run(replace(self._program, stdin=case.stdin, output_bytes=room))
        return _last_line(result.error) or first_difference(result.output, case.expected, self._prints_decimals)

    async def _wrong_result(self, case: CallTest) -> str | None:
        room = 6 * len(arguments_text([case.expected])) + Program.output_bytes
        call = replace(self._program, call=case.function or self._function, stdin=arguments_text(case.arguments))
        result = await self._sandbox.run(replace(call, output_bytes=room))
        if result.error:
            return _last_line(result.error)
        try:
            returned = result_in(result.output)
        except ValueError:
            return "the program ended before the call returned"
        for unwraps in self._unwrapping:
            if same_result(returned, case.expected[0] if unwraps else case.expected):
                self._unwrapping = [unwraps]
                return None
        return f"the call returned {result.output:.200}, which is wrong"


def _last_line(error: str | None) -> str | None:
    """What comes before it is the program's debugging."""
    return error and error.rpartition("\n")[2]
