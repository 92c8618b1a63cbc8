"""What a rank reads of a model's files, and that the estimate knows what it then holds."""

import os
from unittest import mock

import pytest
import torch

from rljob.consumer import build
from rljob.consumer.memory import RankMemory
from rljob.consumer.parallel.dims import ParallelDims, local_shard
from rljob.core.roles import POLICY, models_of
from rljob.models import weight_files
from support import ranks
from support.real_sizes import fake_rank, write_hollow_model
from support.tiny import make_spec, write_model

PAGE = 4096
WHOLE = pytest.mark.nightly


def built_on_meta(spec):
    """The policy as `build_model` makes it, but with its shards on the meta device, where they take no room."""
    dims = ParallelDims(spec.consumers, torch.device("cpu"))
    with mock.patch.object(build, "materialize"):
        return build.build_model(models_of(spec)[POLICY], spec, dims)


def count_pages(monkeypatch):
    """Every page that is read from now on, each time. A mapped file would be read unseen, so none may be opened."""
    pages = []
    preadv = os.preadv

    def counted(descriptor, buffers, offset):
        size = preadv(descriptor, buffers, offset)
        pages.append((offset + size - 1) // PAGE - offset // PAGE + 1)
        return size

    def header(path):
        entries = read_header(path)
        pages.append(min(entry.start for entry in entries.values()) // PAGE + 1)
        return entries

    read_header = weight_files._header
    monkeypatch.setattr(os, "preadv", counted)
    monkeypatch.setattr(weight_files, "_header", header)
    monkeypatch.setattr(weight_files, "safe_open", None)
    return pages


@pytest.mark.parametrize(
    ("name", "count", "split", "layers"),
    [
        ("mixtral-8x7b", 64, {}, 2),
        ("qwen3-235b-a22b", 96, {}, 1),  # where the shards cut the rows of each expert's down_proj
        ("qwen3-235b-a22b", 256, {}, 1),
        pytest.param("mixtral-8x7b", 64, {}, 32, marks=WHOLE),
        pytest.param("qwen3-235b-a22b", 96, {}, 94, marks=WHOLE),
        pytest.param("qwen3-235b-a22b", 256, {}, 94, marks=WHOLE),
        pytest.param("qwen3-235b-a22b", 96, {"expert": 32, "tensor": 4}, 4, marks=WHOLE),
    ],
    ids=str,
)
def test_a_rank_reads_about_its_share(tmp_path, monkeypatch, name, count, split, layers):
    share = write_hollow_model(tmp_path, name, num_hidden_layers=layers) / count
    spec = make_spec(str(tmp_path), consumers={"replicas": count, "parallelism": split})
    pages = count_pages(monkeypatch)
    with fake_rank(0, count):
        built_on_meta(spec)
    print(f"Rank 0 read {sum(pages) * PAGE / share:.3f} times its share.")
    assert 0.99 * share < sum(pages) * PAGE < 1.5 * share


@pytest.mark.parametrize(
    ("family", "count", "split", "lora"),
    [
        ("qwen3_moe", 7, {}, None),
        ("qwen3_moe", 12, {"expert": 4, "tensor": 2}, None),
        ("qwen3_moe", 12, {"pipeline": 2, "replicate": 2}, None),
        ("qwen3_next", 6, {"expert": 2}, {"rank": 4}),
        ("gpt_oss", 6, {"tensor": 2}, None),
        ("deepseek_v3", 8, {"pipeline": 2, "tensor": 2, "expert": 2}, None),
    ],
    ids=str,
)
def test_the_estimate_has_the_shards_of_the_fullest_rank(model, family, count, split, lora):
    spec = ranks.with_model(make_spec(model(family), consumers={"replicas": count, "parallelism": split}), lora=lora)
    found = []
    for rank in range(0, count, count // split.get("pipeline", 1)):
        with fake_rank(rank, count):
            parameters = list(built_on_meta(spec).parameters())
        sizes = [(local_shard(each).numel(), each.requires_grad) for each in parameters]
        found.append([sum(size for size, is_trained in sizes if is_trained == wanted) for wanted in (True, False)])
    [estimate] = RankMemory(spec).models
    assert [estimate.trained, estimate.frozen] == max(found, key=sum)


@pytest.mark.parametrize("split", [{"data": 3}, {"data": 2, "tensor": 2}], ids=str)
def test_ranks_that_cut_stored_rows_pass_them_on(tmp_path, split):
    """Three ranks divide only the last dimension of down_proj, and neither its 4 experts nor its 32 rows."""
    sizes = {"hidden_size": 32, "head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    folder = write_model(tmp_path, "qwen3_moe", **sizes)
    [found] = ranks.run(make_spec(folder, consumers=ranks.layout(**split)), (ranks.weights,))
    ranks.assert_same(ranks.together(found), ranks.stored(folder))


@pytest.mark.parametrize(
    ("sections", "lora", "reads"),
    [({}, None, 0), ({"algorithm": {"name": "ppo", "kl": {"coefficient": 0.1}}}, None, 1), ({}, {"rank": 2}, 1)],
    ids=["policy", "beside a reference and a critic", "adapter"],
)
def test_a_resume_reads_only_what_the_checkpoint_lacks(model, tmp_path, sections, lora, reads):
    spec = ranks.with_model(make_spec(model("llama"), **sections), lora=lora)
    _, [elements] = ranks.run(spec, (ranks.save, tmp_path), (ranks.elements_read_in_resuming, tmp_path))
    assert elements == reads * sum(tensor.numel() for tensor in ranks.stored(model("llama")).values())
