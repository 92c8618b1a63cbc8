"""Workers without models, for testing the driver in milliseconds."""

import asyncio
import itertools
import json
from contextlib import asynccontextmanager, nullcontext
from types import SimpleNamespace

import numpy as np

from rljob.core.batching import ForwardResult
from rljob.core.episode import Group, Prompt
from rljob.driver.preflight import Plan
from rljob.errors import DamagedCheckpoint, TrainerLost, UnfitCheckpoint, WorkerLost
from rljob.stats.summary import Stats
from rljob.storage import Folder
from rljob.weights.format import WeightShard
from support.episodes import episode_of


def prompt_at(position, rows=10, source="train"):
    return Prompt(source, position % rows, [], "1", {"position": position}, epoch=position // rows)


def group_of(task, versions, rewards=(0, 1)):
    """Each episode has one token for each of `versions`."""
    size = len(versions)
    episodes = [
        episode_of(
            np.ones(size),
            np.zeros(size),
            versions,
            messages=[{"role": "assistant", "content": "1"}],
            reward=reward,
            reward_parts={"exact": reward},
            is_correct=reward >= 1,
        )
        for reward in itertools.islice(itertools.cycle(rewards), task.samples)
    ]
    return Group(task.prompt, np.ones(3, np.int32), episodes)


class Rows:
    fingerprint = "rows"

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def prompt(self, position):
        return prompt_at(position, self.count)

    @property
    def trainable(self):
        return len(self)

    def row_at(self, position):
        prompt = self.prompt(position)
        return prompt.source, prompt.row

    def skips(self, position):
        return False


def plan_of(spec, rows=10, eval_rows=0):
    sets = {"test": [prompt_at(row, eval_rows, "test") for row in range(eval_rows)]} if eval_rows else {}
    return Plan(spec, None, 1024, "vllm", SimpleNamespace(train=Rows(rows), eval=sets, notices=[]), 0)


class Mortal:
    def __init__(self, name):
        self.name = name
        self.dead = asyncio.Event()

    async def watch(self):
        await self.dead.wait()
        raise WorkerLost(f"{self.name} died.")


class Producer(Mortal):
    def __init__(self, name, cluster):
        super().__init__(name)
        self.pod = name.replace("producer", "pod")
        self.version = 0
        self.tasks = []
        self.cluster = cluster

    def submit(self, tasks):
        self.tasks += tasks
        return range(len(self.tasks) - len(tasks), len(self.tasks))

    async def result(self, key):
        task, first = self.tasks[key], self.version
        rewards = await self.cluster.score(task, self)
        return group_of(task, [first, self.version], rewards)

    async def load(self, version, handles):
        await asyncio.sleep(0)
        assert handles[-1] == version
        self.version = version

    def dismiss(self):
        self.dead.set()
        if self.cluster.replaces:
            self.cluster.add_producer()


class Consumers(Mortal):
    """Its "weights" are the list of steps that it has trained."""

    def __init__(self, cluster):
        super().__init__("Consumer rank 0")
        self.cluster = cluster
        self.steps = []
        self.has_published = False
        self.trainers = {"consumer": self}
        self.encoders = None
        self.draining = asyncio.Event()

    async def watch(self):
        await self.dead.wait()
        raise TrainerLost(f"{self.name} died.", "Crashed", "consumer", "pod-c")

    async def drained(self):
        await self.draining.wait()
        return TrainerLost("Its node was told to stop.", "Drained", "consumer", "pod-c")

    def prepare_spares(self):
        pass

    async def start(self, shards):
        if shards:
            state = Folder(shards).read("state")
            if state.startswith(b"\0"):
                raise DamagedCheckpoint(f"Cannot load {shards}: state is damaged.")
            if state.startswith(b"?"):
                raise UnfitCheckpoint(f"Cannot load {shards}: it has no tensor steps, which the model has.")
            self.steps = json.loads(state)
        return []

    def turn(self):
        return self.cluster.turn()

    async def hold(self, batches):
        await asyncio.sleep(0)

    async def forward(self, batches):
        return [ForwardResult({}, 0.0, Stats()) for _ in batches]

    async def train(self, batches):
        step = batches[0].step
        await self.cluster.on_step(step, self)
        self.steps.append(step)
        stats = Stats()
        stats.average("grad_norm", 1)
        return [stats, *(Stats() for _ in batches[1:])]

    async def publish(self, version):
        is_snapshot = not self.has_published
        self.has_published = True
        return asyncio.sleep(0, [WeightShard([version], 100 if is_snapshot else 10, is_snapshot)])

    async def save(self, url):
        return self.cluster.write(url, json.dumps(self.steps).encode())

    async def export(self, url, adapter_url):
        Folder(url).write("state", json.dumps(self.steps).encode())


class Cluster:
    """Replace `score`, `on_step`, `turn` or `write` to make things happen."""

    turn = nullcontext
    kinds = Producer, Consumers

    def __init__(self, producers=1, replaces=True, **behaviour):
        self.size, self.replaces = producers, replaces
        self.started = []
        vars(self).update(behaviour)

    async def score(self, task, producer):
        await asyncio.sleep(0)
        return (0, 1)

    async def on_step(self, step, consumers):
        await asyncio.sleep(0)

    async def write(self, url, state):
        Folder(url).write("state", state)

    def add_producer(self):
        self.started.append(self.kinds[0](f"producer {len(self.started)}", self))
        self.arrivals.put_nowait(self.started[-1])

    @asynccontextmanager
    async def producers(self, moved, alone=False):
        self.arrivals = asyncio.Queue()
        for _ in range(self.size):
            self.add_producer()

        async def arrivals():
            while True:
                if isinstance(arrival := await self.arrivals.get(), Exception):
                    raise arrival
                yield [arrival]

        yield arrivals()

    @asynccontextmanager
    async def consumers(self):
        yield self.kinds[1](self)
