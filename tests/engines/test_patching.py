"""Where a loader puts a checkpoint's tensors, and how slices are written there. The loaders are stand-ins."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from rljob.producer.engines.vllm.weights import held_as_published, mismatched, patchable
from rljob.producer.engines.vllm.worker import WorkerWeights
from rljob.weights.checksum import checksum
from rljob.weights.format import box_at
from rljob.weights.placement import Placement
from rljob.weights.sender import WeightSender
from rljob.weights.staging import Mailbox, open_letter
from rljob.weights.tensors import StoredShard
from support.weight_versions import put_copy, whole_shards

SHAPE = (6, 5, 4)
LIBRARY = torch.library.Library("rljob_tests", "DEF")
LIBRARY.define("pack(Tensor weight) -> int")
LIBRARY.impl("pack", lambda weight: 0, "CompositeImplicitAutograd")  # as oneDNN's, which no dispatch mode sees


@st.composite
def boxes(draw):
    offset = tuple(draw(st.integers(0, size - 1)) for size in SHAPE)
    return offset, tuple(draw(st.integers(1, size - start)) for size, start in zip(SHAPE, offset, strict=True))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@settings(max_examples=60, deadline=None)
@given(sent=boxes(), held=boxes(), is_transposed=st.booleans())
def test_a_placement_takes_its_part_of_any_slice(device, sent, held, is_transposed):
    torch.manual_seed(0)
    whole = torch.zeros(SHAPE, dtype=torch.bfloat16)
    memory = whole.new_zeros(held[1][::-1]).permute(2, 1, 0) if is_transposed else whole.new_zeros(held[1])
    placement, sender = Placement(held[0], memory.to(device)), WeightSender(put_copy)
    part = whole[box_at(*sent)]
    for version, share in enumerate([1, 0.2, 0.2]):
        part += torch.randn_like(part) * (torch.rand(part.shape) < share)
        shard = StoredShard("weight", SHAPE, sent[0], part, part.dtype)
        for chunk in sender.capture(version, [shard]).result().handles:
            for each in chunk.slices:
                placement.write(each)
        assert torch.equal(placement.values.cpu(), whole[box_at(*held)])


def test_a_gap_may_take_all_of_its_sixteen_bits():
    whole, sender = torch.zeros(200_000), WeightSender(put_copy)
    placement = Placement((0,), whole.clone())
    sender.capture(1, whole_shards({"weight": whole})).result()
    whole[[40_000, 199_999]] = 1
    (delta,) = sender.capture(2, whole_shards({"weight": whole})).result().handles[0].slices
    mailbox = Mailbox()
    mailbox.post("a shorter message")
    placement.write(open_letter(mailbox.post(delta)))
    mailbox.close()
    assert delta.gaps.max() > 2**15 and torch.equal(placement.values, whole)


def fused(layer, q, k):
    layer.weight[:4].copy_(q)
    layer.weight[4:].copy_(k)


def padded_columns(layer, q, k):
    layer.weight[:, 4:].fill_(0)
    layer.weight[:4, :4].copy_(q.T)
    for start in (0, 2):
        layer.weight[4:, start : start + 2].copy_(k.narrow(1, start, 2))


def interleaved(layer, q, k):
    layer.weight[:4].copy_(q.view(2, 2, 4).transpose(0, 1).reshape(4, 4))
    layer.weight[4:].copy_(k)


def half_read(layer, q, k):
    layer.weight[:2].copy_(q[:2])
    layer.weight[4:].copy_(k)


def then(process):
    return lambda layer, q, k: (fused(layer, q, k), process(layer))


@pytest.mark.parametrize(
    ("load", "is_patched"),
    [
        (fused, True),
        (padded_columns, True),
        (then(lambda layer: layer.weight.contiguous().view(-1)), True),
        (interleaved, False),
        (half_read, False),
        (then(lambda layer: layer.weight.mul_(2)), False),
        (then(lambda layer: layer.weight.T.contiguous()), False),
        (then(lambda layer: layer.weight.data_ptr()), False),
        (then(lambda layer: torch.ops.rljob_tests.pack(layer.weight.T)), False),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_is_patched_only_if_it_holds_its_tensors_whole_and_in_no_other_form(tmp_path, mode, load, is_patched):
    tensors = {"q": torch.randn(4, 4), "k": torch.randn(4, 4), "norm": torch.randn(4), "unused": torch.randn(4)}
    save_file(tensors, file := str(tmp_path / "model.safetensors"))
    (tmp_path / "config.json").write_text("{}")
    width = 6 if load is padded_columns else 4
    model = nn.ModuleDict({"fused": nn.Linear(width, 8, bias=False), "norm": nn.RMSNorm(4)}).requires_grad_(False)

    def reload(loaded):
        loaded = dict(loaded)
        scratch = nn.Module()
        scratch.weight = torch.empty(8, width)
        load(scratch, loaded["q"], loaded["k"])
        model.fused.weight.data.copy_(scratch.weight)
        model.norm.weight.data.copy_(loaded["norm"])

    weights = WorkerWeights(model, reload)
    with mode():
        layout = weights.trace(dict.fromkeys(tensors, file), halved=())
    patched = patchable([layout], tensors.keys())
    assert set(layout["read"]) == {"q", "k", "norm"}
    assert patched == ({"q", "k", "norm"} if is_patched else {"norm"})
    for name in patched:
        for offset, values in weights._placements()[name]:
            assert torch.equal(values, tensors[name][box_at(offset, values.shape)])

    published = tensors | {"q": tensors["q"].bfloat16()}  # whose checksum the float32 layer cannot give
    (chunk,) = WeightSender(put_copy).capture(1, whole_shards(published)).result().handles
    assert patchable([layout], held_as_published([layout], {each.name: each.dtype for each in chunk.slices})) == {
        "norm"
    }


def test_workers_checksums_prove_a_tensor_only_if_all_its_boxes_and_their_copies_are_right():
    whole = torch.randn(4, 6)

    def report(start, factor=1):
        return ("weight", (0, start), (4, 3)), checksum(factor * whole[:, start : start + 3].abs(), (0, start)).item()

    wanted = {"weight": checksum(whole.abs()).item()}
    assert not mismatched(wanted, [report(0), report(3), report(3)])
    for found in ([], [report(0)], [report(0), report(3, 2)], [report(0), report(3), report(3, 0)]):
        assert mismatched(wanted, found) == ["weight"]
