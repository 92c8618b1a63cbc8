"""The `code` reward: finds the completion's program, and runs it against the row's test cases, which are its answer."""

import ast
import builtins
import re
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

from rljob.core.reasoning import after_reasoning
from rljob.rewards.cases import CaseRunner, cases_in, function_named_in, names_in
from rljob.sandbox import Program, Sandbox

_READ_CHARACTERS = 200
_WHY_CHARACTERS = 400

_FENCE = "```"
_LANGUAGE = re.compile(r"`*[ \t]*(\w*)")
_DEFINED = re.compile(r"^(?:(?:async +)?def +|class +|(?=\w+ *= *lambda\b))(\w+)", re.MULTILINE)
_READS_INPUT = re.compile(r"\binput\(|\bstdin\.|(?:sys\.|/dev/|import )stdin\b|\b(?:open|read)\(0|\bfileinput\b")
_FAKES_INPUT = re.compile(r"^sys\.stdin *= *(?:io\.)?StringIO\(", re.MULTILINE)
_PRINTS = re.compile(r"\bprint\(|\bstdout\b")
_MOST_BLOCKS = 32  # the last ones; each may be completed from all before it
_LONGEST_PARSED = 100_000


async def score(
    sandbox: Sandbox, completion: str, tests: Any, seconds: float | None, partial_credit: bool, row: Any = None
) -> dict[str, Any]:
    """1 if every test passes, or with `partial_credit` the share that do; what it ran; and the first failure."""
    cases = cases_in(tests)
    function = function_named_in(row)
    source = source_in(completion, " ".join(filter(None, (names_in(case, function) for case in cases))))
    if not source.strip():
        return {"reward": 0.0, "read": None, "why": "there is no program"}
    runner = CaseRunner(sandbox, Program(source, seconds=seconds or Program.seconds), cases, function)
    failures: list[str] = []
    for number, case in enumerate(cases, 1):
        if failure := await runner.failure(case):
            failures.append(f"test {number}: {failure}"[:_WHY_CHARACTERS])
            if not partial_credit:
                break
    share = (len(cases) - len(failures)) / len(cases)
    return {
        "reward": share if partial_credit else float(not failures),
        "read": source.strip()[:_READ_CHARACTERS],
        "why": failures[0] if failures else None,
    }


def source_in(completion: str, checks: str) -> str:
    """The program: the last block of Python that defines a name in `checks`, or with none, that reads input.

    Failing that it is the last block, or else all the text. What it lacks and earlier blocks define is put before it.
    """
    text = after_reasoning(completion)
    found = [(language.lower(), code) for language, code in _fenced(text) if code.strip()]
    labelled = [code for language, code in found if language.startswith("py")]
    unlabelled = [code for language, code in found if not language]
    blocks = [textwrap.dedent(code) for code in (labelled or unlabelled)[-_MOST_BLOCKS:]]
    if len(blocks) < 2:
        return blocks[0] if blocks else text
    parsed = [_Block(code) for code in blocks]
    if checks:
        wanted = set(re.findall(r"\w+", checks))
        defining = [index for index, code in enumerate(blocks) if wanted.intersection(_DEFINED.findall(code))]
        return _completed(parsed[: defining[-1] + 1] if defining else parsed, wanted)
    programs = [_completed(parsed[: index + 1], set()) for index in range(len(parsed))]
    printing = [
        code
        for code, block in zip(programs, parsed, strict=True)
        if (_PRINTS.search(code) or not block.is_valid) and not _FAKES_INPUT.search(code)
    ]
    reading = [code for code in printing if _READS_INPUT.search(code)]
    printing = [code for code in printing if _PRINTS.search(code)]
    return (reading or printing or programs)[-1]


def _fenced(text: str) -> Iterator[tuple[str, str]]:
    """The language and the code of each block. One that was cut off runs to the end."""
    language: str | None = None
    lines: list[str] = []
    for line in text.split("\n"):
        before, fence, after = line.partition(_FENCE)
        if language is not None:
            is_quoted = any(quote in before and quote in after for quote in "'\"")
            if not fence or is_quoted:
                lines.append(line)
                continue
            yield language, "\n".join([*lines, before.rstrip()])
            line = after
        language = _opened_by(line)
        lines = []
    if language is not None:
        yield language, "\n".join(lines)


def _opened_by(line: str) -> str | None:
    """The language of the block that the line opens. A fence may open in mid-line if only its language follows."""
    if line.count(_FENCE) % 2 == 0:  # none, or ```inline code```
        return None
    before, _, after = line.rpartition(_FENCE)
    named = _LANGUAGE.match(after)
    assert named
    return named[1] if not before.strip("` \t") or after.rstrip() == named[1] else None


class _Statement:
    """An import, a definition or an assignment at the top of a block."""

    def __init__(self, node: ast.stmt) -> None:
        self.code = ast.unparse(node)
        self.needs = _used(node)
        self.defines = _bound(node)


class _Block:
    """A block of code. One that is not valid Python neither needs nor defines anything."""

    def __init__(self, code: str) -> None:
        self.code = code
        self.is_valid = False
        self.needs: set[str] = set()
        self.defines: set[str] = set()
        self.statements: list[_Statement] = []
        if len(code) > _LONGEST_PARSED:
            return
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(code)
            self.statements = [_Statement(node) for node in tree.body if _bound(node)]
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return
        self.is_valid = True
        self.defines = {name for statement in self.statements for name in statement.defines}
        self.needs = _used(tree) - self.defines


def _completed(blocks: list[_Block], wanted: set[str]) -> str:
    """The last block, after the latest earlier statements that define what it or the tests need."""
    *earlier, last = blocks
    statements = [statement for block in earlier for statement in block.statements]
    latest = {name: index for index, statement in enumerate(statements) for name in statement.defines}
    taken: set[int] = set()
    settled = set(last.defines)
    waiting = [*last.needs, *(name for name in wanted if name not in vars(builtins))]
    while waiting:
        name = waiting.pop()
        if name not in settled and name in latest and latest[name] not in taken:
            taken.add(latest[name])
            waiting += statements[latest[name]].needs
        settled.add(name)
    if settled - last.defines - latest.keys() - vars(builtins).keys() - wanted:
        taken.update(index for index, statement in enumerate(statements) if "*" in statement.defines)
    return "\n".join([*(statements[index].code for index in sorted(taken)), last.code])


def _used(tree: ast.AST) -> set[str]:
    """The names that are read, and bound nowhere within."""
    read: set[str] = set()
    bound: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            (read if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.stmt):
            bound |= _bound(node)
    return read - bound


def _bound(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = (each for target in targets for each in ast.walk(target) if isinstance(each, ast.Name))
        return {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return set()
