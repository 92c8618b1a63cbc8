"""The engine on vLLM, whose scheduler and workers run in processes of their own."""

import asyncio
import itertools
import logging
import math
import os
import signal
import tempfile
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import vllm
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from rljob.core.episode import SamplingParams, StopReason
from rljob.core.images import decoded
from rljob.core.pictures import Picture
from rljob.errors import GroupFailed, ProducerCrashed, UserError
from rljob.models.images import Images
from rljob.models.loading import ModelFiles, empty_model
from rljob.processes.lifetime import Watchdog
from rljob.producer.engines.base import Completion, Engine, Limits, OncePerImage, Request, some_of
from rljob.producer.engines.vllm import internals
from rljob.producer.engines.vllm.adapter import ServedAdapter
from rljob.producer.engines.vllm.launch import check_room, ignored_by_vllm, launch, with_a_mask
from rljob.producer.engines.vllm.weights import VllmWeights
from rljob.weights.format import Chunk
from rljob.weights.receiver import make_receiver
from rljob_api.job import Spec

log = logging.getLogger(__name__)

T = TypeVar("T")

_PROBE_TEXT = (
    "A baker had 48 loaves in the morning. She sold half of them before noon, gave 5 to her neighbour, and baked 12 "
    "more. How many are left? First, 48 / 2 = 24. Then 24 - 5 + 12 = 31, so the answer is 31 loaves."
)
_PROBE_TOLERANCE = 0.01  # of a log-probability on average, between two runs on the same weights


class _LostInSleep(Exception):
    """A reload does not bring back all that vLLM discards with its weights."""


class VllmEngine(Engine):
    """A client of vLLM's `AsyncLLM`. Weights reach its workers through shared memory on the host."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        """Blocks until vLLM is up."""
        self._limits = Limits(spec.model)
        self._folder = tempfile.mkdtemp(prefix="rljob-vllm-")
        resource_tracker.ensure_running()  # it serves our whole process, so the watchdog must not take it for vLLM's
        self._watchdog = Watchdog([self._folder])  # vLLM's core would outlive us, and keep the accelerator
        try:
            self.adapter = None
            if _serves_adapter(spec, device):
                self.adapter = ServedAdapter(spec.model, device, f"{self._folder}/adapter")
            adapter_args = self.adapter.engine_args if self.adapter else {}
            self.llm = launch(spec, device, adapter_args, self._folder, self._watchdog.env)
            check_room(spec, self.llm.model_config.max_model_len, self._limits.context)
            self._receiver = make_receiver(spec.model, device)
            self._files = ModelFiles(spec.model, empty_model(spec.model, torch.float32), spec.trains_tower)
            self._images = Images(spec.model) if self._limits.placeholder is not None else None
            self._trained_keys = self._files.trained_keys()
        except BaseException as error:
            cause = internals.recorded_errors(self._folder)
            self._watchdog.close()
            if cause and isinstance(error, Exception) and not isinstance(error, UserError):
                raise ProducerCrashed(f"vLLM did not start: {cause}") from error
            raise
        self._limits.context = min(self._limits.context, self.llm.model_config.max_model_len)
        self._core = internals.core_process(self.llm)
        core = psutil.Process(self._core.pid)
        for process in (core, *core.children()):
            self._watchdog.add_paths(shared_memory_of(process.pid))
        self._request_ids = itertools.count()
        self._device = device
        self._updates = 0
        may_patch = spec.rollout.patch_weights and not spec.model.lora
        self.weights = VllmWeights(self.llm, self._files, spec.producers.parallelism.tensor, may_patch)
        self._may_discard = spec.rollout.discard_weights and not self.adapter  # whose base weights are never replaced
        self._loading = asyncio.Lock()
        # Requests wait here and not in vLLM, where one would keep the salt of weights that are gone when it starts.
        self._slots = asyncio.Semaphore(self.llm.vllm_config.scheduler_config.max_num_seqs)
        self._calls: set[asyncio.Task[Any]] = set()
        self._rendered = OncePerImage(self._render)
        self._tower_changes = spec.trains_tower

    @classmethod
    async def start(cls, spec: Spec, device: torch.device) -> "VllmEngine":
        """Starts vLLM, and starts it again without a fast path that fails its trial."""
        try:
            return await cls._start_as_asked(spec, device)
        except Exception as error:
            if _serves_adapter(spec, device):
                plainer = {"merge_lora": True}
                notice = f"vLLM cannot serve model.lora as an adapter, so it is merged at each update: {error}"
            elif isinstance(error, _LostInSleep):
                plainer = {"discard_weights": False}
                notice = f"vLLM saves its weights to the host whenever it frees them: {error}"
            else:
                raise
        rollout = spec.rollout.model_copy(update=plainer)
        engine = await cls.start(spec.model_copy(update={"rollout": rollout}), device)
        log.warning("%s", notice)  # only now is it clear that the fast path was to blame
        return engine

    @classmethod
    async def _start_as_asked(cls, spec: Spec, device: torch.device) -> "VllmEngine":
        engine = await asyncio.to_thread(cls, spec, device)
        try:
            await engine._prepare(spec)
        except Exception:
            await engine.close()
            raise
        return engine

    async def generate(self, request: Request) -> Completion:
        self._require_awake()
        max_tokens = self._limits.max_length(request) - len(request.tokens)
        if self.weights.is_discarded:
            await asyncio.shield(self._restore())  # a cancelled request must not leave it half done
        result = await self._call(self._sample(request, max_tokens))
        output = result.outputs[0]
        tokens = list(output.token_ids)
        if output.finish_reason not in ("stop", "length"):
            raise GroupFailed(f"vLLM ended a request with {output.finish_reason!r}")
        logprobs = [choices[token].logprob for token, choices in zip(tokens, output.logprobs, strict=True)]
        if not all(map(math.isfinite, logprobs)):
            raise GroupFailed("the model's logits are not finite")
        versions = [int(span.version) for span in output.weight_versions for _ in range(span.start, span.end)]
        stop_reason = self._limits.stop_reason(request, tokens) or StopReason.STOP_TEXT
        kept = output.sampling_mask.token_ids if request.sampling.keeps_masks and output.sampling_mask else []
        masks = [np.array(ids, np.int32).tobytes() for ids in kept]
        routed = output.routed_experts if request.sampling.keeps_routing else None
        return Completion(tokens, logprobs, versions, stop_reason, masks, routed, result.num_cached_tokens or 0)

    async def update(self, version: int, chunks: Iterable[Chunk]) -> None:
        self._require_awake()
        async with self._loading:
            with self._all_or_fail(f"the update to version {version}"):
                if self.adapter:
                    await self.adapter.stage(version, chunks)
                else:
                    await self.weights.stage(self._receiver.stream(version, chunks), lambda: self._receiver.checksums)
                await self._call(self._swap(version))

    async def close(self) -> None:
        self._fail("the engine was closed")
        internals.stop_reading_outputs(self.llm)
        await asyncio.to_thread(self.llm.shutdown)
        await asyncio.to_thread(self.weights.close)
        await asyncio.to_thread(self._watchdog.close)

    async def _offload(self, keep_weights: bool) -> None:
        if keep_weights:
            await self._call(self.llm.sleep(level=0))  # which only pauses
            if self._device.type != "cpu":
                await self._call(self.llm.release_kv_cache_memory())
                await self._call(self.llm.collective_rpc("empty_cache"))
        elif self._may_discard:
            await self._call(self.llm.sleep(level=2))  # which saves the buffers alone
            self.weights.is_discarded = True
        else:
            await self._call(self.llm.sleep(level=1))  # the weights go to pinned memory
        if self._device.type != "cpu":
            torch.accelerator.empty_cache()  # what merging an adapter left in this process

    async def _onload(self) -> None:
        await self._call(self.llm.wake_up())

    async def _restore(self) -> None:
        """Loads the weights that a sleep discarded, unless an update has done so."""
        async with self._loading:
            if self.weights.is_discarded:
                with self._all_or_fail("waking"):
                    await self._call(self.weights.load())

    async def _prepare(self, spec: Spec) -> None:
        await self.llm.collective_rpc("prepare")
        await self.llm.update_weight_version("0")
        if self.adapter:
            await self.adapter.stage_initial()
        try:
            # Two tokens, since the CPU's linear attention fails on a prompt of one.
            await self.generate(Request([0, 1], SamplingParams(1, 0), seed=0))
        except GroupFailed as error:
            raise ProducerCrashed(f"vLLM's first request failed: {error}") from error
        internals.on_core_death(self.llm, self._note_death)  # calls to a dead core are never answered
        if self.adapter:
            await self._call(self._try_adapter(self.adapter))
        await self._try_reloading(spec)
        with self._all_or_fail("loading model.lora"):
            if self.adapter:
                await self.adapter.stage_initial()
                await self._call(self._swap(0))
            elif slices := await asyncio.to_thread(self._receiver.initial_slices):
                await self.weights.stage(slices, dict)
                await self._call(self._swap(0))

    async def _try_adapter(self, adapter: ServedAdapter) -> None:
        """Compares a trial adapter, served, with the same merged. It leaves that in the weights."""
        merged = await adapter.stage_trial()
        await adapter.load(self.llm)
        base = await self._probe()
        served = await self._probe(adapter)
        async with self._paused():
            await self.weights.load_once(merged)
        adapter.judge_trial(base, served, await self._probe())

    async def _try_reloading(self, spec: Spec) -> None:
        """Takes the model's files as an update, after discarding the weights if it may. The model must be the same."""
        discards = spec.producers.colocate and self._may_discard
        with self._all_or_fail("the trial of a weight update"):
            before = await self._call(self._probe()) if discards or self.weights.may_patch else torch.empty(0)
            if discards:
                await self._call(self.llm.sleep(level=2))
                await self._call(self.llm.wake_up())
            ignored = await self._call(self._ignored_tensors(with_extras=discards))
            if self.weights.patched and not await self._is_same(before):
                log.warning("Patching vLLM's weights changes the model unlike a reload, so each update is reloaded.")
                self.weights.stop_patching()
                await self._call(self._ignored_tensors())
        if ignored:
            raise ignored_by_vllm(spec, some_of(ignored))
        if discards and not await self._is_same(before):
            raise _LostInSleep("after they are discarded, a reload does not bring the same model back")

    async def _ignored_tensors(self, with_extras: bool = False) -> set[str]:
        """Reloads the model's files. Returns the trained tensors that no worker has read."""
        files = self._files.keys_besides(()) | self._trained_keys | (self._files.extra_keys() if with_extras else {})
        async with self._paused():
            return self._trained_keys.keys() & await self.weights.try_reloading(files, self._trained_keys)

    async def _is_same(self, probed: torch.Tensor) -> bool:
        return (await self._call(self._probe()) - probed).abs().mean().item() <= _PROBE_TOLERANCE

    async def _probe(self, adapter: ServedAdapter | None = None) -> torch.Tensor:
        """The log-probabilities of a fixed text, [tokens]."""
        tokens = self._limits.tokenizer.encode(_PROBE_TEXT)[: self._limits.context - 1]
        name = str(next(self._request_ids))
        parameters = vllm.SamplingParams(max_tokens=1, top_k=1, prompt_logprobs=0, detokenize=False)
        prompt = tokens_input(tokens, cache_salt=f"probe {name}")
        outputs = self.llm.generate(prompt, parameters, name, lora_request=adapter and adapter.request)
        found = [each async for each in outputs][-1].prompt_logprobs
        return torch.tensor([found[place][token].logprob for place, token in enumerate(tokens) if place])

    def _note_death(self) -> None:
        if not self._failure:
            cause = internals.recorded_errors(self._folder) or _how_it_ended(self._core.exitcode)
            self._fail(f"vLLM's process died: {cause}")

    async def _sample(self, request: Request, max_tokens: int) -> Any:
        sampling = request.sampling
        if self.llm.model_config.return_sampling_mask:
            sampling = with_a_mask(sampling, self._limits.vocabulary)
        stop = [text for text in sampling.stop if text]
        parameters = vllm.SamplingParams(
            max_tokens=max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=min(sampling.top_k, self._limits.vocabulary),
            seed=request.seed % 2**63,
            logprobs=0,
            flat_logprobs=True,
            ignore_eos=True,  # in favour of the tokens that both engines stop at
            stop_token_ids=self._limits.last_tokens(request),
            stop=stop,
            detokenize=bool(stop),
            skip_special_tokens=False,
            spaces_between_special_tokens=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            routed_experts_prompt_start=request.routing_start if sampling.keeps_routing else len(request.tokens) - 1,
        )
        try:
            async with self._slots:
                prompt = await self._prompt(request)
                # The salt hides what earlier weights left in the prefix cache. Clearing it would restart requests.
                prompt["cache_salt"] = str(self._updates)
                adapter = self.adapter and self.adapter.request
                outputs = self.llm.generate(prompt, parameters, str(next(self._request_ids)), lora_request=adapter)
                results = [each async for each in outputs]
        except Exception as error:
            if internals.is_dead(self.llm, error):
                self._note_death()
            raise GroupFailed(f"vLLM refused a request: {error.__cause__ or error}") from error
        return results[-1]

    async def _prompt(self, request: Request) -> Any:
        tokens = list(map(int, request.tokens))
        if not request.images:
            return tokens_input(tokens)
        rendered = [await self._rendered(picture) for picture in request.images]
        salt = str(self._updates) if self._tower_changes else ""
        return internals.with_images(tokens, rendered, self._limits.placeholder, salt)

    async def _render(self, picture: Picture) -> dict[str, Any]:
        assert self._images
        image = await asyncio.to_thread(decoded, picture.file)
        rendered = await internals.render_image(self.llm, image, self._images.mark_id)
        features = rendered["prompt_token_ids"].count(self._limits.placeholder)
        if features != picture.placeholders:
            raise GroupFailed(f"it makes {features} features of an image, and transformers {picture.placeholders}")
        return rendered

    async def _swap(self, version: int) -> None:
        """Has the workers load what is staged, between two of the scheduler's steps."""
        async with self._paused():
            self._updates += 1
            await (self.adapter.load(self.llm) if self.adapter else self.weights.load())
            await self.llm.update_weight_version(str(version))
        self.worker_peak_bytes = max(await self.llm.collective_rpc("peak_bytes"))

    @asynccontextmanager
    async def _paused(self) -> AsyncIterator[None]:
        """Running requests keep their KV cache. After an error they stay paused, as the weights may be half changed."""
        await self.llm.pause_generation(mode="keep", clear_cache=False)
        yield
        await self.llm.resume_generation()

    async def _call(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits the work, but raises ProducerCrashed as soon as the engine has failed."""
        task = asyncio.create_task(work)
        self._calls.add(task)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._calls.discard(task)
        if self._failure and not task.cancelled():
            task.exception()  # marks it as seen
        self._require_alive()
        return task.result()

    def _release_callers(self) -> None:
        for task in self._calls:
            task.cancel()


def _serves_adapter(spec: Spec, device: torch.device) -> bool:
    """Whether vLLM is to serve `model.lora` unmerged. On a CPU it copies the adapter for each token, which is slow."""
    merges = device.type == "cpu" if spec.rollout.merge_lora is None else spec.rollout.merge_lora
    return bool(spec.model.lora) and not merges


def _how_it_ended(exit_code: int | None) -> str:
    if exit_code is None:
        return "it gave no reason"
    if exit_code >= 0:
        return f"it exited with code {exit_code}"
    hint = ", as when memory runs out" if exit_code == -signal.SIGKILL else ""
    return f"it was ended by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"


def shared_memory_of(pid: int) -> list[Path]:
    """The files in /dev/shm that the process has mapped. A semaphore is mapped under another name, hence the inodes."""
    try:
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return []
    inodes = {int(line.split()[4]) for line in lines if " /dev/shm/" in line}
    return [Path(entry) for entry in os.scandir("/dev/shm") if entry.inode() in inodes]
