"""What the loop needs of a source of steps and of a cluster. A call raises WorkerLost once its worker is gone."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from rljob.core.episode import Group, Task
from rljob.driver.buffer import LedgerEntry, LedgerState, TrainingStep
from rljob.driver.train_step import ImageEncoders, TrainerGroup
from rljob.weights.format import WeightShard


class StepSource(Protocol):
    """Where the loop gets what it trains on."""

    @property
    def finished(self) -> bool: ...

    async def next_step(self) -> TrainingStep | None:
        """Waits for the next step. None when the run has no more."""

    async def upcoming(self) -> Sequence[Group]:
        """Waits until the next step's groups can be foreseen, if ever. It takes none, and they may yet change."""

    def settle(self) -> tuple[list[LedgerEntry], LedgerState]:
        """The prompts that were filtered or failed after the last step, and the ledger's final state."""


class ProducerHandle(Protocol):
    """The driver's handle on one engine with its rewards. It starts with the base model's weights."""

    name: str  # never used twice
    pod: str  # empty where there are no pods

    def submit(self, tasks: Sequence[Task]) -> Sequence[int]:
        """Starts the tasks together, and returns a key for each."""

    async def result(self, key: int) -> Group:
        """May raise GroupFailed. Cancelling it ends the task."""

    async def load(self, version: int, handles: Sequence[Any]) -> None:
        """Fetches and applies these chunks, in order. Its tokens then have `version`, which is the version's step.

        Raises WeightsLost if their trainers have gone.
        """

    async def watch(self) -> None:
        """Never returns, and raises when a worker is lost."""

    def dismiss(self) -> None:
        """Ends it. The cluster starts another in its place."""


class Consumers(Protocol):
    """All ranks that train or serve training. One call is awaited before the next, to keep collectives in order."""

    @property
    def trainers(self) -> Mapping[str, TrainerGroup]:
        """What a step is trained on, by role."""

    @property
    def encoders(self) -> ImageEncoders | None: ...

    async def start(self, shards: str | None) -> list[str]:
        """Loads the model, and then these shards. Returns what the user should be told."""

    def turn(self) -> AbstractAsyncContextManager[None]:
        """Holds the accelerators, if producers share them. Every call but `save` needs it, and no group may be out."""

    async def publish(self, version: int) -> Awaitable[list[WeightShard]]:
        """Returns once the weights are copied. The rest goes on in the background."""

    async def save(self, url: str) -> Awaitable[None]:
        """Returns once the state is copied. The background part raises OSError if it cannot be written."""

    async def export(self, url: str, adapter_url: str) -> None:
        """Writes the model, and the adapter if LoRA is trained. Raises OSError if they cannot be written."""

    async def watch(self) -> None:
        """Never returns, and raises when a worker is lost or hangs."""

    async def drained(self) -> BaseException:
        """Returns once a pod that they need has been told to stop, with what to raise when their state is saved."""

    def prepare_spares(self) -> None:
        """Has processes stand by to take the ranks' places, unless there are some."""


class Cluster(Protocol):
    """Starts workers. Leaving either context ends its own."""

    def producers(
        self, moved: Callable[[], None], alone: bool = False
    ) -> AbstractAsyncContextManager[AsyncIterator[Sequence[ProducerHandle]]]:
        """Yields producers whenever some come up. Unless `alone`, they leave room for `consumers`, entered inside.

        It calls `moved` whenever any worker makes progress within a call.
        """

    def consumers(self) -> AbstractAsyncContextManager[Consumers]:
        """May be entered again and again. The loss of one of them leaves it as TrainerLost."""
