"""Stand-ins for the objects and classes that stay in the other process.

A test may use the program's objects: call them, read their attributes, iterate over them. But it never asks one how it
compares with a value, since the answer would be the verdict. What is withheld for that reason is decided here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

TYPE_CHECKING = False  # importing typing would slow every test
if TYPE_CHECKING:
    from typing import Any

    from rljob.sandbox.link import Link

COPIED = (int, float, complex, str, bytes, tuple, frozenset)
"""An instance of a subclass of these arrives with its value, and compares as its base does."""

_ADDRESS = "__remote__"
_DESCRIPTIONS = ("__name__", "__qualname__", "__doc__", "__members__", "__wrapped__")
# Methods of plain values by which tests compare.
_PREDICATES = ("startswith", "endswith", "issubset", "issuperset", "isdisjoint", "equals")


def _special(words: str) -> list[str]:
    return [f"__{word}__" for word in words.split()]


_HARMLESS = _special("iter next reversed len bool getitem setitem delitem enter int float index neg pos abs invert")
_ORDERINGS = _special("lt le gt ge")
_OPERATORS = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_ARITHMETIC = [f"__{form}{word}__" for word in _OPERATORS for form in ("", "r", "i")]
_DIFFERENCES = _special("sub rsub isub")


def address_of(value: Any) -> tuple[Link, int] | None:
    """The link and the handle of a stand-in."""
    return vars(value).get(_ADDRESS) if isinstance(value, Remote | RemoteClass) else None


def _link_of(value: Any) -> Link:
    return vars(value)[_ADDRESS][0]


def _ask(value: Any, action: str, *arguments: Any) -> Any:
    return _link_of(value).ask(action, value, *arguments)


def _is_constructed(value: Any) -> bool:
    """Whether the test made it itself, from a class that it names. Then its operators are what is being tested."""
    address = address_of(value)
    return address is not None and (address[0].trusts_peer or address[1] in address[0].constructed)


def constructed(value: Any) -> Any:
    """Notes that the test named or made this stand-in, and returns it."""
    if address := address_of(value):
        address[0].constructed.add(address[1])
    return value


def _attribute(self: Any, name: str) -> Any:
    is_special = name.startswith("__") and name not in _DESCRIPTIONS  # numpy's protocols would take the comparison
    if is_special or (name in _PREDICATES and not _is_constructed(self)):
        raise AttributeError(name)
    return _ask(self, "get", name)


def _set_attribute(self: Any, name: str, value: Any) -> None:
    if name.startswith("__"):
        object.__setattr__(self, name, value)
    else:
        _ask(self, "set", name, value)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: _ask(self, "special", name, *arguments)


def _operator(name: str) -> Callable[..., Any]:
    """An object that answered `result - expected` with 0, or `result < bound` with True, would pass any test."""

    def apply(self: Any, other: Any) -> Any:
        if _link_of(self).trusts_peer:
            return _ask(self, "special", name, other)
        has_plain_operand = address_of(other) is None
        if name in _ORDERINGS:
            is_allowed = _is_constructed(self) and _is_constructed(other)
        else:
            is_allowed = not has_plain_operand or (_is_constructed(self) and name not in _DIFFERENCES)
        if not is_allowed:
            return NotImplemented
        was_constructed = _is_constructed(self)
        result = _ask(self, "special", name, other)
        if has_plain_operand and (address_of(result) is None or isinstance(result, COPIED)):
            return NotImplemented
        return constructed(result) if was_constructed else result

    return apply


def _equals(self: Any, other: Any) -> Any:
    """By their states, which are compared here: a plain value, or the class and the fields."""
    if _link_of(self).trusts_peer:
        return _ask(self, "special", "__eq__", other)
    if self is other:
        return True
    state = _ask(self, "state")
    if address_of(state) and not isinstance(state, COPIED):
        return False
    return state == other


def _contains(self: Any, item: Any) -> bool:
    if _is_constructed(self):
        return _ask(self, "special", "__contains__", item)
    return item in iter(self)


def _exit(self: Any, kind: type | None, error: BaseException | None, _: Any) -> bool:
    """The program's context manager cannot swallow an error, which may be a failed assert."""
    return bool(_ask(self, "special", "__exit__", kind, error, None)) and _link_of(self).trusts_peer


SPECIAL_METHODS: dict[str, Callable[..., Any]] = {
    **{name: _forwarded(name) for name in _HARMLESS},
    **{name: _operator(name) for name in _ORDERINGS + _ARITHMETIC},
    "__call__": lambda self, /, *arguments, **named: _ask(self, "call", arguments, *named.items()),
    "__eq__": _equals,
    "__contains__": _contains,
    "__exit__": _exit,
}
"""A stand-in's class has those of these that the real class has."""


class Remote:
    """An object in the other process."""

    __getattr__ = _attribute
    __setattr__ = _set_attribute


class RemoteClass(type):
    """A class in the other process. It is the class of its instances' stand-ins, so `isinstance` and `except` work."""

    __getattr__ = _attribute
    __iter__ = _forwarded("__iter__")  # these three are for enumerations
    __len__ = _forwarded("__len__")
    __getitem__ = _forwarded("__getitem__")

    def __bool__(cls) -> bool:
        return True

    def __setattr__(cls, name: str, value: Any) -> None:
        _ask(cls, "set", name, value)

    def __call__(cls, /, *arguments: Any, **named: Any) -> Any:
        made = _ask(cls, "call", arguments, *named.items())
        return constructed(made) if _is_constructed(cls) else made


def remote_class(link: Link, handle: int, name: str, bases: Iterable[type], methods: Iterable[str]) -> RemoteClass:
    """`bases` are the real class's, as they arrived, and `methods` names its special methods."""
    kept = [base for base in bases if isinstance(base, RemoteClass) or base in COPIED or issubclass(base, Exception)]
    members: dict[str, Any] = {"__str__": _forwarded("__str__"), "__repr__": _forwarded("__repr__")}
    if not any(issubclass(base, (*COPIED, Exception)) for base in kept):
        members |= {method: SPECIAL_METHODS[method] for method in methods}
    if "__eq__" in members:
        members["__hash__"] = _forwarded("__hash__") if link.trusts_peer else lambda _: 0
    return RemoteClass(name, (*kept, Remote), members | {_ADDRESS: (link, handle)})


def remote_object(link: Link, handle: int, kind: RemoteClass, *value: Any) -> Remote:
    """`value` is given for an instance of one of `COPIED`, and is the arguments of an exception."""
    base: Any = next((base for base in kind.__mro__ if not issubclass(base, Remote)), object)
    made = base.__new__(kind, *value)
    if isinstance(made, Exception):
        object.__setattr__(made, "args", value)
    vars(made)[_ADDRESS] = (link, handle)
    return made
