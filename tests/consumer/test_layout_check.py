"""A layout is proved at start-up or refused, also for a family that no table lists, and no rank is left waiting."""

import pytest
import torch
import transformers

from consumer.test_gradients import check
from rljob.errors import UserError
from rljob.models.checks import check_trainable
from rljob.models.miniature import miniature_config
from rljob.models.plans import stage_layers
from rljob_api.roles import ConsumerParallelism
from support.compiling import compile_with
from support.layout_faults import FAULTS, start_while_some_fail, start_with
from support.oracle import Oracle
from support.ranks import (
    assert_close,
    export,
    layout,
    make_groups,
    notices,
    run,
    save,
    saved_tensors,
    train,
    with_model,
)
from support.tiny import make_spec, write_model

SMALL = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "initializer_range": 0.1}


@pytest.mark.parametrize(
    ("fault", "split", "message"),
    [
        ("a norm over all heads", {"tensor": 2}, "has tensor: 2, but .* log-probabilities differ"),
        ("no gradient for other ranks", {"tensor": 2}, "gradients differ by .* in model.embed_tokens.weight"),
        ("layers that read the embeddings", {"pipeline": 2}, "has pipeline: 2, but .* log-probabilities differ"),
        ("an MLP that reads the token before", {"sequence": 2}, "has sequence: 2, but .* log-probabilities differ"),
        ("layers that give tuples", {"pipeline": 2}, "fails when it is divided .* more than one hidden state"),
    ],
    ids=lambda value: value if isinstance(value, str) and value in FAULTS else "",
)
def test_a_model_that_its_plan_does_not_describe_is_refused(model, fault, split, message):
    with pytest.raises(UserError, match=f"^consumers.parallelism .*{message}"):
        run(make_spec(model("llama"), consumers=layout(**split)), (start_with, fault))


def test_ranks_fall_back_together_and_one_that_fails_alone_raises(model):
    spec = make_spec(model("llama"), consumers=layout(2))
    for first, second in run(spec, (start_while_some_fail, [0, 1]), (start_while_some_fail, [0, 1])):
        assert first == second and "it fails there (ValueError: no kernel)" in first[0]
    with pytest.raises(ValueError, match="no kernel"):
        run(spec, (start_while_some_fail, [1]))


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt_neox", {}), ("phi3", {"pad_token_id": None}), ("glm4", {"pad_token_id": None}), ("cohere2", {})],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_family_that_no_table_lists(tmp_path, family, settings):
    folder = write_model(tmp_path / "source", family, **SMALL | settings)
    check(folder, tmp_path, groups=2, consumers=layout(pipeline=2, sequence=2))


@pytest.mark.parametrize(
    ("family", "split"),
    [
        pytest.param("olmo3", {"data": 2, "tensor": 2}, marks=pytest.mark.nightly),
        pytest.param("qwen3_5_text", {"tensor": 2}, marks=pytest.mark.slow),
        pytest.param("gemma3_text", {"tensor": 2, "pipeline": 2}, marks=pytest.mark.nightly),
    ],
    ids=str,
)
def test_lora_on_layers_that_gather_or_cut(model, tmp_path, family, split):
    training = {"learningRate": 3e-3}
    check(model(family, seed=1), tmp_path, steps=2, lora={"rank": 3}, training=training, consumers=layout(**split))


@pytest.mark.parametrize(
    ("family", "data"),
    [
        pytest.param("gpt_oss", 1, marks=pytest.mark.slow),
        pytest.param("gpt_oss", 2, marks=pytest.mark.nightly),
        pytest.param("olmo3", 1, marks=pytest.mark.nightly),
    ],
)
def test_sinks_and_gathers_with_the_settings_of_a_gpu(model, tmp_path, family, data):
    """In bfloat16 FSDP wraps every layer, and with deferred sync it leaves their weights gathered between passes."""
    training = {"maxTokensPerMicrobatch": 48, "syncEveryMicrobatch": False}
    spec = with_model(make_spec(model(family), consumers=layout(data, tensor=2), training=training), dtype="bfloat16")
    *_, told = run(spec, (train, make_groups()), (save, tmp_path), (export, tmp_path / "model"), (notices,))
    (oracle := Oracle(spec)).step(make_groups())
    assert_close(saved_tensors(tmp_path, suffix="/exp_avg"), oracle.momentum(), 0.3)  # rounding changes some routes
    assert [notice for notice in told[0] if "does not divide experts" not in notice] == []


@pytest.mark.nightly
@pytest.mark.parametrize(("family", "split"), [("gpt_oss", "tensor"), ("olmo3", "tensor"), ("granite", "pipeline")])
def test_traced_sinks_gathers_and_stages(model, tmp_path, family, split):
    _, told = check(model(family), tmp_path, before=[(compile_with, "eager")], consumers=layout(**{split: 2}))
    assert "torch.compile" not in str(told)


@pytest.mark.parametrize(
    ("family", "settings", "split", "message"),
    [
        ("gpt2", {}, {"tensor": 2}, "tensor is 2, but transformers has no tensor-parallel plan for a gpt2 model"),
        ("llama", {"intermediate_size": 49}, {"tensor": 2}, "the 49 outputs of the model's layers.0.mlp.gate_proj"),
        ("qwen3_next", {"linear_num_value_heads": 2}, {"sequence": 4}, "the model's 2 linear-attention heads"),
        ("llama", {"base_model_tp_plan": {"layers.*.mlp": "new"}}, {"tensor": 2}, "its layers.0.mlp as 'new', which"),
        (
            "llama",
            {"base_model_pp_plan": {"embed_tokens": [], "layers": []}},
            {"pipeline": 2},
            "norm.weight to no stage",
        ),
    ],
    ids=["no plan", "width", "delta net", "unknown style", "no stage"],
)
def test_the_preflight_refuses(tmp_path, monkeypatch, family, settings, split, message):
    plans = {name: plan for name, plan in settings.items() if name.endswith("_plan")}
    folder = write_model(tmp_path, family, **SMALL | {name: settings[name] for name in settings.keys() - plans})
    for name, plan in plans.items():
        monkeypatch.setattr(transformers.LlamaConfig, name, plan)
    with pytest.raises(UserError, match=f"^consumers.parallelism.*{message}"):
        check_trainable(make_spec(folder, consumers=layout(**split)))


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3", "glm4_moe", "gpt_oss", "olmo3", "qwen3_5_moe"])
def test_the_miniature_of_a_full_size_config_keeps_its_layers_and_heads(family):
    config = transformers.AutoConfig.for_model(family)
    narrow = miniature_config(config, ConsumerParallelism(tensor=2), {})
    for name in ("num_hidden_layers", "num_attention_heads", "num_key_value_heads"):
        assert getattr(narrow.get_text_config(), name) == getattr(config.get_text_config(), name)
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(narrow).num_parameters() < 40e6


def test_a_miniature_with_hundreds_of_experts_has_fewer_layers():
    config = transformers.AutoConfig.for_model("qwen3_next")
    narrow = miniature_config(config, ConsumerParallelism(expert=512), {})
    assert narrow.num_experts == 512 and 8 <= narrow.num_hidden_layers < config.num_hidden_layers
    assert narrow.layer_types == config.layer_types[: narrow.num_hidden_layers]


def test_stages_share_the_layers_evenly():
    for layers in range(1, 100):
        for stages in range(1, min(layers, 16) + 1):
            parts = [stage_layers(stage, stages, layers) for stage in range(stages)]
            assert [index for part in parts for index in part] == list(range(layers))
            assert {len(part) for part in parts} <= {layers // stages, -(-layers // stages)}
