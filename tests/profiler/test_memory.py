import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rljob.cli.manifest import check_job
from rljob.driver.preflight import preflight
from rljob.models.shape import Shape
from rljob.profiler.estimate import estimate_rank, needs
from rljob.profiler.gauge import GIB, Gauge
from rljob_api.model import Model
from rljob_api.pods import ACCELERATOR_MEMORY_ENV, bytes_of
from support.runs import write_job
from support.tiny import make_spec

# The sizes of Llama 3 8B, which the tiny model's config takes as overrides.
LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LARGE |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256, "tie_word_embeddings": False}


def large(tiny_model, lora=None, **sections):
    fields = make_spec(tiny_model, **sections).model_dump()
    fields["model"] |= {"configOverrides": LARGE, "lora": lora}
    return type(make_spec()).model_validate(fields)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "mixtral", "qwen3_moe", "gpt2", "phi3"])
def test_parameters_are_counted_from_the_config(family):
    config = AutoConfig.for_model(family)
    with torch.device("meta"):
        real = AutoModelForCausalLM.from_config(config).num_parameters()
    assert Shape.of(Model(name=family), config).parameters == pytest.approx(real, rel=0.01)


def test_the_state_is_what_the_manual_says(tiny_model):
    def state(**sections):
        return estimate_rank(large(tiny_model, **{"consumers": {"gpus": 8}} | sections), 100, 100).sharded * 8 / 8.03e9

    assert state() == pytest.approx(18, rel=0.01)
    assert state(training={"weightDelta": "offload"}) == pytest.approx(16, rel=0.01)
    assert state(training={"offload": True}) == pytest.approx(10, rel=0.01)
    assert state(algorithm={"kl": {"coefficient": 0.1}}) == pytest.approx(20, rel=0.01)
    assert state(algorithm={"kl": {"coefficient": 0.1}}, reference={"role": {}}) == pytest.approx(18, rel=0.01)
    assert state(lora={}, algorithm={"kl": {"coefficient": 0.1}}) == pytest.approx(2.1, rel=0.01)


def test_each_remedy_lowers_the_activations(tiny_model):
    def activations(split=None, **training):
        settings = {"promptsPerStep": 512, "activationCheckpointing": False, "compile": False} | training
        spec = large(tiny_model, training=settings, consumers={"gpus": 8, "parallelism": split or {}})
        return estimate_rank(spec, 200, 30_000).parts["activations"]

    assert activations(activationCheckpointing=True) < activations() / 10
    assert activations({"sequence": 8}, maxTokensPerMicrobatch=4096) < activations() / 7
    assert activations({"tensor": 8}) < activations() / 2
    assert activations(compile=True, activationCheckpointing=True) < activations(compile=True) / 8 < activations() / 9


def test_a_role_that_cannot_fit_is_warned_of(tiny_model, monkeypatch):
    def warnings(consumers):
        pools = [{"name": "h100", "acceleratorMemory": "80Gi"}]
        plan = preflight(large(tiny_model, consumers=consumers, nodePools=pools, producers={"gpus": 1}), None)
        return " ".join(warning for need in needs(plan, local=False) for warning in need.warnings)

    assert "consumers will probably not fit" in warnings({"gpus": 1, "pool": "h100"})
    assert not warnings({"gpus": 4, "pool": "h100"})
    assert "resources.limits.memory from 64Gi" in warnings({"gpus": 4, "resources": {"limits": {"memory": "64Gi"}}})
    monkeypatch.setenv(ACCELERATOR_MEMORY_ENV, json.dumps({"producer": 12 * GIB}))
    assert "producers will probably not fit" in warnings({"gpus": 4})


def test_check_shows_every_role(tiny_model, tmp_path, capsys):
    job = write_job(tmp_path, tiny_model, algorithm={"name": "ppo"}, critic={"role": {}})
    check_job(job, [], 0)
    out, err = capsys.readouterr()
    assert not out and all(f"\n  {role}: " in err for role in ("producer", "consumer", "critic"))
    check_job(job, ["kind=RLProfile"], 0)
    assert "3 setups" in capsys.readouterr().err


def test_quantities():
    assert [*map(bytes_of, ["80Gi", "1.5k", "2Ki", "3M", "1e3", "2000m"])] == [80 * GIB, 1500, 2048, 3e6, 1000, 2]


@pytest.mark.gpu
def test_the_gauge_measures_and_limits_a_gpu():
    gauge = Gauge(torch.device("cuda", 0), 2 * GIB, 0)
    try:
        gauge.reset()
        torch.empty(GIB, dtype=torch.uint8, device="cuda")
        assert gauge.peak() >= GIB
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(3 * GIB, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
