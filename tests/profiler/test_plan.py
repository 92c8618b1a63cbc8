import json
from itertools import groupby, product

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob.cli.manifest import portable_manifest
from rljob.errors import UserError
from rljob.profiler.preflight import prepare
from rljob.profiler.recommend import job_manifest
from rljob.profiler.setups import axes_of, factorisations, must_fail, plan_setups
from rljob_api.job import Spec
from rljob_api.manifest import load_job, load_manifest
from rljob_api.recommendation import Recommendation
from support.tiny import spec_fields

sizes = st.lists(st.integers(1, 500), min_size=1, max_size=2, unique=True)


def planned(spec):
    return plan_setups(spec.job, axes_of(spec), lambda setup: None)


def write_profile(folder, **sweep):
    document = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLProfile", "spec": spec_fields("org/a", sweep=sweep)}
    (folder / "profile.yaml").write_text(json.dumps(document))
    return folder / "profile.yaml"


@pytest.mark.parametrize("ranks", [1, 2, 7, 8, 12])
def test_factorisations_are_all_that_multiply_to_the_ranks(ranks):
    found = [tuple(dict(layout).values()) for layout in factorisations(ranks)]
    every = [(d, t, p, s) for d, t, p, s in product(range(1, ranks + 1), repeat=4) if d * t * p * s == ranks]
    assert sorted(found) == every
    assert found[0] == (ranks, 1, 1, 1)


@settings(max_examples=20)
@given(st.integers(1, 2), st.sampled_from([0, 1, 2, 3]), st.sampled_from([0, 2, 4]), sizes, sizes, st.booleans())
def test_every_plan_is_whole_valid_and_in_order(profile_of, pods, gpus, producing, batches, tokens, two_algorithms):
    algorithms = [{"name": "ppo"}, {"name": "grpo"}][: 1 + two_algorithms]
    sweep = {"promptsPerStep": batches, "maxTokensPerMicrobatch": tokens, "algorithms": algorithms}
    roles = {"consumers": {"replicas": pods, "gpus": gpus}, "producers": {"replicas": 2, "gpus": producing}}
    spec = profile_of(sweep=sweep, critic={}, **roles)
    setups, left_out = planned(spec)

    engines, trainers = factorisations(spec.producers.ranks), factorisations(spec.consumers.ranks)
    count = len(batches) * (len(engines) + len(trainers) * len(tokens) * (1 + len(algorithms)))
    assert len({setup.id for setup in setups} | {setup.id for setup, _ in left_out}) == count
    assert all(setup.phase == "generate" and reason for setup, reason in left_out)
    for setup in setups:
        job = Spec.model_validate(setup.spec.model_dump())
        if setup.phase == "generate":
            assert (job.producers.replicas * job.engines_per_pod, setup.layout.sequence) == (setup.layout.data, 1)
        else:
            assert job.consumers.data_parallel == setup.layout.data
            assert bool(job.critic) == (setup.workload.algorithm == "ppo")
    runs = [list(run) for _, run in groupby(setups, lambda setup: setup.load_key)]
    assert len(runs) == len({setup.load_key for setup in setups})  # no model is loaded twice
    for run in runs:
        for index, later in enumerate(run):  # so no failure is found too late to spare a setup
            assert not any(must_fail(earlier, later, "out_of_memory", False) for earlier in run[:index])


def test_what_must_fail_too(profile_of):
    sweep = {"promptsPerStep": [2, 4], "maxTokensPerMicrobatch": [64, 128], "phases": ["train", "inference"]}
    setups, _ = planned(profile_of(sweep=sweep | {"layouts": [{"data": 2}, {"tensor": 2}]}, consumers={"replicas": 2}))
    by_size = {(s.phase, s.workload.prompts_per_step, s.max_tokens_per_microbatch): s for s in setups[:8]}

    def doomed(failed, failure, loading=False):
        assert not any(must_fail(setup, by_size[failed], failure, loading) for setup in setups[8:])
        return [key for key, setup in by_size.items() if must_fail(setup, by_size[failed], failure, loading)]

    assert doomed(("train", 4, 64), "out_of_memory") == [("train", 4, 64), ("train", 4, 128)]
    assert doomed(("inference", 4, 128), "out_of_memory") == [("inference", 4, 128), ("train", 4, 128)]
    assert doomed(("train", 2, 64), "timeout") == [("train", 2, 64), ("train", 4, 64)]
    assert doomed(("train", 2, 64), "crash") == []
    assert doomed(("train", 4, 128), "out_of_memory", loading=True) == list(by_size)


def test_setups_that_cannot_work_are_left_out_with_the_reason(profile_of, tiny_model):
    sweep = {"datasets": [{"promptTokens": 8, "answerTokens": 8}, {"promptTokens": 1000, "answerTokens": 100}]}
    plan = prepare(profile_of(tiny_model, sweep=sweep, consumers={"gpus": 4}, producers={"replicas": 2}), None)
    reasons = {(s.phase, str(s.layout), s.workload.dataset): reason for s, reason in plan.left_out}
    assert "sequence parallelism" in reasons["generate", "sequence 2", "8+8"]
    assert "in one pod" in reasons["generate", "tensor 2", "8+8"]
    assert "2 key-value heads" in reasons["train", "tensor 4", "8+8"]
    assert "2 layers" in reasons["train", "pipeline 4", "8+8"]
    assert "context 1024" in reasons["train", "data 4", "1000+100"]
    assert len(plan.setups) == 1 + 2 * 8


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ({"layouts": [{"data": 2, "tensor": 2}]}, "data 2 x tensor 2 uses 4 ranks, but generate has 1"),
        ({"algorithms": [{}, {"name": "rloo", "loss": {"function": "nowhere:loss"}}]}, "rloo: .*nowhere"),
        ({"datasets": [{"source": {"path": "/none/rows.csv"}}]}, "and rows: .*no file /none/rows.csv"),
        ({"datasets": [{"name": "a"}, {"name": "a", "promptTokens": 1, "answerTokens": 1}]}, "two are named 'a'"),
        ({"datasets": [{"promptTokens": 2000, "answerTokens": 1}]}, "no setup can work"),
    ],
)
def test_mistakes_are_told_before_any_worker_starts(profile_of, tiny_model, sweep, words):
    with pytest.raises(UserError, match=words):
        prepare(profile_of(tiny_model, sweep=sweep), None)


def test_axes_come_from_files_and_travel_in_the_manifest(tmp_path):
    (tmp_path / "axes/small").mkdir(parents=True)
    (tmp_path / "axes/models.jsonl").write_text('{"name": "small"}\n\n{"name": "org/small"}\n')
    (tmp_path / "sizes.jsonl").write_text("8\n2\n")
    files = {"models": "axes/models.jsonl", "promptsPerStep": "sizes.jsonl"}
    path = write_profile(tmp_path, promptsPerStep=[2], files=files)
    axes = axes_of(load_manifest(path).spec)
    assert {name: model.name for name, model in axes.models.items()} == {
        "small": str(tmp_path / "axes/small"),
        "small-2": "org/small",
    }
    assert axes.prompts_per_step == [2, 8]

    text = portable_manifest(path, [], "moved")
    assert "files" not in yaml.safe_load(text)["spec"]["sweep"]
    path.write_text(text)
    assert axes_of(load_manifest(path).spec) == axes


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"data": 1}\n{"tensr": 2}', "line 2: .*tensr is not a field. Did you mean tensor"),
        ("data: 1", "line 1 is not JSON"),
        ("\n", "is empty"),
        (None, "cannot read"),
    ],
)
def test_a_bad_axis_file_is_named_with_its_line(tmp_path, text, words):
    if text:
        (tmp_path / "layouts.jsonl").write_text(text)
    with pytest.raises(UserError, match=f"sweep.files.layouts: .*{words}"):
        axes_of(load_manifest(write_profile(tmp_path, files={"layouts": "layouts.jsonl"})).spec)


def test_the_two_kinds_are_told_apart(tmp_path):
    with pytest.raises(UserError, match="rljob profile"):
        load_job(write_profile(tmp_path))
    with pytest.raises(UserError, match="kind: RLProfile"):
        load_job(write_profile(tmp_path), ["kind=RLJob"])
    with pytest.raises(UserError, match="Did you mean repeats"):
        load_manifest(write_profile(tmp_path, repeat=2))


FOR_THE_JOB = {
    "checkpoint": {"everySteps": 5},
    "tracking": {"episodes": {"limit": 3}},
    "evaluation": {"everySteps": 2},
    "producers": {"autoscale": {"maxReplicas": 4}},
}


def test_what_no_measurement_uses_goes_into_the_recommended_job(profile_of, tiny_model):
    spec = profile_of(tiny_model, training={"steps": None}, **FOR_THE_JOB)
    role = {"replicas": 1, "gpus": 0, "layout": {}, "seconds": 1}
    sizes = {"maxTokensPerMicrobatch": 64, "stepSeconds": 1, "overlapped": True, "extrapolated": False}
    choice = Recommendation(producers=role, consumers=role, **sizes)
    fields = job_manifest(prepare(spec, None), choice, {})["spec"]
    assert FOR_THE_JOB.items() <= fields.items()
    assert Spec.model_validate(fields).training.epochs == 1


@pytest.mark.parametrize("section", FOR_THE_JOB)
def test_it_is_refused_where_there_will_be_no_such_job(profile_of, tiny_model, section):
    spec = profile_of(tiny_model, sweep={"phases": ["train"]}, **{section: FOR_THE_JOB[section]})
    with pytest.raises(UserError, match=f"^{section}.*only a recommended job"):
        prepare(spec, None)
    assert prepare(spec, None, resuming=True).setups


def test_the_defaults_that_the_api_server_fills_in_are_no_settings(profile_of):
    spec = profile_of()
    assert not type(spec).model_validate(spec.model_dump(mode="json")).handed_on
