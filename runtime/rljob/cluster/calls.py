"""Starts actors, and turns Ray's errors into ours."""

import re
from collections.abc import Awaitable
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError, UnserializableException

from rljob.errors import GroupFailed, UserError, WorkerFailed, WorkerLost, quotes_out_of_memory

T = TypeVar("T")

MEMORY_REMEDY = (
    "For a consumer, lower training.maxTokensPerMicrobatch, set training.activationCheckpointing or add ranks. "
    "For a producer, see rollout.engineArgs."
)
_COLOUR = re.compile(r"\x1b\[\d+m")


def spawn(kind: type, resources: dict[str, float], strategy: Any) -> Any:
    custom = {name: amount for name, amount in resources.items() if name != "GPU"}
    options = {"num_cpus": 0, "num_gpus": resources.get("GPU", 0), "resources": custom, "max_concurrency": 100_000}
    return ray.remote(kind).options(**options, scheduling_strategy=strategy).remote()


async def answer(call: Awaitable[T], worker: str) -> T:
    """Raises our own errors as the worker raised them, WorkerLost if it died, and WorkerFailed for any other."""
    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, WorkerLost):  # an engine's, which quotes what ended it
            error.cause.out_of_memory |= quotes_out_of_memory(str(error.cause))
        if isinstance(error.cause, GroupFailed | UserError | WorkerLost):
            raise error.cause from None
        message = _failure(error, worker) + _ending(error.cause, worker)
        raise WorkerFailed(message, quotes_out_of_memory(str(error))) from None
    except UnserializableException as error:
        raise WorkerFailed(_failure(error, worker), quotes_out_of_memory(str(error))) from None
    except RayError as error:
        cause = "ran out of memory" if _is_memory(error) else "died, or its node did"
        raise WorkerLost(f"{worker} {cause}.", _is_memory(error)) from error


def _failure(error: RayError, worker: str) -> str:
    """What Ray raises is a subclass of the cause's class, and has the traceback only in its coloured text."""
    return f"{worker} failed:\n{_COLOUR.sub('', str(error))}"


def _ending(cause: BaseException, worker: str) -> str:
    """A status shows only an error's last line, and CUDA's errors end with advice on debugging."""
    first, _, rest = str(cause).strip().partition("\n")
    if _is_memory(cause) or "CUDA error: out of memory" in first:
        return f"\n{worker} ran out of accelerator memory. {MEMORY_REMEDY}"
    return f"\n{type(cause).__name__}: {first}" if first.startswith("CUDA error") and rest else ""


def _is_memory(error: BaseException) -> bool:
    return "OutOfMemory" in type(error).__name__  # torch's and Ray's
