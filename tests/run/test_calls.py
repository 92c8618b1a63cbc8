"""A worker's exception, as Ray raises it in the driver."""

import pickle
import traceback

import pytest
import torch
from ray.exceptions import RayTaskError, UnserializableException

from rljob.cluster.actors import MEMORY_REMEDY, answer
from rljob.errors import ProducerCrashed, UserError, WorkerError


async def failing(cause):
    try:
        raise cause
    except Exception:
        error = RayTaskError("train", traceback.format_exc(), cause, "ray::Actor", ip="127.0.0.1")
    raise error.as_instanceof_cause()


@pytest.mark.parametrize(
    ("cause", "last_line"),
    [
        (ConnectionError("no hub"), "ConnectionError: no hub"),
        (RuntimeError("a peer left"), "RuntimeError: a peer left"),
        (torch.OutOfMemoryError("CUDA"), f"rank 0 ran out of accelerator memory. {MEMORY_REMEDY}"),
        (RuntimeError("CUDA error: out of memory\nadvice"), f"rank 0 ran out of accelerator memory. {MEMORY_REMEDY}"),
        (RuntimeError("CUDA error: illegal access\nadvice"), "RuntimeError: CUDA error: illegal access"),
    ],
)
async def test_an_error_keeps_its_traceback_and_ends_with_its_cause(cause, last_line):
    with pytest.raises(RuntimeError, match=r"(?s)^rank 0 failed:.*in failing") as raised:
        await answer(failing(cause), "rank 0")
    assert str(raised.value).splitlines()[-1] == last_line and "\x1b" not in str(raised.value)


async def test_an_error_that_cannot_be_unpickled_is_not_a_death():
    async def call():
        raise UnserializableException("Traceback\nOdd: two arguments")

    with pytest.raises(RuntimeError, match=r"(?s)^rank 0 failed:.*Odd: two arguments$"):
        await answer(call(), "rank 0")


@pytest.mark.parametrize(
    ("cause", "out_of_memory"),
    [
        (torch.OutOfMemoryError("CUDA"), True),
        (MemoryError(), True),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), True),
        (ProducerCrashed("vLLM did not start: CUDA out of memory"), True),
        (pickle.loads(pickle.dumps(ProducerCrashed("It is past its limit.", out_of_memory=True))), True),
        (ProducerCrashed("vLLM did not start"), False),
        (RuntimeError("a peer left"), False),
    ],
)
async def test_an_error_tells_whether_memory_ran_out(cause, out_of_memory):
    with pytest.raises(WorkerError) as raised:
        await answer(failing(cause), "rank 0")
    assert raised.value.out_of_memory == out_of_memory


async def test_our_own_errors_pass_unchanged():
    with pytest.raises(UserError, match=r"^bad row$"):
        await answer(failing(UserError("bad row")), "rank 0")
