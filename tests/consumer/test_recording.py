"""Users' stats, arithmetic and traces."""

import gzip
import json
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from rljob import usercode
from rljob.consumer.profiling import peak_flops
from rljob.core.episode import ENGINE_LOGPROBS, LOSS_MASK
from rljob.stats.catalogue import look_up
from support.ranks import (
    all_roles,
    install_code,
    layout,
    make_groups,
    merged,
    run,
    save,
    saved_tensors,
    step,
    stored,
    train,
    with_model,
)
from support.tiny import make_spec

PARTS = """
from rljob import stats

def centered(rewards, lengths):
    stats.scalar("groups", 1, reduce="sum")
    return rewards - rewards.mean()

def reinforce(tokens):
    stats.denominator("all", tokens.episode >= 0)
    stats.tensor("entropy", tokens.entropy, "all")
    return -tokens.advantages * tokens.logprobs
"""


@pytest.fixture(scope="module")
def traced(model, tmp_path_factory):
    """The stats of a step on a split model, and the run folder after one more, whose gradient is not finite."""
    folder, poisoned = tmp_path_factory.mktemp("traced"), make_groups()
    poisoned[0].episodes[1].nodes[0].columns[ENGINE_LOGPROBS][0] = math.nan
    spec = make_spec(
        model("llama"),
        algorithm={"advantage": {"function": "counted:centered"}, "loss": {"function": "counted:reinforce"}},
        code={"files": {"counted.py": PARTS}},
        consumers=layout(tensor=2, pipeline=2),
        training={"activationCheckpointing": True, "optimizer": {"maxGradNorm": 0, "betas": [0, 0]}},
        tracking={"trace": {"profileSteps": [1], "tensorSteps": [1, 2, 4]}},
    )
    usercode.install(spec.code, None)
    with all_roles(spec) as workers:
        workers["consumer"].all(install_code)
        stats = step(spec, workers, make_groups(), 1, folder)
        workers["consumer"].all(save, folder / "shards")
        step(spec, workers, poisoned, 2, folder)
        step(spec, workers, make_groups(), 3, folder)
        (folder / "traces/step-4").write_text("in the way")
        assert step(spec, workers, make_groups(), 4, folder)["grad_norm"] > 0
    return stats, folder


def test_users_stats_count_replicas_once(traced):
    stats, _ = traced
    assert (stats["user/groups/sum"], stats["user/all/count"]) == (4, stats["tokens/trained"])
    assert stats["user/entropy/avg"] == pytest.approx(stats["entropy/avg"])


def test_dumps_describe_whole_tensors(model, traced):
    def dump(number):
        lines = (traced[1] / f"traces/step-{number}/consumer-tensors.jsonl").read_text().splitlines()
        return {line["name"]: line for line in map(json.loads, lines)}

    expected = {"weight": stored(model("llama")), "gradient": saved_tensors(traced[1] / "shards", suffix="/exp_avg")}
    for kind, tensors in expected.items():
        norms = {name: tensor.norm().item() for name, tensor in tensors.items()}
        assert {name: line[f"{kind}_norm"] for name, line in dump(1).items()} == pytest.approx(norms, rel=1e-5)
        assert not any(line[f"{kind}_non_finite"] for line in dump(1).values())
    norm = dump(2)["model.norm.weight"]
    assert (norm["weight_non_finite"], norm["gradient_non_finite"]) == (0, 32)


def test_only_chosen_steps_are_traced_and_each_stage_is_profiled(traced):
    files = sorted(str(path.relative_to(traced[1] / "traces")) for path in traced[1].glob("traces/*/*"))
    profiles = [f"step-1/consumer-{rank}.pt.trace.json.gz" for rank in (0, 2)]
    assert files == [*profiles, "step-1/consumer-tensors.jsonl", "step-2/consumer-tensors.jsonl"]
    events = json.loads(gzip.decompress((traced[1] / "traces" / profiles[1]).read_bytes()))["traceEvents"]
    assert {"backward", "optimizer", "aten::mm"} <= {event.get("name") for event in events}


def test_arithmetic_agrees_with_torchs_count_and_every_stat_is_in_the_catalogue(model):
    (group,) = make_groups(3, count=1, samples=2)
    del group.episodes[0]
    (episode,) = group.episodes
    episode.nodes[0].columns[LOSS_MASK][:] = True
    spec = make_spec(model("llama"), algorithm={"advantage": {"type": "reinforce"}})
    ((stats,),) = run(spec, (train, [group]))
    values, tokens = stats.flatten(), torch.tensor([[*group.prompt_tokens, *episode.tokens[:-1]]])

    lm = AutoModelForCausalLM.from_pretrained(model("llama"), attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        lm(tokens, logits_to_keep=len(episode.tokens)).logits.sum().backward()
    counts, size = counter.get_flop_counts()["Global"], tokens.shape[1]
    visible = (size + 1) / (2 * size)  # eager attention also computes the pairs that its mask hides
    assert values["flops/step"] == pytest.approx(counts[torch.ops.aten.mm] + visible * counts[torch.ops.aten.bmm], 0.01)
    assert values["memory/consumer_peak_bytes"] > 2**20 and all(map(look_up, values))
    assert set(stats.spans.tracks) == {("consumer 0", phase) for phase in ("inference", "backward", "optimizer")}


def test_no_pass_that_the_settings_do_not_need(model):
    def passes(algorithm, updates=1, flat=False):
        (group,) = make_groups(count=1)
        for episode in group.episodes if flat else ():
            episode.reward = 1
        spec = make_spec(model("llama"), algorithm=algorithm, training={"updatesPerStep": updates})
        ((stats,),) = run(spec, (train, [group] * 2))
        return stats.flatten()["flops/step"]

    forward = passes({}, flat=True)
    found = passes({}), passes({}, 2), passes({"kl": {"coefficient": 0.1}}), passes({"name": "rloo"})
    assert found == pytest.approx((3 * forward, 3.5 * forward, 4 * forward, 5 * forward))


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA GH200 480GB", 989e12),
        ("NVIDIA L40S", 362e12),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_devices_peak_is_known_or_left_out(name, peak):
    assert peak_flops(name) == peak


def test_flops_do_not_depend_on_how_the_model_is_wrapped(model):
    def flops(ranks=1, dtype="float32", recompute=False):
        spec = make_spec(model("llama"), consumers=layout(ranks), training={"activationCheckpointing": recompute})
        (stats,) = run(with_model(spec, dtype=dtype), (train, make_groups()))
        return merged(stats)["flops/step"]

    assert flops() == flops(dtype="bfloat16") == flops(dtype="bfloat16", recompute=True)
    assert flops(ranks=2) == pytest.approx(flops(), rel=0.05)  # a rank with nothing to do runs a filler token
