"""Runs a program as contest judges do: with deep recursion, /dev/stdin and LeetCode's implicit imports."""

from __future__ import annotations

import _thread
import builtins
import functools
import importlib
import io
import marshal
import os
import symtable
import sys
import types
from collections.abc import Callable, Iterator

TYPE_CHECKING = False  # importing typing would slow every test
if TYPE_CHECKING:
    from typing import Any, NoReturn

PROGRAM_MODULE = "solution"
PROGRAM_FILE = "<program>"
STACK_BYTES = 512 * 2**20

_RECURSION_LIMIT = 100_000
_STREAMS = {
    path: number
    for number, name in enumerate(("stdin", "stdout", "stderr"))
    for path in (f"/dev/{name}", f"/dev/fd/{number}", f"/proc/self/fd/{number}")
}
# LeetCode and the harnesses of LiveCodeBench, APPS and TACO import these, and their names. The first to have one wins.
_IMPLICIT = (
    "collections functools itertools math heapq bisect typing operator string copy sys re random datetime io json "
    "statistics fractions time sortedcontainers"
)


class ListNode:
    """LeetCode's linked list."""

    def __init__(self, val: Any = 0, next: ListNode | None = None) -> None:
        self.val = val
        self.next = next


class TreeNode:
    """LeetCode's binary tree."""

    def __init__(self, val: Any = 0, left: TreeNode | None = None, right: TreeNode | None = None) -> None:
        self.val = val
        self.left = left
        self.right = right


def adopt() -> None:
    """Lifts the interpreter's own limits, and stands in for the files and the address space that the sandbox lacks."""
    sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(_RECURSION_LIMIT)
    real_open = io.open
    real_os_open = os.open
    real_stack_size = _thread.stack_size

    def stream(path: Any) -> int | None:
        number = _STREAMS.get(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None
        return None if number is None else os.dup(number)

    def open_file(file: Any, *arguments: Any, **named: Any) -> Any:
        return real_open(stream(file) or file, *arguments, **named)

    vars(builtins)["open"] = open_file
    vars(io)["open"] = open_file
    vars(os)["open"] = lambda path, *arguments, **named: stream(path) or real_os_open(path, *arguments, **named)
    vars(_thread)["stack_size"] = lambda size=0: real_stack_size(min(size, STACK_BYTES))


def new_module(name: str) -> dict[str, Any]:
    """The names of an empty module, which `import` then finds."""
    sys.modules[name] = types.ModuleType(name)
    return vars(sys.modules[name])


def load(source: str, is_called: bool, module_name: str = PROGRAM_MODULE) -> dict[str, Any]:
    """Runs the program, and returns its names.

    A signature may use `typing`'s names, which prompts import. The other implicit imports are only for `class Solution`
    and for call tests, since elsewhere a missing import is the program's mistake.
    """
    code = compile(source, PROGRAM_FILE, "exec", dont_inherit=True)
    names = new_module(module_name)
    names["__file__"] = PROGRAM_FILE
    if undefined := undefined_names(source):
        names.update(_implicit(undefined, is_called or "Solution" in code.co_names))
    exec(code, names)
    return names


@functools.cache
def undefined_names(source: str) -> list[str]:
    """The global names that the program uses, and that neither it nor the builtins define."""
    return sorted(name for name in free_names(source) - vars(builtins).keys() if not name.startswith("_"))


def free_names(source: str) -> set[str]:
    """The global names that the source uses and never binds."""
    top = symtable.symtable(source, PROGRAM_FILE, "exec")
    used: set[str] = set()
    defined: set[str] = set()
    tables = [top]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is top or symbol.is_global():
                is_bound = symbol.is_assigned() or symbol.is_imported()
                (defined if is_bound else used).add(symbol.get_name())
    return used - defined


def _implicit(undefined: list[str], has_all: bool) -> Iterator[tuple[str, Any]]:
    modules = _IMPLICIT.split() if has_all else []
    for name in undefined:
        if name in ("ListNode", "TreeNode"):
            yield name, globals()[name]
        elif name in modules or (has_all and name == "np"):
            yield name, importlib.import_module("numpy" if name == "np" else name)
        elif has_all or (name[0].isupper() and name not in ("Counter", "OrderedDict")):
            for members in map(_members, modules or ["typing"]):
                if name in members:
                    yield name, members[name]
                    break


def _members(module: str) -> dict[str, Any]:
    try:
        return vars(importlib.import_module(module))
    except ImportError:  # sortedcontainers, unless the job has it
        return {}


def call(source: str, function_name: str) -> NoReturn:
    """Calls one function with the arguments on standard input, and writes only its result, as JSON."""
    import json

    arguments = marshal.loads(bytes.fromhex(sys.stdin.read()))
    with open(os.dup(1), "w") as results:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        function = _entry_point(load(source, is_called=True), function_name, len(arguments))
        results.write(json.dumps(function(*arguments), default=_as_json))
    os._exit(0)


def _entry_point(names: dict[str, Any], wanted: str, argument_count: int) -> Callable[..., Any]:
    """The method of `Solution`, or else the function. With no name, the only one that no other one uses."""
    owner = names["Solution"]() if isinstance(names.get("Solution"), type) else None
    if wanted:
        if function := getattr(owner, wanted, None) or names.get(wanted):
            return function
        sys.exit(f"The program does not define `{wanted}`.")
    import inspect

    members = names if owner is None else {name: getattr(owner, name) for name in vars(type(owner))}
    codes = {name: getattr(inspect.unwrap(value), "__code__", None) for name, value in members.items()}
    own = {name: code for name, code in codes.items() if code and code.co_filename == PROGRAM_FILE}
    used = {other for name, code in own.items() for other in _names_in(code) if other != name}
    public = [name for name in own if not name.startswith("_") and name != "main"]
    fitting = [name for name in public if _takes(members[name], argument_count)]
    found = [name for name in fitting if name not in used] or fitting
    if len(found) != 1:
        sys.exit(f"The row names no function, and the program has {len(found)} that the test could mean.")
    return members[found[0]]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _takes(function: Callable[..., Any], argument_count: int) -> bool:
    import inspect

    try:
        inspect.signature(function).bind(*range(argument_count))
    except TypeError:
        return False
    return True


def _as_json(value: Any) -> Any:
    """numpy's values, and numbers such as Decimal and Fraction."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__float__"):
        return int(value) if value == int(value) else float(value)
    raise TypeError(f"the result holds a {type(value).__name__}, which is not a number, text, a list or a dict")


def explain(error: BaseException, file: str = PROGRAM_FILE, source: str = "") -> str:
    """The error, after the number of the last line of `file` that it came through, or that line of `source`."""
    import traceback

    numbers = [number for frame, number in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
    text = "".join(traceback.format_exception_only(error)).strip()
    if numbers and source:
        return f"{text:.300} in `{source.splitlines()[numbers[-1] - 1].strip():.200}`"
    return f"line {numbers[-1]}: {text}" if numbers else text
