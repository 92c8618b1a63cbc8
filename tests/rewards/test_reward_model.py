import asyncio
import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from rljob.cli.score import score_rows
from rljob.errors import GroupFailed, UserError
from rljob.models.reward_model import RewardModel, resolve_reward_models
from rljob.producer.engines.vllm.launch import vllm_memory_settings
from rljob_api.model import Model
from support.scripted_engine import ScriptedEngine, producing
from support.tiny import make_spec, spec_fields

GIB = 2**30
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<|im_end|>{% endfor %}"  # unlike the policy's
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    """Folders by name. As in real ones, the padding token is missing, or is the end token, or is its own."""
    configs = {
        "no_padding": AutoConfig.from_pretrained(tiny_model, num_labels=1, pad_token_id=None),
        "pads_with_end": AutoConfig.from_pretrained(tiny_model, num_labels=1, pad_token_id=257),
        "encoder": AutoConfig.for_model(
            "bert", vocab_size=258, id2label={0: "bad", 1: "good"}, initializer_range=0.5, **ENCODER
        ),
    }
    folders = {}
    for name, config in configs.items():
        folders[name] = str(tmp_path_factory.mktemp(name))
        torch.manual_seed(0)
        AutoModelForSequenceClassification.from_config(config).save_pretrained(folders[name])
        tokenizer = AutoTokenizer.from_pretrained(tiny_model)
        tokenizer.chat_template = None if name == "encoder" else TEMPLATE
        tokenizer.save_pretrained(folders[name])
    return folders


def reward(folder, **args):
    return {"type": "model", "model": {"name": folder}, "args": args}


def load(folder, device="cpu", **args):
    return RewardModel(make_spec(rewards=[reward(folder, **args)]).rewards[0], torch.device(device))


def talk(answer, question="0 + 1?"):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def plain_score(folder, messages, keep=None):
    """One conversation, as a model's card would score it."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)
    if not tokenizer.chat_template:
        inputs = tokenizer(messages[0]["content"], messages[1]["content"], return_tensors="pt")
        return model(**inputs).logits.softmax(-1)[0, 1].item()
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    return model(torch.tensor([ids[:keep] + ids[-keep:] if keep else ids])).logits.item()


@pytest.mark.parametrize("name", ["no_padding", "pads_with_end", "encoder"])
async def test_batches_score_as_single_conversations_do(models, name):
    model = load(models[name], batchTokens=200, **({"label": "good"} if name == "encoder" else {}))
    batches = []
    model._classifier.register_forward_hook(lambda module, inputs, output: batches.append(len(output.logits)))
    talks = [talk("!ab"[: 1 + length % 3] * length) for length in (1, 30, 2, 9, 5)]
    verdicts = await asyncio.gather(*map(model.score, talks))
    await model.close()
    assert [score for score, _ in verdicts] == pytest.approx([plain_score(models[name], t) for t in talks], abs=1e-5)
    assert len({score for score, _ in verdicts}) == 5
    assert sum(batches) == 5 > len(batches)


async def test_a_long_conversation_loses_its_middle_or_fails_alone(models):
    folder, short, long = models["no_padding"], talk("1"), talk("abcdefg" * 9)
    cutting, failing = load(folder, maxTokens=40), load(folder, maxTokens=40, tooLong="fail")
    assert await cutting.score(long) == (pytest.approx(plain_score(folder, long, keep=20), abs=1e-5), True)
    cancelled = asyncio.create_task(failing.score(short))
    asyncio.get_running_loop().call_soon(cancelled.cancel)
    error, verdict = await asyncio.gather(failing.score(long), failing.score(short), return_exceptions=True)
    assert isinstance(error, GroupFailed) and "reads 40" in str(error)
    assert verdict == (pytest.approx(plain_score(folder, short), abs=1e-5), False)


async def test_the_reward_is_the_same_in_the_producer_and_elsewhere(models, tiny_model):
    folder = models["no_padding"]
    spec = make_spec(tiny_model, rewards=[{"type": "exact"}, reward(folder) | {"weight": 2}])
    expected = plain_score(folder, talk("1"))
    for remote_models in (None, {1: load(folder).score}):
        async with producing(spec, ScriptedEngine(spec, ["1"]), remote_models=remote_models) as generate:
            group = await generate(samples=2)
        assert [each.reward for each in group.episodes] == pytest.approx([1 + 2 * expected] * 2, abs=1e-5)
        assert group.stats.flatten()["reward_cuts/model"] == 0


async def test_a_judge_that_never_answers_fails_the_group(models, tiny_model):
    spec = make_spec(tiny_model, rewards=[reward(models["no_padding"]) | {"timeoutSeconds": 0.01}])
    async with producing(
        spec, ScriptedEngine(spec, ["1"]), remote_models={0: lambda _: asyncio.Event().wait()}
    ) as generate:
        with pytest.raises(GroupFailed, match="reward 'model' failed: it timed out"):
            await generate()


def test_the_score_command_loads_even_a_model_with_a_role(models, tmp_path, capsys):
    spec = spec_fields(rewards=[reward(models["no_padding"]) | {"role": {"gpus": 1}}])
    (tmp_path / "job.yaml").write_text(json.dumps({"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "spec": spec}))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Why?", "completion": "So."}))
    score_rows(tmp_path / "job.yaml", tmp_path / "rows.jsonl", [])
    expected = plain_score(models["no_padding"], talk("So.", "Why?"))
    assert json.loads(capsys.readouterr().out)["reward"] == pytest.approx(expected, abs=0.02)  # bfloat16 on a GPU


@pytest.mark.parametrize(
    ("name", "model", "args", "message"),
    [
        ("policy", {}, {}, "model.name: .* is a LlamaForCausalLM, which gives no score"),
        ("./absent", {}, {}, "model.name: there is no folder"),
        ("no_weights", {}, {}, "model.name: .* has no model.safetensors"),
        ("encoder", {}, {}, "args.label is missing. Set it to one of bad, good"),
        ("no_padding", {}, {"label": 0}, "args.label is 0, but the model has one output"),
        ("no_padding", {}, {"max_tokens": 9}, "args.max_tokens is not a setting .* It has label, maxTokens"),
        ("no_padding", {}, {"tooLong": "skip"}, "args.tooLong is 'skip'"),
        ("no_padding", {"lora": {}}, {}, "model.lora is set"),
        ("no_padding", {"chatTemplate": "{{ raise_exception('no') }}"}, {}, "model.chatTemplate: .* failed: no"),
    ],
)
def test_mistakes_are_found_in_the_preflight(models, tiny_model, tmp_path, name, model, args, message):
    shutil.copytree(models["no_padding"], tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    folder = (models | {"policy": tiny_model, "no_weights": str(tmp_path / "bare")}).get(name, name)
    spec = make_spec(rewards=[{"type": "exact"}, reward(folder, **args) | {"model": {"name": folder} | model}])
    with pytest.raises(UserError, match=rf"^rewards\[1\]\.{message}"):
        resolve_reward_models(spec)


def test_vllm_leaves_room_for_those_who_share_its_accelerator(models):
    def settings(total, **sections):
        return vllm_memory_settings(make_spec(**sections), "cuda", total * GIB)

    inside, colocated = [reward(models["no_padding"])], {"producers": {"colocate": True}, "consumers": {"gpus": 1}}
    assert settings(80) == settings(80, rewards=[inside[0] | {"role": {}}]) == {"gpu_memory_utilization": 0.9}
    assert settings(80, rollout={"engineArgs": {"gpu_memory_utilization": 0.5}}) == {}
    lora = make_spec().model_copy(update={"model": Model(name="unused", lora={})})
    assert settings(80, rewards=inside) == {"gpu_memory_utilization": 0.875}
    assert vllm_memory_settings(lora, "cuda", 80 * GIB) == {"gpu_memory_utilization": 0.875}
    assert settings(80, **colocated) == {"enable_sleep_mode": True, "gpu_memory_utilization": 0.85}
    with pytest.raises(UserError, match="leave 6 of the accelerator's 7 GiB"):
        settings(7, rewards=inside, **colocated)


@pytest.mark.gpu
async def test_on_a_gpu_it_sleeps_on_the_host(models):
    model = load(models["no_padding"], "cuda")
    before = await model.score(talk("1"))
    assert before[0] == pytest.approx(plain_score(models["no_padding"], talk("1")), abs=0.02)
    awake = torch.cuda.memory_allocated()
    await model.sleep()
    assert awake - torch.cuda.memory_allocated() >= sum(each.nbytes for each in model._classifier.parameters())
    await model.wake()
    assert await model.score(talk("1")) == before


async def test_with_longrope_a_long_text_does_not_change_a_short_ones_score(tiny_model, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [8.0] * 16, "factor": 16.0}
    rope |= {"original_max_position_embeddings": 64, "rope_theta": 1e4}
    config = AutoConfig.from_pretrained(tiny_model, num_labels=1, initializer_range=0.1, rope_parameters=rope)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(tmp_path)
    judge, talks = load(str(tmp_path)), [talk("short"), talk("long " * 30)]
    together = await asyncio.gather(*map(judge.score, talks))
    assert [score for score, _ in together] == pytest.approx([(await judge.score(each))[0] for each in talks], abs=1e-5)
    await judge.close()
