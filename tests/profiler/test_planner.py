import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob.profiler.recommend import EngineTimes, rank, recommended_job, step_seconds
from rljob.profiler.setups import Workload
from rljob_api.job import Spec
from rljob_api.recommendation import Layout
from support.tiny import make_spec

WORKLOAD = Workload("m", "d", "grpo", 48)


def line(phase, seconds, layout, **more):
    return WORKLOAD._asdict() | {"phase": phase, "seconds": seconds, "layout": Layout(**layout).model_dump()} | more


def generated(seconds, alone, **layout):
    return line("generate", seconds, layout, group_seconds=alone)


def trained(seconds, tokens=1024, peak=10, sharded=0, publish=0, **layout):
    memory = {"peak_memory_bytes": peak, "sharded_bytes": sharded, "memory_bytes": 80}
    return line("train", seconds, layout, max_tokens_per_microbatch=tokens, capture_seconds=0, **memory) | {
        "publish_seconds": publish
    }


def job(staleness=1, **roles):
    roles = {"producers": {"gpus": 4}, "consumers": {"gpus": 4}} | roles
    return make_spec(rollout={"maxStaleness": staleness}, **roles)


@pytest.mark.parametrize(
    ("training", "staleness", "expected"),
    [(4, 0, 12 + 4 + 1), (20, 1, 20), (4, 1, 12), (12, 1, 12.5), (12, 2, 12)],
)
def test_a_step_is_the_sum_or_the_slower_role(training, staleness, expected):
    engines = EngineTimes([generated(12, alone=1, data=4)])  # a second for each group
    assert step_seconds(engines, 12, training, 1, staleness) == pytest.approx(expected, rel=1e-3)


def test_staleness_hides_latency_where_larger_batches_cost_no_more():
    engines = EngineTimes(
        [generated(30, alone=30, data=4), generated(30, alone=30, data=4) | {"prompts_per_step": 480}]
    )
    assert step_seconds(engines, 12, 2, 0, staleness=3) == pytest.approx((30 + 2) / 4, rel=1e-3)


def test_roles_on_the_same_cores_take_the_sum():
    spec, results = job(producers={}, consumers={}), [generated(12, alone=1, data=1), trained(20, data=1)]
    assert rank(spec, WORKLOAD, results, None)[0].step_seconds == 20
    results[1]["shares_cores"] = True
    best = rank(spec, WORKLOAD, results, None)[0]
    assert best.step_seconds == 32 and best.overlapped


def test_the_split_goes_to_the_slower_role():
    best = rank(job(), WORKLOAD, [generated(24, alone=2, data=4), trained(6, data=4)], None)[0]
    assert (best.producers.replicas, best.producers.gpus, best.consumers.gpus) == (2, 3, 2)
    assert best.step_seconds == pytest.approx(16, rel=1e-3)
    assert best.extrapolated and best.overlapped


def test_replicas_are_kept_as_far_as_they_divide_and_each_holds_the_whole_state():
    def consumers(sharded):
        spec = job(consumers={"gpus": 4, "parallelism": {"replicate": 2}})
        results = [generated(24, alone=2, data=4), trained(6, data=4, peak=60, sharded=sharded)]
        return Spec.model_validate(recommended_job(spec, rank(spec, WORKLOAD, results, None)[0]).model_dump()).consumers

    assert (consumers(0).ranks, consumers(0).parallelism.replicate) == (2, 2)
    assert (consumers(50).ranks, consumers(50).parallelism.replicate) == (3, 1)


def test_autoscaling_is_given_room_for_the_recommended_size():
    spec = job(producers={"gpus": 1, "replicas": 4, "autoscale": {"maxReplicas": 4}})
    best = rank(spec, WORKLOAD, [generated(24, alone=2, data=4), trained(6, data=4)], None)[0]
    assert recommended_job(spec, best).producers.autoscale.max_replicas == best.producers.replicas == 6


def test_consumers_are_not_cut_below_what_fits():
    results = [generated(24, alone=2, data=4), trained(6, peak=60, sharded=40, data=4)]
    assert rank(job(), WORKLOAD, results, None)[0].consumers.gpus == 3
    assert rank(job(), WORKLOAD, results, 3) == []


def test_engines_are_not_added_where_they_only_wait():
    best = rank(job(0), WORKLOAD, [generated(24, alone=24, data=4), trained(6, data=4)], 16)[0]
    assert best.consumers.layout.data == 12


def test_failures_and_other_workloads_are_passed_over():
    others = [trained(1, data=4) | change for change in ({"error": "x"}, {"model": "n"}, {"prompts_per_step": 8})]
    results = [generated(2, 1, data=1), trained(9, 512, data=4), trained(7, 2048, data=2, tensor=2), *others]
    ranking = rank(job(producers={}), WORKLOAD, results, None)
    assert [(each.step_seconds, each.max_tokens_per_microbatch) for each in ranking] == [(7, 2048), (9, 512)]
    assert not ranking[0].extrapolated


def test_colocated_roles_share_all_accelerators_and_pay_for_the_handover():
    results = [generated(12, 1, data=2, tensor=2) | {"handover_seconds": 3}, trained(8, publish=1, data=4)]
    spec = job(0, producers={"colocate": True})
    assert rank(spec, WORKLOAD, results, None)[0].step_seconds == 12 + 8 + 2 + 3
    larger = Spec.model_validate(recommended_job(spec, rank(spec, WORKLOAD, results, 8)[0]).model_dump())
    assert (larger.consumers.replicas, larger.engines_per_pod, larger.producers.gpus) == (2, 2, 0)


@settings(max_examples=40)
@given(st.integers(2, 70), st.floats(1, 99), st.floats(1, 99), st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4]))
def test_the_choice_is_a_valid_job_and_no_split_is_faster(total, generating, training, tensor, stages):
    spec, engines = job(0), 4 // tensor
    groups = 48 // engines
    results = [generated(generating, generating / groups, data=engines, tensor=tensor)]
    ranking = rank(spec, WORKLOAD, [*results, trained(training, data=4 // stages, pipeline=stages)], total)
    times = [
        generating / groups * math.ceil(48 / ((total - ranks) // tensor)) + training * 4 / ranks
        for ranks in range(stages, total - tensor + 1, stages)
        if ranks < 4 or ranks % 4 == 0
    ]
    assert [each.step_seconds for each in ranking] == pytest.approx(sorted(times)[:1], rel=1e-3)
    for choice in ranking:
        made = Spec.model_validate(recommended_job(spec, choice).model_dump())
        assert made.producers.ranks + made.consumers.ranks <= total
        assert made.producers.replicas * made.engines_per_pod == choice.producers.layout.data
        assert made.consumers.data_parallel == choice.consumers.layout.data
