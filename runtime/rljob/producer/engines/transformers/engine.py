"""The engine that needs only transformers."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from rljob.core.pictures import Picture
from rljob.cpu_tuning import pack_linear_layers
from rljob.errors import GroupFailed
from rljob.models.families import disable_cudnn_attention, model_class, sees_images
from rljob.models.images import Images
from rljob.models.loading import whole_model
from rljob.models.resolve import load_config
from rljob.models.routing import RoutingRecorder
from rljob.producer.engines import transformers_arguments
from rljob.producer.engines.base import (
    CPU_CACHE_BYTES,
    Completion,
    Engine,
    Limits,
    OncePerImage,
    Request,
    reserved_bytes,
)
from rljob.producer.engines.transformers.batch import Batch, Row
from rljob.producer.engines.transformers.decoder import make_decoder
from rljob.producer.engines.transformers.images import PromptImages, Tower
from rljob.producer.engines.transformers.weights import ModelWeights
from rljob.weights.format import Chunk, TensorSlice
from rljob.weights.receiver import make_receiver
from rljob_api.job import Spec

log = logging.getLogger(__name__)

_FREE_MEMORY_SHARE = 0.6  # of an accelerator, for the cache. The rest is for activations and logits.


class TransformersEngine(Engine):
    """Runs the trainer's own model class. The model lives on one thread, and the event loop hands it work."""

    def __init__(self, spec: Spec, device: torch.device, thread: ThreadPoolExecutor) -> None:
        """Call it on `thread`, as `start` does."""
        if device.type != "cpu":
            torch.accelerator.set_device_index(device.index or 0)
        disable_cudnn_attention()
        config = load_config(spec.model)
        self.model, _ = whole_model(spec.model, model_class(config), config, device.type)
        self.model.to(device).requires_grad_(False)
        self._device = device
        self.weights = ModelWeights(self.model, device, spec.rollout)
        self._receiver = make_receiver(spec.model, device)
        self.weights.write(self._receiver.initial_slices(), {})
        pack_linear_layers(self.model)
        self._limits = Limits(spec.model)
        with torch.inference_mode():
            decoder = make_decoder(self.model, spec.model.flash_linear_attention)
        arguments = transformers_arguments(spec)
        max_tokens = arguments.max_batch_tokens or _cache_bytes(spec, device) // decoder.token_bytes
        self._batch = Batch(decoder, self._limits, arguments.max_batch_size, max_tokens)
        self._batch.recorder = RoutingRecorder(self.model) if spec.rollout.replay_routing else None
        self._thread = thread
        self._tower = Tower(self.model, Images(spec.model)) if sees_images(config) else None
        self._tower_changes = spec.trains_tower
        self._encoded = OncePerImage(self._encode)
        self._arrivals: list[Row] = []
        self._unfinished: set[Row] = set()
        self._runner: asyncio.Task[None] | None = None

    @classmethod
    async def start(cls, spec: Spec, device: torch.device) -> "TransformersEngine":
        thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        return await asyncio.wrap_future(thread.submit(cls, spec, device, thread))

    async def generate(self, request: Request) -> Completion:
        self._require_awake()
        row = Row(request, self._limits.max_length(request))
        if self.weights.is_discarded:
            await asyncio.shield(self._restore())  # a cancelled request must not leave it half done
        if self._tower and request.images:
            for picture in request.images:
                await self._encoded(picture)
            row.images = PromptImages(self._tower, request.tokens, request.images)
            self._require_awake()
        self._arrivals.append(row)
        self._unfinished.add(row)
        # A new task first runs in the loop's next turn, so this turn's requests reach an idle batch together.
        if not self._runner:
            self._runner = asyncio.create_task(self._run())
        try:
            await row.finished.wait()
        finally:
            row.abandoned = True
            self._unfinished.remove(row)
        self._require_alive()
        if row.broken or row.stop_reason is None:
            raise GroupFailed("the model's logits are not finite")
        routed = np.concatenate(row.routed_experts) if request.sampling.keeps_routing else None
        return Completion(row.tokens, row.logprobs, row.versions, row.stop_reason, row.masks, routed, row.cached_tokens)

    async def update(self, version: int, chunks: Iterable[Chunk]) -> None:
        self._require_awake()
        with self._all_or_fail(f"the update to version {version}"):
            slices = await asyncio.to_thread(self._receiver.receive, version, chunks)
            await self._on_thread(self._swap, version, slices)

    async def close(self) -> None:
        self._fail("the engine was closed")
        await asyncio.to_thread(self._thread.shutdown)

    async def _offload(self, keep_weights: bool) -> None:
        if self._runner:  # rows that were cancelled hold their cache for one more step
            await self._runner
        self._batch.prefixes.shrink(0)
        if not keep_weights:
            await self._on_thread(self.weights.discard)
        if self._device.type != "cpu":
            await self._on_thread(torch.accelerator.empty_cache)

    async def _onload(self) -> None:
        """Leaves discarded weights to the next update, which replaces them, or to the next request."""

    async def _restore(self) -> None:
        with self._all_or_fail("waking"):
            await self._on_thread(self.weights.restore)

    def _swap(self, version: int, slices: Sequence[TensorSlice]) -> None:
        """Writes a version, between two steps. Running rows keep their cache, and no later request gets it."""
        self.weights.write(slices, self._receiver.checksums)
        pack_linear_layers(self.model)
        self._batch.version = version
        self._batch.prefixes.shrink(0)
        if self._tower and self._tower_changes:
            self._tower.forget()

    async def _encode(self, picture: Picture) -> None:
        """Encodes an image before its rows join the batch, where an error would end the engine."""
        assert self._tower
        try:
            inputs = await asyncio.to_thread(self._tower.processor.inputs, picture.file)
            self._require_awake()
            await self._on_thread(self._tower.encode, picture, inputs)
        except Exception as error:
            self._require_alive()
            raise GroupFailed(f"an image could not be encoded: {error}") from None

    async def _run(self) -> None:
        try:
            while not self._failure and (self._arrivals or self._batch.busy):
                arrivals = self._arrivals
                self._arrivals = []
                for row in await self._on_thread(self._batch.step, arrivals):
                    row.finished.set()
        except Exception as error:
            log.exception("The engine failed")
            self._fail(f"the engine failed: {type(error).__name__}: {error}")
        finally:
            self._runner = None

    def _on_thread(self, work: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._thread.submit(work, *arguments))

    def _release_callers(self) -> None:
        for row in self._unfinished:
            row.finished.set()


def _cache_bytes(spec: Spec, device: torch.device) -> int:
    if device.type == "cpu":
        return CPU_CACHE_BYTES
    free, _ = torch.accelerator.get_memory_info(device)
    return int(max(0, free - reserved_bytes(spec, device.type)) * _FREE_MEMORY_SHARE)
