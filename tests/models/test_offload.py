"""Tensors leave a device and come back. On a CPU the same code runs, with memory that is not pinned."""

import threading

import pytest
import torch

from rljob.consumer.checkpoint import SavedShards, Shard, ShardWriter
from rljob.models.offload import CpuOffload

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def test_views_survive_and_buffers_are_reused(device):
    changing = torch.arange(2**20, dtype=torch.float32, device=device)
    view = changing.view(1024, 1024)[3:, 5:].T
    frozen = torch.ones(7, dtype=torch.bfloat16, device=device)
    offload = CpuOffload(torch.device(device))
    places = set()
    for _ in range(3):
        changing += 1
        expected = view.cpu().clone()
        offload.offload([view, torch.empty(0, device=device)], [frozen])
        assert changing.untyped_storage().nbytes() == frozen.untyped_storage().nbytes() == 0
        on_host = offload.readable(view)
        assert torch.equal(on_host, expected) and (device == "cpu" or on_host.is_pinned())
        places.add(on_host.data_ptr())
        offload.onload()
        assert torch.equal(view.cpu(), expected) and offload.readable(view) is view
        assert frozen.tolist() == [1] * 7
        frozen += 1  # which is lost, since it is copied out only once
    assert len(places) == 1


def test_a_storage_that_takes_anothers_place_is_copied(device):
    offload = CpuOffload(torch.device(device))
    for size in (3, 4):
        frozen = torch.full((size,), size, device=device)
        offload.offload([], [frozen])
        offload.onload()
        assert frozen.tolist() == [size] * size


def test_a_checkpoint_reuses_the_last_ones_buffers_only_once_that_is_written(device, tmp_path):
    values = torch.zeros(5, 3, device=device)
    writer = ShardWriter(torch.device(device))
    writer.keeps_buffers = True

    def write(number):
        values.fill_(number)
        return writer.write(str(tmp_path / str(number)), "rank-0", [Shard("x", (5, 3), (0, 0), values)], {})

    write(0).result()
    first = writer._buffers
    stalled = threading.Event()
    writer.thread.submit(stalled.wait)
    write(1)
    is_reused = writer._buffers is first
    last = write(2)
    stalled.set()
    last.result()
    assert is_reused
    for number in range(3):
        assert (SavedShards(str(tmp_path / str(number))).whole("x", values) == number).all()
