"""The one interface of all engines: tokens in, tokens out, and new weights in place."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rljob.core.episode import StopReason
from rljob.weights.format import Chunk


@dataclass(frozen=True, eq=False)
class ImageSet:
    """A prompt's image files. The requests of a group share one, by which an engine knows to encode them once."""

    files: Sequence[bytes] = field(repr=False)


@dataclass(frozen=True)
class Request:
    tokens: Sequence[int]
    max_new_tokens: int
    temperature: float  # 0 is greedy
    seed: int
    stop: Sequence[str] = ()
    images: ImageSet | None = None  # `tokens` has a placeholder for each of their features
    ignore_end: bool = False  # the end-of-sequence token does not end it, so that a measurement can set its length
    end_token: int | None = None  # the chat template's end of a turn, which ends it as an end-of-sequence token does


@dataclass(frozen=True)
class Completion:
    """The sampled tokens, with the end-of-sequence token or the tokens of the stop text."""

    tokens: list[int]
    logprobs: list[float]  # after temperature
    versions: list[int]
    stop_reason: StopReason


class Engine(Protocol):
    worker_peak_bytes: int  # the most memory that any one of its worker processes has held; 0 if it has none

    async def generate(self, request: Request) -> Completion:
        """One sample. Concurrent requests are batched, and equal prompts are computed once.

        Cancelling it frees its place. Raises GroupFailed if this request cannot be served, and WorkerLost if none can.
        """

    async def update(self, version: int, chunks: Sequence[Chunk]) -> None:
        """Applies the chunks in order. Running requests keep their tokens and go on under the new weights.

        After an error the engine must not be used again.
        """

    async def sleep(self) -> None:
        """Leaves the accelerator's memory to others. No request may be running, and none may come until `wake`."""

    async def wake(self) -> None:
        """Comes back with the weights that it had."""

    async def close(self) -> None: ...
