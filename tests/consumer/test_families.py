"""Each family of docs/models.md trains as transformers' own model does, under every layout, and exports as it came."""

import pytest
import transformers

from consumer.test_gradients import check
from rljob.models.checks import check_trainable
from support.family_table import COMBINED, FSDP, ONE_RANK, PIPELINE, SEQUENCE, TENSOR
from support.ranks import assert_same, export, layout, saved_tensors, stored, weights
from support.tiny import make_spec, write_family, write_model

SMALL = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "initializer_range": 0.1}


def prove(family, tmp_path, **split):
    folder = write_family(tmp_path / "source", family, **SMALL)
    spec = make_spec(folder, consumers=layout(**split))
    check_trainable(spec)
    after = [(export, tmp_path / "export"), (weights,)]  # which asserts that each element is published once
    training = {"activationCheckpointing": True}
    _, told = check(folder, tmp_path, groups=2, after=after, consumers=layout(**split), training=training)
    assert [notice for notice in told if "does not divide experts" not in notice] == []

    source = stored(folder)
    exported = stored(tmp_path / "export")
    assert {name: each.shape for name, each in exported.items()} == {name: each.shape for name, each in source.items()}
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    assert transformers.AutoConfig.from_pretrained(tmp_path / "export").architectures == [architecture]
    own_class = getattr(transformers, architecture)
    loaded, report = own_class.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values())
    trained = saved_tensors(tmp_path)
    held = loaded.state_dict()
    if not trained.keys() <= held.keys():  # only the text model was trained, in a class of its own
        held = {name.replace(".language_model.", "."): tensor for name, tensor in held.items()}
    assert_same({name: held[name] for name in trained}, trained)


@pytest.mark.parametrize("family", ONE_RANK.cases())
def test_one_rank(tmp_path, family):
    prove(family, tmp_path)


@pytest.mark.parametrize("family", FSDP.cases())
def test_fsdp(tmp_path, family):
    prove(family, tmp_path, data=3)


@pytest.mark.parametrize("family", TENSOR.cases())
def test_tensor_parallelism(tmp_path, family):
    prove(family, tmp_path, tensor=2)


@pytest.mark.parametrize("family", PIPELINE.cases())
def test_pipeline_parallelism(tmp_path, family):
    prove(family, tmp_path, pipeline=2)


@pytest.mark.parametrize("family", SEQUENCE.cases())
def test_sequence_parallelism(tmp_path, family):
    prove(family, tmp_path, sequence=2)


@pytest.mark.parametrize("family", COMBINED.cases())
def test_all_three_at_once(tmp_path, family):
    prove(family, tmp_path, tensor=2, pipeline=2, sequence=2)


@pytest.mark.nightly
def test_a_family_whose_layers_have_heads_of_different_sizes(tmp_path):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5, "global_head_dim": 16}
    inputs = {"vocab_size_per_layer_input": 258, "hidden_size_per_layer_input": 8}
    folder = write_model(tmp_path / "source", "gemma4_text", **SMALL | layers | inputs)
    check_trainable(make_spec(folder))
    check(folder, tmp_path, groups=2)
