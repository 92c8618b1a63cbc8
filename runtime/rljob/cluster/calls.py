"""Typed calls to Ray actors, and what their failures mean to the caller."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError, UnserializableException

from rljob.errors import GroupFailed, UserError, WeightsLost, WorkerFailed, WorkerLost, quotes_out_of_memory

T = TypeVar("T")
P = ParamSpec("P")
A = TypeVar("A", covariant=True)  # an actor's class

MEMORY_REMEDY = (
    "For a consumer, add ranks or sequence parallelism, set training.offload, or leave out "
    "training.activationCheckpointing and syncEveryMicrobatch. "
    "For a producer, see rollout.engineArgs."
)
_COLOUR = re.compile(r"\x1b\[\d+m")


class Handle(Generic[A]):
    """Starts an actor and calls it. A call names the method itself, as in `call(ConsumerActor.train, batch)`."""

    def __init__(self, kind: type[A], name: str, resources: dict[str, float], strategy: Any) -> None:
        self.name = name  # for messages
        custom = {key: amount for key, amount in resources.items() if key != "GPU"}
        options = {"num_cpus": 0, "num_gpus": resources.get("GPU", 0), "resources": custom, "max_concurrency": 100_000}
        self._actor = ray.remote(kind).options(**options, scheduling_strategy=strategy).remote()

    def send(
        self, method: Callable[Concatenate[A, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> Awaitable[T]:
        """Sends a call at once. Its result may be awaited any number of times, and raises Ray's errors."""
        return getattr(self._actor, method.__name__).remote(*args, **kwargs)

    async def call(self, method: Callable[Concatenate[A, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        return await result_of(self.send(method, *args, **kwargs), self.name)

    def kill(self) -> None:
        ray.kill(self._actor)


async def result_of(call: Awaitable[T], worker: str) -> T:
    """Awaits a call. Our own errors pass as they are, a death is WorkerLost, and any other error is WorkerFailed."""
    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, WorkerLost):  # an engine's, which quotes what ended it
            error.cause.out_of_memory |= quotes_out_of_memory(str(error.cause))
        if isinstance(error.cause, GroupFailed | UserError | WeightsLost | WorkerLost):
            raise error.cause from None
        message = _failure(error, worker) + _last_line(error.cause, worker)
        raise WorkerFailed(message, quotes_out_of_memory(str(error))) from None
    except UnserializableException as error:
        raise WorkerFailed(_failure(error, worker), quotes_out_of_memory(str(error))) from None
    except RayError as error:
        cause = "ran out of memory" if _is_memory(error) else "died, or its node did"
        raise WorkerLost(f"{worker} {cause}.", _is_memory(error)) from error


def _failure(error: RayError, worker: str) -> str:
    """The worker's traceback, which Ray has only in its error's coloured text."""
    return f"{worker} failed:\n{_COLOUR.sub('', str(error))}"


def _last_line(cause: BaseException, worker: str) -> str:
    """A line to end a traceback with. A status shows only that, and CUDA's errors end with advice on debugging."""
    first, _, rest = str(cause).strip().partition("\n")
    if _is_memory(cause) or "CUDA error: out of memory" in first:
        return f"\n{worker} ran out of accelerator memory. {MEMORY_REMEDY}"
    return f"\n{type(cause).__name__}: {first}" if first.startswith("CUDA error") and rest else ""


def _is_memory(error: BaseException) -> bool:
    return "OutOfMemory" in type(error).__name__  # torch's and Ray's
