"""Losses as stories of several passes: recoveries in place, attempts that keep the RayCluster, and letting it go."""

from dataclasses import replace

import pytest

from rljob_api.driver import Progress, Recovery
from rljob_api.status import Attempt
from rljob_operator.children.blueprint import Blueprint, Fault
from rljob_operator.children.driver import before_preflight
from rljob_operator.children.raycluster import ray_cluster
from rljob_operator.kube.objects import Exit, Note, Observed, read_cluster, read_pod
from rljob_operator.policy.actions import CreateDriver
from rljob_operator.policy.decide import decide
from rljob_operator.settings import Settings
from support.observations import (
    CHECKED,
    DIGESTS,
    DROP,
    HAND_OVER,
    NO_ROOM,
    NOW,
    OOM,
    QUEUED,
    STARTING,
    STOP,
    TRAINING,
    TROUBLESHOOTING,
    ago,
    checking,
    cluster,
    driver,
    ended,
    exited,
    job,
    outlook,
    pending,
    pod,
    summary,
    whole,
)
from support.tiny import make_spec

# As the kubelet of Kubernetes 1.34 words them.
LOW = "The node was low on resource: {0}. Threshold quantity: 100Mi, available: 9Mi. "
OVER = LOW + "Container main was using 70Gi, request is 8Gi, has larger consumption of {0}. "
EVICTIONS = {
    OVER.format("memory"): ("Evicted", "spec.consumers.resources.requests.memory"),
    OVER.format("ephemeral-storage"): ("Evicted", "storage.cache"),
    'Usage of EmptyDir volume "home" exceeds the limit "1Gi". ': ("DiskLimitExceeded", "Raise that limit"),
    'Container main exceeded its local ephemeral storage limit "1Gi". ': ("DiskLimitExceeded", "Raise that limit"),
}
ADMITTED = cluster(queue="team")


class Story:
    """One job through passes, each a second after the last unless it says otherwise."""

    def __init__(self, job):
        self.job = job
        self.seconds = 0
        self.events = []

    @property
    def status(self):
        return self.job.status

    def sees(self, seen, after=1):
        self.seconds += after
        decision = decide(self.job, seen, ago(-self.seconds))
        self.job = replace(self.job, status=decision.status)
        self.events += decision.events
        self.wake_time = decision.wake_time
        assert all(f"`{event.reason}`" in TROUBLESHOOTING for event in decision.events if event.warning)
        return outlook(decision), *map(summary, decision.actions)

    def told(self, reason):
        return [event.message for event in self.events if event.reason == reason]


def training(step=9, saved=6, **recovery):
    """What a driver says that recovers in place."""
    usual = {"number": 1, "cause": "Lost", "role": "consumer", "fromStep": 9, "toStep": saved}
    told = Recovery(**usual | recovery) if recovery else None
    return Progress(stage="Training", step=step, lastCheckpoint=saved, producers=1, recoversInPlace=True, recovery=told)


def resumed(**options):
    """A job that trains, and has committed nothing since the checkpoint that it resumed from."""
    story = Story(job(TRAINING.model_copy(update={"first_checkpoint": 6}), **options))
    story.sees(whole(progress=training()))
    return story


def test_a_lost_consumer_is_replaced_within_the_attempt():
    story = resumed(backoffLimit=0)
    leaving = pod("consumer", deletion_time=ago(-300))
    assert story.sees(whole(leaving, progress=training())) == ("Running Running",)
    assert story.sees(whole(leaving, progress=training(cause="Drained"))) == ("Recovering Recovering",)
    assert story.status.step == 6
    homeless = pending("consumer", uid="new", node=None, unscheduled=NO_ROOM)
    assert story.sees(whole(homeless, progress=training(cause="Drained"))) == ("Recovering Unschedulable",)
    back = whole(pod("consumer", uid="new"), progress=training(step=7, finished=True))
    assert story.sees(back) == story.sees(back) == ("Running Running",)
    status = story.status
    assert (status.step, status.attempt.number, status.recoveries, status.restarts, status.failures) == (7, 1, 1, 0, 0)
    assert len(story.told("ConsumerLost")) == 1
    assert story.told("RolledBack") == ["3 steps were lost. Training goes on from step 6."]


# name: (the driver's cause, the consumer's pod, the reason, whether it counts)
CAUSES = {
    "a crash": ("Crashed", pod("consumer"), "ConsumerCrashed", True),
    "a hang": ("Hung", pod("consumer"), "ConsumerHung", True),
    "an OOM kill looks like a lost node": ("Lost", pod("consumer", exit=OOM), "OOMKilled", True),
    "as does Ray's own exit": ("Lost", pod("consumer", exit=Exit(1)), "ConsumerCrashed", True),
    "a deleted pod may look like a crash": ("Crashed", pod("consumer", uid="new"), "ConsumerLost", False),
    "and a silent node like a hang": ("Hung", pod("consumer", node_lost=True), "ConsumerLost", False),
    "a reboot": ("Lost", pod("consumer", exit=Exit(255, "Unknown")), "ConsumerLost", False),
    "another pod's greed": ("Lost", pod("consumer", disruption=LOW.format("memory")), "ConsumerLost", False),
    **{words: ("Drained", pod("consumer", disruption=words), told[0], True) for words, told in EVICTIONS.items()},
}


@pytest.mark.parametrize("late", [False, True], ids=["Kubernetes first", "the driver first"])
@pytest.mark.parametrize(("cause", "consumer", "reason", "counts"), CAUSES.values(), ids=CAUSES)
def test_a_recovery_counts_if_it_is_the_jobs_fault(cause, consumer, reason, counts, late):
    story = resumed()
    story.sees(whole(progress=training(cause=cause)) if late else whole(consumer, progress=training()))
    story.sees(whole(consumer, progress=training(cause=cause)))
    for _ in range(2):  # an evicted pod is gone by now
        after = pod("consumer", uid="new") if consumer.disruption else replace(consumer, node_lost=False)
        assert story.sees(whole(after, progress=training(cause=cause, finished=True))) == ("Running Running",)
    assert (story.status.attempt.recovery.reason, story.status.failures) == (reason, counts)
    assert len(story.told(reason)) == 1


@pytest.mark.parametrize("finished", [False, True], ids=["during recoveries", "between them"])
def test_too_many_crashes_fail_the_job(finished):
    story = resumed(backoffLimit=2)
    reports = [training(number=n, cause="Crashed", message="Boom", finished=finished) for n in range(1, 5 - finished)]
    assert [story.sees(whole(progress=each))[0] for each in reports].index("Stopping BackoffLimitExceeded") == len(
        reports
    ) - 1
    assert story.sees(checking(exited(75))) == ("Failed BackoffLimitExceeded",)
    assert story.status.failures == 3 and "ConsumerCrashed. Boom." in story.status.condition("Failed").message


def test_a_checkpoint_excuses_one_crash():
    story = resumed()
    for number, saved, failures in ((1, 8, 0), (2, 8, 1), (3, 9, 1)):
        story.sees(whole(progress=training(saved=saved, number=number, cause="Crashed", finished=True)))
        assert story.status.failures == failures


def test_an_old_exit_is_not_blamed_for_a_later_loss():
    story = resumed()
    scarred = pod("consumer", exit=OOM)
    story.sees(whole(scarred, progress=training(finished=True)))
    story.sees(whole(scarred, progress=training(number=2, finished=True)), after=900)
    assert (story.status.recoveries, story.status.failures, story.status.attempt.recovery.reason) == (
        2,
        1,
        "ConsumerLost",
    )


@pytest.mark.parametrize("words", EVICTIONS)
@pytest.mark.parametrize("recovers", [False, True], ids=["0.1.0", "before training"])
def test_an_eviction_that_the_job_caused_fails_it_in_the_end(words, recovers):
    story = Story(job(STARTING, backoffLimit=0))
    progress = Progress(stage="Starting", recoversInPlace=recovers)
    reason, remedy = EVICTIONS[words]
    assert story.sees(whole(pod("consumer", disruption=words), progress=progress)) == (f"Stopping {reason}", STOP)
    assert story.sees(checking(exited(75))) == ("Failed BackoffLimitExceeded",)
    assert remedy in story.status.condition("Failed").message


def test_a_producers_own_eviction_is_named_and_counts_if_no_engine_ever_came_up():
    evicted = pod("producer", name="old", phase="Failed", ready=False, gone=True, disruption=OVER.format("memory"))
    assert Story(job(STARTING)).sees(whole(evicted)) == ("Stopping Evicted", STOP)
    story = resumed()
    assert story.sees(whole(evicted, progress=training())) == ("Running Evicted",)
    assert "spec.producers.resources" in story.told("Evicted")[0]


@pytest.mark.parametrize(
    ("containers_ready", "spec", "silent"),
    [("True", {}, True), ("False", {}, False), ("True", {"readinessGates": [{"conditionType": "mesh"}]}, False)],
)
def test_a_silent_node_shows_before_its_pods_are_evicted(containers_ready, spec, silent):
    conditions = [{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": containers_ready}]
    body = {"metadata": {"name": "a", "uid": "a", "labels": {}}, "spec": spec, "status": {"conditions": conditions}}
    assert read_pod(body).node_lost == silent


def test_pods_that_would_hold_up_their_replacement_are_removed():
    story = resumed()
    silent = pod("consumer", ready=False, node_lost=True)
    assert story.sees(whole(silent, progress=training())) == ("Running Running",), "Ray still hears it"
    assert story.sees(whole(silent, progress=training(cause="Lost")))[1:] == ("Delete consumer",)
    removed = replace(silent, deletion_time=NOW, disruption="Tainted.", phase="Failed", gone=True)
    assert story.sees(whole(removed, progress=training(cause="Lost")))[1:] == ()
    joining = pending("consumer", deletion_time=ago(-300))
    assert story.sees(whole(joining, progress=training(cause="Lost")))[1:] == ("Delete consumer",)


@pytest.mark.parametrize("role", ["head", "reward-1"])
def test_other_roles_still_end_the_attempt(role):
    story = resumed(roles=["reward-1"])
    assert story.sees(whole(pod(role, disruption="Drained."), progress=training()))[0].startswith("Stopping")


def test_a_new_driver_takes_over_the_pods_of_a_lost_one():
    story = resumed()
    saving = whole(pod("driver", deletion_time=ago(-300)), clusters=[ADMITTED], progress=training())
    assert story.sees(saving) == ("Stopping DriverLost",)
    gone = whole(without=["driver"], drivers=[driver(result="Failed")], clusters=[ADMITTED])
    assert decide(story.job, gone, NOW).actions == [CreateDriver(2, 1, ADMITTED)]
    assert story.sees(gone) == ("Starting Starting", "CreateDriver 2")
    assert story.status.step == 6 and story.told("RolledBack") == ["3 steps were lost. Training goes on from step 6."]
    both = [driver(result="Failed"), driver(2)]
    second = whole(pod("driver", attempt=2), drivers=both, clusters=[ADMITTED], progress=training(step=7))
    assert story.sees(second) == ("Running Running",) and story.status.producers == 1
    assert story.sees(replace(second, clusters=[])) == ("Stopping ClusterLost", STOP)


def test_a_loss_that_is_mended_in_one_pass_still_has_its_event():
    story = Story(job(TRAINING, status={"step": 4}))
    assert story.sees(whole(exited(75))) == ("Starting Starting", "CreateDriver 2")
    assert [event.reason for event in story.events] == ["DriverLost", "RolledBack", "Starting"]
    assert story.status.step is None and "no checkpoint yet" in story.told("RolledBack")[0]


@pytest.mark.parametrize(
    "seen",
    [
        whole(exited(75), pod("head", uid="new")),
        whole(exited(1)),
        whole(exited(75), pod("consumer", exit=Exit(1))),
        whole(pod("driver", deletion_time=NOW, node_lost=True), drivers=[]),
    ],
    ids=["a lost head", "a crash", "a pod with a past", "a driver that may be alive"],
)
def test_after_anything_else_the_pods_are_replaced_within_the_admission(seen):
    story = Story(job(TRAINING))
    assert story.sees(replace(seen, clusters=[ADMITTED]))[1:] == (HAND_OVER,)
    handed = replace(seen, clusters=[replace(ADMITTED, attempt=2)])
    assert story.sees(handed)[1:] == ("Delete head",)
    headless = [each for each in seen.pods if each.role != "head"] + [pod("head", attempt=2)]
    assert story.sees(replace(handed, pods=headless))[1:] == ("Delete producer", "Delete consumer")
    fresh = replace(handed, pods=[pod(role, attempt=2) for role in ("head", "producer", "consumer")])
    fresh = replace(fresh, drivers=[driver(result="Failed")])
    story.sees(fresh)
    assert story.sees(fresh, after=10) == ("Starting Starting", "CreateDriver 2")
    late = replace(fresh, drivers=[driver(2)], pods=[*fresh.pods, pod("producer", name="stray")])
    assert story.sees(late)[1:] == ("Delete stray",)


@pytest.mark.parametrize(("queue", "actions", "seconds"), [("team", (), 60), (None, (DROP,), 300)])
def test_a_long_back_off_is_cut_short_in_a_queue_and_spent_without_nodes_elsewhere(queue, actions, seconds):
    story = Story(job(ended("Retry", "DriverCrashed", fruitless=9), backoffLimit=99))
    held = checking(exited(1), clusters=[cluster(attempt=2, queue=queue)])
    assert story.sees(held, after=0)[1:] == actions
    assert story.sees(held if queue else checking(exited(1)), after=0) == ("Restarting DriverCrashed",)
    assert story.wake_time == ago(-seconds)


@pytest.mark.parametrize(
    ("before", "held"),
    [
        (job(ended("Retry", "DriverCrashed"), backoffLimit=0), ADMITTED),
        (job(ended("Resume", "DriverLost"), suspend=True), ADMITTED),
        (job(ended("Resume", "DriverLost"), digest="edited"), ADMITTED),
        (job(ended("Resume", "DriverLost"), fault=Fault("GuardRail", "No.")), ADMITTED),
        (job(ended("Resume", "Stalled")), ADMITTED),
        (job(ended("Resume", "Preempted")), QUEUED),
    ],
    ids=["the last failure", "a suspension", "an edit", "a new guard rail", "no room", "a preemption"],
)
def test_the_cluster_goes_if_no_attempt_is_to_use_it(before, held):
    assert Story(before).sees(whole(exited(75), drivers=[driver(result="Failed")], clusters=[held]))[1:] == (DROP,)


def test_a_driver_that_is_lost_at_every_start_does_not_hold_the_admission_for_ever():
    story = Story(job(TRAINING))
    for number in range(1, 12):
        turned_away = pod("driver", attempt=number, phase="Failed", ready=False, disruption="OutOfcpu")
        seen = whole(turned_away, drivers=[driver(number, result="Failed")], clusters=[ADMITTED])
        actions = story.sees(seen)[1:]
        assert (DROP in actions) == (number == 11)
        if story.status.attempt.ending:
            story.sees(seen, after=60)
    assert story.sees(replace(seen, clusters=[], pods=[turned_away])) == ("Restarting DriverLost",)
    assert story.wake_time == ago(-story.seconds - 300) and story.status.failures == 0


def test_an_admitted_cluster_outlasts_its_drivers_job_so_that_kueue_leaves_the_log():
    story = Story(job(TRAINING))
    done = whole(exited(0), clusters=[ADMITTED])
    assert story.sees(done) == ("Stopping Completing",)
    assert story.sees(replace(done, drivers=[driver(result="Complete")])) == ("Stopping Completing", DROP)


def test_an_attempt_that_0_1_0_began_goes_on_and_hands_its_cluster_over():
    stored = {"number": 3, "specDigest": "spec", "checked": True, "admitted": True, "training": True, "pods": DIGESTS}
    story = Story(job(Attempt.model_validate(stored)))
    pods = [pod(role, attempt=3) for role in ("driver", "head", "producer", "consumer")]
    seen = Observed(drivers=[driver(3)], clusters=[replace(ADMITTED, attempt=3)], pods=pods)
    assert story.sees(seen) == ("Running Running",)
    assert story.sees(replace(seen, progress=Progress(stage="Training", producers=1))) == ("Running Running",)
    assert story.sees(replace(seen, pods=pods[:-1])) == ("Stopping ConsumerLost", STOP)
    assert story.sees(replace(seen, pods=pods[1:], drivers=[]))[1:] == ("HandOver 4",)


def test_a_driver_runs_the_image_of_the_cluster_that_it_takes_over():
    def blueprint(image):
        spec = make_spec(storage={"persistentVolumeClaim": "runs"}, scheduling={"queue": "team"})
        return Blueprint({"name": "job", "uid": "1"}, spec, Settings(defaults={"image": image}))

    body = ray_cluster(blueprint("old"), 1, 1)
    body["metadata"] |= {"uid": "2", "creationTimestamp": NOW.isoformat()}
    as_0_1_0 = body | {"metadata": body["metadata"] | {"annotations": {}}}
    for held in map(read_cluster, (body, as_0_1_0)):
        made = before_preflight(blueprint("new"), 2, 1, "token", held)[-1]
        (container,) = made["spec"]["template"]["spec"]["containers"]
        assert container["image"] == "old" and "--address=job-1-head-svc.default.svc:6379" in container["args"]
        owners = {each["kind"]: each["controller"] for each in made["metadata"]["ownerReferences"]}
        assert owners == {"RLJob": False, "RayCluster": True}
    templates = {group["groupName"]: group["template"]["spec"] for group in body["spec"]["workerGroupSpecs"]}
    assert [templates[role]["terminationGracePeriodSeconds"] for role in ("producer", "consumer")] == [20, 300]


def test_a_queued_job_keeps_its_place_and_its_next_driver_waits_for_the_admission():
    story = Story(job(CHECKED))
    waiting = checking(exited(75), clusters=[QUEUED], admission=Note("Pending", ""))
    assert story.sees(waiting) == story.sees(waiting) == ("Queued Queued",)
    assert story.sees(replace(waiting, clusters=[ADMITTED], admission=None)) == ("Starting Starting", "CreateDriver 2")


def test_nodes_are_not_held_for_ever_for_a_driver_that_cannot_start():
    story = Story(job(TRAINING))
    story.sees(whole(exited(75), clusters=[ADMITTED]))
    homeless = pending("driver", attempt=2, node=None, unscheduled=NO_ROOM)
    seen = whole(homeless, drivers=[driver(result="Failed"), driver(2)], clusters=[ADMITTED])
    assert story.sees(seen, after=3599) == ("Starting Unschedulable",)
    assert story.sees(seen) == ("Stopping Stalled", "Delete driver-2", DROP)


PARTLY = whole(pending("consumer", node=None, unscheduled=NO_ROOM))


@pytest.mark.parametrize(("attempt", "seconds"), [(STARTING, 300), (TRAINING, 600)])
def test_a_partly_scheduled_job_lets_go_and_tries_again(attempt, seconds):
    story = Story(job(attempt, backoffLimit=0))
    story.sees(PARTLY, after=0)
    assert story.wake_time == ago(-seconds)
    assert story.sees(PARTLY, after=seconds) == ("Stopping PartlyScheduled", STOP)
    assert story.sees(whole(exited(75)))[1:] == (DROP,)
    assert (
        story.sees(checking(exited(75)))
        == story.sees(checking(exited(75)), after=59)
        == ("Restarting PartlyScheduled",)
    )
    assert story.sees(checking(exited(75)), after=61) == ("Starting Starting", "CreateCluster 2")
    assert story.status.failures == 0 and "Insufficient" in story.told("PartlyScheduled")[0]


@pytest.mark.parametrize(
    "seen",
    [
        replace(PARTLY, clusters=[ADMITTED]),
        whole(*(pending(role, node=None, unscheduled=NO_ROOM) for role in ("consumer", "producer"))),
        whole(pending("producer", name="spare", node=None, unscheduled=NO_ROOM)),
        whole(PARTLY.pods[-1], pod("producer", scheduled_time=ago(-900))),
    ],
    ids=["in a queue", "it holds nothing", "it can train", "nodes are still coming"],
)
def test_other_waits_go_on(seen):
    story = Story(job(STARTING))
    assert story.sees(seen) == story.sees(seen, after=1000) == ("Starting Unschedulable",)


def test_jobs_that_block_each_other_come_back_apart():
    def waits(label):
        befores = (job(ended("Resume", "PartlyScheduled", fruitless=row)) for row in range(6))
        return [(decide(replace(each, label=label), Observed(), NOW).wake_time - NOW).seconds for each in befores]

    assert [seconds // 60 for seconds in waits("one")] == [1, 2, 4, 8, 8, 8] and waits("one") != waits("other")


@pytest.mark.parametrize(
    ("before", "expires"),
    [
        (job(ended("Pause", "Suspending"), suspend=True), True),
        (job(ended("Fail", "PreflightFailed")), False),
    ],
    ids=["suspended", "failed"],
)
def test_a_failed_driver_job_goes_before_it_fires_an_alert_unless_the_job_failed(before, expires):
    story = Story(before)
    seen = Observed(drivers=[driver(result="Failed", end_time=NOW)])
    assert story.sees(seen)[1:] == () and story.wake_time == (ago(-600) if expires else None)
    assert story.sees(seen, after=599)[1:] == (("Delete driver-1",) if expires else ())
