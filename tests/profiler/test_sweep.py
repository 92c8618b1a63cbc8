"""The sweep's decisions, on workers that only pretend."""

import asyncio

import pytest

from rljob.driver.status import Monitor
from rljob.errors import GroupFailed, UserError, WorkerFailed, WorkerLost
from rljob.profiler.preflight import prepare
from rljob.profiler.sweep import SweepFolder, SweepRunner, settled
from rljob.stats.summary import Stats


class Killed(BaseException):
    """The driver's own end."""


class Bench:
    group = (20, [(5, 5)] * 4)
    shares_cores = False

    def __init__(self, trouble=lambda setup: None):
        self.trouble, self.tried, self.discards = trouble, [], 0
        self.trainers = {"consumer": self}

    async def acquire(self, setup, job):
        self.setup = setup

    async def load(self, setup, job):
        self.tried.append((setup.phase, setup.max_tokens_per_microbatch))

    def _work(self):
        if error := self.trouble(self.setup):
            raise error

    async def generate(self, tasks):
        self._work()
        return [[self.group] * len(own) for own in tasks]

    async def train(self, batches):
        self._work()
        return [Stats() for _ in batches]

    async def publish(self, version):
        return asyncio.sleep(0)

    async def memory(self):
        return 1, 2

    async def watch(self):
        await asyncio.Event().wait()

    def discard(self):
        self.discards += 1


def at(tokens, error):
    return lambda setup: error if setup.max_tokens_per_microbatch == tokens else None


@pytest.fixture
def sweep(profile_of, tiny_model, tmp_path):
    """Runs an attempt, and returns the results."""

    async def run(bench, env=(), **changes):
        axes = {"maxTokensPerMicrobatch": [32, 64, 128], "phases": ["generate", "train"]} | changes
        plan, folder = prepare(profile_of(tiny_model, sweep=axes, env=list(env)), None), SweepFolder(str(tmp_path))
        folder.write_plan({}, [setup.line for setup in plan.setups])

        def record():
            folder.write_results(settled(plan, folder).values())

        await SweepRunner(plan, folder, Monitor("", "test"), record).run(bench)
        return list(settled(plan, folder).values())

    return run


def failures(results):
    return [line.get("failure") for line in results]


async def test_training_takes_its_lengths_from_generation_even_after_a_resume(sweep):
    [generated] = await sweep(Bench(), phases=["generate"])
    results = await sweep(bench := Bench())
    assert results[0] == generated and ("generate", None) not in bench.tried
    assert [line["tokens"] for line in results] == [2 * 4 * 5] + [2 * 4 * (20 + 5)] * 3


async def test_a_result_does_not_outlive_the_lengths_or_the_environment_that_it_was_taken_with(sweep):
    assumed = await sweep(Bench(), phases=["train"])
    assert assumed[0]["tokens"] != (await sweep(Bench()))[1]["tokens"] == 2 * 4 * (20 + 5)
    await sweep(bench := Bench(), env=[{"name": "A", "value": "b"}])
    assert len(bench.tried) == 4


async def test_failing_groups_fail_their_setup(sweep):
    bench = Bench()
    bench.group = GroupFailed("the service\nrefused")
    assert (await sweep(bench))[0]["error"] == "2 of 2 groups failed. The first: the service refused"


async def test_deleting_a_failure_brings_back_what_it_had_skipped(sweep, tmp_path):
    results = await sweep(Bench(at(64, WorkerLost("It ran out of memory.", out_of_memory=True))))
    SweepFolder(str(tmp_path)).write_results(line for line in results if line.get("failure") != "out_of_memory")
    assert failures(await sweep(Bench())) == [None] * 4


@pytest.mark.parametrize(
    ("error", "expected", "tries"),
    [
        (RuntimeError("Traceback\nValueError: no"), ["crash", None], 1),
        (UserError("The weights lack a tensor."), ["crash", None], 1),
        (WorkerLost("Consumer rank 0 died, or its node did."), ["crash", None], 2),
        (WorkerFailed("Rank 0 failed.", out_of_memory=True), ["out_of_memory", "skipped"], 1),
    ],
)
async def test_a_failure_is_a_result(sweep, error, expected, tries):
    results = await sweep(bench := Bench(at(64, error)))
    assert failures(results) == [None, None, *expected]
    assert results[2]["error"] == str(error).splitlines()[-1]
    assert bench.tried.count(("train", 64)) == bench.discards == tries


async def test_a_worker_lost_once_costs_no_result(sweep):
    losses = [WorkerLost("It died.")]
    assert failures(await sweep(Bench(lambda setup: losses and losses.pop()))) == [None] * 4


async def test_a_setup_that_ends_two_attempts_is_not_tried_a_third_time(sweep):
    for _ in range(2):
        with pytest.raises(Killed):
            await sweep(Bench(at(64, Killed())))
    assert failures(await sweep(bench := Bench())) == [None, None, "crash", None]
    assert bench.tried == [("train", 128)]


async def test_only_failures_are_tried_again_under_other_limits_and_no_result_is_lost(sweep):
    await sweep(Bench(at(64, WorkerLost("It ran out of memory.", out_of_memory=True))), memoryLimit="1Gi")
    await sweep(idle := Bench(), memoryLimit="1Gi", accelerators=8)
    await sweep(other := Bench(), memoryLimit="1Gi", maxTokensPerMicrobatch=[16])
    assert failures(await sweep(roomy := Bench(), memoryLimit="2Gi")) == [None] * 4
    assert (idle.tried, other.tried, roomy.tried) == ([], [("train", 16)], [("train", 64), ("train", 128)])


@pytest.mark.parametrize(
    ("names", "words"), [(["run.json"], "no sweep's"), (["profile.json", "results.jsonl"], "damag")]
)
def test_a_foreign_or_damaged_folder_is_refused(tmp_path, names, words):
    for name in names:
        (tmp_path / name).write_text("{")
    with pytest.raises(UserError, match=words):
        SweepFolder(str(tmp_path))
