"""The format's boxes, the checksum, and how the sender finds a delta."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob.weights import delta
from rljob.weights.checksum import add_checksums, checksum
from rljob.weights.format import MAX_GAP, box_at
from rljob.weights.sender import WeightSender
from rljob.weights.tensors import StoredShard, bits_of, split
from support.weight_versions import put_copy, rebuilt, whole_shards

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
shapes = st.lists(st.integers(1, 6), max_size=3).map(tuple)
dtypes = st.sampled_from([torch.int8, torch.bfloat16, torch.float32, torch.int64])


@st.composite
def tensors(draw):
    """Any bits at all, such as those of NaNs."""
    shape, dtype = draw(shapes), draw(dtypes)
    random = np.random.default_rng(draw(st.integers(0, 2**32))).bytes(math.prod(shape) * dtype.itemsize)
    return torch.frombuffer(bytearray(random), dtype=dtype).view(shape)


@st.composite
def boxes(draw, offset, extent):
    """Cuts a box again and again, along any dimension."""
    dims = [dim for dim, size in enumerate(extent) if size > 1]
    if not dims or draw(st.integers(0, 2)) == 0 or math.prod(extent) < 4:
        return [(offset, extent)]
    dim = draw(st.sampled_from(dims))
    cut = draw(st.integers(1, extent[dim] - 1))

    def changed(index, value):
        return (*index[:dim], value, *index[dim + 1 :])

    second = changed(offset, offset[dim] + cut), changed(extent, extent[dim] - cut)
    return draw(boxes(offset, changed(extent, cut))) + draw(boxes(*second))


def plain_checksum(tensor):
    """The definition, in Python's integers."""
    tables = [np.random.PCG64(dim).random_raw(size).tolist() for dim, size in enumerate(tensor.shape)]
    return add_checksums(
        int(bits) * math.prod(table[place] | 1 for table, place in zip(tables, index, strict=True))
        for index, bits in np.ndenumerate(bits_of(tensor).numpy())
    )


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=50)
@given(tensor=tensors(), data=st.data(), scratch=st.sampled_from([1, 5, 1000]))
def test_the_checksums_of_any_boxes_add_up_to_the_definition(device, tensor, data, scratch):
    parts = data.draw(boxes((0,) * tensor.ndim, tensor.shape))
    with mock.patch.multiple("rljob.weights.checksum", _SCRATCH_ELEMENTS=scratch, CHECKSUM_ELEMENTS=scratch):
        found = [int(checksum(tensor.to(device)[box_at(*part)], part[0])) for part in parts]
    assert add_checksums(found) == plain_checksum(tensor) == int(checksum(tensor))


@settings(max_examples=50)
@given(tensor=tensors(), data=st.data())
def test_a_checksum_notices_a_flipped_bit_and_swapped_values(tensor, data):
    before = int(checksum(tensor))
    first, second = data.draw(st.tuples(*[st.integers(0, tensor.numel() - 1)] * 2))
    flipped = tensor.clone()
    byte = first * tensor.element_size() + data.draw(st.integers(0, tensor.element_size() - 1))
    flipped.view(-1).view(torch.uint8)[byte] ^= 1 << data.draw(st.integers(0, 7))
    assert int(checksum(flipped)) != before
    bits = bits_of(tensor).view(-1)
    bits[[first, second]] = bits[[second, first]]
    assert (int(checksum(tensor)) == before) == (bits[first] == bits[second])


def test_a_checksum_notices_a_transposition():
    square = torch.randn(8, 8).bfloat16()
    assert checksum(square.T) == checksum(square.T.contiguous()) != checksum(square)


@given(shape=shapes, limit=st.integers(1, 50))
def test_splitting_covers_a_box_once(shape, limit):
    whole = torch.arange(math.prod(size + 1 for size in shape)).view([size + 1 for size in shape])
    corner = (1,) * len(shape)
    parts = list(split(whole[box_at(corner, shape)], corner, limit))
    assert all(part.numel() <= limit and torch.equal(part, whole[box_at(offset, part.shape)]) for part, offset in parts)
    assert torch.equal(torch.cat([part.flatten() for part, _ in parts]), whole[box_at(corner, shape)].flatten())


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=40)
@given(
    weights=st.lists(tensors(), min_size=1, max_size=3),
    data=st.data(),
    limit=st.sampled_from([100, 10**6]),
    mode=st.sampled_from(["device", "offload", "host"]),
    shares=st.lists(st.sampled_from([0, 0.1, 1]), min_size=1, max_size=3),
)
def test_any_ranks_boxes_rebuild_every_version(device, weights, data, limit, mode, shares):
    weights = {str(number): tensor.to(device) for number, tensor in enumerate(weights)}
    ranks = [[], [], []]
    for name, tensor in weights.items():
        for offset, extent in data.draw(boxes((0,) * tensor.ndim, tuple(tensor.shape))):
            shard = StoredShard(name, tuple(tensor.shape), offset, tensor[box_at(offset, extent)], tensor.dtype)
            data.draw(st.sampled_from(ranks)).append(shard)
    senders = [WeightSender(put_copy, limit, mode=mode) for _ in ranks]
    chunks = []
    torch.manual_seed(0)
    for version, share in enumerate([0, *shares]):
        for tensor in weights.values():
            bits_of(tensor).add_(torch.rand(tensor.shape, device=device) < share)
        for sender, shards in zip(senders, ranks, strict=True):
            chunks += sender.capture(version, shards).result().handles
        held = rebuilt(chunks)
        assert all(torch.equal(bits_of(held[name]), bits_of(tensor).cpu()) for name, tensor in weights.items())
    assert max(chunk.size for chunk in chunks) <= limit


@pytest.mark.parametrize("device", DEVICES)
def test_a_delta_has_only_what_changed_after_rounding_however_far_apart(device):
    masters = torch.ones(4 * MAX_GAP, device=device)
    shards = [StoredShard("long", tuple(masters.shape), (0,), masters, torch.bfloat16)]
    sender = WeightSender(put_copy)
    chunks = sender.capture(1, shards).result().handles
    masters += 1e-4
    masters[[5, -1]] = 2
    chunks += sender.capture(2, shards).result().handles
    assert chunks[1].slices[0].positions().tolist() == [0, 5, MAX_GAP, 2 * MAX_GAP, 3 * MAX_GAP, 4 * MAX_GAP - 1]
    assert torch.equal(rebuilt(chunks)["long"], masters.cpu().bfloat16())


def test_snapshots_at_most_double_the_bytes_of_deltas():
    weights = {"weight": torch.zeros(100_000, dtype=torch.bfloat16)}
    sender = WeightSender(put_copy)
    sender.capture(0, whole_shards(weights)).result()
    shards = []
    for version in range(1, 100):
        bits_of(weights["weight"])[version % 50 :: 50] += 1
        shards.append(sender.capture(version, whole_shards(weights)).result())
    assert [version for version, shard in enumerate(shards, 1) if shard.is_snapshot] == [26, 52, 78]
    assert sum(shard.size for shard in shards) < 2 * sum(shard.size for shard in shards if not shard.is_snapshot)


def test_what_is_frozen_is_read_once_and_is_in_every_snapshot():
    weights = {"trained": torch.zeros(100), "tower": torch.randn(100)}
    trained, tower = whole_shards(weights)
    sender = WeightSender(put_copy, max_deltas=1)
    first = sender.capture(1, [trained, tower._replace(is_frozen=True)]).result()
    unreadable = tower._replace(values=tower.values.to("meta"), is_frozen=True)
    second, third = (sender.capture(version, [trained, unreadable]).result() for version in (2, 3))
    assert second.size < 20 and third.is_snapshot
    assert sum(bits.nbytes for bits in sender.published) == weights["trained"].nbytes
    for chunks in (first.handles + second.handles, third.handles):
        torch.testing.assert_close(rebuilt(chunks), weights, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_the_start_up_check_passes(device):
    assert WeightSender(put_copy).check(torch.device(device)) == []


@pytest.mark.parametrize(
    ("owner", "name", "faulty", "reason"),
    [
        (torch, "nonzero_static", mock.Mock(side_effect=NotImplementedError("no kernel")), "failed: no kernel"),
        (torch, "count_nonzero", lambda changed: changed.sum() - 1, "wrong delta"),
        (delta.Baseline, "_checksums", lambda *_: torch.tensor([1]), "wrong checksum"),
    ],
)
def test_a_device_that_fails_the_start_up_check_is_not_used(owner, name, faulty, reason):
    sender = WeightSender(put_copy)
    with mock.patch.object(owner, name, faulty):
        (notice,) = sender.check(torch.device("cpu"))
    assert "on the host" in notice and reason in notice
    sender.capture(1, whole_shards({"weight": torch.ones(3)})).result()
    assert sender.published == []


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "kept"), [("device", 2), ("offload", 0), ("host", 0)])
def test_the_gpu_keeps_two_bytes_a_parameter_or_none_and_scratch_is_bounded(mode, kept):
    masters = torch.randn(2**14, 2**14, device="cuda")
    shards = [StoredShard("large", tuple(masters.shape), (0, 0), masters, torch.bfloat16)]
    sender = WeightSender(lambda chunk: None, mode=mode)
    before = torch.cuda.memory_allocated()
    sender.capture(1, shards).result()
    masters[:, ::50] += 1
    torch.cuda.reset_peak_memory_stats()
    assert not sender.capture(2, shards).result().is_snapshot
    assert torch.cuda.memory_allocated() - before == pytest.approx(kept * masters.numel(), abs=2**22)
    assert torch.cuda.max_memory_allocated() - before < 2 * masters.numel() + 16 * delta.BLOCK_ELEMENTS
