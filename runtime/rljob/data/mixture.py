"""The order of training prompts: a pure function of the sources, the seed and the position."""

import functools
import hashlib
import heapq
import itertools
import math
import pickle
from array import array
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rljob.core.episode import Prompt
from rljob.data.images import Spool
from rljob.data.prompts import RowShape


class Prompts(Sequence[Prompt]):
    """One source's prompts. They stay pickled, which takes a third of the memory and gives each reader a copy."""

    def __init__(self, name: str, shape: RowShape) -> None:
        self.name = name
        self.shape = shape
        self.rows = array("q")  # each one's number in the source
        self.held_out: dict[int, str] = {}  # by index, for those that must not be trained on: the file or set, in words
        self._pickles: list[bytes] = []
        self.spool = Spool()

    def append(self, row: int, pickled: bytes) -> None:
        """`pickled` holds messages, answer, fields, tools and then each image, as the spool has kept it."""
        self.rows.append(row)
        self._pickles.append(pickled)

    def remove_held_out(self) -> None:
        self.rows = array("q", (row for index, row in enumerate(self.rows) if index not in self.held_out))
        self._pickles = [pickled for index, pickled in enumerate(self._pickles) if index not in self.held_out]
        self.held_out = {}

    def prompt(self, index: int, epoch: int = 0) -> Prompt:
        messages, answer, fields, tools, *kept = pickle.loads(self._pickles[index])
        images = tuple(map(self.spool.take, kept))
        return Prompt(self.name, self.rows[index], messages, answer, fields, epoch, images, tools)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return [self.prompt(i) for i in range(len(self))[index]] if isinstance(index, slice) else self.prompt(index)


class Mixture:
    """The training prompts in order. Each source has its own epochs, and without weights they all end together."""

    def __init__(self, sources: list[Prompts], shuffle: bool, seed: int, fingerprint: str, keeps_places: bool) -> None:
        """Held-out rows are removed. With `keeps_places` they stay in the order, for a run that has counted them."""
        self.sources = sources
        self.rows_fingerprint = fingerprint  # of all that the sources gave
        self.fingerprint = fingerprint  # of the rows that have a place in the order
        held_out = [sorted(source.held_out) for source in sources]
        if any(held_out) and not keeps_places:
            self.fingerprint += "-" + hashlib.sha256(repr(held_out).encode()).hexdigest()[:16]
            for source in sources:
                source.remove_held_out()
        weights = [source.shape.source.weight for source in sources]
        self._shares = [Fraction(w or 1) for w in weights] if any(weights) else [Fraction(len(s)) for s in sources]
        self._interleaved = shuffle or any(weights)
        self._shuffle = shuffle
        self._seed = seed

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def prompt(self, position: int) -> Prompt:
        which, index, epoch = self._locate(position)
        return self.sources[which].prompt(index, epoch)

    def skips(self, position: int) -> bool:
        """Whether a held-out row is at this position."""
        if not any(source.held_out for source in self.sources):
            return False
        which, index, _ = self._locate(position)
        return index in self.sources[which].held_out

    def row_at(self, position: int) -> tuple[str, int]:
        """The source's name and the row's number, without reading the prompt."""
        which, index, _ = self._locate(position)
        return self.sources[which].name, self.sources[which].rows[index]

    @property
    def trainable(self) -> int:
        """How many rows are not held out."""
        return sum(len(source) - len(source.held_out) for source in self.sources)

    def in_file_order(self) -> Iterator[Prompt]:
        return itertools.chain(*self.sources)

    def _locate(self, position: int) -> tuple[int, int, int]:
        """A position's source, the index in it, and that source's epoch."""
        which, draw = _interleave(self._shares, position) if self._interleaved else self._in_turn(position)
        length = len(self.sources[which])
        epoch, index = divmod(draw, length)
        if self._shuffle:
            index = int(_permutation(self._seed, which, epoch, length)[index])
        return which, index, epoch

    def _in_turn(self, position: int) -> tuple[int, int]:
        epoch, index = divmod(position, len(self))
        which = 0
        while index >= len(self.sources[which]):
            index -= len(self.sources[which])
            which += 1
        return which, epoch * len(self.sources[which]) + index


def fingerprint_difference(stored: str, current: str) -> str:
    """Why a run with the `stored` fingerprint cannot go on with data that has another."""
    if stored.partition("-")[0] != current.partition("-")[0]:
        return "data.train has other rows there, or other ones fit the limits on a prompt's length"
    return (
        "other rows of data.train were left out there as evaluation prompts. To go on, restore data.eval and "
        "data.keepEvalPrompts as they were, and score other sets with `rljob eval`"
    )


def _interleave(shares: list[Fraction], position: int) -> tuple[int, int]:
    """The source that a position draws from, and how often it was drawn from before.

    A source's draw k falls at the time (k + 1/2) / share, and positions count all draws in order of time.
    """
    half = Fraction(1, 2)
    earlier = max(0, position - len(shares)) / sum(shares)
    draws = [math.ceil(earlier * share - half) for share in shares]
    due = sorted(((draws[which] + half) / share, which) for which, share in enumerate(shares))
    for _ in range(position - sum(draws)):
        which = due[0][1]
        draws[which] += 1
        heapq.heapreplace(due, ((draws[which] + half) / shares[which], which))
    return due[0][1], draws[due[0][1]]


@functools.lru_cache(maxsize=128)
def _permutation(seed: int, source: int, epoch: int, length: int) -> NDArray[np.int32]:
    # RandomState's streams never change, so a run resumes in the same order under a newer NumPy.
    return np.random.RandomState(np.random.MT19937([seed, source, epoch])).permutation(length).astype(np.int32)
