"""Runs a test that is written in Python, in another process than its program.

The test's process is the parent, and its exit status is the verdict. It has its own builtins and modules, and looks up
any other name in the program. The program's process was forked before the test was read, and so never holds it.
"""

from __future__ import annotations

import _thread
import builtins
import contextlib
import importlib
import io
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set

from rljob.sandbox.conventions import PROGRAM_MODULE, explain, load, new_module, undefined_names
from rljob.sandbox.link import Link
from rljob.sandbox.remote import SPECIAL_METHODS, RemoteClass, address_of, constructed

TYPE_CHECKING = False  # importing typing would slow every test
if TYPE_CHECKING:
    from typing import Any, NoReturn

TEST_MODULE = "checks"
_TEST_FILE = "<checks>"

# What tests use without importing it, because the reference solution did.
_IMPORTED = {
    "math": "isclose fabs isnan isinf inf nan pi sqrt floor ceil log exp sin cos",
    "collections": "Counter OrderedDict defaultdict deque namedtuple",
    "copy": "deepcopy",
    "datetime": "date datetime timedelta",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "numpy": "allclose array_equal",
    "pytest": "approx raises",
    "typing": "Any Dict List Optional Set Tuple",
}
_BROADCASTING = {
    "numpy": ("allclose",),
    "numpy.testing": ("assert_allclose", "assert_array_equal", "assert_almost_equal", "assert_array_almost_equal"),
}
_PLAIN_FORMS: dict[type, type] = {Mapping: dict, Set: set, deque: deque, Sequence: list}
LIBRARY_NAMES = {name: module for module, names in _IMPORTED.items() for name in names.split()}
MODULE_NAMES = {name: name for name in (*sys.stdlib_module_names, "numpy", "pytest")} | {"np": "numpy"}


class ProgramEnd(Link):
    """The program's end of the link. It does whatever the test asks."""

    trusts_peer = True

    def __init__(self, incoming: int, outgoing: int, source: str) -> None:
        super().__init__(incoming, outgoing)
        self._source = source
        self._names: dict[str, Any] = {}
        self._loop: Any = None
        self.builders["pickle"] = lambda pickled: importlib.import_module("pickle").loads(pickled)
        self.actions |= {"run": self._run, "name": self._look_up, "state": _state, "await": self._await}

    def broken(self, error: BaseException) -> NoReturn:
        os._exit(1)

    def borrow_class(self, handle: int, name: str, bases: tuple, *methods: str) -> type:
        """A program that is given the test's `Node` may make more of them."""
        kind = super().borrow_class(handle, name, bases, *methods)
        if kind.__name__ in undefined_names(self._source):
            self._names[kind.__name__] = kind
        return kind

    def _run(self) -> tuple[str | None, list[str]]:
        """What went wrong, and the names that it uses but never defines."""
        try:
            self._names = load(self._source, is_called=False)
        except Exception as error:
            return explain(error), []
        return None, undefined_names(self._source)

    def _look_up(self, name: str, classes: dict[str, type]) -> list[Any]:
        """The value in a list, which is empty if there is none. `classes` are the test's that the program lacks."""
        self._names.update(classes)
        return [self._names[name]] if name in self._names else []

    def _await(self, coroutine: Any) -> Any:
        self._loop = self._loop or importlib.import_module("asyncio").new_event_loop()
        return self._loop.run_until_complete(coroutine)


def _state(value: Any) -> Any:
    """What an object that defines equality is compared by: the plain value that it stands for, or its fields."""
    for kind, plain in _PLAIN_FORMS.items():
        if isinstance(value, kind):
            return plain(value)
    return "fields", type(value), vars(value) if hasattr(value, "__dict__") else object.__getstate__(value)


class CheckerEnd(Link):
    """The test's end of the link. The program may use what the test passed to it, and reach nothing from there."""

    trusts_peer = False

    def __init__(self, incoming: int, outgoing: int, program: int) -> None:
        super().__init__(incoming, outgoing)
        self._program = program  # its process id

    def finish(self, failure: str | None) -> NoReturn:
        """Ends both processes at once, so that no handler in the test can overrule it."""
        os.kill(self._program, signal.SIGKILL)
        os.waitpid(self._program, 0)
        os.write(2, (failure or "").encode(errors="replace"))
        os._exit(0 if failure is None else 1)

    def broken(self, error: BaseException) -> NoReturn:
        if not isinstance(error, EOFError | BrokenPipeError):
            self.finish(f"A value could not pass between the program and the test: {explain(error)}")
        status = os.waitstatus_to_exitcode(os.waitpid(self._program, 0)[1])
        os.write(2, b"The program ended before the test did.")
        os._exit(128 - status if status < 0 else 1)  # as a shell reports a signal, which tells of a time-out

    def describe(self, value: Any) -> tuple:
        """A library's objects, such as a compiled pattern, are pickled. Only the program unpickles."""
        kind = value if isinstance(value, type) else type(value)
        is_live = not isinstance(value, type) and (callable(value) or isinstance(value, Iterator))
        if not (is_live or address_of(value) or kind.__module__ == TEST_MODULE):
            with contextlib.suppress(Exception):
                return "pickle", importlib.import_module("pickle").dumps(value)
        return super().describe(value)

    def perform(self, action: str, *arguments: Any) -> Any:
        if not _is_permitted(action, *arguments):
            raise AttributeError(f"a program cannot use {arguments[1]!r} of this object of the test's")
        try:
            return super().perform(action, *arguments)
        except AssertionError as error:  # in a function that the test passed, where the program could catch it
            self.finish(explain(error, _TEST_FILE))


def _is_permitted(action: str, target: Any, name: Any = None, *_: Any) -> bool:
    """Frames, globals and `str.format` all lead to the expected values."""
    if action == "call":
        return address_of(target) is None and not _is_library_class(target)
    if action == "special":
        return name in (*SPECIAL_METHODS, "__str__", "__repr__", "__hash__", "send") and not _is_library_class(target)
    kind = target if isinstance(target, type) else type(target)
    if action == "set" and (target is kind or callable(getattr(kind, str(name), None))):  # it may be what compares
        return False
    if action == "get" and name in ("__name__", "__qualname__", "__doc__"):  # which decorators copy
        return True
    is_open = kind.__module__ == TEST_MODULE or isinstance(target, io.IOBase)
    return is_open and type(name) is str and not name.startswith("_") and name not in ("format", "format_map")


def _is_library_class(value: Any) -> bool:
    return isinstance(value, type) and value.__module__ != TEST_MODULE


def _is_record(value: Any) -> bool:
    """Whether it is a class of the test's that only holds fields, and so gives no answer away."""
    if not isinstance(value, type) or _is_library_class(value):
        return False
    own = [kind for kind in value.__mro__ if not _is_library_class(kind)]
    return not any(member for kind in own for name, member in vars(kind).items() if not name.startswith("_"))


class _TestBuiltins(dict):
    """The test's builtins. A name that neither they nor the test have is a library's, or else the program's."""

    def __init__(self, link: CheckerEnd, module: dict[str, Any], undefined: list[str], order: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in vars(builtins).items() if name not in order["subjects"]})
        self._link = link
        self._module = module
        self._undefined = undefined
        self._subjects = order["subjects"]
        if "datetime.date" in order["checks"] or "datetime.time" in order["checks"]:  # the module, and not its class
            self["datetime"] = importlib.import_module("datetime")
        self.has_used_program = False

    def __missing__(self, name: str) -> Any:
        if name in self._subjects or not (name in LIBRARY_NAMES or name in MODULE_NAMES):
            return self.from_program(name)
        if name in LIBRARY_NAMES:
            return getattr(importlib.import_module(LIBRARY_NAMES[name]), name)
        return importlib.import_module(MODULE_NAMES[name])

    def from_program(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        defined = {each: self._module.get(each) for each in self._undefined}
        classes = {key: kind for key, kind in defined.items() if _is_record(kind)}
        if not (found := self._link.ask("name", name, classes)):
            self._link.finish(f"The program does not define `{name}`.")
        self.has_used_program = True
        if name[0].isupper() and isinstance(found[0], RemoteClass):
            constructed(found[0])
        if callable(found[0]) and not self._undefined:  # a variable may change, and a class may be defined later
            self[name] = found[0]
        return found[0]


def check(link: CheckerEnd, order: dict[str, Any]) -> NoReturn:
    """Has the program run, runs the test, and exits with 0 if that reached its end."""
    try:
        link.takes_changes = order["takes_changes"]
        failure, undefined = link.ask("run")
        if failure is not None:
            link.finish(str(failure))
        module = new_module(TEST_MODULE)
        names = _TestBuiltins(link, module, undefined, order)
        module["__builtins__"] = names
        new_module(PROGRAM_MODULE).update(__getattr__=names.from_program, __all__=[])  # for `from solution import f`
        vars(_thread)["_excepthook"] = lambda thread: link.finish(explain(thread.exc_value, _TEST_FILE))
        _forbid_empty_matches(order["checks"])
        exec(compile(order["checks"], _TEST_FILE, "exec", dont_inherit=True), module)
        link.finish(None if names.has_used_program else "The test used nothing that the program defines.")
    except BaseException as error:
        link.finish(explain(error, _TEST_FILE, order["checks"]))


def _forbid_empty_matches(checks: str) -> None:
    """numpy finds an empty result close to anything that it broadcasts with, since no element differs."""

    def guarded(compare: Callable[..., Any]) -> Callable[..., Any]:
        def apply(*arguments: Any, **named: Any) -> Any:
            if len({sys.modules["numpy"].size(each) == 0 for each in arguments[:2]}) > 1:
                raise AssertionError("only one side is empty")
            return compare(*arguments, **named)

        return apply

    for module, functions in _BROADCASTING.items():
        for name in filter(checks.__contains__, functions):
            members = vars(importlib.import_module(module))
            members[name] = guarded(members[name])
