"""What users' code records, and how we collect it.

A key is `user/SCOPES/NAME/REDUCTION`. So it can meet no built-in key, and no two processes can disagree on how it is
reduced.
"""

import os
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, Token
from functools import lru_cache
from typing import Any, Literal

from rljob.stats.summary import Kind, Stats, is_tensor

Reduction = Literal["avg", "sum", "min", "max"]

PREFIX = "user/"
_KINDS: dict[str, Kind] = {"avg": "average", "sum": "total", "min": "minimum", "max": "maximum"}
_NAME = re.compile(r"[\w@.-]+([ /][\w@.-]+)*")
_LONGEST_NAME = 128


class _Collector:
    """The stats of one `collect` block, behind a lock."""

    def __init__(self) -> None:
        self.stats = Stats()
        self.lock = threading.RLock()
        self.is_open = True


# Takes what is recorded outside `collect`, as in a script or in a thread that the user started.
_elsewhere = _Collector()
_collector: ContextVar[_Collector] = ContextVar("collector", default=_elsewhere)
_scopes: ContextVar[tuple[str, ...]] = ContextVar("scopes", default=())
_masks: ContextVar[Mapping[str, Any] | None] = ContextVar("masks", default=None)  # replaced, never changed

os.register_at_fork(after_in_child=lambda: vars(_elsewhere).update(vars(_Collector())))


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Puts `name/` before the names recorded inside. Each thread and asyncio task has scopes of its own."""
    token = _scopes.set((*_scopes.get(), _checked(name)))
    try:
        yield
    finally:
        _scopes.reset(token)


def scalar(name: str, value: Any, reduce: Reduction | Sequence[Reduction] = "avg") -> None:
    """Records one number."""
    if not isinstance(value, int | float):
        value = _array(value, f"stats.scalar({_checked(name)!r})")
        if any(size != 1 for size in value.shape):
            raise ValueError(f"stats.scalar({name!r}) got the shape {list(value.shape)}. Use stats.tensor for that.")
    _record(name, reduce, value)


def denominator(name: str, mask: Any) -> None:
    """Names a boolean mask for later calls of `tensor` in this thread or task, and records NAME/count."""
    call = f"stats.denominator({_checked(name)!r})"
    mask = _array(mask, call)
    if str(mask.dtype) not in ("bool", "torch.bool") and 0 not in mask.shape:
        raise TypeError(f"{call} got {mask.dtype} values. Give booleans, as in `values > 0`.")
    key = _key(name)
    _masks.set({**(_masks.get() or {}), key: mask})
    with _open_stats() as stats:
        stats.total(f"{key}/count", mask)


def tensor(
    name: str,
    values: Any,
    denominator: str | None = None,
    reduce: Reduction | Sequence[Reduction] = ("avg", "min", "max"),
) -> None:
    """Records the elements of a tensor, an array or a list: all, or those where the named denominator is true."""
    call = f"stats.tensor({_checked(name)!r})"
    values = _array(values, call)
    _record(name, reduce, values, None if denominator is None else _mask_for(values, denominator, call))


@contextmanager
def timer(name: str) -> Iterator[None]:
    """Records NAME/seconds/avg, /max and /sum by the wall clock, and a span on the timeline."""
    key = _key(name)
    start = time.time()
    began = time.monotonic()
    try:
        yield
    finally:
        seconds = time.monotonic() - began
        with _open_stats() as stats:
            stats.record(_kinds(f"{key}/seconds", ("avg", "max", "sum")), seconds)
            stats.spans.add(key, start, start + seconds)


def export(key: str | None = None, reset: bool = False) -> dict[str, float]:
    """What this call of your code has recorded so far: all, or one key, name or scope. What is reset is not reported.

    Outside a run, it is what the process has recorded.
    """
    wanted = PREFIX if key is None else f"{PREFIX}{_checked(key).removeprefix(PREFIX)}/"
    with _open_stats() as stats:
        values = {name: value for name, value in stats.flatten().items() if f"{name}/".startswith(wanted)}
        if reset:
            for name in values:
                del stats.summaries[name]
    return values


@contextmanager
def collect(into: Stats) -> Iterator[None]:
    """Adds what users' code records within the block to `into`, when the block ends in any way.

    That covers the asyncio tasks started within it. What the process has recorded outside any block goes along.
    """
    own = _Collector()
    tokens: list[Token[Any]] = [_collector.set(own), _scopes.set(()), _masks.set(None)]
    try:
        yield
    finally:
        for token in tokens:
            token.var.reset(token)
        with own.lock:
            own.is_open = False
        into.merge(own.stats)
        with _elsewhere.lock:
            into.merge(_elsewhere.stats.take())


@contextmanager
def _open_stats() -> Iterator[Stats]:
    collector = _collector.get()
    with collector.lock:
        if collector.is_open:
            yield collector.stats
            return
    with _elsewhere.lock:  # a task has outlived its block
        yield _elsewhere.stats


def _record(name: str, reduce: Any, values: Any, mask: Any = None) -> None:
    reductions = tuple(reduce) if isinstance(reduce, list | tuple | set) else (reduce,)
    if not reductions or not all(isinstance(each, str) and each in _KINDS for each in reductions):
        raise ValueError(f"The stat {name!r} has reduce={reduce!r}. Give avg, sum, min or max, or a list of them.")
    kinds = _kinds(_key(name), reductions)
    with _open_stats() as stats:
        stats.record(kinds, values, mask)


@lru_cache(1024)
def _kinds(key: str, reductions: tuple[str, ...]) -> dict[str, Kind]:
    return {f"{key}/{each}": _KINDS[each] for each in reductions}


def _key(name: str) -> str:
    return PREFIX + "/".join((*_scopes.get(), _checked(name)))


def _checked(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A stat's name is text, but this is {name!r:.60}. Give the name first.")
    if len(name) > _LONGEST_NAME or not _NAME.fullmatch(name):
        remedy = f"Use up to {_LONGEST_NAME} letters, digits and `_.@-`, with single spaces or slashes between them."
        raise ValueError(f"{name!r:.60} cannot name a stat. {remedy}")
    return name


def _array(values: Any, call: str) -> Any:
    if is_tensor(values):
        if not values.is_complex():
            return values
    else:
        import numpy as np

        try:
            array = np.asarray(values)
        except (ValueError, TypeError, RuntimeError):
            remedy = "Give one tensor, or lists of numbers of one length."
            raise ValueError(f"{call} got {values!r:.60}. {remedy}") from None
        if array.dtype.kind in "biuf":
            return array
    raise TypeError(f"{call} got {values!r:.60}. Give real numbers.")


def _mask_for(values: Any, name: Any, call: str) -> Any:
    """The innermost denominator of that name, where the values are."""
    if not isinstance(name, str):
        raise TypeError(f"{call} takes a denominator's name. Call stats.denominator(NAME, mask), then give NAME.")
    masks = _masks.get() or {}
    scopes = _scopes.get()
    keys = (PREFIX + "/".join((*scopes[:depth], name)) for depth in range(len(scopes), -1, -1))
    if (mask := next((masks[key] for key in keys if key in masks), None)) is None:
        known = ", ".join(key.removeprefix(PREFIX) for key in masks) or "none"
        raise ValueError(f"{call}: no denominator is named {name!r} (known: {known}). Call stats.denominator first.")
    if tuple(mask.shape) != tuple(values.shape):
        what = f"{call} got the shape {list(values.shape)}, but the denominator {name!r} has {list(mask.shape)}."
        raise ValueError(f"{what} Give both one shape.")
    if is_tensor(values):
        import torch

        mask = mask if is_tensor(mask) else torch.from_numpy(mask.astype(bool))
        return mask.to(values.device, torch.bool, non_blocking=mask.device.type == "cpu")
    return (mask.cpu().numpy() if is_tensor(mask) else mask).astype(bool)
