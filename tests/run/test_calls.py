"""A worker's exception, as Ray raises it in the driver."""

import pickle
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from ray.exceptions import RayTaskError, UnserializableException

import rljob
from rljob.cluster.calls import MEMORY_REMEDY, result_of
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
        await result_of(failing(cause), "rank 0")
    assert str(raised.value).splitlines()[-1] == last_line and "\x1b" not in str(raised.value)


async def test_an_error_that_cannot_be_unpickled_is_not_a_death():
    async def call():
        raise UnserializableException("Traceback\nOdd: two arguments")

    with pytest.raises(RuntimeError, match=r"(?s)^rank 0 failed:.*Odd: two arguments$"):
        await result_of(call(), "rank 0")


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
        await result_of(failing(cause), "rank 0")
    assert raised.value.out_of_memory == out_of_memory


async def test_our_own_errors_pass_unchanged():
    with pytest.raises(UserError, match=r"^bad row$"):
        await result_of(failing(UserError("bad row")), "rank 0")


def test_an_actors_module_leaves_torch_and_the_hub_until_its_environment_is_set():
    script = "import sys, rljob.cluster.bench; print({'torch', 'transformers', 'huggingface_hub'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_only_a_handle_looks_a_method_up_by_its_name():
    package = Path(rljob.__file__).parent
    lines = [
        line
        for name in ("cluster", "profiler")
        for path in (package / name).glob("*.py")
        for line in path.read_text().splitlines()
    ]
    lookups = [line.strip() for line in lines if re.search(r"getattr\(.*\)[.(](remote|\*)|\w\.\w+\.remote\(", line)]
    assert lookups == ["return getattr(self._actor, method.__name__).remote(*args, **kwargs)"]
