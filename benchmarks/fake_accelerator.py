"""Makes torch's meta device stand in for an 80 GB H100, and its fake process group for the other ranks."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from counting import GPUS_PER_NODE, Counting
from fusion import compile_for_counting

DEVICE = torch.device("meta")
MEMORY = 81_079 * 2**20  # what torch reports of an 80 GB H100


class _Stream:
    """A stream or an event, which orders nothing."""

    def __init__(self, counting: Counting, *args, **kwargs) -> None:
        self._counting = counting

    def record_event(self, *args) -> "_Stream":
        return self

    def wait(self, *args) -> None:
        pass

    record = wait_event = wait_stream = wait

    def synchronize(self) -> None:
        self._counting.add_wait()


@contextmanager
def fake_accelerator(ranks: int = 1) -> Iterator[Counting]:
    """Within it, this process is rank 0, and what it does on `DEVICE` is counted."""
    counting = Counting()
    stream = partial(_Stream, counting)
    device_module = SimpleNamespace(
        Stream=stream,
        Event=stream,
        current_stream=stream,
        stream=lambda stream: nullcontext(),
        current_device=lambda: None,
        device_count=lambda: GPUS_PER_NODE,
        is_initialized=lambda: True,
        is_available=lambda: False,  # so that DTensor keeps no random state
    )
    resize = torch.UntypedStorage.resize_

    def noted_resize(storage: torch.UntypedStorage, size: int) -> None:
        resize(storage, size)
        counting.memory.note(storage)

    stand_ins = {
        "torch.UntypedStorage.resize_": noted_resize,
        "torch.meta": device_module,
        "torch.tensor": partial(_tensor_from_host, torch.tensor),
        "torch.cuda._lazy_init": lambda: None,  # which pinned memory asks for
        "torch.accelerator.current_stream": stream,
        "torch.accelerator.synchronize": lambda *args: counting.add_wait(),
        "torch.accelerator.get_memory_info": lambda *args: (MEMORY, MEMORY),
        "torch.accelerator.max_memory_allocated": lambda *args: 0,
        "torch.accelerator.memory_reserved": lambda *args: 0,
        "torch.accelerator.reset_peak_memory_stats": lambda *args: None,
        "torch.accelerator.empty_cache": lambda: None,
        "torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup._validate_no_meta_params": lambda _: None,
        "torch.distributed.fsdp._fully_shard._fsdp_init._move_states_to_device": lambda *args: None,
        "torch.distributed.batch_isend_irecv": _send_and_receive,
        "torch._inductor.compile_fx.compile_fx": partial(compile_for_counting, counting),
        "torch._inductor.fx_passes.joint_graph.remove_no_ops": lambda *args: None,  # it drops all that is meta
        "rljob.models.attention._has_kernel": lambda *args: True,
    }
    with ExitStack() as stack:
        for name, value in stand_ins.items():
            stack.enter_context(patch(name, value, create=name == "torch.meta"))
        stack.enter_context(patch.object(ThreadPoolExecutor, "submit", _run_now))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        stack.callback(torch.compiler.reset)
        yield stack.enter_context(counting)


def _tensor_from_host(tensor, data, *, device=None, **options) -> torch.Tensor:
    """On the meta device, `torch.tensor` would skip the copy."""
    return tensor(data, **options).to(device)


def _send_and_receive(operations: list[dist.P2POp]) -> list:
    """One after the other, since the fake process group has no backend for the meta device that could batch them."""
    return [each.op(each.tensor, each.peer, each.group) for each in operations]


def _run_now(executor, function, /, *args, **kwargs) -> Future:
    """Another thread's operations would not be counted."""
    future: Future = Future()
    future.set_result(function(*args, **kwargs))
    return future
