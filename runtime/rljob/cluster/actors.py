"""The Ray actors around a producer, a trainer, an image encoder and a reward model.

torch and the hub's client read the environment when they are imported. So an actor imports them only in `start`.
"""

import asyncio
import gc
import importlib
import itertools
import logging
import os
import pickle
import random
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import ray
from numpy.typing import NDArray
from ray.exceptions import RayError

from rljob import usercode
from rljob.cluster.calls import Handle, P, T, result_of
from rljob.cluster.network import RankNetwork, Transport
from rljob.cluster.placement import DeviceInfo
from rljob.cluster.ray_internals import set_process_title, visible_devices_variable
from rljob.core.batching import Batch, ForwardResult, RankBatch, compiles
from rljob.core.colocation import Demand, Residency, TrainerState
from rljob.core.episode import Group, Message, Task
from rljob.cpu_tuning import malloc_inherited, trim_now_and_then
from rljob.errors import GroupFailed, WeightsLost, WorkerLost
from rljob.processes import GC_THRESHOLD
from rljob.processes.heartbeat import COLLECTIVE_TIMEOUT, Heartbeat, Pulse
from rljob.redaction import RedactingFormatter, remember_secrets
from rljob.stats.summary import Stats
from rljob.weights.format import CHUNKS_AHEAD, Chunk, WeightShard
from rljob_api.driver import QUIET_ENV
from rljob_api.job import Spec
from rljob_api.roles import PRODUCER, reward_role

if TYPE_CHECKING:
    import torch

    from rljob.driver.preflight import Plan
    from rljob.models.reward_model import Scored

SPARE_TITLE = "ray::Spare"


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker starts with: the job, and its own place in it."""

    spec: Spec
    code_folder: str | None
    context_length: int
    role: str = PRODUCER
    threads: int = 1
    env: tuple[tuple[str, str], ...] = ()
    demand: Demand | None = None  # where the two sides take turns on accelerators

    @classmethod
    def of(cls, plan: "Plan") -> "WorkerConfig":
        spec = plan.spec
        demand = None
        if spec.takes_turns and spec.consumers.gpus:
            from rljob.profiler.estimate import colocated_demand, episode_tokens

            demand = colocated_demand(spec, *episode_tokens(plan), plan.context_length, plan.engine)
        return cls(spec, plan.code_folder, plan.context_length, demand=demand)

    def beside(self, residency: Residency) -> "WorkerConfig":
        """The config of an engine that leaves room for what the trainer keeps on their accelerator."""
        if not residency.engine_share:
            return self
        spec = self.spec.model_copy(deep=True)
        spec.rollout.engine_args["gpu_memory_utilization"] = residency.engine_share
        return replace(self, spec=spec)

    @property
    def accelerated(self) -> bool:
        pods = self.spec.engine_pods if self.role == PRODUCER else self.spec.worker_roles[self.role]
        return pods.gpus > 0


class Worker:
    """What every actor has."""

    def __init__(self) -> None:
        self._heartbeat = Heartbeat()

    async def watch(self) -> None:
        """Never returns. Ray fails this call the moment the process dies."""
        await asyncio.Event().wait()

    async def device_info(self) -> DeviceInfo:
        return replace(_device_info(), process=self._heartbeat.process)

    async def pulse(self) -> Pulse:
        return self._heartbeat.pulse()

    def _configure(self, config: WorkerConfig) -> None:
        """Sets this process up for the job. It touches no accelerator."""
        gc.set_threshold(GC_THRESHOLD)
        # Ray sets the devices' variables itself, unless an image or a shell has told it not to.
        os.environ.update(_device_info().devices | dict(config.env))
        if config.spec.staleness_bound:  # the roles may share cores, and a thread that spins would keep the other out
            os.environ.setdefault("GOMP_SPINCOUNT", "1000")
        os.environ.update(QUIET_ENV, OMP_NUM_THREADS=str(config.threads), HF_HUB_DISABLE_PROGRESS_BARS="1")
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or it warns of every peer that has no DNS name
        # Ray hands both streams to the driver, whose stdout is for data.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        remember_secrets(config.spec.model_dump())
        handler = logging.StreamHandler()
        handler.setFormatter(RedactingFormatter())
        logging.basicConfig(level=logging.WARNING, handlers=[handler])
        usercode.install(config.spec.code, config.code_folder)

    def _prepare(self, config: WorkerConfig) -> "torch.device":
        """Sets this process up for the job, and returns its device."""
        self._configure(config)
        from rljob.models.download import missing_models, start_download

        self._download = start_download(missing_models(config.spec, config.role))  # while torch is imported
        import torch

        torch.set_num_threads(config.threads)
        if not config.accelerated:
            return torch.device("cpu")
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None:
            raise RuntimeError("Ray gave this worker an accelerator, but torch finds none. Check the node's driver.")
        return torch.device(accelerator.type, 0)  # Ray shows each actor only its own


def _device_info() -> DeviceInfo:
    context = ray.get_runtime_context()
    ids = context.get_accelerator_ids()
    devices = {visible_devices_variable(resource): ",".join(own) for resource, own in ids.items() if own}
    return DeviceInfo(context.get_node_id(), devices)


class RankActor(Worker):
    """An actor that is replaced in a recovery. Its work runs on one thread, which leaves the event loop to report."""

    _MODULE: str  # whose import is most of its start

    def __init__(self) -> None:
        super().__init__()
        self._thread = ThreadPoolExecutor(1, "trainer")

    async def stand_by(self, config: WorkerConfig) -> None:
        """Makes this a spare, which has imported what it needs and holds no accelerator. Never returns."""
        set_process_title(SPARE_TITLE)
        await self._run(self._configure, config)
        await self._run(importlib.import_module, self._MODULE)
        await self.watch()

    async def succeed(self, predecessor: DeviceInfo) -> DeviceInfo:
        """Takes the place of a rank on this node, once that has gone."""
        assert predecessor.process
        await asyncio.to_thread(predecessor.process.kill)
        return replace(predecessor, process=self._heartbeat.process)

    async def _run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        def run() -> T:
            with self._heartbeat.busy():
                return function(*args, **kwargs)

        return await asyncio.wrap_future(self._thread.submit(run))


class EncoderActor(RankActor):
    """One copy of the image encoder, where that has pods of its own."""

    _MODULE = "rljob.consumer.vision"

    async def start(self, config: WorkerConfig) -> None:
        await self._run(self._load, config)

    async def encode(self, files: Sequence[bytes]) -> list[NDArray]:
        return await self._run(self._encoder.encode, files)

    def _load(self, config: WorkerConfig) -> None:
        device = self._prepare(config)
        from rljob.consumer.vision import ImageEncoder

        self._encoder = ImageEncoder(config.spec, device)


class RewardModelActor(Worker):
    """One copy of a reward model that has pods of its own."""

    async def start(self, config: WorkerConfig) -> None:
        device = self._prepare(config)
        from rljob.models.reward_model import RewardModel

        rewards = {reward_role(index): reward for index, reward in enumerate(config.spec.rewards)}
        self._model = await asyncio.to_thread(RewardModel, rewards[config.role], device)

    async def score(self, messages: list[Message]) -> "Scored":
        return await self._model.score(messages)


class _RemoteRewardModel:
    """A producer's client of a reward model's copies, which it asks round-robin."""

    def __init__(self, copies: Sequence[Handle[RewardModelActor]]) -> None:
        self._copies = itertools.cycle(random.sample(copies, len(copies)))

    async def score(self, messages: list[Message]) -> "Scored":
        try:
            return await result_of(next(self._copies).send(RewardModelActor.score, messages), "The reward model")
        except (WorkerLost, RuntimeError) as error:  # the producer itself is well
            raise GroupFailed(str(error)) from None


RewardModelCopies = Mapping[int, Sequence[Handle[RewardModelActor]]]
"""The actors of each reward model that has pods of its own, by the reward's index."""


class ProducerActor(Worker):
    """One engine with its agents and rewards. A group under way is known by the key that the driver gave its task."""

    def __init__(self) -> None:
        super().__init__()
        self._groups: dict[int, asyncio.Task[Group]] = {}
        self._running: set[asyncio.Task[Group]] = set()  # with those that were abandoned, until they have ended
        self._switching = asyncio.Lock()  # a recovery may ask for sleep while the engine is still waking

    async def warm_up(self, config: WorkerConfig) -> None:
        """Imports torch and transformers, which needs no turn on the accelerator."""
        self._configure(config)
        importlib.import_module("rljob.models.loading")

    async def start(self, config: WorkerConfig, reward_models: RewardModelCopies) -> None:
        device = self._prepare(config)
        from rljob.producer.engines import start_engine
        from rljob.producer.producer import Producer

        clients = {index: _RemoteRewardModel(copies).score for index, copies in reward_models.items()}
        with malloc_inherited():
            self._engine = await start_engine(config.spec, device)
        self._producer = Producer(config.spec, self._engine, config.context_length, device, clients)

    async def submit(self, tasks: dict[int, Task]) -> None:
        for key, task in tasks.items():
            group = self._groups[key] = asyncio.create_task(self._producer.generate(task))
            self._running.add(group)
            group.add_done_callback(self._running.remove)

    async def result(self, key: int) -> bytes:
        """The group, pickled, so that the driver's arrays are its own and not views of the object store."""
        try:
            return pickle.dumps(await self._groups[key], protocol=pickle.HIGHEST_PROTOCOL)
        finally:
            self._groups.pop(key, None)

    async def abandon(self, key: int) -> None:
        if group := self._groups.pop(key, None):
            group.cancel()

    async def load(self, version: int, handles: Sequence[Any]) -> None:
        await self._engine.update(version, _fetched(handles))
        trim_now_and_then()

    async def sleep(self, keep_weights: bool) -> None:
        async with self._switching:
            for group in self._running:  # they were for trainers that have been lost
                if not group.cancelling():
                    group.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
            await self._producer.sleep(keep_weights)

    async def wake(self) -> None:
        async with self._switching:
            await self._producer.wake()

    async def close(self) -> None:
        await self._producer.close()
        await self._engine.close()


def _fetched(handles: Sequence[Any]) -> Iterator[Chunk]:
    """The chunks, fetched a few ahead. The store may drop those that the engine has let go, so it need not hold all."""
    coming: deque[Future[Chunk]] = deque()
    try:
        for handle in handles:
            coming.append(handle.future())
            if len(coming) > CHUNKS_AHEAD:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    except RayError as error:
        raise WeightsLost(type(error).__name__) from None


def allocator_settings(env: Mapping[str, str]) -> dict[str, str]:
    """The variable that sets torch's allocators in a trainer, with whatever the user has set in it."""
    name = "PYTORCH_CUDA_ALLOC_CONF" if "PYTORCH_CUDA_ALLOC_CONF" in env else "PYTORCH_ALLOC_CONF"
    # No two micro-batches have one shape, which would fragment the device. vLLM's sleep mode refuses this setting.
    settings = env.get(name) or "expandable_segments:True"
    if "pinned_max_" not in settings:
        # Large pinned blocks are not rounded up to a power of two. So they must not be cached either: torch 2.13
        # would hand one out again for a larger request.
        settings += ",pinned_max_round_threshold_mb:64,pinned_max_cached_size_mb:64"
    return {name: settings}


class ConsumerActor(RankActor):
    """One rank of a role that runs a `Trainer`."""

    _MODULE = "rljob.consumer.trainer"

    def __init__(self) -> None:
        super().__init__()
        self._listener: socket.socket | None = None

    async def open_rendezvous(self) -> tuple[str, int]:
        """Listens for the process group, on rank 0. torch would listen on every address, or find its port taken."""
        host = ray.util.get_node_ip_address()
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        return host, self._listener.getsockname()[1]

    async def start(
        self, config: WorkerConfig, rank: int, rendezvous: tuple[str, int], shards: str | None
    ) -> list[str]:
        """Joins the role's process group, and loads its models and then these shards. Returns notices for the user."""
        await self._run(self._join, config, rank, rendezvous)
        return await self._run(self._load, config, shards)

    async def transport(self) -> Transport:
        return self._network.transport()

    async def hold(self, batch: RankBatch) -> None:
        self._trainer.hold(batch)  # not on the trainer's thread, which is busy with the step before

    async def forward(self, batch: Batch) -> ForwardResult:
        return await self._compute(self._trainer.forward, batch)

    async def train(self, batch: Batch) -> Stats:
        return await self._compute(self._trainer.train, batch)

    async def encode(self, files: Sequence[bytes]) -> list[NDArray]:
        return await self._compute(self._trainer.encode, files)

    async def device_bytes(self) -> int:
        """The whole memory of its accelerator, or 0 on a CPU."""
        import torch

        return 0 if self._device.type == "cpu" else torch.accelerator.get_memory_info(self._device)[1]

    async def leave_room(self, size: float) -> None:
        """Plans the steps without this many bytes of the accelerator, which a sleeping engine holds."""
        self._trainer.runner.leave_room(size)

    async def offload(self, parts: frozenset[TrainerState]) -> None:
        await self._compute(self._trainer.offload, parts, self._sender.published)

    async def onload(self) -> None:
        await self._compute(self._trainer.onload)

    async def capture(self, version: int) -> None:
        """Copies the weights, and begins to put them in the store. `published` waits for the rest."""
        self._publishing = await self._run(lambda: self._sender.capture(version, self._trainer.weights()))

    async def published(self) -> WeightShard:
        publishing = self._publishing
        del self._publishing  # its handles would keep the chunks in the store
        return await asyncio.wrap_future(publishing)

    async def save(self, url: str) -> None:
        """Copies the state, and begins to write it. `saved` waits for the rest."""
        self._saving = await self._run(self._trainer.save, url)

    async def saved(self) -> str | None:
        """Returns why the shards could not be written, if so."""
        try:
            await asyncio.wrap_future(self._saving)
        except Exception as error:
            return str(error) or repr(error)  # a timeout has no text
        return None

    async def export(self, url: str, adapter_url: str) -> str | None:
        """Writes the model. Returns why it could not be written, if so."""
        try:
            await self._compute(self._trainer.export, url, adapter_url)
        except OSError as error:
            return str(error) or repr(error)
        return None

    async def _compute(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        result = await self._run(function, *args, **kwargs)
        trim_now_and_then()
        return result

    def _configure(self, config: WorkerConfig) -> None:
        if config.accelerated:
            os.environ.update(allocator_settings(os.environ))
        super()._configure(config)

    def _join(self, config: WorkerConfig, rank: int, rendezvous: tuple[str, int]) -> None:
        between_pods = config.accelerated and config.spec.worker_roles[config.role].replicas > 1
        self._network = RankNetwork(ray.util.get_node_ip_address(), between_pods)
        self._device = self._prepare(config)
        import torch
        import torch.distributed as dist

        backend = "gloo"
        if config.accelerated:
            torch.accelerator.set_device_index(self._device.index)
            backend = f"cpu:gloo,{self._device.type}:{dist.get_default_backend_for_device(self._device)}"
        ranks = config.spec.worker_roles[config.role].ranks
        listener = self._listener.detach() if self._listener else None
        store = dist.TCPStore(*rendezvous, ranks, rank == 0, COLLECTIVE_TIMEOUT, master_listen_fd=listener)
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=COLLECTIVE_TIMEOUT)

    def _load(self, config: WorkerConfig, shards: str | None) -> list[str]:
        from rljob.consumer.compile_cache import load_compile_cache
        from rljob.consumer.trainer import Trainer
        from rljob.weights.sender import WeightSender

        if shards and compiles(config.spec, config.accelerated):
            load_compile_cache(shards)
        self._trainer = Trainer(config.spec, self._device, config.role, shards)
        self._sender = WeightSender(ray.put, mode=config.spec.training.weight_delta)
        return self._trainer.notices + self._sender.check(self._device)
