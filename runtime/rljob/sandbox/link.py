"""The link between a program's process and its test's: requests and replies, as lines of JSON over two pipes.

Plain values are copied, and what a call changed in its arguments is copied back. Anything else stays where it is, and
the other side gets a stand-in. Either side may call the other while it waits, as when a test passes a function.
"""

from __future__ import annotations

import _thread
import abc
import collections.abc
import contextlib
import io
import json
import sys
import types
from collections.abc import Callable

from rljob.sandbox.remote import COPIED, SPECIAL_METHODS, RemoteClass, address_of, remote_class, remote_object
from rljob.sandbox.values import PLAIN_TYPES, Packer, Unpacker, full_name

TYPE_CHECKING = False  # importing typing would slow every test
if TYPE_CHECKING:
    from typing import Any, NoReturn

_LONGEST_MESSAGE = 64 * 2**20


class Link(abc.ABC):
    """One end of the link."""

    trusts_peer: bool
    takes_changes = True  # whether what the peer did to the arguments of a call is copied back

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming = open(incoming, "rb")  # noqa: SIM115
        self._outgoing = open(outgoing, "wb")  # noqa: SIM115
        self._turn = _thread.RLock()
        self._lent: list[Any] = []
        self._handles: dict[int, int] = {}  # by the id of what was lent
        self._borrowed: dict[int, Any] = {}  # by the peer's handle
        self.constructed: set[int] = set()  # the peer's classes that the test names, and what it made of them
        self.builders: dict[str, Callable[..., Any]] = {
            "yours": self._lent.__getitem__,
            "same": lambda value: value,
            "known": self._borrowed.__getitem__,
            "class": self.borrow_class,
            "object": self._object,
            "generator": self._generator,
            "coroutine": self._coroutine,
        }
        self.actions: dict[str, Callable[..., Any]] = {
            "call": lambda target, arguments, *named: target(*arguments, **dict(named)),
            "special": lambda target, name, *arguments: getattr(type(target), name)(target, *arguments),
            "get": getattr,
            "set": setattr,
        }

    @abc.abstractmethod
    def broken(self, error: BaseException) -> NoReturn:
        """Ends the process, since the peer is gone or a message could not be read or written."""

    def ask(self, *request: Any) -> Any:
        """Has the peer do one of its `actions`, and returns or raises what that did."""
        with self._turn:
            try:
                has_raised, result = self._exchange(request)
            except BaseException as error:
                self.broken(error)
        if not has_raised:
            return result
        if isinstance(result, StopIteration) and not (request[0] == "special" and request[2] in ("__next__", "send")):
            raise RuntimeError("StopIteration")  # or it would end the test's `map` over its cases early
        raise result

    def serve(self) -> NoReturn:
        """Answers requests until the peer hangs up."""
        try:
            while True:
                self._answer(*self._receive()[1:])
        except BaseException as error:
            self.broken(error)

    def perform(self, action: str, *arguments: Any) -> Any:
        """Does what the peer asked."""
        return self.actions[action](*arguments)

    def describe(self, value: Any) -> tuple:
        """The tag and the parts of a value that is not plain."""
        if address := address_of(value):
            return "yours", address[1]
        if isinstance(value, type):
            return self._describe_class(value)
        if isinstance(value, types.GeneratorType):
            return "generator", self._lend(value), type(value)
        if isinstance(value, types.CoroutineType):
            return "coroutine", self._lend(value), type(value)
        if isinstance(value, Exception):
            return "object", self._lend(value), type(value), *value.args
        if (copy := _base_value(value)) is not None:
            return "object", self._lend(value), type(value), copy
        if (number := _number(value)) is not None:
            return "same", number
        return "object", self._lend(value), type(value)

    def borrow_class(self, handle: int, name: str, bases: tuple, *methods: str) -> type:
        """Our own class of that name if it is a plain type or an exception, and otherwise a stand-in."""
        module, _, short_name = name.rpartition(".")
        ours = vars(sys.modules[module]).get(short_name) if module in sys.modules else None
        if name == "builtins.NoneType":
            ours = type(None)
        is_shared = isinstance(ours, type) and (name in PLAIN_TYPES or ours is object or issubclass(ours, Exception))
        self._borrowed[handle] = ours if is_shared else remote_class(self, handle, short_name, bases, methods)
        return self._borrowed[handle]

    def _exchange(self, request: tuple) -> tuple[bool, Any]:
        packer = Packer(self.describe)
        wants_output = sys.stdout is not sys.__stdout__ and not self.trusts_peer
        self._send("request", packer.pack(request), self.takes_changes, wants_output)
        while (message := self._receive())[0] == "request":
            self._answer(*message[1:])
        _, has_raised, packed, contents, output = message
        shared = packer.seen if self.takes_changes else []
        unpacker = Unpacker(self.builders, shared)
        result = unpacker.unpack(packed)
        unpacker.unpack_contents(shared, contents)
        if has_raised and not isinstance(result, Exception):
            raise TypeError("what was raised is not an exception")
        if wants_output:
            sys.stdout.write(output)
        return has_raised, result

    def _answer(self, packed: Any, wants_changes: bool, wants_output: bool) -> None:
        unpacker = Unpacker(self.builders)
        request = unpacker.unpack(packed)
        output = io.StringIO()
        has_raised = False
        with contextlib.redirect_stdout(output) if wants_output and self.trusts_peer else contextlib.nullcontext():
            try:
                result = self.perform(*request)
            except Exception as error:
                has_raised = True
                result = error
        shared = unpacker.seen if wants_changes else []
        packer = Packer(self.describe, shared)
        self._send("reply", has_raised, packer.pack(result), packer.pack_contents(shared), output.getvalue())

    def _send(self, *message: Any) -> None:
        self._outgoing.write(json.dumps(message, check_circular=False).encode() + b"\n")
        self._outgoing.flush()

    def _receive(self) -> list:
        if not (line := self._incoming.readline(_LONGEST_MESSAGE)):
            raise EOFError
        return json.loads(line)

    def _lend(self, value: Any) -> int:
        if id(value) not in self._handles:
            self._handles[id(value)] = len(self._lent)
            self._lent.append(value)
        return self._handles[id(value)]

    def _describe_class(self, kind: type) -> tuple:
        if id(kind) in self._handles:
            return "known", self._lend(kind)
        members = set().union(*map(vars, kind.__mro__[:-1]))
        methods = [name for name in SPECIAL_METHODS if name in members]
        return "class", self._lend(kind), full_name(kind), kind.__bases__, *methods

    def _object(self, handle: int, kind: type, *value: Any) -> Any:
        self.constructed.discard(handle)  # it is a result now, as when `Solution().area(2)` returns `self`
        if not isinstance(kind, RemoteClass) and issubclass(kind, Exception):
            # A library's constructor takes other arguments than it keeps.
            return kind(*value) if kind.__module__ == "builtins" else kind.__new__(kind, *value)
        if handle not in self._borrowed:
            stand_in = kind if isinstance(kind, RemoteClass) else remote_class(self, -1, kind.__name__, (), ())
            self._borrowed[handle] = remote_object(self, handle, stand_in, *value)
        return self._borrowed[handle]

    def _generator(self, handle: int, kind: type) -> collections.abc.Generator:
        """A real generator that follows the peer's, so that a test can tell that it is one."""
        theirs = self._object(handle, kind)
        sent = None
        while True:
            try:
                item = self.ask("special", theirs, "send", sent)
            except StopIteration as end:
                return end.value
            sent = yield item

    async def _coroutine(self, handle: int, kind: type) -> Any:
        return self.ask("await", self._object(handle, kind))


def _base_value(value: Any) -> Any:
    """For an instance of a subclass of one of `COPIED`, the value that it has as that, whatever it overrides."""
    for base in COPIED:
        if isinstance(value, base):
            return frozenset(value) if base is frozenset else base(*base.__getnewargs__(value))  # type: ignore
    return None


def _number(value: Any) -> int | float | None:
    """Another library's number, such as sympy's, as Python's."""
    if numbers := sys.modules.get("numbers"):
        if isinstance(value, numbers.Integral):
            return int(value)
        if isinstance(value, numbers.Number) and hasattr(value, "__float__"):
            return float(value)
    return None
