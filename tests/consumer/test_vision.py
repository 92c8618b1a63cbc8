"""Vision-language models, against transformers' own forward pass from the pixels."""

import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

from rljob.consumer.export import export_checkpoint
from rljob.errors import UserError
from rljob.models.checks import check_trainable
from support.oracle import Oracle
from support.ranks import (
    all_roles,
    assert_close,
    assert_same,
    export,
    layout,
    make_groups,
    notices,
    park,
    save,
    saved_tensors,
    step,
    stored,
    together,
    use_plain_rows,
    weights,
    with_images,
    with_model,
    with_trees,
)
from support.tiny import VISION_TEMPLATE, make_spec

APART = {"algorithm": {"name": "ppo"}, "critic": {"role": layout(1)}, "visionEncoder": {"role": {"replicas": 2}}}


@pytest.mark.parametrize(
    ("family", "sections"),
    [("idefics3", {"consumers": layout(sequence=2, pipeline=2)}), ("llava", {"consumers": layout(tensor=2)} | APART)],
    ids=["inside", "apart"],
)
def test_from_pixels_to_the_export(model, tmp_path, family, sections):
    folder, template = model(family), VISION_TEMPLATE + "!"
    spec = make_spec(folder, training={"maxTokensPerMicrobatch": 32, "learningRate": 1e-4}, **sections)
    spec, groups = with_model(spec, chatTemplate=template), with_images(with_trees(make_groups(), 256), folder)
    check_trainable(spec)
    oracle = Oracle(spec)
    with all_roles(spec) as workers:
        assert_same(together(workers["consumer"].all(weights)), stored(folder))
        for number in (1, 2):  # the second on plain rows, after the accelerator was lent
            stats, expected = step(spec, workers, groups, number), oracle.step(groups)
            assert {name: stats[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
            assert stats["images/encoded"] == 7
            workers["consumer"].all(use_plain_rows)
            workers["consumer"].all(park)
        workers["consumer"].all(save, tmp_path / "shards")
        workers["consumer"].all(export, tmp_path / "model")
        published = together(workers["consumer"].all(weights))
        assert workers["consumer"].all(notices)[0] == []
    assert_close(saved_tensors(tmp_path / "shards", suffix="/exp_avg"), oracle.momentum())

    export_checkpoint(spec, str(tmp_path / "shards"), str(tmp_path / "again"))
    for exported in (tmp_path / "model", tmp_path / "again"):
        assert_same(stored(exported), published)
        loaded = AutoModelForImageTextToText.from_pretrained(exported)
        assert_close(loaded.state_dict(), oracle.policy.state_dict(), 1e-3)
        assert AutoProcessor.from_pretrained(exported).chat_template == template


def test_lora_adapts_the_decoder_alone_in_bfloat16(model, tmp_path):
    from peft import PeftModel

    folder, size = model("idefics3"), {"do_image_splitting": True, "image_std": [0.3] * 3}
    spec = make_spec(folder, training={"learningRate": 1e-2})
    spec = with_model(spec, lora={"rank": 2}, dtype="bfloat16", imageProcessorArgs=size)
    with all_roles(spec) as workers:
        assert step(spec, workers, with_images(make_groups(), folder))["grad_norm"] > 0
        assert all(".text_model." in name and ".lora_" in name for name in workers["consumer"].all(weights)[0])
        workers["consumer"].all(export, tmp_path)
    adapted = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(folder), tmp_path / "adapter")
    assert not any("vision" in name and "lora" in name for name in adapted.state_dict())
    exported = AutoModelForImageTextToText.from_pretrained(tmp_path).float()
    assert_close(exported.state_dict(), adapted.merge_and_unload().state_dict(), 5e-3)
    assert list(AutoProcessor.from_pretrained(tmp_path).image_processor.image_std) == size["image_std"]


def test_another_model_cannot_read_the_policys_images(model):
    spec = make_spec(model("idefics3"), algorithm={"name": "ppo"}, critic={"model": {"name": model("llava")}})
    with pytest.raises(UserError, match=r"Remove critic\.model"):
        check_trainable(spec)
