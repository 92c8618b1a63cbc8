"""Checkpoints, published weights and exports."""

import json
import math

import pytest
import safetensors.torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rljob.consumer.export import export_checkpoint
from rljob.core.colocation import TrainerState
from rljob.core.episode import ENGINE_LOGPROBS, LOSS_MASK
from rljob.errors import UserError
from rljob.storage import Folder
from support import ranks
from support.ranks import (
    assert_close,
    assert_same,
    export,
    layout,
    load,
    make_groups,
    merged,
    run,
    save,
    saved_tensors,
    stored,
    together,
    train,
    weights,
    with_model,
)
from support.tiny import make_spec
from support.weight_versions import Policy

FIRST, SECOND = make_groups(0), make_groups(1)
ADAPTIVE_PPO = {"name": "ppo", "kl": {"target": 1.0}}


@pytest.mark.parametrize(("count", "algorithm", "offload"), [(1, {}, False), (1, {}, True), (2, ADAPTIVE_PPO, False)])
def test_a_resumed_run_is_bit_identical(model, tmp_path, count, algorithm, offload):
    spec = make_spec(model("llama"), consumers=layout(count), algorithm=algorithm, training={"offload": offload})
    _, stats, unbroken = run(spec, (train, FIRST), (ranks.save_and_go_on, tmp_path, SECOND), (weights,))
    _, again, resumed = run(spec, (load, tmp_path), (train, SECOND, 2), (weights,))
    assert_same(together(resumed), together(unbroken))
    assert merged(again) == merged(stats)
    assert merged(stats).get("kl/coefficient") == (0.02 * 0.98 if algorithm else None)


@pytest.mark.parametrize(("count", "fields"), [(1, {"lora": {"rank": 2}}), (3, {"dtype": "bfloat16"})], ids=str)
def test_offloading_frees_every_tensor_and_changes_nothing(model, tmp_path, count, fields):
    spec = with_model(make_spec(model("llama"), consumers=layout(count), algorithm={"name": "ppo"}), **fields)
    _, expected, _, unbroken = run(spec, (train, FIRST), (train, SECOND, 2), (save, tmp_path / "a"), (weights,))
    park = (ranks.park,)
    actions = park, (train, FIRST), park, (train, SECOND, 2), park, (save, tmp_path / "b"), park, (weights,)
    first, _, second, stats, _, _, after_saving, parked = run(spec, *actions)
    assert all(before > 0 == after for before, after in first + second) and set(after_saving) == {(0, 0)}
    for file in (tmp_path / "a").iterdir():
        assert file.read_bytes() == (tmp_path / "b" / file.name).read_bytes()
    assert merged(stats) == merged(expected)
    assert_same(together(parked), together(unbroken))


@pytest.mark.parametrize("part", [TrainerState.WEIGHTS, TrainerState.MOMENTS, TrainerState.FROZEN], ids=str)
def test_offloading_one_part_frees_that_part_and_changes_nothing(model, tmp_path, part):
    spec = make_spec(model("llama"), algorithm={"kl": {"coefficient": 0.1}})
    run(spec, (train, FIRST), (train, SECOND, 2), (save, tmp_path / "a"))
    park = (ranks.park, [part])
    _, [(before, after)], *_ = run(spec, (train, FIRST), park, (train, SECOND, 2), park, (save, tmp_path / "b"))
    assert 1 - after / before == pytest.approx(0.5 if part is TrainerState.MOMENTS else 0.25)
    assert (tmp_path / "a/rank-0.bin").read_bytes() == (tmp_path / "b/rank-0.bin").read_bytes()


def test_the_last_published_weights_come_back_for_the_next_delta(model):
    spec = with_model(make_spec(model("llama"), training={"learningRate": 1e-6}), dtype="bfloat16")
    kept, moved = (run(spec, (ranks.publish_offloaded, FIRST, parts)) for parts in ([], [TrainerState.PUBLISHED]))
    [[(is_snapshot, _)]] = moved
    assert moved == kept and not is_snapshot


def test_a_checkpoint_resumes_under_other_layouts(model, tmp_path):
    def spec(**split):
        return make_spec(model("qwen3"), consumers=layout(**split))

    run(spec(data=3), (train, FIRST), (save, tmp_path / "0"), (train, SECOND, 2), (save, tmp_path / "unbroken"))
    for index, split in enumerate([{"tensor": 2, "data": 2}, {"data": 4, "replicate": 2}, {"pipeline": 2}]):
        onward = (train, SECOND, 2), (save, tmp_path / f"resumed-{index}")
        run(spec(**split), (load, tmp_path / str(index)), (save, tmp_path / str(index + 1)), *onward)
        for part in ("", "/exp_avg", "/exp_avg_sq"):
            found = {name: saved_tensors(tmp_path / name, suffix=part) for name in Folder(str(tmp_path)).names()}
            assert_same(found[str(index + 1)], found["0"])
            assert_close(found[f"resumed-{index}"], found["unbroken"])


def test_steps_and_further_trainers_leave_nothing_behind(model):
    spec = make_spec(model("llama"), consumers=layout(data=2, tensor=2), algorithm={"kl": {"coefficient": 0.1}})
    _, before = run(spec, (train, FIRST), (ranks.leftovers,))
    *_, after = run(spec, (train, FIRST), (train, SECOND, 2), (ranks.leftovers,))  # on the same ranks
    assert after == before


def test_checkpoints_and_exports_on_s3(model, s3):
    actions = (train, FIRST), (save, f"{s3}/shards"), (export, f"{s3}/model"), (weights,)
    *_, before = run(make_spec(model("llama"), consumers=layout(2)), *actions)
    _, after = run(make_spec(model("llama"), consumers=layout(pipeline=2)), (load, f"{s3}/shards"), (weights,))
    assert_same(together(after), together(before))
    assert_same(safetensors.torch.load(Folder(s3).read("model/model.safetensors")), together(before))


def test_a_step_with_a_non_finite_gradient_changes_nothing(model, tmp_path):
    poisoned = make_groups(1)
    poisoned[0].episodes[1].nodes[0].columns[ENGINE_LOGPROBS][0] = math.nan  # on one rank only
    spec = make_spec(model("llama"), consumers=layout(2))
    actions = (save, tmp_path / "a"), (train, poisoned, 2), (save, tmp_path / "b"), (train, SECOND, 3)
    _, _, bad, _, good = run(spec, (train, FIRST), *actions)
    assert (merged(bad)["steps/skipped"], merged(good)["steps/skipped"]) == (1, 0)
    for file in (tmp_path / "a").iterdir():
        assert file.read_bytes() == (tmp_path / "b" / file.name).read_bytes()


def test_a_step_without_advantages_is_measured_and_teaches_nothing(model):
    stats, after = run(make_spec(model("llama"), consumers=layout(2)), (train, FIRST[1:2]), (weights,))
    stats = merged(stats)
    assert (stats["loss"], stats["grad_norm"]) == (0, 0) and stats["entropy/avg"] > 0 < stats["logprob_gap/avg"]
    assert_same(together(after), stored(model("llama")))


def test_stopping_is_learned_although_the_end_token_is_also_the_pad_token(model, tmp_path):
    tokenizer, (group,) = AutoTokenizer.from_pretrained(model("untied")), make_groups(count=1, samples=2)
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    stopping, other = group.episodes
    for node in stopping.nodes:
        node.tokens[:] = tokenizer.eos_token_id
    stopping.reward = 1
    other.reward = 0
    spec = make_spec(model("untied"), algorithm={"advantage": {"type": "reinforce"}})  # so only `stopping` teaches
    run(spec, (train, [group]), (export, tmp_path))
    before, after = (Policy(folder).logprobs(group.prompt_tokens, [0], 1)[0] for folder in (model("untied"), tmp_path))
    assert (after - before).argmax() == tokenizer.eos_token_id


@pytest.mark.parametrize("earlier", [None, "untied"])
def test_a_new_critic_starts_untrained_and_learns_alone_while_it_warms_up(model, tmp_path, earlier):
    sections = {"algorithm": {"name": "ppo"}, "critic": {"model": {"name": model(earlier)}}} if earlier else {}
    run(make_spec(model("llama"), **sections), (save, tmp_path))
    spec = make_spec(model("llama"), algorithm={"name": "ppo"}, critic={"warmupSteps": 1})
    actions = (ranks.notices,), (train, FIRST), (weights,), (train, SECOND, 2)
    _, told, warming, after, training = run(spec, (load, tmp_path), *actions)
    assert told[0] == ["The checkpoint has no critic of this model, so the critic starts untrained."]
    assert_same(together(after), stored(model("llama")))
    assert merged(warming)["critic/grad_norm"] > 0 == merged(warming)["grad_norm"] < merged(training)["grad_norm"]


def test_a_full_disk_is_reported_and_training_goes_on(model, tmp_path):
    spec = make_spec(model("llama"), consumers=layout(2))
    errors, stats, _ = run(spec, (ranks.fill_disk, tmp_path), (train, FIRST), (save, tmp_path / "later"))
    assert [[type(error) for error in each] for each in errors] == [[OSError, OSError], [type(None), OSError]]
    assert merged(stats)["grad_norm"] > 0 and saved_tensors(tmp_path / "later")
    assert not (tmp_path / "model/config.json").exists()


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    run(make_spec(model("llama"), consumers=layout(2)), (save, folder))
    return folder


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("rank-1.bin", lambda content: content[:-9], "rank-1.bin is damaged"),
        ("rank-1.bin", lambda content: content[:-9] + bytes(9), "rank-1.bin is damaged"),
        ("rank-1.bin", lambda content: None, "rank-1.bin is missing"),
        ("rank-0.json", lambda content: content[:-9], "rank-0.json is not whole"),
        ("rank-0.json", lambda content: content.replace(b'Version": 1', b'Version": 99'), "has format 99"),
        ("rank-0.json", lambda content: None, "do not add up"),
    ],
)
def test_a_damaged_checkpoint_is_refused(model, checkpoint, tmp_path, name, damage, message):
    for file in checkpoint.iterdir():
        if content := damage(file.read_bytes()) if file.name == name else file.read_bytes():
            (tmp_path / file.name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        export_checkpoint(make_spec(model("llama")), str(tmp_path), str(tmp_path / "model"))


@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("mixtral", {"data": 3}),
        ("qwen3_moe", {"tensor": 2, "pipeline": 2}),
        pytest.param("llama", {"data": 4, "replicate": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_published_and_exported_weights_have_the_checkpoints_names_and_layout(model, tmp_path, family, split):
    fields = {"name": model(family), "chatTemplate": "{{ messages[0].content }}!"}
    spec = with_model(make_spec(consumers=layout(**split)), **fields)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_text("from an earlier export")
    writing = (ranks.export_in_small_files, tmp_path / "model"), (save, tmp_path / "shards")
    publishing = (weights,), (ranks.own_shards,)
    before, first, _, after, second, *_ = run(spec, *publishing, (train, FIRST), *publishing, *writing)

    assert_same(together(before), stored(model(family)))
    assert [[shard[:3] for shard in part] for part in second] == [[shard[:3] for shard in part] for part in first]
    sizes = [sum(shard.values.nbytes for shard in part) for part in second]
    assert max(sizes) < 1.6 * sum(sizes) / len(sizes)

    export_checkpoint(spec, str(tmp_path / "shards"), str(tmp_path / "again"))
    for folder in (tmp_path / "model", tmp_path / "again"):
        assert_same(stored(folder), together(after))
        loaded, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert_same(loaded.state_dict(), saved_tensors(tmp_path / "shards") | {"lm_head.weight": loaded.lm_head.weight})
        assert loaded.generation_config.eos_token_id == 257
        assert AutoTokenizer.from_pretrained(folder).chat_template == fields["chatTemplate"]


@pytest.mark.parametrize("count", [1, 2])
def test_bfloat16_arithmetic_keeps_float32_master_weights(model, tmp_path, count):
    spec = make_spec(model("llama"), consumers=layout(count), algorithm={"kl": {"coefficient": 0.1}})
    spec = with_model(spec, dtype="bfloat16")
    actions = (weights,), (save, tmp_path / "shards"), (export, tmp_path / "model"), (ranks.notices,)
    stats, published, _, _, told = run(spec, (train, FIRST), *actions)
    masters = saved_tensors(tmp_path / "shards")
    assert_same(together(published), {name: tensor.bfloat16() for name, tensor in masters.items()})
    assert any((tensor.bfloat16() != tensor).any() for tensor in masters.values())
    assert json.loads((tmp_path / "model/config.json").read_text())["dtype"] == "bfloat16"
    assert merged(stats)["kl/max"] == 0 and told[0] == []


@pytest.mark.parametrize("split", [{}, {"pipeline": 2}], ids=str)
def test_packed_tokens_count_a_prompt_for_each_plain_row(model, split):
    groups = make_groups()
    spec = make_spec(model("llama"), consumers=layout(**split))
    shared, _, plain = run(spec, (train, groups), (ranks.use_plain_rows,), (train, groups, 2))
    answers = sum(episode.column(LOSS_MASK).nonzero()[0][-1] for group in groups for episode in group.episodes)
    prompts = sum(len(group.prompt_tokens) for group in groups)
    assert answers + prompts <= merged(shared)["tokens/packed"] < answers + 4 * prompts
    assert merged(plain)["tokens/packed"] == answers + 4 * prompts
    assert merged(plain)["microbatches"] == 16
