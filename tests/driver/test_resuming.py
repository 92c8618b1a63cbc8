"""Going on in a folder that holds a run, on simulated workers."""

import json
import shutil
from dataclasses import replace

import pytest

from rljob.cli.display import summary
from rljob.driver.changes import Provenance
from rljob.driver.resuming import check_resumable, check_same_run
from rljob.driver.run_folder import RunFolder
from rljob.errors import GroupFailed, UserError, WorkerLost
from rljob.report.run import RunView
from support.simulated_runs import (
    assert_reads_as_one_run,
    at_step,
    contents,
    interrupted,
    job,
    kill,
    lines,
    record,
    run,
)
from support.simulated_workers import Cluster

pytestmark = pytest.mark.timeout(60)

OFTEN = {"everySteps": 2}
SCORING = {"scoring.py": b"def score(): return 1\n"}


def with_code(plan, modules=SCORING, **models):
    return replace(plan, provenance=Provenance(modules, models))


def spoil(folder, step, start=b"\0", name="shards/state"):
    """The file keeps its size."""
    (path,) = folder.glob(f"checkpoints/step-{step}/attempt-*/{name}")
    path.write_bytes(start + path.read_bytes()[1:])


def edit_record(folder, change):
    fields = record(folder)
    change(fields)
    (folder / "run.json").write_text(json.dumps(fields))


def as_first_release(fields):
    for key in ("code", "fingerprints", "digests", "lastCheckpoint", "job"):
        del fields[key]
    fields["spec"]["training"]["updatesPerStep"] = 1
    del fields["spec"]["checkpoint"]["allowRestart"]
    del fields["spec"]["training"]["optimizer"]  # for any field with a default that was added later


@pytest.fixture
async def finished(tmp_path):
    await run(with_code(job(4, checkpoint=OFTEN)), tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("steps", "sections", "words"),
    [
        (4, {"training": {"learningRate": 0.5}}, "training.learningRate is 0.001 there and 0.5 here"),
        (9, {"training": {"seed": 1}}, "training.seed is 0 there and 1 here"),
        (3, {}, "training.steps is 4 there and 3 here"),
        (4, {"algorithm": {"name": "dapo"}}, 'algorithm.name is "grpo" there and "dapo" here'),
        (4, {"rewards": [{"type": "math"}]}, 'rewards.0.type is "exact" there and "math" here'),
        (4, {"evaluation": {"temperature": 1}}, "evaluation.temperature"),
        (4, {"checkpoint": {"resumeFrom": "/other"}}, "checkpoint.resumeFrom"),
        (4, {"data": {"train": [{"rows": [{"prompt": "?"}] * 99}]}, "rollout": {"stop": ["."]}}, "rollout.stop.*more"),
    ],
)
async def test_a_finished_folder_refuses_another_job(finished, steps, sections, words):
    with pytest.raises(UserError, match=f"finished at step 4: .*{words}.*--output.*resumeFrom.*training.steps"):
        check_same_run(with_code(job(steps, **sections)), RunFolder(str(finished)))


@pytest.mark.parametrize("steps", [4, 9])
async def test_a_finished_folder_refuses_other_code(finished, steps):
    with pytest.raises(UserError, match=r"your code in scoring\.py has been edited"):
        check_same_run(with_code(job(steps), {"scoring.py": b"def score(): return 101\n"}), RunFolder(str(finished)))


async def test_a_finished_folder_refuses_what_its_stored_spec_does_not_show(tmp_path):
    def judged(query, eval_rows="1"):
        rewards = [{"type": "http", "args": {"url": f"http://judge/?{query}"}}]
        plan = job(2, rewards=rewards, data={"eval": [{"rows": [{"prompt": "?"}]}]})
        return replace(plan, provenance=Provenance(eval_rows=eval_rows))

    await run(judged("model=small&key=first"), tmp_path)
    check_same_run(judged("model=small&key=second"), RunFolder(str(tmp_path)))
    with pytest.raises(UserError, match=r"step 2: rewards\.0\.args\.url has another query"):
        check_same_run(judged("model=large&key=first"), RunFolder(str(tmp_path)))
    with pytest.raises(UserError, match=r"step 2: data\.eval has other rows"):
        check_same_run(judged("model=small&key=first", eval_rows="2"), RunFolder(str(tmp_path)))


@pytest.mark.parametrize(
    ("steps", "sections"),
    [
        (4, {"producers": {"replicas": 3, "pool": "spot"}, "consumers": {"gpus": 2, "parallelism": {"tensor": 2}}}),
        (4, {"image": "new:1", "env": [{"name": "A", "value": "b"}], "ttlSecondsAfterFinished": 5, "suspend": True}),
        (4, {"storage": {"uri": "s3://b"}, "tracking": {"wandb": {}}, "training": {"offload": True}}),
        (4, {"code": {"files": {"scoring.py": "def score(): return 1\n"}}}),
        (9, {"evaluation": {"everySteps": 2}, "rollout": {"timeoutSeconds": 5}}),
        (None, {"training": {"epochs": 3}}),
    ],
)
async def test_what_cannot_change_the_result_is_no_difference(finished, steps, sections):
    check_same_run(with_code(job(steps, **sections)), RunFolder(str(finished)))


async def test_a_folder_of_the_first_release_is_compared_by_what_it_has(finished, caplog):
    edit_record(finished, as_first_release)
    plan = replace(job(6), provenance=Provenance(SCORING, {"critic.model": {"weights": "1"}}))
    check_same_run(plan, RunFolder(str(finished)))
    assert "no copy of your modules" in caplog.text
    check_same_run(job(6, data={"keepEvalPrompts": True}), RunFolder(str(finished)))
    with pytest.raises(UserError, match=r"step 4: training\.seed is 0 there and 1 here\. For"):
        check_same_run(with_code(job(4, training={"seed": 1})), RunFolder(str(finished)))
    await run(plan, finished)
    assert set(record(finished)["changes"][0]["fields"]) == {"training.steps", "checkpoint.everySteps"}
    assert record(finished)["fingerprints"] == plan.provenance.models


async def test_an_unfinished_run_tells_and_records_what_has_changed(tmp_path, caplog):
    await interrupted(with_code(job()), tmp_path, 2)
    edited = {"scoring.py": b"def score(): return 101\n"}
    plan = with_code(job(training={"learningRate": 0.5}, producers={"replicas": 2}), edited)
    check_same_run(plan, RunFolder(str(tmp_path)))
    await run(plan, tmp_path)
    told = "From step 3 on, the run has changed: your code in scoring.py has been edited; training.learningRate is"
    assert told in caplog.text
    [change] = record(tmp_path)["changes"]
    assert change["step"] == 2
    assert set(change["fields"]) == {"code.files.scoring.py", "producers.replicas", "training.learningRate"}
    kept = {"attempt-1/scoring.py": SCORING["scoring.py"], "attempt-2/scoring.py": edited["scoring.py"]}
    assert contents(tmp_path / "code") == kept
    note = "After step 2 the run was changed: scoring.py, training.learningRate."
    assert note in summary("job", RunFolder(str(tmp_path)))
    assert note in RunView("job", RunFolder(str(tmp_path))).learning.details


async def test_a_default_that_has_changed_since_the_first_release_is_told_but_not_refused(tmp_path, caplog):
    def with_former_defaults(fields):
        as_first_release(fields)
        fields["spec"]["algorithm"]["lengthPenalty"]["factor"] = 1.0

    algorithm = {"name": "dapo", "lengthPenalty": {}}
    await run(job(2, algorithm=algorithm), tmp_path)
    edit_record(tmp_path, with_former_defaults)
    check_same_run(job(3, algorithm=algorithm), RunFolder(str(tmp_path)))
    await run(job(3, algorithm=algorithm), tmp_path)
    assert "training.updatesPerStep is 1 there and 2 here" in caplog.text


def test_another_rljob_may_go_on_with_an_unfinished_run_but_not_change_it(tmp_path):
    RunFolder(str(tmp_path), "team/one").claim(job().spec, "rows", 0)
    changed = job(training={"learningRate": 0.5})
    check_same_run(changed, RunFolder(str(tmp_path), "team/one"))
    check_same_run(job(9), RunFolder(str(tmp_path), "team/two"))
    with pytest.raises(UserError, match=r"that of the RLJob team/one: training\.learningRate"):
        check_same_run(changed, RunFolder(str(tmp_path), "team/two"))


async def test_replaced_weights_are_refused_by_a_resume_and_a_fork(tmp_path):
    await interrupted(with_code(job(), model={"weights": "1"}), tmp_path / "run", 2)
    words = "the folder of model.name now holds other weights"
    with pytest.raises(UserError, match=words):
        check_same_run(with_code(job(), model={"weights": "2"}), RunFolder(str(tmp_path / "run")))
    fork = with_code(job(checkpoint={"resumeFrom": str(tmp_path / "run")}), model={"weights": "2"})
    with pytest.raises(UserError, match=words):
        check_resumable(fork, RunFolder(str(tmp_path / "fork")), is_retry=False)


async def test_another_librarys_checkpoint_is_named_as_such_and_left_alone(finished):
    spoil(finished, 4, b"?")
    edit_record(finished, lambda fields: fields["libraries"].update(transformers="4.57.0"))
    before = contents(finished)
    with pytest.raises(UserError, match=r"no tensor steps.*written with transformers 4\.57\.0, and this is") as error:
        await run(job(6, checkpoint={"allowRestart": True}), finished)
    assert contents(finished) == before and "emove" not in str(error.value)


@pytest.mark.parametrize("failure", ["damage", "reward", "consumer"])
async def test_a_resume_that_trains_nothing_changes_nothing(finished, failure):
    async def score(task, producer):
        if task.prompt.source == "train":
            raise GroupFailed("rewards[0] raised KeyError")
        return (0, 1)

    if failure == "damage":
        spoil(finished, 2)
        spoil(finished, 4)
    (finished / "checkpoints/step-9").mkdir()
    (finished / "checkpoints/step-9/draft").touch()
    cluster = {"damage": Cluster(), "reward": Cluster(score=score), "consumer": at_step(5, kill)}[failure]
    before = contents(finished)
    with pytest.raises((UserError, WorkerLost)):
        await run(job(6, eval_rows=2, evaluation=OFTEN), finished, cluster)
    assert contents(finished) == before


@pytest.mark.parametrize("name", ["shards/state", "metrics.jsonl", "ledger.jsonl"])
async def test_damage_that_keeps_the_size_falls_back_to_the_checkpoint_before(tmp_path, name):
    await interrupted(job(checkpoint=OFTEN), tmp_path, 4)
    spoil(tmp_path, 4, name=name)
    await run(job(5), tmp_path)
    assert_reads_as_one_run(tmp_path, 5)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-2", "step-5"]


async def test_a_finished_run_that_falls_back_keeps_its_model_and_logs(finished):
    spoil(finished, 4)
    before = contents(finished)
    await run(job(6), finished)
    assert_reads_as_one_run(finished, 6)
    kept = {name: before[name] for name in ("model/state", "metrics.jsonl", "ledger.jsonl")}
    assert contents(finished / "replaced/attempt-2") == kept


@pytest.mark.parametrize("is_retry", [False, True])
async def test_a_run_that_has_lost_its_checkpoints_starts_again_only_if_asked(tmp_path, is_retry):
    await interrupted(job(), tmp_path, 3)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UserError, match=r"has come to step 3, but holds no whole checkpoint.*allowRestart"):
        check_resumable(job(), RunFolder(str(tmp_path)), is_retry)
    history = lines(tmp_path, "metrics.jsonl")
    asked = job(checkpoint={"allowRestart": True})
    assert check_resumable(asked, RunFolder(str(tmp_path)), is_retry) is None
    await run(asked, tmp_path)
    assert_reads_as_one_run(tmp_path, 6)
    assert lines(tmp_path, "replaced/attempt-2/metrics.jsonl") == history


async def test_a_crash_before_the_first_checkpoint_is_retried_but_not_run_over_by_hand(tmp_path, caplog):
    with pytest.raises(WorkerLost):
        await run(job(), tmp_path, at_step(3, kill))
    with pytest.raises(UserError, match="has come to step 2"):
        check_resumable(job(), RunFolder(str(tmp_path)), is_retry=False)
    assert check_resumable(job(), RunFolder(str(tmp_path)), is_retry=True) is None
    await run(job(), tmp_path, at_step(4, kill), retries=1)
    assert_reads_as_one_run(tmp_path, 6)
    assert caplog.text.count("training starts again from step 0") == 2


async def test_a_fork_of_a_pruned_step_lists_the_saved_ones(finished):
    fork = job(9, checkpoint={"resumeFrom": f"{finished}/checkpoints/step-1"})
    with pytest.raises(UserError, match=r"no whole checkpoint of step 1\. Its saved steps: 2, 4\."):
        check_resumable(fork, RunFolder(str(finished / "fork")), is_retry=False)


async def test_a_fork_of_a_damaged_step_takes_another_only_if_it_named_none(finished):
    spoil(finished, 4)
    with pytest.raises(UserError, match=r"state is damaged\. Its saved steps: 2\."):
        await run(job(5, checkpoint={"resumeFrom": f"{finished}/checkpoints/step-4"}), finished / "one")
    await run(job(5, checkpoint={"resumeFrom": str(finished)}), finished / "two")
    assert_reads_as_one_run(finished / "two", 5)


async def test_a_fork_into_a_folder_that_has_checkpoints_is_refused(tmp_path):
    await interrupted(job(checkpoint=OFTEN), tmp_path, 4)
    with pytest.raises(UserError, match="holds a run that did not start there"):
        check_resumable(
            job(checkpoint={"resumeFrom": f"{tmp_path}/checkpoints/step-2"}), RunFolder(str(tmp_path)), False
        )


def secretive(steps, secret):
    judge = {"url": f"https://judge/score?key={secret}", "headers": {"X.Token": secret}}
    return job(
        steps,
        env=[{"name": "TOKEN", "value": secret}],
        data={"train": [{"path": f"https://user:{secret}@store/rows.jsonl?sig={secret}"}]},
        rewards=[{"type": "http", "args": judge}],
    )


async def test_no_secret_is_stored_and_a_new_one_is_no_change(tmp_path):
    await run(secretive(2, "SECRET_1"), tmp_path)
    check_same_run(secretive(2, "SECRET_2"), RunFolder(str(tmp_path)))
    await run(secretive(3, "SECRET_2"), tmp_path)
    assert set(record(tmp_path)["changes"][0]["fields"]) == {"training.steps"}
    assert b"SECRET" not in b"".join(contents(tmp_path).values())


async def test_the_secrets_that_the_first_release_stored_are_removed(tmp_path):
    def with_secrets(fields):
        fields["spec"] = secretive(2, "SECRET_1").spec.model_dump(mode="json")
        as_first_release(fields)
        paths = ("env.0.value", "rewards.0.args.headers.X.Token", "agent.tools.0.mcp.headers.Authorization")
        changes = {path: {"from": "SECRET_0", "to": None} for path in paths}
        changes["data.train.0.path"] = {"from": "rows.csv", "to": "https://store/rows.csv?sig=SECRET_0"}
        fields["changes"] = [{"time": "", "attempt": 1, "fields": changes}]

    await run(secretive(2, "SECRET_1"), tmp_path)
    edit_record(tmp_path, with_secrets)
    check_same_run(secretive(3, "SECRET_2"), RunFolder(str(tmp_path)))
    await run(secretive(3, "SECRET_2"), tmp_path)
    assert "SECRET" not in (tmp_path / "run.json").read_text()
    old, new = (entry["fields"] for entry in record(tmp_path)["changes"])
    assert old["data.train.0.path"] == {"from": "rows.csv", "to": "https://store/rows.csv?***"}
    assert set(new) == {"training.steps"}
