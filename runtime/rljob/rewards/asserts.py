"""Reads a test in Python, and refuses one that could not judge a program rightly. Tests are parsed here, never run."""

import ast
import builtins
import functools
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from rljob.sandbox.checker import LIBRARY_NAMES, MODULE_NAMES
from rljob.sandbox.conventions import PROGRAM_MODULE, free_names

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LIBRARY = frozenset({*vars(builtins), *LIBRARY_NAMES})
# Of those names, the ones that tests compare with. A test is about one of these only if it has no other to be about.
_TOOLS = frozenset(
    "abs all allclose any approx array_equal bool dict fabs float frozenset int isclose isinstance len list "  # noqa: SIM905
    "print raises range repr round set sorted str tuple type zip".split()
)
_ONE_CALL = re.compile(r"assert +(\w+) *\([^\n;]*\s*")
_CATCHES_ASSERTS = {"AssertionError", "Exception", "BaseException"}
# What only works in the program's own process, by how a test spells it.
_OUT_OF_REACH = {
    **dict.fromkeys(("pandas", "pd", "torch"), "Pass and compare lists, dicts or numpy arrays"),
    **dict.fromkeys(("mock.patch", "sys.stdin", "builtins.input"), "Pass an argument, or use `input` and `output`"),
    **dict.fromkeys(
        ("inspect.getsource", "inspect.signature", "dataclasses.asdict", "vars", "__dict__", "__code__"),
        "Compare results and attributes",
    ),
}


@dataclass(frozen=True)
class PythonTest:
    """A test in Python, and how it is run."""

    source: str
    subjects: tuple[str, ...] = ()  # the program's names that are also a builtin's or a library's
    takes_changes: bool = True  # whether it sees what the program does to its arguments


@functools.lru_cache(256)  # a group's episodes have the same tests
def read_test(test: str) -> PythonTest:
    """Parses a test. Raises ValueError, which says what is wrong with it, and the remedy."""
    try:
        with warnings.catch_warnings(action="ignore"):
            code = compile(test, "<checks>", "exec", dont_inherit=True)
            if _is_simple(test, code.co_names):  # most are, and walking a tree takes several times as long
                return PythonTest(test)
            tree = ast.parse(test)
            names = _NameOwners(tree, free_names(test))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"is not valid Python: {error}. Fix it") from None
    if fault := _never_fails(tree) or _swallows(tree) or _out_of_reach(tree, names):
        raise ValueError(fault)
    return PythonTest(test, _subjects(tree, names), not _expects_from_arguments(tree, names))


def _is_simple(test: str, names: tuple[str, ...]) -> bool:
    """Whether it is one assert, whose only name is a function of the program's."""
    call = _ONE_CALL.fullmatch(test)
    return bool(call and names == (call[1],) and call[1] not in _LIBRARY and call[1] not in MODULE_NAMES)


class _NameOwners:
    """Whose each of a test's names is."""

    def __init__(self, tree: ast.Module, free: set[str]) -> None:
        self.free = free
        self.functions: set[str] = set()  # and classes
        self.imports: dict[str, str] = {}  # with their full names
        self.variables: set[str] = set()
        modules: set[str] = set()  # used as one, whether or not it is imported
        for node in ast.walk(tree):
            match node:
                case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
                    self.variables.add(name)
                case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                    self.functions.add(name)
                case ast.Import(names=aliases):
                    self.imports |= {each.asname or each.name.partition(".")[0]: each.name for each in aliases}
                case ast.ImportFrom(module=module, names=aliases):
                    self.imports |= {each.asname or each.name: f"{module}.{each.name}" for each in aliases}
                case ast.Attribute(value=ast.Name(id=name)) if name in MODULE_NAMES:
                    modules.add(name)
        self.from_program = {name for name, full in self.imports.items() if full.partition(".")[0] == PROGRAM_MODULE}
        self.program = free - _LIBRARY - modules | self.from_program - {"*"}


def _never_fails(tree: ast.Module) -> str | None:
    reached = list(_reached(tree))
    named = {node.id for node in reached if isinstance(node, ast.Name)}
    for node in tree.body:
        if isinstance(node, ast.If) and "__name__ == '__main__'" in ast.unparse(node.test):
            return "has a `__main__` guard, under which nothing runs. Write plain asserts, with no guard"
        if isinstance(node, _FUNCTIONS) and node.name.startswith(("test", "check")) and node.name not in named:
            return f"never calls `{node.name}`. End it with a call of `{node.name}`, for example with data.transform"
    if any(isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare) for node in reached):
        return "has a comparison whose result is not used. Put `assert` before it"
    if not any(map(_can_fail, reached)):
        return "runs no assert that can fail. Write one outside any function or class, as in `assert f(1) == 2`"
    return None


def _reached(tree: ast.Module) -> Iterator[ast.AST]:
    """The top level, and the functions that it names. Not methods, whose failures unittest's runners swallow."""
    waiting: list[ast.AST] = [tree]
    bodies: dict[str, list[ast.stmt]] = {}
    named: set[str] = set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, _FUNCTIONS):
            bodies[node.name] = node.body
        elif not isinstance(node, ast.ClassDef):
            yield node
            waiting += ast.iter_child_nodes(node)
            if isinstance(node, ast.Name):
                named.add(node.id)
        if not waiting:
            waiting = [statement for name in named & bodies.keys() for statement in bodies.pop(name)]


def _can_fail(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):  # such as numpy.testing.assert_allclose and pytest.raises
        return getattr(node.func, "attr", getattr(node.func, "id", "")).startswith(("assert", "raises"))
    return isinstance(node, ast.Raise) or (isinstance(node, ast.Assert) and not isinstance(node.test, ast.Tuple))


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return chain.from_iterable(map(ast.walk, nodes))


def _names_in(*nodes: ast.AST) -> set[str]:
    return {node.id for node in _walk(nodes) if isinstance(node, ast.Name)}


def _swallows(tree: ast.Module) -> str | None:
    """A handler around an assert lets a program pass that fails it, or that raises what the handler catches."""
    if not (guarded := [node for node in ast.walk(tree) if isinstance(node, ast.Try | ast.With)]):
        return None
    checking = _checking_functions(tree)
    last_checked = _last_checked(tree)
    for node in guarded:
        checks = [each for each in _walk(node.body) if _can_fail(each)]
        compares = any(map(_compares, checks)) or _names_in(*node.body) & checking
        # `assert False` or `raise` after a call only says that the call should have raised.
        raised = _CATCHES_ASSERTS | _names_in(*checks)
        for caught in _ignored(node, last_checked):
            if compares or (checks and (not caught or caught & raised)):
                return "catches an error around an assert and goes on, so a wrong program passes. Move the assert out"
    return None


def _compares(node: ast.AST) -> bool:
    return _can_fail(node) and not isinstance(getattr(node, "test", node), ast.Constant | ast.Raise)


def _checking_functions(tree: ast.Module) -> set[str]:
    """Those that assert, themselves or through others."""
    functions = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]
    uses = [(function.name, _names_in(function)) for function in functions]
    found: set[str] = set()
    for function in functions:
        if any(_compares(each) or isinstance(each, ast.Assert) for each in ast.walk(function)):
            found.add(function.name)
    while callers := {name for name, used in uses if used & found} - found:
        found |= callers
    return found


def _last_checked(tree: ast.Module) -> dict[str, int]:
    """For each name in a condition that can fail the test, the last such line."""
    lines: dict[str, int] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and any(map(_ends_test, _walk(node.body)))):
            lines |= {name: max(node.lineno, lines.get(name, 0)) for name in _names_in(node.test)}
    return lines


def _ignored(node: ast.Try | ast.With, last_checked: dict[str, int]) -> Iterator[set[str]]:
    """What each handler catches that neither fails nor leaves a trace for a later check. Empty for a bare `except`."""
    if isinstance(node, ast.With):
        for item in node.items:
            call = item.context_expr
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("suppress"):
                yield _names_in(*call.args)
        return
    if any(isinstance(each, ast.Return | ast.Continue | ast.Break) for each in node.finalbody):
        yield set()
    for handler in node.handlers:
        if any(map(_ends_test, ast.walk(handler))):
            continue
        tallies = _tallies([handler, *node.orelse, *node.body[-1:]])
        returns = any(isinstance(each, ast.Return) and each.value for each in ast.walk(handler))
        if not any(last_checked.get(name, 0) > handler.lineno for name in (last_checked if returns else tallies)):
            yield _names_in(handler.type) if handler.type else set()


def _ends_test(node: ast.AST) -> bool:
    exits = isinstance(node, ast.Call) and ast.unparse(node.func) in ("exit", "quit", "sys.exit", "pytest.fail")
    return exits or _can_fail(node)


def _tallies(nodes: list[ast.AST]) -> set[str]:
    """The variables in which these may count a failure or a pass."""
    found: set[str] = set()
    for node in _walk(nodes):
        match node:
            case ast.Assign(targets=[target]) | ast.AugAssign(target=target):
                found |= _names_in(target)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=target, attr="append" | "add"))):
                found |= _names_in(target)
    return found


def _out_of_reach(tree: ast.Module, names: _NameOwners) -> str | None:
    """The test runs in another process than the program."""
    spelt = {*names.free - names.program, *names.imports.values(), *(names.free & {"pd", "pandas", "torch"})}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id=owner), attr=attribute):
                spelt.add(f"{names.imports.get(owner, owner)}.{attribute}")
            case ast.ClassDef(bases=bases) if _names_in(*bases) & names.program:
                base = min(_names_in(*bases) & names.program)
                return f"derives a class from the program's `{base}`, which is in another process. Use instances"
            case ast.Call(func=function, args=[text, *_]) if _names_in(text):
                name = ast.unparse(function)
                if name in {"eval", "exec"} & names.free | {"pickle.loads"}:
                    return f"calls `{name}`, by which a program's result could take it over. Use ast.literal_eval"
        if isinstance(node, ast.Attribute) and node.attr.startswith("__"):
            spelt.add(node.attr)
    for name in sorted(spelt):
        for part in (name.partition(".")[0], name.removeprefix("unittest.")):
            if part in _OUT_OF_REACH:
                return f"uses `{part}`, which cannot reach the program in its own process. {_OUT_OF_REACH[part]}"
    return None


def _subjects(tree: ast.Module, names: _NameOwners) -> tuple[str, ...]:
    """The names of builtins and libraries that are under test, as `sum` is in `assert sum(10, 15) == 6`.

    All others are the test's own, so a program cannot replace what it is compared with.
    """
    subjects = names.program & MODULE_NAMES.keys() - names.from_program
    if not names.program:
        found = _candidates(tree, names)
        parts = [_candidates(node, names) - _TOOLS for node in tree.body if isinstance(node, ast.Assert)]
        if len(found - _TOOLS) > 1 and all(len(part) == 1 for part in parts) and set().union(*parts) == found - _TOOLS:
            return tuple(sorted(found - _TOOLS))
        subjects = found - _TOOLS or found
        if not subjects:
            raise ValueError("uses nothing that the program defines. Call the program's function, and do not define it")
        if len(subjects) > 1:
            raise ValueError(
                f"does not show which of {', '.join(sorted(subjects))} is the program's. "
                f"Start it with `from {PROGRAM_MODULE} import NAME`"
            )
    for node in tree.body:
        if isinstance(node, ast.Assert) and _names_in(node) <= names.free - names.program:
            alone = _candidates(node, names) - _TOOLS
            if len(alone) == 1:
                subjects |= alone
    return tuple(sorted(subjects))


def _candidates(tree: ast.AST, names: _NameOwners) -> set[str]:
    """The library's names that are handed to a function of the test's, or else those called on its own values."""
    handed: set[str] = set()
    found: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            if node.func.id in names.functions:
                handed |= {each.id for each in node.args if isinstance(each, ast.Name)}
            elif not _names_in(*node.args) & (names.functions | names.imports.keys() - MODULE_NAMES.keys()):
                found.add(node.func.id)
    library = names.free & _LIBRARY
    return {name for name in handed & library or found & library if not name.endswith(("Error", "Exception"))}


def _expects_from_arguments(tree: ast.Module, names: _NameOwners) -> bool:
    """Whether it works out what to expect from arguments that it has passed, and never looks for a change in them.

    In `assert f(items) == sorted(items)`, a program that could empty `items` would pass by returning `[]`.
    """
    if not names.variables:
        return False
    flow = _Flow(tree, names)
    if flow.is_stateful:
        return False
    clauses = [node.test for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    expects = False
    while clauses:
        clause = clauses.pop()
        match clause:
            case ast.BoolOp(values=parts):
                clauses += parts
            case ast.Compare(left=left, ops=[ast.Eq() | ast.In() | ast.LtE() | ast.Lt()], comparators=[right]) if (
                flow.has_result(left) != flow.has_result(right)
            ):
                result, other = (left, right) if flow.has_result(left) else (right, left)
                if flow.reads_argument(result) and not flow.reads_argument(other):
                    return False  # as in `items[: f(items)] == [1, 2]`
                expects |= bool(_names_in(other) & (flow.arguments | flow.derived))
            case _ if flow.reads_argument(clause):
                if not (isinstance(clause, ast.Call) and flow.has_result(clause)):  # as `isclose(f(x), sum(x))` is
                    return False
                expects = True
    return expects


class _Flow:
    """Which of a test's variables are passed to the program, hold its results, or are worked out from the former."""

    def __init__(self, tree: ast.Module, names: _NameOwners) -> None:
        self._callees = names.program | {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        self._results: set[str] = set()
        assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
        for node in assignments:
            if self.has_result(node.value):
                self._results |= _names_in(*node.targets)
                self._callees |= _names_in(*node.targets)
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and self._is_call(node)]
        users: dict[str, set[str]] = {}
        for call in calls:
            for name in _names_in(*call.args, *call.keywords) & names.variables - self._callees:
                users.setdefault(name, set()).add(ast.unparse(call.func))
        self.arguments = set(users)
        derived = [target for node in assignments if self.reads_argument(node.value) for target in node.targets]
        self.derived = _names_in(*derived) - self._results
        for_effect = [node.value for node in ast.walk(tree) if isinstance(node, ast.Expr) and self._is_call(node.value)]
        shares_argument = any(len(each) > 1 for each in users.values())
        self.is_stateful = shares_argument or bool(_names_in(*for_effect) & self.arguments)

    def has_result(self, tree: ast.AST) -> bool:
        return any(map(self._is_call, ast.walk(tree))) or bool(_names_in(tree) & self._results)

    def reads_argument(self, tree: ast.AST) -> bool:
        """Other than to pass it to the program."""
        waiting = [tree]
        while waiting:
            node = waiting.pop()
            if isinstance(node, ast.Name) and node.id in self.arguments:
                return True
            if not self._is_call(node):
                waiting += ast.iter_child_nodes(node)
        return False

    def _is_call(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and bool(_names_in(node.func) & self._callees)
