"""The driver's side of Ray's actors while workers are replaced, with stand-ins for the actors."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.exceptions import RayError

from rljob.cluster import placement as placing
from rljob.cluster.actors import ProducerActor, Worker, WorkerConfig
from rljob.cluster.calls import Handle
from rljob.cluster.placement import DeviceInfo, Slot
from rljob.cluster.producers import ProducerPool
from rljob.cluster.supervision import Supervisor
from rljob.cluster.trainers import RayConsumers
from rljob.errors import TrainerLost, WorkerFailed, WorkerLost
from rljob.processes.heartbeat import Pulse
from support.tiny import make_spec

pytestmark = pytest.mark.timeout(60)


class Actor(Handle):
    """It always moves. Any other call lasts until it is killed."""

    def __init__(self, kind=None, name="Consumer rank 0", resources=None, strategy=None):
        self.name = name
        self.dead = asyncio.Event()

    async def send(self, method, *args):
        if method is Worker.pulse:
            return Pulse(has_moved=True)
        await self.dead.wait()
        raise RayError

    def kill(self):
        self.dead.set()


class Placement:
    embedded = False
    managed = False

    def __init__(self):
        self.spec = make_spec()

    def lost_nodes(self, nodes):
        return set()

    def may_choose_a_lost_node(self):
        return False

    def pod_of(self, node):
        return ""

    def producer_resources(self, slot):
        return {}


@pytest.fixture
def consumers(monkeypatch):
    monkeypatch.setattr("rljob.cluster.trainers.draining_nodes", set)
    placement = Placement()
    return RayConsumers(WorkerConfig(placement.spec, None, 64), placement, {"consumer": ["chosen"]}, None, None)


async def test_a_call_that_outlasts_a_recovery_is_not_blamed_for_the_next_error(consumers):
    group = consumers.trainers["consumer"]

    async def end_with(error):
        async with consumers.generation():
            group.actors = [Actor()]
            group.locations = [DeviceInfo("node", {})]
            calls.append(asyncio.create_task(group.train([[]])))
            raise error

    calls = []
    for error in (TrainerLost("Critic rank 0 died."), WorkerFailed("KeyError"), TrainerLost("It hangs.", "Hung")):
        with pytest.raises(type(error)) as raised:
            await end_with(error)
        assert raised.value is error
        with pytest.raises(WorkerLost):
            await calls.pop()


async def test_ranks_that_were_lost_before_they_were_located_may_go_to_other_nodes(consumers, monkeypatch):
    async def place(nodes):
        asked.append(list(nodes))
        group.actors = [Actor()]
        group.actors[0].kill()

    asked = []
    group = consumers.trainers["consumer"]
    monkeypatch.setattr(group, "place", place)
    for _ in range(2):
        with pytest.raises(TrainerLost):
            async with consumers.generation():
                await consumers.start(None)
    assert asked == [["chosen"], []]


def test_a_lost_node_is_shunned_before_the_head_knows_but_not_for_ever(monkeypatch):
    nodes = [{"NodeID": name, "NodeName": name, "Alive": True, "Resources": {"mark": 1}} for name in ("a", "b")]
    monkeypatch.setattr("ray.nodes", lambda: nodes)
    monkeypatch.setattr(placing, "draining_nodes", set)
    monkeypatch.setattr(placing, "_answers", lambda node: node["NodeID"] == "b")
    ours, foreign = (placing.Placement(make_spec(), embedded=False, managed=each) for each in (True, False))
    assert ours.lost_nodes({"a", "b"}) == foreign.lost_nodes({"a", "b"}) == {"a"}
    assert ours.nodes_for({"mark": 1}) == ["b"]
    assert foreign.may_choose_a_lost_node() and not ours.may_choose_a_lost_node()
    monkeypatch.setattr(placing, "GIVE_UP_SECONDS", 0)
    assert ours.nodes_for({"mark": 1}) == ["a", "b"] and not foreign.may_choose_a_lost_node()


async def test_producers_that_die_in_every_start_make_no_progress(monkeypatch):
    def start(*args):
        actors.put_nowait(actor := Actor(*args))
        return actor

    actors = asyncio.Queue()
    moves = []
    monkeypatch.setattr("rljob.cluster.producers.Handle", start)
    placement = Placement()
    supervisor = Supervisor(3600, lambda: moves.append("moved"))
    pool = ProducerPool(WorkerConfig(placement.spec, None, 64), placement, None, supervisor)
    slots = asyncio.Queue()
    slots.put_nowait({Slot(None, 0, threads=1)})
    await pool.start(slots, {})
    for _ in range(2):
        actor = await actors.get()
        await asyncio.sleep(0.01)
        actor.kill()
    await pool.aclose()
    assert moves == ["moved"]


async def test_an_engine_that_is_waking_when_a_recovery_begins_ends_up_asleep():
    async def wake():
        await asyncio.sleep(0.01)
        states.append("awake")

    async def sleep(keep_weights):
        states.append("asleep")

    states = []
    actor = ProducerActor()
    actor._producer = SimpleNamespace(wake=wake, sleep=sleep)
    await asyncio.gather(actor.wake(), actor.sleep(keep_weights=True))
    assert states == ["awake", "asleep"]
