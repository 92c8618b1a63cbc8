"""Families whose images have positions, features or attention of their own, against transformers' whole model."""

import json

import pytest
import torch
import transformers

from rljob.consumer.export import export_checkpoint
from rljob.errors import UserError
from rljob.models.checks import check_trainable
from rljob.models.families import sees_images
from rljob.models.loading import empty_model
from rljob.models.resolve import load_config
from support.family_table import IMAGES
from support.oracle import Oracle
from support.ranks import (
    all_roles,
    assert_close,
    assert_same,
    export,
    layout,
    load,
    make_groups,
    notices,
    run,
    save,
    saved_tensors,
    step,
    stored,
    together,
    train,
    use_plain_rows,
    weights,
    with_images,
    with_model,
    with_trees,
)
from support.tiny import make_spec, write_family
from support.tiny_vision import TEMPLATES

SMALL = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "initializer_range": 0.1}
TRAINED = {"visionEncoder": {"train": True}}
FROZEN = {"visionEncoder": {}}
SPLITS = {
    "one": {},
    "data": {"data": 2},
    "sequence": {"sequence": 2},
    "tensor": {"tensor": 2},
    "pipeline": {"pipeline": 2},
    "expert": {"data": 2, "expert": 2},
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    folders = {}

    def write(family, layers=2):
        if (family, layers) not in folders:
            folders[family, layers] = write_family(
                tmp_path_factory.mktemp(family), family, **SMALL, num_hidden_layers=layers
            )
        return folders[family, layers]

    return write


def trained_cases():
    marks = {"qwen3_vl-one": (), "gemma3-sequence": pytest.mark.slow, "qwen3_5-data": pytest.mark.slow}
    names = [f"{family}-{split}" for family in TEMPLATES for split in SPLITS if split != "expert" or "moe" in family]
    for name in [*names, "idefics3-data", "llava-one"]:
        yield pytest.param(*name.split("-"), marks=marks.get(name, pytest.mark.nightly), id=name)


@pytest.mark.parametrize("family", IMAGES.cases())
def test_a_frozen_tower(folder_of, tmp_path, family):
    prove(folder_of, tmp_path, family, FROZEN, {})


@pytest.mark.nightly
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_frozen_features_reach_every_stage_and_shard(folder_of, tmp_path, family):
    prove(folder_of, tmp_path, family, FROZEN, {"pipeline": 2, "sequence": 2})


@pytest.mark.parametrize(("family", "split"), list(trained_cases()))
def test_a_trained_tower(folder_of, tmp_path, family, split):
    prove(folder_of, tmp_path, family, TRAINED, SPLITS[split])


def prove(folder_of, tmp_path, family, tower, split):
    """Gradients, packed and on plain rows, and then the export."""
    # Both of Qwen3-VL's deepstack features enter a layer. They fall on two stages, unless the tower is trained.
    deep = 6 if tower == TRAINED and "pipeline" in split else 3
    folder = folder_of(family, deep if family.startswith("qwen3_vl") else 2)
    training = {"maxTokensPerMicrobatch": 128, "learningRate": 1e-4}
    spec = check_trainable(make_spec(folder, training=training, consumers=layout(**split), **tower))
    groups = make_groups(count=3, samples=2, vocabulary=256)
    groups = with_images(with_trees(groups[:1], 256) + groups[1:], folder)
    oracle = Oracle(spec)
    with all_roles(spec) as workers:
        ranks = workers["consumer"]
        assert_same(together(ranks.all(weights)), stored(folder))
        for number in (1, 2):  # the second on plain rows
            stats, expected = step(spec, workers, groups, number), oracle.step(groups)
            assert {name: stats[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
            assert ("images/encoded" in stats) == (tower == FROZEN)
            ranks.all(use_plain_rows)
        ranks.all(save, tmp_path / "shards")
        ranks.all(export, tmp_path / "model")
        published = together(ranks.all(weights))
        assert not [notice for notice in ranks.all(notices)[0] if "plain rows" in notice]
    assert_close(saved_tensors(tmp_path / "shards", suffix="/exp_avg"), oracle.momentum())

    export_checkpoint(spec, str(tmp_path / "shards"), str(tmp_path / "again"))
    assert_same(stored(tmp_path / "again"), published)
    assert_same(stored(tmp_path / "model"), published)
    assert published.keys() == stored(folder).keys()
    (architecture,) = json.loads((tmp_path / "model/config.json").read_text())["architectures"]
    assert architecture == type(oracle.policy).__name__
    loaded = getattr(transformers, architecture).from_pretrained(tmp_path / "model")
    assert_close(loaded.state_dict(), oracle.policy.state_dict(), 1e-3)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "model")
    assert (type(processor), processor.to_dict()) == (type(oracle.processor), oracle.processor.to_dict())
    assert processor.chat_template == oracle.processor.chat_template


@pytest.mark.slow
def test_the_reference_and_the_critic_keep_the_tower_as_it_came(folder_of, tmp_path):
    folder = folder_of("qwen2_5_vl")
    algorithm = {"name": "ppo", "kl": {"coefficient": 0.5}}
    spec = check_trainable(make_spec(folder, algorithm=algorithm, training={"learningRate": 3e-3}, **TRAINED))
    groups = with_images(make_groups(count=3, samples=2, vocabulary=256), folder)
    oracle = Oracle(spec)
    with all_roles(spec) as workers:
        for number in (1, 2):
            stats, expected = step(spec, workers, groups, number), oracle.step(groups)
            assert {name: stats[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)
        workers["consumer"].all(save, tmp_path)
        trained = together(workers["consumer"].all(weights))
    _, resumed = run(spec, (load, tmp_path), (weights,))
    assert_same(together(resumed), trained)


@pytest.mark.nightly
@pytest.mark.parametrize("syncs", [True, False])
def test_a_tower_trains_in_bfloat16_although_some_microbatches_have_no_image(folder_of, tmp_path, syncs):
    folder = folder_of("qwen3_vl", 3)
    training = {"maxTokensPerMicrobatch": 32, "syncEveryMicrobatch": syncs}
    spec = with_model(make_spec(folder, training=training, consumers=layout(2), **TRAINED), dtype="bfloat16")
    groups = with_images(make_groups(count=7, samples=2, vocabulary=256), folder)
    oracle = Oracle(spec)
    oracle.step(groups)
    run(spec, (train, groups), (save, tmp_path))
    assert_close(saved_tensors(tmp_path, suffix="/exp_avg"), oracle.momentum(), 0.2)


@pytest.mark.parametrize(("family", "name"), [("qwen3_5", "model.norm"), ("gemma3", "model.language_model.norm")])
def test_a_job_without_images_trains_the_text_model_as_before(folder_of, family, name):
    """So its checkpoints have the names that they always had, and its teacher may be another model."""
    teacher = {"model": {"name": folder_of(family, 4)}}
    spec = check_trainable(make_spec(folder_of(family), algorithm={"name": "distill"}, teacher=teacher))
    assert "images" not in spec.model.model_dump() and not sees_images(load_config(spec.model))
    assert f"{name}.weight" in empty_model(spec.model, torch.float32).state_dict()
    for sections in ({"data": {"imagesField": "image"}}, FROZEN):
        reference = {"model": {"name": folder_of(family)}}
        spec = make_spec(folder_of(family), algorithm={"kl": {"coefficient": 0.1}}, reference=reference, **sections)
        spec = check_trainable(spec)
        assert sees_images(load_config(spec.model)) and sees_images(load_config(spec.reference.model))


@pytest.mark.parametrize(
    ("sections", "model", "message"),
    [
        (TRAINED, {"lora": {}}, "model.lora trains only an adapter"),
        ({"visionEncoder": {"train": True, "role": {}}}, {}, "visionEncoder.role is set"),
        (TRAINED | {"consumers": layout(pipeline=2)}, {}, "first stage must hold 3 of the 3 layers"),
    ],
    ids=["lora", "role", "pipeline"],
)
def test_what_a_trained_tower_cannot_do_is_refused(folder_of, sections, model, message):
    with pytest.raises(UserError, match=message):
        check_trainable(with_model(make_spec(folder_of("qwen3_vl", 3), **sections), **model))


def test_a_text_model_is_not_shown_images(model):
    with pytest.raises(UserError, match=r"model\.images is set, but"):
        check_trainable(with_model(make_spec(model("llama")), images=True))
