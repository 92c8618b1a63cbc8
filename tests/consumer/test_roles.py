"""A reference or a critic gives the same numbers in pods of its own as in the consumers' processes."""

import pytest

from support.ranks import (
    all_roles,
    assert_close,
    layout,
    load,
    make_groups,
    save,
    saved_tensors,
    step,
    with_model,
)
from support.tiny import make_spec

FIRST, SECOND = make_groups(0), make_groups(1)
TRAINING = {"updatesPerStep": 2, "maxTokensPerMicrobatch": 48, "learningRate": 1e-4}


def assert_same_stats(found, expected):
    """Only the consumers' own arithmetic is counted."""
    found, expected = ({name: each[name] for name in each.keys() - {"flops/step"}} for each in (found, expected))
    assert found == pytest.approx(expected, rel=2e-4, abs=1e-6)


def save_all(workers, url):
    for pods in workers.values():
        pods.all(save, url)


def test_ppo_with_roles_apart_and_checkpoints_that_move_them(model, tmp_path):
    def job(reference=None, critic=None):
        return make_spec(
            model("llama"),
            algorithm={"name": "ppo", "kl": {"target": 1.0}},
            reference={"model": {"name": model("llama", seed=1)}, "role": reference},
            critic={"learningRate": 1e-3, "warmupSteps": 1, "role": critic},
            training=TRAINING,
        )

    specs, stats = {"inside": job(), "apart": job(layout(pipeline=2), layout(data=2))}, {}
    with all_roles(specs["inside"]) as inside, all_roles(specs["apart"]) as apart:
        workers = {"inside": inside, "apart": apart}
        for name in specs:
            stats[name] = [step(specs[name], workers[name], groups, 1 + i) for i, groups in enumerate((FIRST, SECOND))]
            save_all(workers[name], tmp_path / name)
            step(specs[name], workers[name], FIRST, 3)
            save_all(workers[name], tmp_path / f"{name}-unbroken")
        for name, other in (("inside", "apart"), ("apart", "inside")):
            for pods in workers[name].values():
                pods.all(load, tmp_path / other)
            stats[name].append(step(specs[name], workers[name], FIRST, 3))
            save_all(workers[name], tmp_path / f"{name}-resumed")

    for found, expected in zip(stats["apart"], stats["inside"], strict=True):
        assert_same_stats(found, expected)
        assert found["critic/grad_norm"] > 0 < found["kl/max"]
    assert [each["grad_norm"] > 0 for each in stats["apart"]] == [False, True, True]
    assert stats["apart"][2]["kl/coefficient"] == pytest.approx(0.02 * 0.98**2)
    for role in ("policy", "critic"):
        expected = saved_tensors(tmp_path / "inside-unbroken", role, "/exp_avg")
        for name in ("apart-unbroken", "apart-resumed", "inside-resumed"):
            assert_close(saved_tensors(tmp_path / name, role, "/exp_avg"), expected)


def test_with_lora_a_reference_apart_is_the_base_model(model):
    stats = []
    for role in (None, layout(1)):
        sections = {"algorithm": {"kl": {"coefficient": 0.5}}, "training": TRAINING | {"learningRate": 1e-2}}
        spec = with_model(make_spec(model("llama"), reference={"role": role}, **sections), lora={"rank": 2})
        with all_roles(spec) as workers:
            stats.append([step(spec, workers, FIRST, number) for number in (1, 2)][1])
    assert_same_stats(*stats)
    assert stats[0]["kl/avg"] > 1e-3


def test_a_teacher_apart_teaches_the_same(model):
    stats = []
    for role in (None, layout(2)):
        teacher = {"model": {"name": model("qwen3", seed=1)}, "role": role}
        spec = make_spec(model("llama"), algorithm={"name": "distill"}, teacher=teacher, training=TRAINING)
        with all_roles(spec) as workers:
            stats.append(step(spec, workers, FIRST, 1))
    assert_same_stats(*stats)
    assert stats[0]["teacher_kl/max"] > 0.1
