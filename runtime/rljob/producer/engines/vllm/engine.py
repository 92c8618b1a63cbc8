"""The engine on vLLM, whose scheduler and workers run in processes of their own."""

import asyncio
import bisect
import itertools
import math
import os
import tempfile
import time
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import psutil
import torch
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineDeadError

from rljob.core.episode import StopReason
from rljob.core.images import decoded
from rljob.errors import GroupFailed, ProducerCrashed, UserError
from rljob.models.loading import ModelFiles, empty_model
from rljob.models.resolve import load_config, model_folder
from rljob.producer.engine import Completion, Request
from rljob.producer.engines.arguments import ignored_by_vllm
from rljob.producer.engines.crashes import how_it_ended, recorded_errors
from rljob.producer.engines.health import Health
from rljob.producer.engines.lifeline import Lifeline, shared_memory_of
from rljob.producer.engines.limits import Limits
from rljob.producer.engines.once import OncePerGroup
from rljob.producer.engines.vllm.launch import check_room, launch
from rljob.weights.format import Chunk
from rljob.weights.receiver import StagingBuffer, make_receiver
from rljob_api.job import Spec

T = TypeVar("T")


class VllmEngine:
    def __init__(self, spec: Spec, device: torch.device) -> None:
        """Blocks until vLLM is up."""
        limits = Limits.load(model_folder(spec.model), load_config(spec.model), spec.model.trust_remote_code)
        self._lifeline = Lifeline(os.getpid(), tempfile.mkdtemp(prefix="rljob-vllm-"))
        try:
            self.llm = launch(spec, device, self._lifeline)
            self._limits = replace(limits, context=min(limits.context, self.llm.model_config.max_model_len))
            check_room(spec, self._limits.context, limits.context)
            self._receiver = make_receiver(spec.model, device)
            slices = self._receiver.initial_slices()
            self._trained_keys = ModelFiles(spec.model, empty_model(spec.model, torch.float32)).trained_keys()
        except BaseException as error:
            cause = recorded_errors(self._lifeline.folder)
            self._lifeline.cut()
            if cause and isinstance(error, Exception) and not isinstance(error, UserError):
                raise ProducerCrashed(f"vLLM did not start: {cause}") from error
            raise
        self._core = self.llm.engine_core.resources.engine_manager.processes[0]
        core = psutil.Process(self._core.pid)
        self._shared_memory = [path for each in (core, *core.children()) for path in shared_memory_of(each.pid)]
        self.staging = StagingBuffer()
        self.staging.write(slices)
        self._request_ids = itertools.count()
        self._updates = 0
        self.worker_peak_bytes = 0  # as of the latest update
        # Requests wait here and not in vLLM, where one would keep the salt of weights that are gone when it starts.
        self._seats = asyncio.Semaphore(self.llm.vllm_config.scheduler_config.max_num_seqs)
        self._calls: set[asyncio.Task[Any]] = set()
        self._health = Health(self._cancel_calls)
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
        self._health.require_awake()
        output = await self._call(self._sample(request, self._limits.max_length(request) - len(request.tokens)))
        tokens = list(output.token_ids)
        if output.finish_reason not in ("stop", "length"):
            raise GroupFailed(f"vLLM ended a request with {output.finish_reason!r}")
        logprobs = [choices[token].logprob for token, choices in zip(tokens, output.logprobs, strict=True)]
        if not all(map(math.isfinite, logprobs)):
            raise GroupFailed("the model's logits are not finite")
        versions = [int(span.version) for span in output.weight_versions for _ in range(span.start, span.end)]
        return Completion(tokens, logprobs, versions, self._limits.stop_reason(request, tokens) or StopReason.STOP_TEXT)

    async def update(self, version: int, chunks: Sequence[Chunk]) -> None:
        self._health.require_awake()
        with self._health.changing(f"the update to version {version}"):
            await asyncio.to_thread(lambda: self.staging.write(self._receiver.receive(version, chunks)))
            await self._call(self._swap(version))

    async def sleep(self) -> None:
        if not self._health.asleep:
            with self._health.changing("going to sleep"):
                self._health.asleep = True
                await self._call(self.llm.sleep(level=1))  # the weights go to the host, and the cache is dropped
                torch.accelerator.empty_cache()  # what merging an adapter left in this process

    async def wake(self) -> None:
        if self._health.asleep:
            with self._health.changing("waking"):
                await self._call(self.llm.wake_up())
                self._health.asleep = False

    async def close(self) -> None:
        self._health.fail("the engine was closed")
        if self.llm.output_handler:
            self.llm.output_handler.cancel()  # or it would log the core's end as a failure
        await asyncio.to_thread(self.llm.shutdown)
        self.staging.close()
        self._lifeline.cut()
        for path in self._shared_memory:  # workers that are split over a CPU leave some behind
            path.unlink(missing_ok=True)

    async def _prepare(self, spec: Spec, device: torch.device) -> None:
        if device.type == "cpu":
            await self.llm.collective_rpc("allow_chunked_prefill_on_cpu")
        await self.llm.update_weight_version("0")
        try:
            # Starts the task that reads the core's outputs. The CPU's linear attention fails on a prompt of one token.
            await self.generate(Request([0, 1], 1, 0, seed=0))
        except GroupFailed as error:
            raise ProducerCrashed(f"vLLM's first request failed: {error}") from error
        # Calls to a core that has died are never answered, but that task ends.
        self.llm.output_handler.add_done_callback(lambda _: self._note_death())
        with self._health.changing("the trial of a weight update"):
            ignored = await self._call(self._ignored_tensors())
        if ignored:
            others = f" and {len(ignored) - 1} more tensors" if len(ignored) > 1 else ""
            raise ignored_by_vllm(spec, f"{min(ignored)}{others}")
        if self.staging.tensors:
            with self._health.changing("loading model.lora.path"):
                await self._call(self._swap(0))

    async def _ignored_tensors(self) -> set[str]:
        """The trained tensors that no worker reads as it reloads the model's files, the way that it takes updates."""
        await self.llm.pause_generation(mode="keep", clear_cache=False)
        unread = await self.llm.collective_rpc("unread_on_reload", args=(self._trained_keys,))
        await self.llm.resume_generation()
        return set.intersection(*map(set, unread))

    def _note_death(self) -> None:
        if not self._health.failure:
            cause = recorded_errors(self._lifeline.folder) or how_it_ended(self._core.exitcode)
            self._health.fail(f"vLLM's process died: {cause}")

    async def _sample(self, request: Request, max_tokens: int) -> Any:
        stop = [text for text in request.stop if text]
        parameters = SamplingParams(
            max_tokens=max_tokens,
            temperature=request.temperature,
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
            async with self._seats:
                prompt = await self._prompt(request)
                # The salt hides what earlier weights left in the prefix cache. Clearing it would restart requests.
                prompt["cache_salt"] = str(self._updates)
                results = [each async for each in self.llm.generate(prompt, parameters, str(next(self._request_ids)))]
        except Exception as error:
            if isinstance(error, EngineDeadError) or self.llm.errored:
                self._note_death()
            raise GroupFailed(f"vLLM refused a request: {error.__cause__ or error}") from error
        return results[-1].outputs[0]

    async def _prompt(self, request: Request) -> Any:
        tokens = list(map(int, request.tokens))
        if not request.images:
            return tokens_input(tokens)
        # vLLM would expand our placeholders a second time, so it renders the images alone, and they are moved here.
        alone = await self._rendered(request.images)
        own, wanted = (
            [place for place, token in enumerate(each) if token == self._limits.placeholder]
            for each in (alone["prompt_token_ids"], tokens)
        )
        self._limits.check_placeholders(request, len(own))
        spans = []
        for span in alone["mm_placeholders"]["image"]:
            first = bisect.bisect_left(own, span.offset)
            spans.append(replace(span, offset=span.offset + wanted[first] - own[first]))
        return alone | {"prompt_token_ids": tokens, "mm_placeholders": {"image": spans}}

    async def _render(self, files: Sequence[bytes]) -> Any:
        """vLLM knows an image by its content, and encodes it once for all the requests that hold it."""
        images = await asyncio.to_thread(lambda: [decoded(file) for file in files])
        prompt = {"prompt_token_ids": [self._limits.placeholder] * len(images), "multi_modal_data": {"image": images}}
        return await self.llm.renderer.process_for_engine_async(prompt, time.time())

    async def _swap(self, version: int) -> None:
        await self.llm.pause_generation(mode="keep", clear_cache=False)
        self._updates += 1
        await self.llm.collective_rpc("reload_staged", args=(self.staging.path, self.staging.tensors))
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
        if self._health.failure and not task.cancelled():
            task.exception()  # marks it as seen
        self._health.require()
        return task.result()

    def _cancel_calls(self) -> None:
        for task in self._calls:
            task.cancel()
