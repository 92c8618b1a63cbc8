"""From the sender's capture to the pieces that an engine applies."""

import threading
import tracemalloc
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob.weights.receiver import Receiver
from rljob.weights.sender import MAX_DELTAS, WeightSender
from rljob.weights.staging import StagingBuffer, read_staged
from rljob.weights.store import Version, WeightStore
from support.weight_versions import put_copy, whole_shards

SHAPES = {"big": (300, 500), "small": (7,), "scalar": ()}


def random_weights(dtype=torch.bfloat16, device="cpu"):
    torch.manual_seed(0)
    return {name: torch.randn(shape, dtype=dtype, device=device) for name, shape in SHAPES.items()}


def capture(sender, version, weights):
    return sender.capture(version, whole_shards(weights)).result()


def bits(tensor):
    return tensor.cpu().reshape(-1).view(torch.uint8)


class Follower:
    def __init__(self):
        self.receiver = Receiver(SHAPES, SHAPES)
        self.staging = StagingBuffer()

    def update(self, version, chunks):
        self.staging.write(self.receiver.receive(version, chunks))

    def holds(self, weights):
        held = dict(read_staged(self.staging.memory, self.staging.tensors))
        return all(torch.equal(bits(held[name]), bits(tensor)) for name, tensor in weights.items())


@settings(max_examples=25)
@given(
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
    limit=st.sampled_from([50_000, 10**6]),
    steps=st.lists(st.tuples(st.sampled_from([0, 1e-5, 0.01, 0.45, 0.6, 1]), st.booleans()), min_size=1, max_size=5),
)
def test_followers_and_late_joiners_get_the_published_bits(dtype, limit, steps):
    weights, follower, store, since_snapshot = random_weights(dtype), Follower(), WeightStore(), 0
    shares = [["big"], ["small", "scalar"]]
    senders = [WeightSender(put_copy, limit) for _ in shares]
    for version, (changing, restarted) in enumerate(steps, 1):
        if restarted:
            senders[0] = WeightSender(put_copy, limit)
        for tensor in weights.values():
            tensor[torch.rand(tensor.shape) < changing] += 1
        weights["small"][:3] = torch.tensor([0.0 if version % 2 else -0.0, torch.nan, torch.inf])
        parts = [
            capture(sender, version, {name: weights[name] for name in share})
            for sender, share in zip(senders, shares, strict=True)
        ]
        chunks = [chunk for part in parts for chunk in part.handles]
        assert max(chunk.size for chunk in chunks) <= limit
        assert parts[0].size == sum(chunk.size for chunk in parts[0].handles) <= weights["big"].nbytes
        too_large = changing > {2: 1 / 2, 4: 2 / 3}[dtype.itemsize] or since_snapshot > weights["big"].nbytes
        assert parts[0].is_snapshot == (restarted or version == 1 or too_large)
        since_snapshot = 0 if parts[0].is_snapshot else since_snapshot + parts[0].size
        follower.update(version, chunks)
        assert follower.holds(weights)
        store.add(version, parts)
    (joiner := Follower()).update(len(steps), store.route(Version(0, 0), Version(0, len(steps))))
    assert joiner.holds(weights)


@pytest.mark.parametrize(("changing", "longest"), [(0.001, MAX_DELTAS + 1), (0.2, 4)])
def test_the_chain_for_a_late_joiner_is_bounded_in_length_and_bytes(changing, longest):
    weights, sender, store, lengths = random_weights(), WeightSender(put_copy), WeightStore(), []
    for version in range(80):
        weights["big"].view(torch.int16)[torch.rand(SHAPES["big"]) < changing] ^= 1
        store.add(version, [capture(sender, version, weights)])
        lengths.append(len(store.route(Version(0, 0), Version(0, version))))
        assert version < 2 or [
            chunk.version for chunk in store.route(Version(0, version - 1), Version(0, version))
        ] == [version]
    assert max(lengths) == longest


@pytest.fixture
def versions():
    """The chunks of a snapshot and of two deltas."""
    weights, sender = random_weights(), WeightSender(put_copy, 200_000)
    chunks = {}
    for version in (1, 2, 3):
        weights["big"][version] += 1
        chunks[version] = capture(sender, version, weights).handles
    return chunks


def damaged(chunks, field):
    first, *others = chunks[0].slices
    array = getattr(first, field).copy()
    array[1] ^= 1
    return [replace(chunks[0], slices=(replace(first, **{field: array}), *others)), *chunks[1:]]


@pytest.mark.parametrize(
    ("version", "chunks", "message"),
    [
        (2, lambda v: v[2], "difference from other weights"),
        (3, lambda v: v[1] + v[3], "difference from other weights"),
        (2, lambda v: v[1] + v[2] + v[2], "difference from other weights"),
        (1, lambda v: v[1][1:], "lacks big"),
        (2, lambda v: v[1], "lacks big"),
        (1, lambda v: [], "lacks big"),
        (1, lambda v: damaged(v[1], "values"), "checksum"),
        (2, lambda v: v[1] + damaged(v[2], "values"), "checksum"),
        (2, lambda v: v[1] + damaged(v[2], "gaps"), "checksum"),
    ],
)
def test_a_wrong_update_is_refused(versions, version, chunks, message):
    with pytest.raises(ValueError, match=message):
        Follower().update(version, chunks(versions))


def test_a_delta_is_refused_on_other_weights_with_the_same_version_number(versions):
    other = {name: tensor + 1 for name, tensor in random_weights().items()}
    snapshot = capture(WeightSender(put_copy, 200_000), 1, other).handles
    with pytest.raises(ValueError, match="difference from other weights"):
        Follower().update(2, snapshot + versions[2])


def test_a_chunk_arrives_as_views_of_out_of_band_buffers(versions):
    for piece in versions[2][0].slices:
        assert all(type(array) is np.ndarray and not array.flags.writeable for array in (piece.values, piece.gaps))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_capture_copies_each_tensor_at_once_and_publishes_in_the_background(device):
    opened = threading.Event()

    def put_slowly(chunk):
        assert opened.wait(30)
        return put_copy(chunk)

    def capture_lent(version):
        loans = {name: tensor.clone() for name, tensor in weights.items()}
        sending = sender.capture(version, whole_shards(loans))
        for loan in loans.values():
            loan.zero_()
        return sending

    weights, sender, receiver = random_weights(device=device), WeightSender(put_slowly), Follower()
    first = capture_lent(1)
    assert not first.done()
    threading.Timer(0.05, opened.set).start()
    weights["small"] += 1
    second = capture_lent(2)
    assert first.done()
    receiver.update(2, first.result().handles + second.result().handles)
    assert receiver.holds(weights)


def test_a_snapshot_follows_a_failed_publication():
    put, weights = Mock(wraps=put_copy), random_weights()
    sender = WeightSender(put)
    capture(sender, 1, weights)
    put.side_effect = ZeroDivisionError
    with pytest.raises(ZeroDivisionError):
        capture(sender, 2, weights)
    put.side_effect = None
    assert capture(sender, 3, weights).is_snapshot


def test_the_senders_memory_stays_flat():
    weights, sender = random_weights(), WeightSender(put_copy)
    tracemalloc.start()
    try:
        held = []
        for version in range(1, 60):
            weights["big"][::4] += 1
            capture(sender, version, weights)
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[-1] - held[5] < weights["big"].nbytes
