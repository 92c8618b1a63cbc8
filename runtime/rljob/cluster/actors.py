"""Starts actors, and lock Ray's errors into ours.

The Ray actors: thin shells around a producer, a trainer, an image encoder and a reward model.
"""

import asyncio
import gc
import inspect
import itertools
import logging
import os
import pickle
import random
import re
import socket
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import psutil
import ray
from ray.exceptions import RayError, RayTaskError, UnserializableException

from rljob import usercode
from rljob.cluster.placement import DeviceInfo
from rljob.cluster.ray_internals import visible_devices_variable
from rljob.core.episode import Group, Message, Task
from rljob.cpu_tuning import malloc_inherited, trim_now_and_then
from rljob.errors import GroupFailed, UserError, WorkerFailed, WorkerLost, quotes_out_of_memory
from rljob.processes import GC_THRESHOLD
from rljob.weights.format import Chunk, WeightShard
from rljob_api.driver import QUIET_ENV
from rljob_api.job import Spec
from rljob_api.roles import reward_role

T = TypeVar("T")

MEMORY_REMEDY = (
    "For a consumer, lower training.maxTokensPerMicrobatch, set training.activationCheckpointing or add ranks. "
    "For a producer, see rollout.engineArgs."
)
_COLOUR = re.compile(r"\x1b\[\d+m")


def spawn(kind: type, resources: dict[str, float], strategy: Any) -> Any:
    custom = {name: amount for name, amount in resources.items() if name != "GPU"}
    options = {"num_cpus": 0, "num_gpus": resources.get("GPU", 0), "resources": custom, "max_concurrency": 100_000}
    return ray.remote(kind).options(**options, scheduling_strategy=strategy).remote()


async def answer(call: Awaitable[T], worker: str) -> T:
    """Raises our own errors as the worker raised them, WorkerLost if it died, and WorkerFailed for any other."""
    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, WorkerLost):  # an engine's, which quotes what ended it
            error.cause.out_of_memory |= quotes_out_of_memory(str(error.cause))
        if isinstance(error.cause, GroupFailed | UserError | WorkerLost):
            raise error.cause from None
        message = _failure(error, worker) + _ending(error.cause, worker)
        raise WorkerFailed(message, quotes_out_of_memory(str(error))) from None
    except UnserializableException as error:
        raise WorkerFailed(_failure(error, worker), quotes_out_of_memory(str(error))) from None
    except RayError as error:
        cause = "ran out of memory" if _is_memory(error) else "died, or its node did"
        raise WorkerLost(f"{worker} {cause}.", _is_memory(error)) from error


def _failure(error: RayError, worker: str) -> str:
    """What Ray raises is a subclass of the cause's class, and has the traceback only in its coloured text."""
    return f"{worker} failed:\n{_COLOUR.sub('', str(error))}"


def _ending(cause: BaseException, worker: str) -> str:
    """A status shows only an error's last line, and CUDA's errors end with advice on debugging."""
    first, _, rest = str(cause).strip().partition("\n")
    if _is_memory(cause) or "CUDA error: out of memory" in first:
        return f"\n{worker} ran out of accelerator memory. {MEMORY_REMEDY}"
    return f"\n{type(cause).__name__}: {first}" if first.startswith("CUDA error") and rest else ""


def _is_memory(error: BaseException) -> bool:
    return "OutOfMemory" in type(error).__name__  # torch's and Ray's


if TYPE_CHECKING:
    import torch


COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class WorkerConfig:
    spec: Spec
    code_folder: str | None
    context_length: int
    threads: int
    accelerated: bool
    env: tuple[tuple[str, str], ...] = ()

    def prepare_process(self) -> "torch.device":
        gc.set_threshold(GC_THRESHOLD)
        os.environ.update(_own_devices() | dict(self.env))
        if self.spec.staleness_bound:  # the roles may share cores, and a thread that spins would keep the other out
            os.environ.setdefault("GOMP_SPINCOUNT", "1000")
        os.environ.update(QUIET_ENV, OMP_NUM_THREADS=str(self.threads), HF_HUB_DISABLE_PROGRESS_BARS="1")
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or it warns of every peer that has no DNS name
        # Ray hands both streams to the driver, whose stdout is for data.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        logging.basicConfig(level=logging.WARNING, format="%(message)s")
        usercode.install(self.spec.code, self.code_folder)
        import torch

        torch.set_num_threads(self.threads)
        if not self.accelerated:
            return torch.device("cpu")
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None:
            raise RuntimeError("Ray gave this worker an accelerator, but torch finds none. Check the node's driver.")
        return torch.device(accelerator.type, 0)  # Ray shows each actor only its own


class RayStore:
    def put(self, chunk: Chunk) -> Any:
        return ray.put(chunk)


class Worker:
    def _prepare(self, setup: WorkerConfig) -> "torch.device":
        return setup.prepare_process()

    async def watch(self) -> None:
        """Ray fails this call the moment the process dies."""
        await asyncio.Event().wait()

    async def device_info(self) -> DeviceInfo:
        return DeviceInfo(ray.get_runtime_context().get_node_id(), _own_devices())


def _own_devices() -> dict[str, str]:
    """Ray sets these variables itself, unless an image or a shell has told it not to."""
    return {
        visible_devices_variable(resource): ",".join(ids)
        for resource, ids in ray.get_runtime_context().get_accelerator_ids().items()
        if ids
    }


class ProducerActor(Worker):
    async def start(self, setup: WorkerConfig, reward_models: Mapping[str, Sequence[Any]]) -> None:
        device = self._prepare(setup)
        from rljob.producer.engines import start_engine
        from rljob.producer.producer import Producer

        apart = {index: reward_models.get(reward_role(index)) for index in range(len(setup.spec.rewards))}
        calls = {index: _reward_model_client(actors) for index, actors in apart.items() if actors}
        with malloc_inherited():
            self._engine = await start_engine(setup.spec, device)
        self._producer = Producer(setup.spec, self._engine, setup.context_length, device, calls)
        self._groups: dict[int, asyncio.Task[Group]] = {}

    async def submit(self, tasks: dict[int, Task]) -> None:
        for key, task in tasks.items():
            self._groups[key] = asyncio.create_task(self._producer.generate(task))

    async def result(self, key: int) -> bytes:
        """As bytes, so that the driver's arrays are its own and not views of the object store."""
        try:
            return pickle.dumps(await self._groups[key], protocol=pickle.HIGHEST_PROTOCOL)
        finally:
            self._groups.pop(key, None)

    async def abandon(self, key: int) -> None:
        if group := self._groups.pop(key, None):
            group.cancel()

    async def load(self, version: int, handles: Sequence[Any]) -> None:
        await self._engine.update(version, await asyncio.gather(*handles))
        trim_now_and_then()

    async def sleep(self) -> None:
        await self._producer.sleep()

    async def wake(self) -> None:
        await self._producer.wake()

    async def close(self) -> None:
        await self._producer.close()
        await self._engine.close()


def _reward_model_client(actors: Sequence[Any]) -> Callable[[list[Message]], Awaitable[Any]]:
    """Asks a reward model's copies in turn."""
    lock = itertools.cycle(random.sample(actors, len(actors)))

    async def score(messages: list[Message]) -> Any:
        try:
            return await answer(next(lock).call.remote("score", messages), "The reward model")
        except (WorkerLost, RuntimeError) as error:  # the producer itself is well
            raise GroupFailed(str(error)) from None

    return score


class ServiceActor(Worker):
    """One copy of the image encoder or of a reward model. It has no state and no peers."""

    async def start(self, setup: WorkerConfig, role: str) -> None:
        device = self._prepare(setup)
        from rljob.consumer.vision import ImageEncoder
        from rljob.models.reward_model import RewardModel

        rewards = {reward_role(index): reward for index, reward in enumerate(setup.spec.rewards)}
        self._service = RewardModel(rewards[role], device) if role in rewards else ImageEncoder(setup.spec, device)

    async def call(self, method: str, *arguments: Any) -> Any:
        result = getattr(self._service, method)(*arguments)
        return await result if inspect.isawaitable(result) else result


class ConsumerActor(Worker):
    """One rank. The trainer lives on one thread, which leaves the event loop free to report background work."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "trainer")
        self._listener: socket.socket | None = None

    async def open_rendezvous(self) -> tuple[str, int]:
        """Called on rank 0. torch would listen on every address, and a port that we only named could be taken."""
        host = ray.util.get_node_ip_address()
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        return host, self._listener.getsockname()[1]

    async def start(
        self, setup: WorkerConfig, role: str, rank: int, rendezvous: tuple[str, int], shards: str | None
    ) -> list[str]:
        return await self._run(self._start, setup, role, rank, rendezvous, shards)

    async def call(self, method: str, *arguments: Any) -> Any:
        result = await self._run(getattr(self._trainer, method), *arguments)
        trim_now_and_then()
        return result

    async def capture(self, version: int) -> None:
        self._publishing: Future[WeightShard] = await self._run(self._capture, version)

    async def published(self) -> WeightShard:
        publishing = self._publishing
        del self._publishing  # its handles would keep the chunks in the store
        return await asyncio.wrap_future(publishing)

    async def save(self, url: str) -> None:
        self._saving: Future[None] = await self._run(self._trainer.save, url)

    async def saved(self) -> str | None:
        """Why the shards could not be written, if so."""
        try:
            await asyncio.wrap_future(self._saving)
        except Exception as error:
            return str(error) or repr(error)  # a timeout has no text
        return None

    async def export(self, url: str, adapter_url: str) -> str | None:
        """Why the model could not be written, if so."""
        try:
            await self.call("export", url, adapter_url)
        except OSError as error:
            return str(error) or repr(error)
        return None

    async def _run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    def _capture(self, version: int) -> Future[WeightShard]:
        return self._publisher.capture(version, self._trainer.weights())

    def _prepare(self, setup: WorkerConfig) -> "torch.device":
        # No two micro-batches have one shape, which would fragment the device. And pinned blocks would be rounded up
        # to a power of two. Engines must not have this: vLLM's sleep mode refuses it.
        if setup.accelerated and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
            os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True,pinned_max_round_threshold_mb:1")
        return setup.prepare_process()

    def _start(
        self, setup: WorkerConfig, role: str, rank: int, rendezvous: tuple[str, int], shards: str | None
    ) -> list[str]:
        device = self._prepare(setup)
        import torch
        import torch.distributed as dist

        from rljob.consumer.trainer import Trainer
        from rljob.weights.sender import WeightSender

        # Gloo would go by the host's name, which often resolves to loopback.
        for interface, addresses in psutil.net_if_addrs().items():
            if ray.util.get_node_ip_address() in (address.address for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        backend = "gloo"
        if setup.accelerated:
            torch.accelerator.set_device_index(device.index)
            backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
        ranks = setup.spec.worker_roles[role].ranks
        listener = self._listener.detach() if self._listener else None
        store = dist.TCPStore(*rendezvous, ranks, rank == 0, COLLECTIVE_TIMEOUT, master_listen_fd=listener)
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=COLLECTIVE_TIMEOUT)
        self._trainer = Trainer(setup.spec, device, role)
        self._publisher = WeightSender(RayStore())
        if shards:
            self._trainer.load(shards)
        return self._trainer.notices
