"""Ranks publish their own shards, and together those are the exported model."""

from types import SimpleNamespace

import pytest
import torch
from transformers import core_model_loading as loader

from rljob.models.conversion import stored_views, to_checkpoint
from rljob.weights.format import box_at
from support import ranks
from support.ranks import assert_same, export, layout, make_groups, publish, run, stored, train, with_model
from support.tiny import make_spec
from support.weight_versions import rebuilt


class Negate(loader.ConversionOps):
    def convert(self, input_dict, source_patterns, target_patterns, **kwargs):
        ((tensor,),) = input_dict.values()
        return {target_patterns[0]: tensor.clone().neg_()}

    @property
    def reverse_op(self):
        return self


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def chunks_of(*versions):
    return [chunk for version in versions for shard, _ in version for chunk in shard.handles]


@pytest.mark.parametrize(
    ("family", "split", "lora"),
    [
        ("untied", {"tensor": 2}, None),
        slow("llama", {}, None),
        slow("llama", {"pipeline": 2}, None),
        slow("mixtral", {"data": 3}, None),
        slow("untied", {"data": 2, "tensor": 2}, None),
        slow("llama", {"sequence": 2, "pipeline": 2}, None),
        slow("qwen3_moe", {"data": 4, "replicate": 2}, None),
        slow("qwen3_moe", {"data": 2, "replicate": 2, "tensor": 2}, None),
        slow("llama", {"data": 2, "tensor": 2}, {"rank": 3}),
    ],
    ids=str,
)
def test_a_snapshot_and_a_delta_rebuild_the_export_with_no_collective(model, tmp_path, family, split, lora):
    spec = make_spec(model(family), consumers=layout(**split), training={"learningRate": 1e-5})
    spec = with_model(spec, dtype="bfloat16", lora=lora)
    first, _, second, _ = run(spec, (publish, 0), (train, make_groups()), (publish, 1), (export, tmp_path))

    exported = stored(tmp_path / "adapter" if lora else tmp_path)
    exported = {name.removeprefix("base_model.model."): tensor for name, tensor in exported.items()}
    assert_same(rebuilt(chunks_of(first, second)), exported)
    assert any(not torch.equal(tensor, exported[name]) for name, tensor in rebuilt(chunks_of(first)).items())
    assert sum(shard.size for shard, _ in first) == sum(tensor.nbytes for tensor in exported.values())
    assert lora or not any(shard.is_snapshot for shard, _ in second)
    assert not any(collectives for _, collectives in first + second)


def test_only_a_tensor_that_is_stored_interleaved_is_gathered(model):
    spec = make_spec(model("llama"), consumers=layout(2))
    (notices, published), (_, other) = run(spec, (ranks.publish_interleaved,))[0]
    assert "gathers 2 tensors such as model.layers.0.mlp.up_proj.weight" in notices[0]
    assert published[1] == other[1] == 2
    assert_same(rebuilt(chunks_of([published, other])), stored(model("llama")))


@pytest.mark.parametrize(
    ("sources", "operations", "is_box"),
    [
        (["layer.*.gate", "layer.*.up"], [loader.MergeModulelist(0), loader.Concatenate(1)], True),
        (["layer.*.down"], [loader.MergeModulelist(0)], True),
        (["layer.left", "layer.right"], [loader.Concatenate(2)], True),
        (["layer.turned"], [loader.Transpose(1, 2)], True),
        (["layer.mixed"], [loader.Interleave(1)], False),
        (["layer.negated"], [Negate()], False),
    ],
)
@pytest.mark.parametrize("cut", range(3))
def test_a_shard_converts_as_its_part_of_the_whole_does(sources, operations, is_box, cut):
    converter = loader.WeightConverter(sources, "layer.fused", operations)
    lm = SimpleNamespace(_weight_conversions=[converter], config=None)
    whole = torch.arange(1, 3 * 8 * 10 + 1).view(3, 8, 10)
    views = stored_views(lm, "layer.fused", whole.shape)
    assert (views is not None) == is_box
    if not is_box:
        return
    found = {key: torch.zeros(view.shape, dtype=whole.dtype) for key, view in views.items()}
    for start, size in ((0, 2), (2, 0), (2, whole.shape[cut] - 2)):
        offset = tuple(start * (dim == cut) for dim in range(3))
        for key, view in views.items():
            if box := view.part_in(whole.narrow(cut, start, size).clone(), offset):
                found[key][box_at(box[0], box[1].shape)] += box[1]
    assert_same(found, to_checkpoint(lm, "layer.fused", whole))
