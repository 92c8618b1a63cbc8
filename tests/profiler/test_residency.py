"""What stays on an accelerator that the trainer and the engine share."""

import json
import random
from dataclasses import replace

import pytest

from rljob.cluster.actors import WorkerConfig
from rljob.core.colocation import (
    NOTHING_RESIDENT,
    Demand,
    Residency,
    TrainerState,
    choose_residency,
    engine_bytes,
    moved_bytes,
    plan_residency,
    resident_bytes,
)
from rljob.driver.preflight import preflight
from rljob.producer.engines.vllm.launch import vllm_memory_settings
from rljob.profiler.capacity import needs
from rljob.profiler.estimate import colocated_demand
from rljob.profiler.gauge import GIB
from rljob_api.job import Spec
from rljob_api.pods import ACCELERATOR_MEMORY_ENV
from support.tiny import make_spec

WEIGHTS, MOMENTS, FROZEN, PUBLISHED = TrainerState
_NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads tie_word_embeddings"
SIZES = {
    "1.5B": (1536, 8960, 28, 12, 2, True),
    "8B": (4096, 12288, 36, 32, 8, False),
    "32B": (5120, 27648, 64, 40, 8, False),
}
PPO = {"algorithm": {"name": "ppo"}}
LORA = {"lora": {}}
SPLIT_ENGINE = {"producers": {"parallelism": {"tensor": 4}}}


def job(tiny_model, size, gpus=1, lora=None, producers=None, engine_args=None, **sections):
    sections |= {"producers": {"colocate": True} | (producers or {}), "consumers": {"gpus": gpus}}
    sections |= {"rollout": {"samplesPerPrompt": 8, "engineArgs": engine_args or {}}}
    fields = make_spec(tiny_model, training={"promptsPerStep": 64}, **sections).model_dump()
    overrides = dict(zip(_NAMES.split(), SIZES[size], strict=True)) | {"head_dim": 128, "vocab_size": 151936}
    fields["model"] |= {"configOverrides": overrides, "lora": lora, "dtype": "bfloat16"}
    return Spec.model_validate(fields)


def demand_of(spec, engine="vllm"):
    return colocated_demand(spec, 200, 2048, 32768, engine)


@pytest.mark.parametrize(
    ("size", "sections", "device", "offloaded", "keeps_engine_weights"),
    [
        ("1.5B", {}, 80, set(), True),
        ("1.5B", {}, 24, {WEIGHTS, MOMENTS}, False),
        ("1.5B", PPO, 80, {WEIGHTS}, True),  # the smallest part that is enough
        ("1.5B", PPO, 40, {MOMENTS, FROZEN, PUBLISHED}, False),
        ("1.5B", LORA, 40, set(), True),
        ("1.5B", LORA, 24, {FROZEN}, True),
        ("8B", LORA, 80, set(), True),
        ("8B", LORA, 24, set(TrainerState), False),
        ("8B", {"gpus": 8}, 80, set(), True),
        ("8B", {"gpus": 8}, 40, {WEIGHTS, MOMENTS, PUBLISHED}, False),
        ("8B", {"gpus": 4}, 80, {WEIGHTS}, True),
        ("32B", {"gpus": 8} | LORA | SPLIT_ENGINE, 80, set(), True),
        ("32B", {"gpus": 16} | SPLIT_ENGINE, 80, set(), False),
    ],
    ids=lambda value: len(value) if isinstance(value, set | frozenset) else str(value),
)
def test_what_fits_stays(tiny_model, size, sections, device, offloaded, keeps_engine_weights):
    residency = plan_residency(demand_of(job(tiny_model, size, **sections)), device * GIB)
    assert (residency.offloaded, residency.keeps_engine_weights) == (offloaded, keeps_engine_weights)


def random_demand(draw):
    def size(most):
        return draw.choice([0, draw.uniform(0, most), draw.uniform(0, most / 10)]) * GIB

    state = {part: size(40) for part in TrainerState}
    return Demand(
        state=state,
        training=sum(state.values()) + size(30),
        engine_weights=size(40),
        reward_weights=size(5),
        step_cache=size(200),
        episode_cache=size(8),
        reserved=4 * GIB + size(5),
        usable_share=0.9,
        asked_share=draw.choice([None, None, draw.uniform(0.1, 0.95)]),
        asked_cache=size(30),
    )


def test_nothing_stays_without_room_and_a_larger_device_never_moves_more():
    draw = random.Random(0)
    for demand in (random_demand(draw) for _ in range(500)):
        plans = {device * GIB: plan_residency(demand, device * GIB) for device in (24, 40, 80, 140)}
        for device, plan in plans.items():
            if resident := resident_bytes(demand, plan.offloaded):
                engine = max(device * (plan.engine_share or demand.asked_share), engine_bytes(demand, device))
                assert engine + resident + demand.reserved <= 0.9 * device + 1
                assert (plan.engine_share is None) == (demand.asked_share is not None)
            if plan.engine_share:
                assert (plan.engine_share + 0.001) * device >= engine_bytes(demand, device)
            if plan.keeps_engine_weights:
                assert demand.training + demand.engine_weights + demand.reward_weights < device
        moved = [moved_bytes(demand, plan.offloaded) for plan in plans.values()]
        kept = [plan.keeps_engine_weights for plan in plans.values()]
        assert moved == sorted(moved, reverse=True) and kept == sorted(kept)


def test_frozen_weights_leave_before_as_many_bytes_that_change(tiny_model):
    demand = demand_of(job(tiny_model, "1.5B"))
    assert plan_residency(replace(demand, state={WEIGHTS: 20 * GIB, FROZEN: 30 * GIB}), 80 * GIB).offloaded == {FROZEN}


@pytest.mark.parametrize(
    ("arguments", "offloaded"),
    [
        ({"gpu_memory_utilization": 0.5}, set()),
        ({"gpu_memory_utilization": 0.7}, {WEIGHTS, PUBLISHED}),
        ({"gpu_memory_utilization": 0.9}, {WEIGHTS, MOMENTS, PUBLISHED}),
        ({"kv_cache_memory_bytes": 48 * GIB}, {MOMENTS}),
    ],
    ids=lambda value: len(value) if isinstance(value, set | frozenset) else str(value),
)
def test_the_trainer_makes_room_for_what_a_job_asks_of_vllm(tiny_model, arguments, offloaded):
    spec = job(tiny_model, "1.5B", engine_args=arguments)
    residency = plan_residency(demand_of(spec), 80 * GIB)
    started_with = WorkerConfig(spec, None, 32768).beside(residency).spec.rollout.engine_args
    assert residency.offloaded == offloaded and arguments.items() <= started_with.items()


def test_vllms_share_is_its_default_less_what_the_trainer_keeps(tiny_model):
    spec = job(tiny_model, "1.5B")
    demand = demand_of(spec)
    beside = WorkerConfig(spec, None, 32768).beside(plan_residency(demand, 80 * GIB))
    default = vllm_memory_settings(spec, "cuda", 80 * GIB)["gpu_memory_utilization"]
    kept = 14 * 1.544e9 / (80 * GIB)
    assert beside.spec.rollout.engine_args == {"gpu_memory_utilization": pytest.approx(default - kept, abs=0.002)}
    assert not spec.rollout.engine_args
    assert plan_residency(demand_of(spec, "transformers"), 80 * GIB) == Residency()


def test_the_field_moves_everything_and_the_log_says_what_moves(tiny_model):
    spec = job(tiny_model, "1.5B", producers={"offload": True})
    demand = demand_of(spec)
    assert choose_residency(spec, demand, 80 * GIB) == choose_residency(spec, None, 0) == NOTHING_RESIDENT
    assert Residency(frozenset({MOMENTS}), engine_share=0.6).describe(demand) == (
        "While the engine generates, the trainer keeps trained weights 5.8 GiB, last published weights 2.9 GiB and "
        "offloads optimiser state 11.5 GiB. vLLM gets 60% of each accelerator. While the trainer runs, the engine "
        "keeps its weights, 2.9 GiB."
    )


@pytest.mark.parametrize(("colocate", "gpus"), [(True, 1), (True, 0), (False, 1)])
def test_workers_get_a_demand_where_they_share_accelerators(tiny_model, tmp_path, colocate, gpus):
    sections = {"producers": {"colocate": colocate}, "consumers": {"gpus": gpus}, "rollout": {"engine": "transformers"}}
    config = WorkerConfig.of(preflight(make_spec(tiny_model, **sections), str(tmp_path)))
    assert bool(config.demand) == bool(colocate and gpus)
    assert choose_residency(config.spec, config.demand, gpus * 24 * GIB) == Residency()


@pytest.mark.parametrize("offload", [False, True])
def test_the_estimate_counts_the_sleeping_engine_and_what_is_offloaded(tiny_model, tmp_path, monkeypatch, offload):
    monkeypatch.setenv(ACCELERATOR_MEMORY_ENV, json.dumps({"consumer": 80 * GIB}))
    plan = preflight(make_spec(tiny_model), str(tmp_path))
    plan = replace(plan, spec=job(tiny_model, "1.5B", producers={"offload": offload}))
    _, rank, _ = (need.estimate for need in needs(plan, local=False))
    assert rank.device["engine"] == pytest.approx(3 * GIB + (0 if offload else 2 * 1.544e9), rel=0.01)
    assert rank.host["offloaded"] == pytest.approx(14 * 1.544e9 * offload, rel=0.01)


def test_fine_tuning_with_no_evaluation_leaves_room_for_no_engine(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv(ACCELERATOR_MEMORY_ENV, json.dumps({"consumer": 80 * GIB}))
    plan = preflight(make_spec(tiny_model), str(tmp_path))
    plan = replace(plan, spec=job(tiny_model, "1.5B", algorithm={"name": "sft"}))
    rank, _ = needs(plan, local=False)
    assert "engine" not in rank.estimate.device and not WorkerConfig.of(plan).demand
