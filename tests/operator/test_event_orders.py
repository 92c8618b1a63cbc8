"""`decide` against a model of a cluster in which anything can happen, in any order, and actions can fail."""

import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import get_args

import pytest

from rljob_api.driver import Progress, Recovery
from rljob_api.lifecycle import Lifecycle
from rljob_api.roles import Autoscale
from rljob_api.status import Phase, Status
from rljob_operator.kube.kinds import JOB, POD, RAYCLUSTER
from rljob_operator.kube.objects import Cluster, DriverJob, Exit, Observed, Pod
from rljob_operator.policy.actions import CreateCluster, CreateDriver, Delete, HandOver, Resize, StopDriver
from rljob_operator.policy.decide import decide
from rljob_operator.policy.job import Job

SPEC_MEMORY = {"attempt": {"spec_digest", "needs"}}


class World:
    def __init__(self, seed):
        self.random, self.names = random.Random(seed), map(str, count())
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        lifecycle = Lifecycle(backoffLimit=2, activeDeadlineSeconds=self.random.choice([None, None, 2000]))
        self.job = Job("job", 1, lifecycle, Status(), "spec", 1, {"head": 1, "consumer": 1})
        self.queue = self.random.choice([None, "team"])
        self.drivers, self.clusters, self.pods, self.spawned = {}, {}, {}, set()
        self.progress = None
        self.recovers = self.random.random() < 0.7  # or else its image is that of 0.1.0
        self.recoveries = count(1)
        self.taken_over = 0

    def pick(self, things, wanted=lambda thing: True):
        return self.random.choice([thing for thing in things.values() if wanted(thing)] or [None])

    def change(self, things, thing, **fields):
        if thing:
            things[thing.uid] = replace(thing, **fields)

    def add(self, things, kind, attempt, **fields):
        name = next(self.names)
        things[name] = kind(name=name, uid=name, attempt=attempt, **fields)

    def live(self, *roles):
        return [pod for pod in self.pods.values() if pod.live(self.now) and (not roles or pod.role in roles)]

    def terminate(self, pod):
        if pod and not pod.deletion_time:
            self.change(self.pods, pod, deletion_time=self.now + timedelta(seconds=20))

    def exit_driver(self, pod, code):
        self.change(self.pods, pod, phase="Failed" if code else "Succeeded", ready=False, exit=Exit(code))

    # What Kubernetes, KubeRay and Kueue do when all is well.

    def job_controller(self):
        for driver in list(self.drivers.values()):
            pod = self.pick(self.pods, lambda pod, n=driver.attempt: (pod.role, pod.attempt) == ("driver", n))
            if driver.uid not in self.spawned:
                self.spawned.add(driver.uid)
                self.add(self.pods, Pod, driver.attempt, role="driver", owner=driver.uid)
            elif not driver.result and (not pod or pod.exit):
                self.change(self.drivers, driver, result="Complete" if pod and not pod.exit.code else "Failed")

    def kuberay(self):
        for cluster in self.clusters.values():
            for role, wanted in (("head", 1), ("consumer", 1), ("producer", cluster.producers)):
                pods = [pod for pod in self.pods.values() if (pod.owner, pod.role) == (cluster.uid, role)]
                named = [pod for pod in pods if pod.name in cluster.leaving]
                pods = [pod for pod in pods if pod not in named]
                for pod in named + pods[0 if cluster.suspended else wanted :]:
                    self.terminate(pod)
                if len(pods) < wanted and not cluster.suspended:
                    self.add(self.pods, Pod, cluster.attempt, role=role, owner=cluster.uid)

    def collector(self):
        for pod in list(self.pods.values()):
            if pod.owner not in self.drivers | self.clusters:
                self.terminate(pod)

    def driver(self):
        if not self.progress and any(pod.ready for pod in self.live("driver")):
            self.progress = Progress(stage="Starting", recoversInPlace=self.recovers)

    def kubelet(self):
        for pod in list(self.pods.values()):
            if self.random.random() < 0.3:
                continue
            if pod.deletion_time:
                del self.pods[pod.uid]
            elif pod.told_to_stop and not pod.exit:
                self.exit_driver(pod, 75)
            elif pod.live(self.now):
                self.change(self.pods, pod, phase="Running", ready=pod.phase == "Running", node_lost=False)

    def recovery(self, finished):
        cause = self.random.choice(["Lost", "Drained", "Crashed", "Hung"])
        told = Recovery(number=next(self.recoveries), cause=cause, finished=finished) if self.recovers else None
        self.progress = Progress(stage="Training", producers=1, recoversInPlace=self.recovers, recovery=told)

    def kueue(self):
        self.change(self.clusters, self.pick(self.clusters), suspended=False)

    def clock(self):
        self.now += timedelta(seconds=self.random.choice([1, 1, 5, 30]))

    # What goes wrong, and what users do.

    def mishap(self):
        pod, driver = self.pick(self.pods), self.pick(self.pods, lambda pod: pod.role == "driver" and not pod.exit)
        suspend = self.job.lifecycle.model_copy(update={"suspend": not self.job.lifecycle.suspend})
        progress = Progress(stage="Training", lastCheckpoint=self.now.minute, idleSeconds=self.random.choice([0, 9999]))
        wish = {"wanted_producers": self.random.randrange(6), "drained_pods": [pod.name] if pod else []}
        autoscale = self.random.choice([None, Autoscale(maxReplicas=2), Autoscale(minReplicas=2, maxReplicas=3)])
        self.random.choice(
            [
                lambda: self.terminate(pod),
                lambda: self.pods.pop(pod and pod.uid, None),
                lambda: self.change(self.pods, pod, disruption="Evicted."),
                lambda: self.change(self.pods, self.pick(self.pods, lambda p: p.role != "driver"), exit=Exit(137)),
                lambda: self.exit_driver(driver, self.random.choice([0, 1, 1, 1, 2, 75, 75, 137])),
                lambda: self.drivers.pop(self.random.choice([*self.drivers, None]), None),
                lambda: self.clusters.clear(),
                lambda: self.queue and self.change(self.clusters, self.pick(self.clusters), suspended=True),
                lambda: setattr(self, "job", replace(self.job, lifecycle=suspend)),
                lambda: setattr(self, "job", replace(self.job, producers=self.random.randrange(3))),
                lambda: setattr(self, "job", replace(self.job, spec_digest=next(self.names))),
                lambda: setattr(self, "job", replace(self.job, autoscale=autoscale)),
                lambda: setattr(self, "progress", progress.model_copy(update=wish)),
                lambda: self.recovery(finished=False),
                lambda: self.recovery(finished=True),
                lambda: self.change(self.pods, pod, ready=False, node_lost=True),
                lambda: setattr(self, "now", self.now + timedelta(seconds=400)),
            ]
        )()

    def operator(self, reliability=0.8):
        lists = {name: list(getattr(self, name).values()) for name in ("drivers", "clusters", "pods")}
        decision = decide(self.job, Observed(**lists, progress=self.progress), self.now)
        before, after = (each.model_dump(exclude=SPEC_MEMORY) for each in (self.job.status, decision.status))
        assert not self.job.status.finished or after == before, "a finished job changed"
        self.job = replace(self.job, status=decision.status)
        for action in decision.actions:
            if isinstance(action, Delete) and action.kind is RAYCLUSTER:
                self.check_release(action.child)
        for action in decision.actions:
            if self.random.random() < reliability:
                self.carry_out(action)

    def carry_out(self, action):
        match action:
            case CreateDriver(attempt, _, cluster):
                assert not self.live("driver"), "a driver beside an earlier one"
                assert cluster == self.pick(self.clusters) and not (cluster and cluster.suspended)
                assert all(cluster and pod.attempt == cluster.attempt for pod in self.live()), (
                    "it could join an old head"
                )
                self.taken_over += bool(self.job.status.attempt.inherited)
                self.add(self.drivers, DriverJob, attempt)
                self.progress = None
            case CreateCluster(attempt, producers):
                assert self.job.status.attempt.needs is not None, "a cluster before a preflight had passed"
                fields = {"producers": producers, "queue": self.queue, "suspended": bool(self.queue)}
                self.add(self.clusters, Cluster, attempt, creation_time=self.now, reconciled=True, **fields)
            case Resize(cluster, producers, leaving):
                assert not self.job.autoscale or producers == self.job.autoscale.clamp(producers), "out of bounds"
                assert all(self.pods[name].role == "producer" for name in leaving)
                assert cluster.suspended or not cluster.queue, "resized behind the queue's back"
                self.change(self.clusters, cluster, producers=producers, leaving=leaving)
            case HandOver(cluster, attempt):
                assert not self.live("driver"), "pods replaced under a driver"
                self.change(self.clusters, cluster, attempt=attempt)
            case Delete(_, child, grace_seconds) if grace_seconds:
                self.terminate(self.pods[child.uid])
            case StopDriver(pod):
                self.change(self.pods, pod, told_to_stop=True)
            case Delete(kind, child):
                del {JOB: self.drivers, RAYCLUSTER: self.clusters, POD: self.pods}[kind][child.uid]

    def check_release(self, cluster):
        status = self.job.status
        ending = status.attempt.ending
        saving = [pod for pod in self.live("driver") if pod.phase == "Running"]
        assert not saving or self.now >= ending.time + timedelta(seconds=300), "deleted under a driver that saves"
        asked = self.job.lifecycle.suspend or self.job.spec_digest != status.attempt.spec_digest
        limited = self.job.lifecycle.active_deadline_seconds or status.failures >= self.job.lifecycle.backoff_limit
        if cluster.queue and not (cluster.suspended or asked or limited):
            assert ending.verdict not in ("Retry", "Resume"), f"{ending.reason} gave up the admission"

    def check(self):
        assert len(self.clusters) <= 1 and len(self.live("driver")) <= 1, "two live attempts"
        if self.job.status.phase in ("Suspended", "Complete", "Failed"):
            assert not self.live() and not self.clusters, f"a {self.job.status.phase} job holds pods"
        assert self.job.status.failures <= self.job.lifecycle.backoff_limit + 1


def live_a_life(seed):
    world, phases = World(seed), set()
    calm = [world.job_controller, world.kuberay, world.collector, world.kubelet, world.driver, world.kueue, world.clock]
    for _ in range(250):
        world.random.choice([*calm, world.mishap, world.operator, world.operator])()
        world.check()
        phases.add(world.job.status.phase)
    phases |= {"a cluster taken over"} if world.taken_over else set()
    for _ in range(400):  # once nothing more goes wrong, every job comes to rest or trains
        latest = world.job.status.attempt and world.job.status.attempt.recovery
        told = latest and Recovery(number=latest.number, cause="Lost", finished=True)
        world.progress = Progress(stage="Training", producers=1, recovery=told)
        for step in (*calm, lambda: world.operator(reliability=1)):
            step()
            world.check()
        status = world.job.status
        if status.finished or status.phase == ("Suspended" if world.job.lifecycle.suspend else "Running"):
            return phases | {status.phase}
    pytest.fail(f"seed {seed} is stuck: {world.job.status}")


def test_the_invariants_hold_in_any_order_of_events():
    phases = set().union(*map(live_a_life, range(200)))
    assert phases == {*get_args(Phase), "a cluster taken over"}, "the model no longer reaches every state"
