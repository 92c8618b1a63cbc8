"""Every transition of a job's life, as a table: what was, what is seen, and what follows."""

from dataclasses import replace

import pytest

from rljob_api.driver import Diagnosis, Finding, Progress
from rljob_api.lifecycle import Lifecycle
from rljob_api.recommendation import Recommendation
from rljob_api.status import ProfileStatus
from rljob_operator.children.blueprint import Fault
from rljob_operator.kube.objects import Exit, Note, Observed
from rljob_operator.policy.actions import CreateCluster, CreateDriver, DeleteJob
from rljob_operator.policy.decide import decide
from support.observations import (
    CHECKED,
    CHECKING,
    CRASHED,
    DROP,
    GOING,
    HAND_OVER,
    IDLE,
    LATE,
    NO_ROOM,
    NOW,
    OOM,
    QUEUED,
    QUOTA,
    STARTING,
    STOP,
    STOPPED,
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
    scaled,
    summary,
    whole,
)

# name: (job, observed, "Phase Reason", *actions)
TRANSITIONS = {
    "a new job makes its driver alone": (job(), Observed(), "Checking Checking", "CreateDriver 1"),
    "a driver that was never made is made": (job(CHECKING), Observed(), "Checking Checking", "CreateDriver 1"),
    "no cluster during the preflight": (job(CHECKING), checking(pod("driver", ready=False)), "Checking Checking"),
    "nor before the driver has told what the pods need": (
        job(CHECKING),
        checking(pod("driver"), progress=Progress()),
        "Starting Starting",
    ),
    "a ready driver gets its cluster": (
        job(CHECKING),
        checking(pod("driver"), progress=Progress(stage="Starting")),
        "Starting Starting",
        "CreateCluster 1",
    ),
    "as does one that we cannot hear": (
        job(CHECKING),
        checking(pod("driver"), unreachable=True),
        "Starting DriverUnreachable",
        "CreateCluster 1",
    ),
    "readiness is latched": (
        job(CHECKED),
        checking(pod("driver", ready=False)),
        "Starting Starting",
        "CreateCluster 1",
    ),
    "pods alone are not training": (job(STARTING), whole(), "Starting Starting"),
    "nor are trainers without a first engine": (
        job(STARTING),
        whole(progress=Progress(stage="Training")),
        "Starting Starting",
    ),
    "training begins": (job(STARTING), whole(progress=Progress(stage="Training", producers=1)), "Running Running"),
    "a producer's pod is not its engine": (
        job(TRAINING),
        whole(progress=Progress(stage="Training")),
        "Running NoProducers",
    ),
    "a producer that is ending is left to its kubelet": (
        job(TRAINING),
        whole(pod("producer", deletion_time=ago(1))),
        "Running NoProducers",
    ),
    "one on a lost node is removed, so that KubeRay replaces it": (
        job(TRAINING),
        whole(pod("producer", deletion_time=ago(1), node_lost=True)),
        "Running NoProducers",
        "Delete producer",
    ),
    "a failed preflight is final": (job(CHECKING), checking(exited(2, "No column.")), "Failed PreflightFailed"),
    "a later exit 2 releases": (job(TRAINING), whole(exited(2)), "Stopping UserError", DROP),
    "and is never retried": (job(ended("Fail", "UserError")), checking(exited(2)), "Failed UserError"),
    "exit 0 releases the cluster first": (job(TRAINING), whole(exited(0)), "Stopping Completing", DROP),
    "then waits for its pods": (
        job(ended("Complete", "Completing")),
        checking(exited(0), pod("consumer", deletion_time=NOW)),
        "Stopping Completing",
    ),
    "then is complete": (job(ended("Complete", "Completing")), checking(exited(0)), "Complete Complete"),
    "a driver's pod is left to end by itself": (
        job(CHECKING),
        checking(pending("driver", exit=Exit(0, time=ago(1)))),
        "Stopping Completing",
    ),
    "unless a sidecar holds it": (
        job(CHECKING),
        checking(pod("driver", exit=Exit(0, time=ago(10)))),
        "Stopping Completing",
        STOP,
    ),
    "a finished folder needs no cluster": (job(CHECKING), checking(exited(0)), "Complete Complete"),
    "the Job's word will do": (job(TRAINING), Observed(drivers=[driver(result="Complete")]), "Complete Complete"),
    "finishing beats suspending": (
        job(ended("Pause", "Suspending"), suspend=True),
        checking(exited(0)),
        "Complete Complete",
    ),
    # Losses and crashes
    "a lost producer ends nothing": (job(TRAINING), whole(without=["producer"]), "Running NoProducers"),
    "a deleted consumer": (
        job(TRAINING),
        whole(pod("consumer", deletion_time=NOW)),
        "Stopping ConsumerLost",
        STOP,
    ),
    "an evicted consumer": (
        job(TRAINING),
        whole(pod("consumer", disruption="Drained.")),
        "Stopping ConsumerLost",
        STOP,
    ),
    "a head replaced unseen": (job(TRAINING), whole(pod("head", uid="new")), "Stopping HeadLost", STOP),
    "a head restarted in place": (job(TRAINING), whole(pod("head", exit=Exit(1))), "Stopping HeadCrashed", STOP),
    "a consumer out of memory": (
        job(TRAINING),
        whole(exited(1), pod("consumer", exit=OOM)),
        "Stopping OOMKilled",
        HAND_OVER,
    ),
    "a driver out of memory": (job(CHECKING), checking(exited(137, reason="OOMKilled")), "Restarting OOMKilled"),
    "a crash that an OOM kill explains later": (
        job(ended("Retry", "DriverCrashed")),
        checking(exited(1), pod("consumer", deletion_time=NOW, exit=OOM)),
        "Stopping OOMKilled",
    ),
    "a deleted cluster": (job(TRAINING), whole(clusters=[]), "Stopping ClusterLost", STOP),
    "a deleted driver may save": (job(TRAINING), whole(pod("driver", deletion_time=NOW)), "Stopping DriverLost"),
    "a vanished driver": (
        job(TRAINING),
        whole(without=["driver"], drivers=[driver(result="Failed")]),
        "Starting Starting",
        "CreateDriver 2",
    ),
    "an interrupted driver": (job(TRAINING), whole(exited(75)), "Starting Starting", "CreateDriver 2"),
    "a crashed driver": (job(TRAINING), whole(exited(1)), "Stopping DriverCrashed", HAND_OVER),
    "a crash that an eviction caused": (
        job(TRAINING),
        whole(exited(1), pod("head", disruption="Preempted.")),
        "Stopping HeadLost",
        HAND_OVER,
    ),
    "a crash that a dead node explains later": (
        job(ended("Retry", "DriverCrashed"), backoffLimit=0),
        checking(exited(1), pod("consumer", deletion_time=ago(41))),
        "Starting Starting",
        "CreateCluster 2",
        "Delete consumer",
    ),
    "no attempt beside the last one's pods": (job(ended("Retry", "DriverCrashed")), GOING, "Stopping DriverCrashed"),
    "a crash backs off": (job(ended("Retry", "DriverCrashed")), CRASHED, "Restarting DriverCrashed"),
    "and is then retried": (job(ended("Retry", "X", released=10)), CRASHED, "Starting Starting", "CreateCluster 2"),
    "a preemption resumes at once, for free": (
        job(ended("Resume", "HeadLost"), backoffLimit=0),
        STOPPED,
        "Starting Starting",
        "CreateCluster 2",
    ),
    "a pod past its own disk limit": (
        job(TRAINING),
        whole(
            pod("consumer", disruption="Pod ephemeral local storage usage exceeds the total limit of containers 1Gi.")
        ),
        "Stopping DiskLimitExceeded",
        STOP,
    ),
    "a volume that cannot attach": (
        job(STARTING),
        whole(
            pod("driver", claims=("runs",)),
            pending("consumer", node="b", claims=("runs",), warning=Note("FailedAttachVolume", "Multi-Attach error")),
            claims={"runs": ["ReadWriteOnce"]},
        ),
        "Stopping ClaimNotShared",
        STOP,
    ),
    "a driver on a dead node is not waited for": (
        job(TRAINING),
        whole(pod("driver", deletion_time=ago(-300), node_lost=True)),
        "Stopping DriverLost",
        "Delete driver-1",
    ),
    "a row of losses backs off": (
        job(CHECKING.model_copy(update={"fruitless": 1})),
        checking(pod("driver", phase="Failed", ready=False, disruption="OutOfcpu")),
        "Restarting DriverLost",
    ),
    "too many crashes": (job(ended("Retry", "X"), status={"failures": 3}), CRASHED, "Failed BackoffLimitExceeded"),
    "a crash after a checkpoint is free": (
        job(ended("Retry", "DriverCrashed"), backoffLimit=0),
        checking(exited(1, stage="Training", lastCheckpoint=4)),
        "Restarting DriverCrashed",
    ),
    "an inherited checkpoint is no excuse": (
        job(ended("Retry", "DriverCrashed"), backoffLimit=0),
        checking(exited(1, stage="Starting", lastCheckpoint=4)),
        "Failed BackoffLimitExceeded",
    ),
    "only the last drivers are kept": (
        job(ended("Retry", "DriverCrashed", number=4)),
        Observed(drivers=[driver(number, result="Failed") for number in (1, 2, 3, 4)]),
        "Restarting DriverCrashed",
        "Delete driver-1",
    ),
    "an earlier job of the same name goes first": (
        job(),
        Observed(drivers=[driver(0, result="Complete")]),
        "Pending CleaningUp",
        "Delete driver-0",
    ),
    # No progress
    "a stalled attempt is stopped": (job(TRAINING), whole(progress=IDLE), "Stopping Stalled", STOP),
    "a slow one is not": (job(TRAINING, progressDeadlineSeconds=3601), whole(progress=IDLE), "Running Running"),
    "nor one that was queued until now": (
        job(CHECKED.model_copy(update={"working_since": None})),
        whole(progress=IDLE),
        "Running Running",
    ),
    "nor one that we cannot hear": (job(TRAINING), whole(progress=IDLE, unreachable=True), "Running DriverUnreachable"),
    # Suspend, deadline, TTL
    "born suspended": (job(suspend=True), Observed(), "Suspended Suspended"),
    "suspend keeps the cluster for the checkpoint": (job(TRAINING, suspend=True), whole(), "Stopping Suspending", STOP),
    "and signals once": (
        job(ended("Pause", "Suspending"), suspend=True),
        whole(pod("driver", told_to_stop=True)),
        "Stopping Suspending",
    ),
    "but not past the grace period": (
        job(ended("Pause", "Suspending", since=300), suspend=True),
        whole(pod("driver", told_to_stop=True)),
        "Stopping Suspending",
        DROP,
    ),
    "then releases it": (
        job(ended("Pause", "Suspending"), suspend=True),
        whole(exited(75)),
        "Stopping Suspending",
        DROP,
    ),
    "then is suspended": (job(ended("Pause", "Suspending"), suspend=True), STOPPED, "Suspended Suspended"),
    "a driver that never ran is deleted": (
        job(CHECKING, suspend=True),
        checking(pending("driver")),
        "Stopping Suspending",
        "Delete driver-1",
    ),
    "suspend during a back-off": (job(ended("Retry", "X", released=1), suspend=True), CRASHED, "Suspended Suspended"),
    "resume": (job(ended("Pause", "Suspending", released=9)), STOPPED, "Starting Starting", "CreateCluster 2"),
    "a changed spec is checked first": (
        job(ended("Pause", "Suspending", released=9), digest="edited"),
        STOPPED,
        "Checking Checking",
        "CreateDriver 2",
    ),
    "a suspension that we missed": (job(TRAINING, digest="edited"), whole(), "Stopping SpecChanged", STOP),
    "the deadline allows a checkpoint": (job(TRAINING, **LATE), whole(), "Stopping DeadlineExceeded", STOP),
    "and then fails the job": (job(ended("Fail", "DeadlineExceeded"), **LATE), STOPPED, "Failed DeadlineExceeded"),
    "the deadline ends a wait": (job(**LATE), Observed(kuberay=False), "Failed DeadlineExceeded"),
    "a TTL of 0": (job(CHECKING, ttlSecondsAfterFinished=0), checking(exited(0)), "Complete Complete", "DeleteJob"),
    # Scale and queue
    "scale": (job(TRAINING, producers=3), whole(), "Running Running", "Resize 3"),
    "scale down, a pod that is not ready first": (
        job(TRAINING, producers=2),
        scaled(a={"ready": False}),
        "Running Running",
        "Resize 2 without a",
    ),
    "and then the newest": (
        job(TRAINING, producers=2),
        scaled(b={"creation_time": NOW}),
        "Running Running",
        "Resize 2 without b",
    ),
    "colocated producers have no group": (
        job(TRAINING, producers=None),
        whole(without=["producer"], clusters=[cluster(producers=None)]),
        "Running Running",
    ),
    "autoscale waits for an opinion": (job(TRAINING, bounds=(1, 8)), scaled(), "Running Running"),
    "grows": (job(TRAINING, bounds=(1, 8)), scaled(5), "Running Running", "Resize 5"),
    "within its bounds": (job(TRAINING, bounds=(1, 4)), scaled(500), "Running Running", "Resize 4"),
    "shrinks by the drained pods": (
        job(TRAINING, bounds=(1, 8)),
        scaled(1, ["a", "c"]),
        "Running Running",
        "Resize 1 without a without c",
    ),
    "once": (job(TRAINING, bounds=(1, 8)), scaled(1, ["a", "c"], ("a", "c"), size=1), "Running Running"),
    "a pod stays listed while it ends": (
        job(TRAINING, bounds=(1, 8)),
        scaled(1, ["b"], ("a", "gone"), size=2),
        "Running Running",
        "Resize 1 without a without b",
    ),
    "a driver names only its own producers": (
        job(TRAINING, bounds=(1, 8)),
        scaled(3, ["consumer", "x"]),
        "Running Running",
    ),
    "a drained pod is replaced if the bounds need it": (
        job(TRAINING, bounds=(3, 8)),
        scaled(2, ["b"]),
        "Running Running",
        "Resize 3 without b",
    ),
    "lower bounds hold at once": (job(TRAINING, bounds=(1, 2)), scaled(3), "Running Running", "Resize 2 without c"),
    "and reach the driver": (
        job(TRAINING, bounds=(1, 2)),
        whole(pod("driver", bounds="null")),
        "Running Running",
        'Tell {"minReplicas":1,"maxReplicas":2}',
    ),
    "without autoscale a wish is nothing": (job(TRAINING, producers=3), scaled(5), "Running Running"),
    "no producers": (job(TRAINING, producers=0), whole(clusters=[cluster(producers=0)]), "Running NoProducers"),
    "queued": (
        job(CHECKED),
        checking(pod("driver"), clusters=[QUEUED], admission=Note("Pending", "")),
        "Queued Queued",
    ),
    "a default queue holds the driver": (
        job(CHECKING),
        Observed(drivers=[driver(suspended=True, queue="default")]),
        "Queued Queued",
    ),
    "a driver that is held for lack of a queue gets the job's": (
        replace(job(CHECKING), queue="team"),
        Observed(drivers=[driver(suspended=True)]),
        "Queued Queued",
        "QueueDriver",
    ),
    "preempted by the queue": (job(TRAINING), whole(clusters=[QUEUED]), "Stopping Preempted", STOP),
    "scale while queued": (
        job(CHECKED, producers=2),
        checking(pod("driver"), clusters=[QUEUED], admission=Note("Pending", "")),
        "Queued Queued",
        "Resize 2",
    ),
    "no scale once admitted": (
        job(TRAINING, producers=2),
        whole(clusters=[cluster(queue="q")]),
        "Running ResizeDeferred",
    ),
    "unless elastic": (
        job(TRAINING, producers=2),
        whole(clusters=[cluster(queue="q", elastic=True)]),
        "Running Running",
        "Resize 2",
    ),
}


def waiting(reason, message="", **fields):
    return checking(pending("driver", waiting=Note(reason, message), **fields))


# name: (job, observed, "Phase Reason", words of the message)
PROBLEMS = {
    "no KubeRay": (job(), Observed(kuberay=False), "Pending KubeRayMissing", "Install KubeRay"),
    "a fault that no edit can mend": (
        job(fault=Fault("InvalidSpec", "No run folder.", editable=False)),
        Observed(),
        "Pending InvalidSpec",
        "No run folder. Delete the job",
    ),
    "a fault": (job(fault=Fault("UnknownPool", "No such pool.")), Observed(), "Pending UnknownPool", "No such pool."),
    "no claim": (job(), Observed(claims={"runs": None}), "Pending MissingClaim", "'runs' does not exist"),
    "a claim for one node": (
        job(claims={"runs": True}),
        Observed(claims={"runs": ["ReadWriteOnce"]}),
        "Pending ClaimNotShared",
        "ReadWriteMany",
    ),
    "a claim for one pod": (job(), Observed(claims={"runs": ["ReadWriteOncePod"]}), "Pending ClaimNotShared", "uri"),
    "pods that land apart": (
        job(STARTING),
        whole(
            pod("driver", claims=("runs",)),
            pending("consumer", node="b", claims=("runs",)),
            claims={"runs": ["ReadWriteOnce"]},
        ),
        "Starting ClaimNotShared",
        "one node",
    ),
    "a bad image": (job(CHECKING), waiting("ErrImagePull", "not found"), "Checking BadImage", "spec.image"),
    "no Secret": (
        job(CHECKING),
        waiting("CreateContainerConfigError", 'secret "hub" not found'),
        "Checking MissingSecret",
        '"hub"',
    ),
    "no ConfigMap": (
        job(CHECKING),
        waiting("ContainerCreating", warning=Note("FailedMount", 'volume "code" : configmap "mine" not found')),
        "Checking MissingConfigMap",
        '"mine"',
    ),
    "a mount that fails": (
        job(CHECKING),
        waiting("ContainerCreating", warning=Note("FailedMount", "nfs: access denied")),
        "Checking CannotStart",
        "access denied",
    ),
    "no room": (
        job(STARTING),
        whole(pending("consumer", unscheduled=NO_ROOM)),
        "Starting Unschedulable",
        "Insufficient",
    ),
    "a worker that cannot find the head": (
        job(STARTING),
        whole(pod("head", ready_time=ago(90)), pending("consumer", joining_time=ago(100))),
        "Starting HeadUnreachable",
        "DNS",
    ),
    "no room in the queue": (
        job(TRAINING),
        whole(pending("producer", name="new", unscheduled=Note("SchedulingGated", ""))),
        "Running SchedulingGated",
        "quota",
    ),
    "a quota on the driver": (
        job(CHECKING),
        Observed(drivers=[driver(warning=Note("FailedCreate", QUOTA))]),
        "Checking QuotaExceeded",
        "ResourceQuota",
    ),
    "a quota on the workers": (
        job(STARTING),
        whole(clusters=[cluster(failure=QUOTA)]),
        "Starting QuotaExceeded",
        "team",
    ),
    "more roles than Kueue takes": (
        job(CHECKING),
        checking(refusal=Note("403", "spec.workerGroupSpecs: Too many: 9: must have at most 7 items")),
        "Checking TooManyRoles",
        "Kueue takes 7",
    ),
    "no room for a reward model": (
        job(STARTING, roles=["reward-2"]),
        whole(pending("reward-2", unscheduled=NO_ROOM)),
        "Starting Unschedulable",
        "spec.rewards[2].role",
    ),
    "a refusal of ours": (job(CHECKING), checking(refusal=Note("400", "unknown field")), "Checking Refused", "unknown"),
    "KubeRay objects in an Event": (
        job(STARTING),
        checking(pod("driver"), clusters=[cluster(reconciled=False, warning=Note("InvalidRayClusterSpec", "bad"))]),
        "Starting Refused",
        "bad",
    ),
    "KubeRay is down": (
        job(STARTING),
        checking(pod("driver"), clusters=[cluster(reconciled=False)]),
        "Starting KubeRayNotResponding",
        "is running",
    ),
    "Kueue is down": (job(CHECKED), checking(pod("driver"), clusters=[QUEUED]), "Queued KueueNotResponding", "Install"),
    "no such queue": (
        job(CHECKED),
        checking(pod("driver"), clusters=[QUEUED], admission=Note("Inadmissible", "LocalQueue team doesn't exist")),
        "Queued Inadmissible",
        "doesn't exist",
    ),
    "no queue where every job must have one": (
        job(CHECKING),
        Observed(drivers=[driver(suspended=True)]),
        "Queued QueueRequired",
        "spec.scheduling.queue",
    ),
    "a producer out of memory": (job(TRAINING), whole(pod("producer", exit=OOM)), "Running OOMKilled", "limits.memory"),
    "a producer that keeps crashing": (
        job(TRAINING),
        whole(pod("producer", ready=False, exit=Exit(127, message="ray: not found", time=ago(900)))),
        "Running ProducerCrashed",
        "ray: not found",
    ),
}


@pytest.mark.parametrize("case", TRANSITIONS.values(), ids=TRANSITIONS)
def test_transition(case):
    before, seen, expected, *actions = case
    untouched = before.status.model_copy(deep=True)
    decision = decide(before, seen, NOW)
    assert (outlook(decision), [summary(action) for action in decision.actions]) == (expected, actions)
    assert before.status == untouched
    again = decide(replace(before, status=decision.status), seen, NOW)
    assert (again.status, again.events) == (decision.status, []), "a second pass must write nothing"
    assert all(f"`{event.reason}`" in TROUBLESHOOTING for event in decision.events if event.warning)


@pytest.mark.parametrize(("before", "seen", "expected", "words"), PROBLEMS.values(), ids=PROBLEMS)
def test_problem(before, seen, expected, words):
    decision = decide(before, seen, NOW)
    assert (outlook(decision), decision.actions) == (expected, [])
    (event,) = decision.events
    assert event.warning and words in event.message and f"`{event.reason}`" in TROUBLESHOOTING
    assert event.message == decision.status.condition("Progressing").message


@pytest.mark.parametrize(
    ("role", "title", "field"),
    [
        ("reference", "Reference", "reference"),
        ("critic", "Critic", "critic"),
        ("vision", "Vision", "visionEncoder"),
        ("reward-1", "Reward", "rewards[1]"),
    ],
)
def test_unless_the_driver_recovers_losing_any_role_ends_the_attempt(role, title, field):
    running = replace(before := job(TRAINING, roles=[role]), status=decide(before, whole(pod(role)), NOW).status)
    for seen, reason, words in (
        (whole(), f"{title}Lost", "removed"),
        (whole(pod(role, disruption="Drained.")), f"{title}Lost", "Drained"),
        (whole(pod(role, exit=Exit(1))), f"{title}Crashed", "kubectl logs"),
        (whole(pod(role, exit=OOM)), "OOMKilled", f"spec.{field}.role.resources"),
    ):
        decision = decide(running, seen, NOW)
        assert (outlook(decision), [*map(summary, decision.actions)]) == (f"Stopping {reason}", [STOP])
        assert words in decision.events[0].message and f"`{reason}`" in TROUBLESHOOTING


@pytest.mark.parametrize(("verdict", "producers"), [("Resume", 5), ("Pause", 2)])
def test_an_autoscaled_size_outlives_a_loss_but_not_a_suspension(verdict, producers):
    before = job(ended(verdict, "X", released=60, autoscaled_producers=5), bounds=(2, 8))
    decision = decide(before, STOPPED, NOW)
    assert decision.actions == [CreateCluster(2, producers)]
    begun = replace(before, status=decision.status)
    made = cluster(attempt=2, producers=producers)
    assert decide(begun, Observed(clusters=[made]), NOW).actions == [CreateDriver(2, producers, made)]


def test_a_warning_is_known_by_its_code_whatever_its_words():
    current, events = job(TRAINING, status={"phase": "Running"}), []
    for step, title in enumerate(["Collapse: of the reward", "A fall"], 1):
        warning = Finding(code="reward_collapse", title=title, figures="to 0.1", remedy="Fork it.")
        progress = Progress(stage="Training", step=step, diagnosis=Diagnosis(warnings=[warning]))
        decision = decide(current, whole(progress=progress), NOW)
        current = replace(current, status=decision.status)
        events += [event.message for event in decision.events if event.reason == "Unhealthy"]
    assert events == ["Collapse: of the reward: to 0.1. Fork it."]
    assert current.status.warnings == ["A fall: to 0.1. Fork it."]


def test_the_findings_of_a_driver_that_sends_only_texts_are_shown_and_written_only_with_news():
    current = job(TRAINING, status={"phase": "Running"})

    def told(step, bottleneck, *warnings):
        nonlocal current
        progress = Progress(stage="Training", step=step, producers=1, bottleneck=bottleneck, warnings=warnings)
        decision = decide(current, whole(progress=progress), NOW)
        written, current = decision.status != current.status, replace(current, status=decision.status)
        return written, [event.message for event in decision.events if event.reason == "Unhealthy"]

    assert told(1, "Generation: 40% idle.") == (True, [])
    assert told(1, "Generation: 41% idle.") == (False, [])
    assert told(1, "Generation: 41% idle.", "Collapse: 0.1.") == (True, ["Collapse: 0.1."])
    assert told(2, "Generation: 42% idle.", "Collapse: 0.2.") == (True, [])
    assert (current.status.bottleneck, current.status.warnings) == ("Generation: 42% idle.", ["Collapse: 0.2."])
    assert current.status.condition("Progressing").message == "Training. Generation: 42% idle."
    assert told(3, None) == (True, []) and current.status.warnings is None
    assert told(4, None, "Collapse: 0.3.") == (True, [])
    flood = [told(step, "x" * 9000, *(f"{step} {n}" * 900 for n in range(99)))[1] for step in range(5, 99)]
    assert sum(map(len, flood)) < 16 and len(current.status.model_dump_json()) < 10_000


def test_a_profile_ends_with_its_recommendation():
    share = {"replicas": 1, "gpus": 1, "layout": {}, "seconds": 1}
    best = Recommendation(
        producers=share,
        consumers=share,
        maxTokensPerMicrobatch=9,
        stepSeconds=2.5,
        overlapped=True,
        extrapolated=False,
        manifestPath="/storage/job.yaml",
    )
    profile = replace(job(), status=ProfileStatus(attempt=TRAINING.model_copy(deep=True)))
    status = decide(profile, checking(exited(0, stage="Done", recommendation=best)), NOW).status
    assert status.recommendation == best and "/storage/job.yaml" in status.condition("Complete").message
    assert "no recommendation" in decide(profile, checking(exited(0)), NOW).events[0].message


def test_one_producers_trouble_does_not_stop_the_job():
    one_of_two = decide(job(TRAINING), whole(pending("producer", name="new", unscheduled=NO_ROOM)), NOW)
    the_only = decide(job(TRAINING), whole(pending("producer", unscheduled=NO_ROOM)), NOW)
    assert [each.status.condition("Progressing").status for each in (one_of_two, the_only)] == ["True", "False"]


def test_stalling_for_lack_of_room_is_free():
    crowded = decide(job(STARTING), whole(pending("consumer", unscheduled=NO_ROOM), progress=IDLE), NOW)
    hung = decide(job(TRAINING), whole(pending("producer", name="spare", unscheduled=NO_ROOM), progress=IDLE), NOW)
    assert [each.status.attempt.ending.verdict for each in (crowded, hung)] == ["Resume", "Retry"]


@pytest.mark.parametrize("phase", ["Complete", "Failed"])
def test_a_finished_job_stays_finished_and_expires(phase):
    finished = job(
        ended("Fail", "X", released=9),
        status={"phase": phase, "completion_time": ago(9), "observed_generation": 1},
        suspend=True,
    )
    for seen, actions in ((Observed(), []), (Observed(clusters=[cluster()]), [DROP])):
        decision = decide(finished, seen, NOW)
        assert (decision.status, [summary(action) for action in decision.actions]) == (finished.status, actions)
    assert decide(replace(finished, generation=2), Observed(), NOW).status.observed_generation == 2
    expiring = replace(finished, lifecycle=Lifecycle(ttlSecondsAfterFinished=10))
    assert decide(expiring, Observed(), NOW).wake_time == ago(-1)
    assert decide(expiring, Observed(), ago(-1)).actions == [DeleteJob()]


@pytest.mark.parametrize(("code", "phase"), [(0, "Complete"), (2, "Failed")])
def test_a_finished_job_goes_on_when_its_spec_is_edited(code, phase):
    seen = checking(exited(code, stage="Done", step=8, lastCheckpoint=8, modelPath="/storage/model"))
    finished = decide(job(TRAINING, status={"failures": 3}), seen, NOW).status
    assert finished.phase == phase
    edited = replace(job(digest="more steps"), status=finished)
    decision = decide(replace(edited, generation=2), seen, NOW)
    status = decision.status
    assert (outlook(decision), decision.actions) == ("Checking Checking", [CreateDriver(2, 1)])
    assert (status.step, status.failures, status.restarts) == (8, 0, 0)
    assert not (status.completion_time or status.model_path or status.condition(phase))


@pytest.mark.parametrize(
    "other",
    [job(digest="edited under 0.1.0"), job(digest="", fault=Fault("InvalidSpec", "No longer allowed."))],
    ids=["an edit that did nothing", "a spec that an upgrade refuses"],
)
def test_a_ttl_reopens_no_job_whose_spec_already_differs_from_the_one_that_it_ran(other):
    seen = checking(exited(0, stage="Done", modelPath="/storage/model"))
    finished = decide(job(TRAINING), seen, NOW).status
    found = replace(other, status=decide(replace(other, status=finished), seen, NOW).status)
    decision = decide(replace(found, generation=2, lifecycle=Lifecycle(ttlSecondsAfterFinished=0)), seen, NOW)
    assert (outlook(decision), decision.actions) == ("Complete Complete", [DeleteJob()])
    assert decision.status.model_path == "/storage/model"
    edited = replace(job(digest="more steps"), generation=2, status=found.status)
    assert decide(edited, seen, NOW).actions == [CreateDriver(2, 1)]


@pytest.mark.parametrize("code", [0, 1, 2], ids=["complete", "the last crash", "a mistake"])
def test_an_edit_made_while_a_job_finishes_is_run(code):
    seen = checking(exited(code))
    stopping = job(ended("Retry", "DriverCrashed"), digest="more steps", suspend=True, backoffLimit=0)
    status = decide(stopping, seen, NOW).status
    assert (status.phase, status.failures) == ("Suspended", 0)
    assert decide(replace(job(digest="more steps"), status=status), seen, NOW).actions == [CreateDriver(2, 1)]


@pytest.mark.parametrize(("failures", "seconds"), [(0, 10), (1, 20), (2, 40), (50, 300)])
def test_retries_back_off(failures, seconds):
    decision = decide(
        job(ended("Retry", "X", fruitless=failures), status={"failures": failures}, backoffLimit=99), CRASHED, NOW
    )
    assert (decision.status.failures, decision.wake_time) == (failures + 1, ago(-seconds))


@pytest.mark.parametrize(("verdict", "restarts"), [("Retry", 1), ("Resume", 1), ("Pause", 0)])
def test_only_involuntary_endings_are_restarts(verdict, restarts):
    assert decide(job(ended(verdict, "X", released=60)), STOPPED, NOW).status.restarts == restarts


def test_time_in_the_queue_does_not_count():
    queued = checking(pod("driver"), clusters=[QUEUED], admission=Note("Pending", ""))
    before = job(CHECKED, status={"active_since": ago(30)}, activeDeadlineSeconds=100)
    waited = replace(before, status=decide(before, queued, NOW).status)
    admitted = decide(waited, whole(), ago(-9000))
    assert (admitted.status.phase, admitted.wake_time) == ("Starting", ago(-9070))


def test_progress_is_shown_and_outlives_its_attempt():
    progress = Progress(stage="Training", step=7, totalSteps=9, reward=0.123456, lastCheckpoint=6, remainingSeconds=3)
    status = decide(job(TRAINING), whole(progress=progress), NOW).status
    assert (status.step, status.total_steps, status.reward, status.producers) == (7, 9, 0.1235, 1)
    status.attempt = CHECKING.model_copy()
    later = decide(replace(job(), status=status), checking(pod("driver", ready=False), progress=Progress()), NOW).status
    assert (later.step, later.reward, later.last_checkpoint, later.remaining_seconds) == (7, 0.1235, 6, None)


def test_a_driver_that_left_only_its_log_is_quoted():
    dead = pod("driver", phase="Failed", exit=Exit(139, message="x" * 5000 + "\nSegmentation fault"))
    message = decide(job(CHECKING), checking(dead), NOW).events[0].message
    assert "Segmentation fault" in message and len(message) < 2000
