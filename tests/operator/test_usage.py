"""The accounts of accelerator time, and the operator's metrics."""

import random
from dataclasses import replace

import pytest
from prometheus_client import generate_latest

from rljob_api.driver import Progress
from rljob_api.status import Attempt, Ending, ProfileStatus, Status
from rljob_operator.kube.kinds import Key
from rljob_operator.kube.objects import Exit, Observed
from rljob_operator.metrics import LINGER, Metrics
from rljob_operator.policy.actions import Decision
from rljob_operator.policy.decide import decide
from rljob_operator.policy.job import Placement
from rljob_operator.policy.usage import record_usage
from support.observations import NOW, STOPPED, ago, cluster, driver, exited, job, pod, whole

KEY = Key("team", "job")
GPU = "nvidia.com/gpu"
PLACEMENTS = {
    "driver": Placement("any", GPU, 0),
    "head": Placement("any", GPU, 0),
    "consumer": Placement("h100", GPU, 8),
    "producer": Placement("spot", GPU, 2),
}


def at(second):
    return ago(-second)


class Books:
    """A job whose status passes through JSON, as it does on its way from one operator to the next."""

    def __init__(self, placements=PLACEMENTS, status=Status):
        self.status = status(attempt=Attempt(number=1, spec_digest="spec", start_time=NOW))
        self.placements = placements
        self.pods = {}
        self.queue = "research"
        self.writes = 0
        self.uid = "first"
        self.new_leader()

    def new_leader(self):
        self.metrics = Metrics()
        self.metrics.is_leading = True

    def place(self, second, *names, **fields):
        for name in names:
            times = {"creation_time": at(second), "scheduled_time": at(second)}
            self.pods[name] = pod(name.partition("-")[0], name=name, owner=self.uid, **times | fields)

    def look(self, second, stepped=None, saved=0, stage="Training", progress=None, **attempt):
        """One pass. `attempt` is what `decide` changed."""
        if stepped is not None:
            progress = Progress(stage=stage, step_seconds=stepped, saved_step_seconds=saved)
        clusters = [cluster(queue=self.queue)]
        seen = Observed(pods=list(self.pods.values()), clusters=clusters, progress=progress)
        current = replace(job(), status=self.status, placements=self.placements)
        status = self.status.model_copy(update={"attempt": self.status.attempt.model_copy(update=attempt)})
        self.decision = Decision(status, at(second))
        record_usage(self.decision, current, seen)
        self.writes += status != self.status
        self.status = type(status).model_validate_json(status.model_dump_json(exclude_none=True))
        self.metrics.record(KEY, self.uid, current, seen, self.decision)
        return self.status.usage.accelerator_seconds, self.status.usage.kept_percent

    def counter(self, name, pool="h100", queue="research", uid="first"):
        labels = {"namespace": "team", "rljob": "job", "uid": uid, "pool": pool, "queue": queue}
        return self.metrics.registry.get_sample_value(f"rljob_job_{name}_accelerator_seconds_total", labels)


@pytest.fixture
def books():
    """Ten accelerators since second 0, and training since second 100."""
    books = Books()
    books.place(0, "driver", "head", "consumer", "producer")
    books.look(0, 0, stage="Starting")
    books.look(100, 0, stage="Starting")
    return books


def test_what_is_held_and_kept_is_counted_by_pool_and_queue(books):
    assert books.look(400, 300, 200) == (4000, 75)
    assert [books.counter(name) for name in ("held", "timed", "kept")] == [3200, 3200, 1600]
    assert [books.counter(name, "spot") for name in ("held", "timed", "kept")] == [800, 800, 400]


def test_only_pods_with_a_node_count_and_each_with_what_it_has():
    books = Books()
    books.place(0, "consumer", node=None)
    books.place(0, "producer-old", attempt=0)
    books.look(0)
    assert books.counter("held") == 0  # born at 0
    books.place(10, "driver", devices=((GPU, 3), ("rdma/ib", 1)))
    books.place(50, "consumer", creation_time=at(0))
    assert books.look(100) == (3 * 90 + 8 * 50, None)


def test_passes_write_once_a_minute(books):
    before = books.writes
    for second in range(101, 701):
        books.look(second, 0)
    assert books.writes - before == 10 and books.decision.wake_time == at(760)
    books.pods.clear()
    assert books.look(710, 0) == books.look(9000, 0) == (7100, 0)
    assert books.writes - before == 11 and books.decision.wake_time is None


def test_steps_that_are_rolled_back_are_not_kept(books):
    books.look(400, 300, 200)
    assert books.look(500, 200, 200, "Starting") == (5000, 40)
    assert books.look(800, 500, 500) == (8000, 62.5)
    assert books.counter("kept") == 8 * 500


def test_a_lost_attempt_keeps_what_it_saved_and_the_next_adds_to_that(books):
    books.look(400, 300, 100)
    books.pods["driver"] = exited(75, step_seconds=350, saved_step_seconds=250)
    assert books.look(500, 300, 100) == books.look(500, 300, 100) == (5000, 50)
    books.look(500, 300, 100, number=2)
    books.place(500, "driver", attempt=2)
    books.look(600, 0, stage="Starting")
    assert books.look(1000, 400, 400) == (10000, 65)


def test_a_killed_driver_loses_its_unsaved_steps(books):
    books.look(400, 300, 100)
    books.pods["driver"] = pod("driver", phase="Failed", exit=Exit(137, "OOMKilled"))
    assert books.look(400, 300, 100) == (4000, 25)


def test_a_complete_job_keeps_its_last_steps(books):
    books.pods["driver"] = exited(0, step_seconds=300, saved_step_seconds=100)
    ending = Ending(verdict="Complete", reason="Complete", message="", time=at(400))
    assert books.look(400, ending=ending) == (4000, 75)
    assert books.counter("kept") == 8 * 300


def test_steps_weigh_as_much_as_was_held_during_them(books):
    books.look(200, 100)
    books.place(200, *(f"producer-{index}" for index in range(5)))
    books.look(200, 100)
    assert books.look(300, 200, 200) == (4000, 75)
    assert books.counter("kept", "spot") == 2 * 100 + 12 * 100


def test_what_happened_while_no_operator_ran_is_made_up_for(books):
    del books.pods["producer"]
    books.place(1300, "producer-replacement", creation_time=at(1000))
    books.pods["consumer"] = replace(books.pods["consumer"], phase="Failed", exit=Exit(1, time=at(1500)))
    books.new_leader()
    books.look(2000)
    assert (books.counter("held"), books.counter("held", "spot")) == (8 * 1500, 2 * (1000 + 700))


def test_a_leader_with_a_slow_clock_counts_nothing_twice(books):
    assert books.look(70, 0, training=True)[0] == 1000
    assert books.look(160, 0)[0] == 1600


def test_a_job_with_no_accelerators_shows_its_share_of_time():
    books = Books({role: Placement("any", GPU, 0) for role in PLACEMENTS})
    books.place(0, "driver", "head")
    books.place(100, "consumer", "producer")
    books.look(200, 0, stage="Starting")
    assert books.look(500, 300) == (0, 75)


def test_a_driver_of_0_1_0_has_no_share_and_does_not_spoil_its_successors():
    books = Books()
    books.place(0, "consumer", "producer")
    assert books.look(5000, progress=Progress.model_validate({"stage": "Training", "step": 90})) == (50000, None)
    assert books.counter("timed") == 0
    books.look(5000, number=2)
    books.look(5100, 0, stage="Starting")
    assert books.look(5400, 300) == (54000, 75)


def test_an_operator_that_finds_a_job_running_counts_its_past():
    books = Books()
    books.place(0, "consumer", "producer")
    assert books.look(1000) == (10000, None)
    assert books.look(1000, 900, 800) == (10000, 90)


def test_a_sweep_holds_but_has_no_share():
    books = Books(status=ProfileStatus)
    books.place(0, "consumer")
    assert books.look(100, 0) == (800, None)


def test_a_driver_cannot_claim_more_than_it_held_or_take_back_a_save(books):
    assert books.look(200, 1e12, 1e12) == (2000, 100)
    books.look(400, -5, -5)
    assert books.counter("kept") == 8 * 200


def test_each_attempt_counts_under_its_own_queue(books):
    books.pods.clear()
    books.look(200, number=2)
    books.queue = "other"
    books.look(300)
    books.place(300, "consumer")
    books.look(350)
    assert (books.counter("held"), books.counter("held", queue="other")) == (1600, 400)


def test_a_deleted_job_counts_until_its_pods_are_gone_even_beside_a_new_one(books):
    books.metrics.forget(KEY, list(books.pods.values()), at(130))
    assert books.counter("held") == 8 * 130 and b"job_phase{" not in generate_latest(books.metrics.registry)
    books.pods = {"consumer": replace(books.pods["consumer"], attempt=0)}
    books.uid, books.status = "second", Books().status
    books.look(140)
    books.pods.clear()
    books.look(150)
    books.look(500)
    assert [books.counter("held"), books.counter("held", "spot"), books.counter("held", uid="second")] == [1200, 280, 0]
    books.metrics.forget(KEY, [], at(500) + LINGER)
    assert books.counter("held") is None


@pytest.mark.parametrize("seed", range(3))
def test_the_accounts_agree_with_a_count_of_every_second(seed):
    """Producers come and go, steps are saved and rolled back, and the operator is away for up to two minutes."""
    dice = random.Random(seed)
    books = Books()
    books.place(0, "consumer", "producer-0")
    books.look(0, 0)
    held = kept = unsaved = running = stepped = saved = away_until = 0
    counters = [(0, 0)]
    for second in range(10, 6001, 10):
        holding = sum(PLACEMENTS[each.role].gpus for each in books.pods.values())
        held += 10 * holding
        running += 10 * holding
        if second % 50 == 0:
            unsaved, running, stepped = unsaved + running, 0, stepped + 50
            if dice.random() < 0.2:
                kept, unsaved, saved = kept + unsaved, 0, stepped
            elif dice.random() < 0.05:
                unsaved, stepped = 0, saved
        if dice.random() < 0.05:
            books.place(second, f"producer-{second}")
        elif dice.random() < 0.06 and second - 10 >= away_until and len(books.pods) > 2:
            books.pods.popitem()
        if second >= away_until:
            books.look(second, stepped, saved)
            counters.append((books.counter("held", "spot"), books.counter("kept", "spot")))
            if dice.random() < 0.02:
                away_until = second + dice.randrange(120)
                books.new_leader()
    seconds, percent = books.look(6000, stepped, saved)
    assert seconds == held and percent == pytest.approx(100 * (kept + unsaved) / held, abs=0.2)
    assert all(list(values) == sorted(values) for values in zip(*counters, strict=True))


def test_the_metrics_follow_a_jobs_life():
    metrics, current = Metrics(), replace(job(), placements=PLACEMENTS)

    def after(seen, second):
        nonlocal current
        for _ in range(2):  # the second pass must count nothing again
            decision = decide(current, seen, at(second))
            record_usage(decision, current, seen)
            metrics.record(KEY, "uid", current, seen, decision)
            current = replace(current, status=decision.status)

    def value(name, **labels):
        return metrics.registry.get_sample_value(f"rljob_{name}", labels)

    own = {"namespace": "team", "rljob": "job"}
    after(Observed(), 0)
    assert value("operator_leader") == 0 and b"team" not in generate_latest(metrics.registry)
    metrics.is_leading = True
    after(whole(progress=Progress(stage="Training", step=3, reward=0.5, producers=1, last_checkpoint=3)), 40)
    assert (value("operator_start_seconds_count"), value("operator_start_seconds_sum")) == (1, 40)
    assert [value("operator_jobs", kind="RLJob", phase=phase) for phase in ("Running", "Checking")] == [1, 0]
    assert value("job_accelerators", role="consumer", **own) == 8
    after(whole(pod("consumer", disruption="Drained.")), 50)
    after(STOPPED, 60)
    assert [value("operator_restarts_total", cause=cause) for cause in ("ConsumerLost", "Preempted")] == [1, 0]
    assert value("job_restarts", **own) == 1 and value("finished_step", phase="Complete", **own) is None
    after(Observed(drivers=[driver(2, result="Complete")]), 100)
    last = [value(f"finished_{name}", phase="Complete", **own) for name in ("step", "reward", "active_seconds")]
    assert last == [3, 0.5, 100] and value("job_accelerators", role="consumer", **own) is None
    assert current.status.usage.accelerator_seconds == 10 * 20
