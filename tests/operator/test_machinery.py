"""The queue, the cache, the poller, and the reading of pods."""

import asyncio
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from rljob_operator import observe
from rljob_operator.kube.informer import Cache, WorkQueue
from rljob_operator.kube.kinds import JOB_LABEL, POD, UID_LABEL, Key
from rljob_operator.kube.objects import Pod, read_pod
from rljob_operator.metrics import Metrics
from rljob_operator.serve import STUCK_SECONDS, Operator
from rljob_operator.settings import Settings
from support.kube import free_port

KEY = Key("team", "job")


def pod_body(version=1, uid="pod", owner="1", **status):
    labels = {JOB_LABEL: "job", UID_LABEL: owner, "rljob.dev/attempt": "2"}
    metadata = {"name": uid, "uid": uid, "namespace": "team", "resourceVersion": str(version), "labels": labels}
    return {"metadata": metadata, "spec": {}, "status": status}


async def eventually(holds):
    async with asyncio.timeout(10):
        while not holds():
            await asyncio.sleep(0.005)


async def test_events_during_a_pass_cause_one_more_and_errors_are_retried():
    queue, passes, release = WorkQueue(), [], asyncio.Event()

    async def reconcile(key):
        passes.append(key)
        await release.wait()
        if len(passes) == 2:
            raise OSError("the API server is away")
        return 0.01 if len(passes) == 3 else None

    workers = asyncio.gather(*(queue.work(reconcile) for _ in range(4)))
    for _ in range(5):
        queue.add(KEY)
        await asyncio.sleep(0.01)
    assert len(passes) == 1
    release.set()
    await eventually(lambda: len(passes) == 4)
    await asyncio.sleep(0.05)
    assert len(passes) == 4
    workers.cancel()


@pytest.mark.parametrize("workers", [0, 1], ids=["no worker takes it", "its pass hangs"])
async def test_the_probe_notices_a_stuck_queue(workers):
    clock = SimpleNamespace(now=0.0)
    operator = Operator(None, None, Settings(), Metrics(), kuberay=True)
    queue = operator._queue = WorkQueue(lambda: clock.now)
    tasks = asyncio.gather(*(queue.work(lambda key: asyncio.Event().wait()) for _ in range(workers)))
    clock.now += 9999  # an idle queue is not a stuck one
    queue.add(KEY)
    await asyncio.sleep(0.01)
    assert operator.fault() is None
    clock.now += STUCK_SECONDS + 1
    assert "stuck" in operator.fault()
    tasks.cancel()


def test_the_cache_never_goes_back_in_time():
    changes = []
    cache = Cache(changes.append)
    cache.put(POD, pod_body(5, phase="Running"))
    cache.put(POD, pod_body(4, phase="Pending"))
    cache.put(POD, pod_body(6, phase="Running", qosClass="Burstable"))
    assert [(pod.phase, pod.attempt) for pod in cache.children(KEY, POD, "1")] == [("Running", 2)] and changes == [KEY]
    assert cache.children(KEY, POD, "a new job of that name")[0].attempt == 0
    cache.put(POD, pod_body(7), deleted=True)
    cache.put(POD, pod_body(6))
    assert not cache.children(KEY, POD, "1")


def test_the_cache_remembers_why_a_pod_was_removed():
    cache = Cache(lambda key: None)
    cache.put(POD, pod_body(conditions=[condition("DisruptionTarget", reason="DeletionByPodGC")]), deleted=True)
    assert [(pod.phase, pod.disruption) for pod in cache.children(KEY, POD, "1")] == [("Failed", "DeletionByPodGC")]
    cache.forget(cache.deleted())
    assert not cache.children(KEY, POD, "1")


async def test_a_list_makes_up_for_a_deaf_watch():
    async def pages(*_):
        yield {"metadata": {"resourceVersion": "10"}, "items": [pod_body(9, "unheard of")]}

    cache = Cache(lambda key: None)
    cache.put(POD, pod_body(5, "deleted unheard"))
    cache.put(POD, pod_body(11, "newer than the list"))
    await cache.refresh(SimpleNamespace(pages=pages), POD, None)
    cache.forget(cache.deleted())
    assert {pod.name for pod in cache.children(KEY, POD, "1")} == {"unheard of", "newer than the list"}


async def test_the_poller_tells_only_of_news(monkeypatch):
    answer, asked, changes = {"step": 1, "fieldOfANewerRuntime": 1}, [], []

    async def status(request):
        asked.append(request)
        return web.json_response(answer | {"idleSeconds": len(asked)})

    monkeypatch.setattr(observe, "DRIVER_PORT", free_port())
    runner = web.ServerRunner(web.Server(status))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", observe.DRIVER_PORT).start()
    async with aiohttp.ClientSession() as session:
        poller = observe.Poller(session, 0.001, changes.append)
        reading = poller.follow(KEY, Pod(name="d", uid="d", attempt=1, role="driver", phase="Running", ip="127.0.0.1"))
        await eventually(lambda: len(asked) > 5)
        assert (reading.progress.step, len(changes)) == (1, 1)
        answer["step"] = "x" * 2**20
        await eventually(lambda: reading.unreachable)
        assert (reading.progress.step, len(changes)) == (1, 2)
        assert poller.follow(KEY, None) is None
    await runner.cleanup()


def condition(type, status="True", **fields):
    return {"type": type, "status": status} | fields


@pytest.mark.parametrize(
    ("status", "disruption", "node_lost"),
    [
        ({"phase": "Failed", "reason": "Evicted", "message": "Low on disk."}, "Low on disk.", False),
        ({"phase": "Failed", "reason": "DeadlineExceeded", "message": "We stopped it."}, None, False),
        ({"conditions": [condition("DisruptionTarget", message="Preempted.")]}, "Preempted.", False),
        ({"conditions": [condition("DisruptionTarget", "False", message="Called off.")]}, None, False),
        (
            {
                "conditions": [
                    condition("DisruptionTarget", reason="DeletionByTaintManager"),
                    condition("Ready", "False"),
                ],
                "containerStatuses": [{"name": "main", "ready": True}],
            },
            "DeletionByTaintManager",
            True,
        ),
    ],
)
def test_disruptions(status, disruption, node_lost):
    pod = read_pod(pod_body(**status))
    assert (pod.disruption, pod.node_lost) == (disruption, node_lost)
