"""The errors that callers tell apart. Each can be made from its message alone, so that it survives pickling."""

import re

from rljob_api.errors import UserError as UserError

_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory|bad_alloc", re.IGNORECASE)
_ONEDNN_OUT_OF_MEMORY = "could not create a primitive"  # for want of a page to compile it into


class DamagedCheckpoint(UserError):
    """A checkpoint's files are not as they were written. An earlier one may still load."""


class UnfitCheckpoint(DamagedCheckpoint):
    """A checkpoint's tensors are not those that the model has. Another version of a library can cause that too."""


class GroupFailed(Exception):
    """One try at a prompt failed, for instance in a reward. The producer is fine."""


class WorkerError(Exception):
    """What went wrong with a worker. Callers go by its type and by `out_of_memory`, never by its words."""

    def __init__(self, message: object, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


class WorkerFailed(WorkerError, RuntimeError):
    """A call raised an error in a worker, which is still there."""


class WorkerLost(WorkerError):
    """A producer or consumer died, or can no longer be used."""


class ProducerCrashed(WorkerLost):
    """A producer was ended by an error in it or its engine, as opposed to being taken away."""


class ProducerLeft(WorkerLost):
    """A producer was ended because its pod is being removed."""


class TrainerLost(WorkerLost):
    """A rank of a role that trains or serves training has gone or hangs. `cause` is as in a `Recovery`."""

    def __init__(self, message: object, cause: str = "Crashed", role: str = "", pod: str = "") -> None:
        super().__init__(message)
        self.cause = cause
        self.role = role
        self.pod = pod


class WeightsLost(Exception):
    """A version's chunks have gone with their trainer. The engine is fine, but must next load a snapshot."""


class RanksOutOfStep(WorkerLost):
    """A rank ran out of memory while others wait for it. New ranks can go on from a checkpoint, with a leaner plan."""

    def __init__(self, message: object, rooms: dict[str, float] | None = None) -> None:
        super().__init__(message, out_of_memory=True)
        self.rooms = rooms or {}  # by role: the bytes that the new ranks are to plan for


class Interrupted(BaseException):
    """The run was asked to stop, and can be resumed. Like KeyboardInterrupt, it is no `Exception`."""


class Superseded(Exception):
    """A later attempt has claimed the run folder, so this one may write nothing more."""


def quotes_out_of_memory(text: str) -> bool:
    """Whether an error from another process has the words of Python, torch or CUDA for it. Its type may be lost."""
    return bool(_OUT_OF_MEMORY.search(text))


def is_lasting(error: BaseException) -> bool:
    """Whether oneDNN has failed to create a kernel. It then goes on failing in that process, whatever is freed."""
    return str(error) == _ONEDNN_OUT_OF_MEMORY


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation has failed. Only on an accelerator does torch have a type for that."""
    return quotes_out_of_memory(f"{type(error).__name__}: {error}") or is_lasting(error)


def first_line(error: BaseException) -> str:
    """An error's type and the first line of its text, for a notice."""
    text = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text}"
