"""Plain values as JSON, for the link between a program and its test.

A value is a JSON scalar, or a list of a tag and its parts. Unpacking calls only the constructors that are listed here,
so whatever the program sends, the test gets built-in and library types with their own comparisons.
"""

from __future__ import annotations

import collections
import importlib
import itertools
import sys
from collections.abc import Callable, Iterable

TYPE_CHECKING = False  # importing typing would slow every test
if TYPE_CHECKING:
    from typing import Any

_SCALARS = frozenset({type(None), bool, int, float, str})
_AS_TEXT = ("decimal.Decimal", "fractions.Fraction", "uuid.UUID", "pathlib.PosixPath", "pathlib.PurePosixPath")
_AS_ISO = ("datetime.date", "datetime.time", "datetime.datetime")
_ARRAY = "numpy.ndarray"

# What makes an empty container of each kind, besides its type.
_CONTAINERS: dict[str, Callable[[Any], tuple]] = {
    **dict.fromkeys(("builtins.list", "builtins.dict", "builtins.set", "builtins.bytearray"), lambda _: ()),
    **dict.fromkeys(("collections.Counter", "collections.OrderedDict"), lambda _: ()),
    "collections.defaultdict": lambda value: (value.default_factory,),
    "collections.deque": lambda value: ((), value.maxlen),
    "array.array": lambda value: (value.typecode,),
    _ARRAY: lambda value: (value.shape, value.dtype.str),
}
# The arguments of each immutable type's constructor.
_IMMUTABLES: dict[str, Callable[[Any], tuple]] = {
    "builtins.complex": lambda value: (value.real, value.imag),
    "builtins.range": lambda value: (value.start, value.stop, value.step),
    "builtins.slice": lambda value: (value.start, value.stop, value.step),
    "datetime.timedelta": lambda value: (value.days, value.seconds, value.microseconds),
    **dict.fromkeys(_AS_TEXT, lambda value: (str(value),)),
    **dict.fromkeys(_AS_ISO, lambda value: (value.isoformat(),)),  # for `fromisoformat`
}
# The types that their constructor does not rebuild: how each is taken apart, and put together.
_OTHERS: dict[str, tuple[Callable[[Any], Iterable], Callable[..., Any]]] = {
    "builtins.tuple": (iter, lambda *items: items),
    "builtins.frozenset": (iter, lambda *items: frozenset(items)),
    "builtins.bytes": (lambda value: [value.hex()], bytes.fromhex),
    "builtins.dict_keys": (iter, lambda *keys: dict.fromkeys(keys).keys()),
    "builtins.dict_values": (iter, lambda *values: dict(enumerate(values)).values()),
    "builtins.dict_items": (iter, lambda *items: dict(items).items()),
    "builtins.ellipsis": (lambda _: (), lambda: ...),
    "builtins.NotImplementedType": (lambda _: (), lambda: NotImplemented),
}
PLAIN_TYPES = frozenset({*_CONTAINERS, *_IMMUTABLES, *_OTHERS, *(f"builtins.{kind.__name__}" for kind in _SCALARS)})


def full_name(kind: type) -> str:
    """Its module and name. Python 3.13 moved some classes into private submodules."""
    return f"{str(kind.__module__).partition('._')[0]}.{kind.__name__}"


def _type_named(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


class Packer:
    """Packs the values of one message. A value that occurs again is sent as its number, so aliases and cycles hold."""

    def __init__(self, describe: Callable[[Any], tuple], seen: Iterable = ()) -> None:
        """`describe` gives the tag and the parts of a value that is not plain. `seen` is what a reply may refer to."""
        self._describe = describe
        self.seen = list(seen)
        self._numbers = {id(value): number for number, value in enumerate(self.seen)}

    def pack(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        if tag := _container_tag(value):
            head = self._pack_all(_CONTAINERS[tag](value))
            self._note(value)
            return [tag, head, self._pack_all(_contents(value))]
        tag, *parts = _taken_apart(value) or self._describe(value)
        packed = [tag, *self._pack_all(parts)]
        self._note(value)
        return packed

    def pack_contents(self, values: Iterable) -> list:
        """What each container among the values holds now."""
        return [self._pack_all(_contents(value)) for value in values if _container_tag(value)]

    def _pack_all(self, values: Iterable) -> list:
        return [value if type(value) in _SCALARS else self.pack(value) for value in values]

    def _note(self, value: Any) -> None:
        self._numbers[id(value)] = len(self.seen)
        self.seen.append(value)


class Unpacker:
    """Unpacks the values of one message, numbering them as its `Packer` did. Raises on anything malformed."""

    def __init__(self, builders: dict[str, Callable[..., Any]], seen: Iterable = ()) -> None:
        """`builders` has a function for each tag that the sender's `describe` may give."""
        self._builders = builders
        self.seen = list(seen)

    def unpack(self, packed: Any) -> Any:
        if type(packed) in _SCALARS:
            return packed
        tag, *parts = packed
        if tag == "again":
            return self.seen[parts[0]]
        if tag in _CONTAINERS:
            container = _empty(tag, self._unpack_all(parts[0]))
            self.seen.append(container)
            _fill(container, self._unpack_all(parts[1]))
            return container
        value = self._builder(tag)(*self._unpack_all(parts))
        self.seen.append(value)
        return value

    def unpack_contents(self, values: Iterable, packed: list) -> None:
        """Gives each container among the values what `Packer.pack_contents` found in its copy."""
        for container, contents in zip(filter(_container_tag, values), packed, strict=True):
            _fill(container, self._unpack_all(contents))

    def _unpack_all(self, packed: list) -> list:
        return [each if type(each) in _SCALARS else self.unpack(each) for each in packed]

    def _builder(self, tag: str) -> Callable[..., Any]:
        if tag in _OTHERS:
            return _OTHERS[tag][1]
        if tag in _IMMUTABLES:
            return _type_named(tag).fromisoformat if tag in _AS_ISO else _type_named(tag)
        if tag == "numpy.generic":
            return _numpy_scalar
        return self._builders[tag]


def _taken_apart(value: Any) -> tuple | None:
    """The tag and the parts of a plain value that cannot change."""
    name = full_name(type(value)).replace("odict_", "dict_")
    if name in _OTHERS:
        return name, *_OTHERS[name][0](value)
    if name in _IMMUTABLES:
        return name, *_IMMUTABLES[name](value)
    if name.startswith("numpy.") and isinstance(value, sys.modules["numpy"].generic):
        array = sys.modules["numpy"].asarray(value)
        return "numpy.generic", array.dtype.str, array.tobytes()
    return None


def _container_tag(value: Any) -> str | None:
    if "numpy" in sys.modules and issubclass(type(value), sys.modules["numpy"].ndarray):
        return _ARRAY
    name = full_name(type(value))
    return name if name in _CONTAINERS else None


def _empty(tag: str, head: list) -> Any:
    if tag == _ARRAY:
        shape, dtype = head
        return _type_named("numpy.zeros")(shape, dtype)
    return _type_named(tag)(*head)


def _numpy_scalar(dtype: str, raw: bytes) -> Any:
    """numpy compares in the narrower type, so an infinite float16 would equal every number over 65,504."""
    return _type_named("numpy.frombuffer")(raw, dtype).astype(dtype.replace("f2", "f8"))[0]


def _contents(container: Any) -> Iterable:
    if isinstance(container, dict):
        return itertools.chain.from_iterable(container.items())
    if _container_tag(container) == _ARRAY:
        array = sys.modules["numpy"].asarray(container)
        return list(array.flat) if array.dtype.hasobject else [array.tobytes()]
    return container


def _fill(container: Any, contents: list) -> None:
    if isinstance(container, dict):
        container.clear()
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.clear()
        container.update(contents)
    elif isinstance(container, collections.deque):
        container.clear()
        container.extend(contents)
    elif _container_tag(container) == _ARRAY:
        _fill_array(container, contents)
    else:
        del container[:]
        container.extend(contents)


def _fill_array(array: Any, contents: list) -> None:
    if not (array.flags.writeable and array.size):
        return
    if array.dtype.hasobject:
        for index, item in enumerate(contents):
            array.flat[index] = item
    else:
        array.flat = sys.modules["numpy"].frombuffer(contents[0], array.dtype)
