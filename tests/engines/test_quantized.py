"""A quantised checkpoint through a job: the engines, the trainer and the export all have the dequantised model."""

import json
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoModelForCausalLM

from rljob.core.episode import SamplingParams
from rljob.producer.engines import start_engine
from rljob.producer.engines.base import Request
from support.quantized import write_dequantized, write_quantized
from support.ranks import assert_same, export, run, stored
from support.tiny import make_spec, write_model
from support.weight_versions import Policy, gaps_to_trainer

REQUEST = Request(list(range(20, 60)), SamplingParams(8, 0.7), seed=0)
SETTINGS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt_oss": {"swiglu_limit": 7.0},  # the only one that vLLM computes with
}


def quantized(tmp_path, family, kind):
    """Its folder, and that of the model which transformers dequantises it to."""
    source = write_model(tmp_path / "source", family, **SETTINGS[family])
    folder = write_quantized(source, tmp_path / "quantised", kind)
    return folder, write_dequantized(folder, tmp_path / "plain")


@pytest.mark.parametrize(
    ("name", "family", "kind"),
    [
        ("transformers", "qwen3_moe", "block"),
        pytest.param("transformers", "gpt_oss", "mxfp4", marks=pytest.mark.nightly),
        pytest.param("vllm", "qwen3_moe", "block", marks=pytest.mark.nightly),
        pytest.param("vllm", "gpt_oss", "mxfp4", marks=pytest.mark.nightly),
    ],
)
async def test_an_engine_starts_dequantised_and_follows_the_trainer(tmp_path, missing, name, family, kind):
    if name == "vllm" and not find_spec("vllm"):
        missing("vLLM", "run `make install`")
    folder, plain = quantized(tmp_path, family, kind)
    engine = await start_engine(make_spec(folder, rollout={"engine": name}), torch.device("cpu"))
    try:
        assert Policy(plain).gap(REQUEST, await engine.generate(REQUEST)) < 1e-4
        assert max(await gaps_to_trainer(engine, folder)) < 1e-3
    finally:
        await engine.close()


@pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "block"), ("gpt_oss", "mxfp4")])
def test_the_export_is_the_plain_model(tmp_path, family, kind):
    folder, plain = quantized(tmp_path, family, kind)
    run(make_spec(folder, consumers={"replicas": 2}), (export, tmp_path / "model"))
    assert "quantization_config" not in json.loads((tmp_path / "model/config.json").read_text())
    assert_same(stored(tmp_path / "model"), stored(plain))
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
