"""The prefix cache: keeps a finished row's cache until its episode's next call goes on from it."""

from collections.abc import Hashable
from dataclasses import dataclass

from rljob.core.pictures import Picture
from rljob.producer.engines.base import Request
from rljob.producer.engines.transformers.decoder import RowCache


@dataclass(frozen=True, eq=False)
class _Entry:
    """What one call left."""

    tokens: list[int]
    images: tuple[Picture, ...]
    cache: RowCache

    def begins(self, request: Request) -> bool:
        """A recurrent state cannot be cut back, so only a request that has all of its tokens can use it."""
        reach = request.routing_start if request.sampling.keeps_routing else len(request.tokens) - 1
        length = len(self.tokens)
        return length <= reach and self.images == request.images and self.tokens == list(request.tokens[:length])


class PrefixCache:
    """Holds caches by episode. Each serves once, since the call that takes it leaves a longer one."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[_Entry]] = {}  # the episode that called last is last
        self._size = 0  # in tokens of cache

    def put(self, request: Request, sampled: list[int], cache: RowCache) -> None:
        """The cache is of the request and all but the last of the sampled tokens."""
        entry = _Entry([*request.tokens, *sampled[:-1]], request.images, cache)
        self._entries[request.episode] = [*self._entries.pop(request.episode, ()), entry]
        self._size += cache.size

    def take(self, request: Request) -> RowCache | None:
        """The longest of its episode's caches that the request goes on from."""
        entries = self._entries.get(request.episode, [])
        found = max((each for each in entries if each.begins(request)), key=lambda each: len(each.tokens), default=None)
        if not found:
            return None
        self._drop(request.episode, found)
        return found.cache

    def shrink(self, size: int) -> None:
        """Drops caches until at most this many tokens are left, from the episode that has been quiet the longest."""
        while self._entries and self._size > size:
            episode, entries = next(iter(self._entries.items()))
            self._drop(episode, entries[0])

    def _drop(self, episode: Hashable, entry: _Entry) -> None:
        self._entries[episode].remove(entry)
        self._size -= entry.cache.size
        if not self._entries[episode]:
            del self._entries[episode]
