"""The engine on vLLM, whose scheduler and workers run in processes of their own."""

import asyncio
import itertools
import math
import os
import signal
import tempfile
from collections.abc import Coroutine, Sequence
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import vllm
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from rljob.core.episode import SamplingParams, StopReason
from rljob.core.images import decoded
from rljob.errors import GroupFailed, ProducerCrashed, UserError
from rljob.models.loading import ModelFiles, empty_model
from rljob.processes.lifetime import Watchdog
from rljob.producer.engines.base import Completion, Engine, Limits, OncePerGroup, Request
from rljob.producer.engines.vllm import internals
from rljob.producer.engines.vllm.launch import check_room, ignored_by_vllm, launch
from rljob.weights.format import Chunk
from rljob.weights.receiver import StagingBuffer, make_receiver
from rljob_api.job import Spec

T = TypeVar("T")


class VllmEngine(Engine):
    """A client of vLLM's `AsyncLLM`. Weights reach its workers through a staging buffer on the host."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        """Blocks until vLLM is up."""
        self._limits = Limits(spec.model)
        self._folder = tempfile.mkdtemp(prefix="rljob-vllm-")
        resource_tracker.ensure_running()  # it serves our whole process, so the watchdog must not take it for vLLM's
        self._watchdog = Watchdog([self._folder])  # vLLM's core would outlive us, and keep the accelerator
        try:
            self.llm = launch(spec, device, self._folder, self._watchdog.env)
            check_room(spec, self.llm.model_config.max_model_len, self._limits.context)
            self._receiver = make_receiver(spec.model, device)
            self.staging = StagingBuffer()
            self.staging.write(self._receiver.initial_slices())
            files = ModelFiles(spec.model, empty_model(spec.model, torch.float32))
            self._trained_keys = files.trained_keys()
            self._frozen_keys = files.frozen_keys()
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
        self._is_discarded = False  # the workers have lost their weights in a sleep
        self._loading = asyncio.Lock()
        # Requests wait here and not in vLLM, where one would keep the salt of weights that are gone when it starts.
        self._slots = asyncio.Semaphore(self.llm.vllm_config.scheduler_config.max_num_seqs)
        self._calls: set[asyncio.Task[Any]] = set()
        self._rendered = OncePerGroup(self._render)

    @classmethod
    async def start(cls, spec: Spec, device: torch.device) -> "VllmEngine":
        engine = await asyncio.to_thread(cls, spec, device)
        try:
            await engine._prepare(spec, device)
        except Exception:
            await engine.close()
            raise
        return engine

    async def generate(self, request: Request) -> Completion:
        self._require_awake()
        max_tokens = self._limits.max_length(request) - len(request.tokens)
        if self._is_discarded:
            await asyncio.shield(self._restore())  # a cancelled request must not leave it half done
        output = await self._call(self._sample(request, max_tokens))
        tokens = list(output.token_ids)
        if output.finish_reason not in ("stop", "length"):
            raise GroupFailed(f"vLLM ended a request with {output.finish_reason!r}")
        logprobs = [choices[token].logprob for token, choices in zip(tokens, output.logprobs, strict=True)]
        if not all(map(math.isfinite, logprobs)):
            raise GroupFailed("the model's logits are not finite")
        versions = [int(span.version) for span in output.weight_versions for _ in range(span.start, span.end)]
        return Completion(tokens, logprobs, versions, self._limits.stop_reason(request, tokens) or StopReason.STOP_TEXT)

    async def update(self, version: int, chunks: Sequence[Chunk]) -> None:
        self._require_awake()
        async with self._loading:
            with self._all_or_fail(f"the update to version {version}"):
                await asyncio.to_thread(lambda: self.staging.write(self._receiver.receive(version, chunks)))
                await self._call(self._swap(version))

    async def close(self) -> None:
        self._fail("the engine was closed")
        internals.stop_reading_outputs(self.llm)
        await asyncio.to_thread(self.llm.shutdown)
        self.staging.close()
        await asyncio.to_thread(self._watchdog.close)

    async def _offload(self, keep_weights: bool) -> None:
        if keep_weights:
            await self._call(self.llm.sleep(level=0))  # which only pauses
            if self._device.type != "cpu":
                await self._call(self.llm.release_kv_cache_memory())
                await self._call(self.llm.collective_rpc("empty_cache"))
        else:
            await self._call(self.llm.sleep(level=2))  # which saves the buffers alone
            self._is_discarded = True
        torch.accelerator.empty_cache()  # what merging an adapter left in this process

    async def _onload(self) -> None:
        await self._call(self.llm.wake_up())

    async def _restore(self) -> None:
        """Loads the weights that a sleep discarded, unless an update has done so."""
        async with self._loading:
            if self._is_discarded:
                with self._all_or_fail("waking"):
                    await self._call(self._reload())

    async def _reload(self) -> None:
        files = {}
        if self._is_discarded:
            files = self._frozen_keys if self.staging.tensors else self._frozen_keys | self._trained_keys
            files = {key: file for key, file in files.items() if key not in self.staging.tensors}
        await self.llm.collective_rpc("reload_staged", args=(self.staging.path, self.staging.tensors, files))
        self._is_discarded = False

    async def _prepare(self, spec: Spec, device: torch.device) -> None:
        if device.type == "cpu":
            await self.llm.collective_rpc("allow_chunked_prefill_on_cpu")
        await self.llm.update_weight_version("0")
        try:
            # Two tokens, since the CPU's linear attention fails on a prompt of one.
            await self.generate(Request([0, 1], SamplingParams(1, 0), seed=0))
        except GroupFailed as error:
            raise ProducerCrashed(f"vLLM's first request failed: {error}") from error
        internals.on_core_death(self.llm, self._note_death)  # calls to a dead core are never answered
        with self._all_or_fail("the trial of a weight update"):
            ignored = await self._call(self._ignored_tensors())
        if ignored:
            others = f" and {len(ignored) - 1} more tensors" if len(ignored) > 1 else ""
            raise ignored_by_vllm(spec, f"{min(ignored)}{others}")
        if self.staging.tensors:
            with self._all_or_fail("loading model.lora.path"):
                await self._call(self._swap(0))

    async def _ignored_tensors(self) -> set[str]:
        """The trained tensors that no worker reads as it reloads the model's files, the way that it takes updates."""
        await self.llm.pause_generation(mode="keep", clear_cache=False)
        unread = await self.llm.collective_rpc("unread_on_reload", args=(self._trained_keys,))
        await self.llm.resume_generation()
        return set.intersection(*map(set, unread))

    def _note_death(self) -> None:
        if not self._failure:
            cause = internals.recorded_errors(self._folder) or _how_it_ended(self._core.exitcode)
            self._fail(f"vLLM's process died: {cause}")

    async def _sample(self, request: Request, max_tokens: int) -> Any:
        stop = [text for text in request.sampling.stop if text]
        parameters = vllm.SamplingParams(
            max_tokens=max_tokens,
            temperature=request.sampling.temperature,
            top_p=request.sampling.top_p,
            top_k=min(request.sampling.top_k, self._limits.vocabulary),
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
        )
        try:
            async with self._slots:
                prompt = await self._prompt(request)
                # The salt hides what earlier weights left in the prefix cache. Clearing it would restart requests.
                prompt["cache_salt"] = str(self._updates)
                results = [each async for each in self.llm.generate(prompt, parameters, str(next(self._request_ids)))]
        except Exception as error:
            if internals.is_dead(self.llm, error):
                self._note_death()
            raise GroupFailed(f"vLLM refused a request: {error.__cause__ or error}") from error
        return results[-1].outputs[0]

    async def _prompt(self, request: Request) -> Any:
        tokens = list(map(int, request.tokens))
        if not request.images:
            return tokens_input(tokens)
        rendered = await self._rendered(request.images)
        self._limits.check_placeholders(request, rendered["prompt_token_ids"].count(self._limits.placeholder))
        return internals.with_images(tokens, rendered, self._limits.placeholder)

    async def _render(self, files: Sequence[bytes]) -> dict[str, Any]:
        images = await asyncio.to_thread(lambda: [decoded(file) for file in files])
        return await internals.render_images(self.llm, images, self._limits.placeholder)

    async def _swap(self, version: int) -> None:
        """Has the workers load the staging buffer, between two of the scheduler's steps."""
        await self.llm.pause_generation(mode="keep", clear_cache=False)
        self._updates += 1
        await self._reload()
        await self.llm.update_weight_version(str(version))
        await self.llm.resume_generation()
        self.worker_peak_bytes = max(await self.llm.collective_rpc("peak_bytes"))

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
