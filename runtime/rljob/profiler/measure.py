"""Times one setup on workers that are ready for it."""

import asyncio
import math
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from rljob.core.batching import RankBatch
from rljob.core.episode import (
    ENGINE_LOGPROBS,
    LOSS_MASK,
    ROOT,
    VERSIONS,
    Episode,
    Group,
    Node,
    Prompt,
    SamplingParams,
    StopReason,
    Task,
)
from rljob.driver.buffer import training_task
from rljob.driver.preflight import Plan
from rljob.driver.train_step import TrainerGroup, plan_step, train_step
from rljob.errors import GroupFailed, WorkerFailed, quotes_out_of_memory
from rljob.models.resolve import load_config
from rljob.producer.engines.base import Request
from rljob.profiler.estimate import episode_tokens, estimate_rank
from rljob.profiler.gauge import Lengths
from rljob.profiler.setups import Setup
from rljob.stats.summary import Stats
from rljob_api.profile import Sweep
from rljob_api.roles import CONSUMER

T = TypeVar("T")
Order = Task | list[Request]  # for one group: a task to play and score, or bare requests

_FAILED_SHARE = 0.25  # of a run's groups. With more, its time would say little about a step's.


def random_group(lengths: Lengths, vocabulary: int, seed: int) -> Group:
    """A group of random tokens. Its rewards differ, or it would be spared the backward pass."""
    random = np.random.default_rng(seed)
    episodes = []
    for index, (tokens, sampled) in enumerate(lengths[1]):
        mask = np.arange(tokens) >= tokens - sampled
        logprobs = np.where(mask, -math.log(vocabulary), 0).astype(np.float32)
        versions = mask.astype(np.int32) - 1
        ids = random.integers(vocabulary, size=tokens, dtype=np.int32)
        node = Node(ROOT, ids, {LOSS_MASK: mask, ENGINE_LOGPROBS: logprobs, VERSIONS: versions})
        episodes.append(Episode([node], StopReason.END, reward=float(index % 2)))
    prompt = random.integers(vocabulary, size=lengths[0], dtype=np.int32)
    return Group(Prompt("synthetic", seed, [], None, {}), prompt, episodes)


class Bench(Protocol):
    """The workers of one setup at a time. Calls raise WorkerLost if one died, and RuntimeError if one failed."""

    shares_cores: bool  # whether the job's engines and trainers would compute on the same CPUs

    @property
    def trainers(self) -> Mapping[str, TrainerGroup]: ...

    async def acquire(self, setup: Setup, job: Plan) -> None:
        """Keeps the workers that can serve this setup, and starts the others. It waits for their pods."""

    async def load(self, setup: Setup, job: Plan) -> None:
        """Loads the models, unless they are loaded, and starts a new peak of memory."""

    async def generate(self, orders: Sequence[Sequence[Order]]) -> Sequence[Sequence[Lengths | GroupFailed]]:
        """Has each engine make a group for each of its own orders."""

    async def infer(self, batches: Sequence[RankBatch]) -> None:
        """Has each of the consumers' ranks run the policy's forward passes."""

    async def hand_over(self) -> None:
        """Has the workers give up their accelerators and take them back, as they do in each colocated step."""

    async def publish(self, version: int) -> Awaitable[Any]:
        """Returns once the trainers' weights are copied. The rest goes on in the background."""

    async def memory(self) -> tuple[int, int]:
        """The peak of the fullest rank or engine, and what it has."""

    async def watch(self) -> None:
        """Never returns."""

    def discard(self) -> None:
        """Ends the workers, whatever they are doing."""


class Measurement:
    """The timed runs of one setup. `on_progress` is called after each."""

    def __init__(self, setup: Setup, job: Plan, sweep: Sweep, bench: Bench, on_progress: Callable[[], None]) -> None:
        self._setup = setup
        self._job = job
        self._sweep = sweep
        self._bench = bench
        self._on_progress = on_progress
        self._spec = job.spec
        self._groups = setup.workload.prompts_per_step
        self._vocabulary = load_config(job.spec.model).get_text_config().vocab_size
        self.found: list[Lengths] = []  # by generation

    async def take(self, lengths: Sequence[Lengths]) -> dict[str, Any]:
        """The setup's figures. `lengths` are those that generation has found for its model and dataset, if any."""
        runs = range(self._sweep.warmups + self._sweep.repeats)
        if self._setup.phase == "generate":
            timed = [await self._generate(run * self._groups, self._groups) for run in runs]
        else:
            lengths = lengths or [self._assumed_lengths()]
            timed = [await self._compute(run, lengths) for run in runs]
        timed = timed[self._sweep.warmups :]
        seconds = [run["seconds"] for run in timed]
        result = {key: statistics.fmean(run[key] for run in timed) for key in timed[0]}
        result["tokens_per_second"] = result["tokens"] / result["seconds"]
        result["seconds_std"] = statistics.stdev(seconds) if len(seconds) > 1 else 0.0
        result |= {"seconds_min": min(seconds), "seconds_max": max(seconds)}
        result |= await self._for_planner(len(runs), result["seconds"], lengths)
        result["peak_memory_bytes"], result["memory_bytes"] = await self._bench.memory()
        return {key: value if value is True else round(value, 6) for key, value in result.items()}

    async def timed(self, work: Awaitable[T]) -> tuple[T, float]:
        """Its result and its seconds. Raises TimeoutError if it hangs."""
        began = time.perf_counter()
        result = await asyncio.wait_for(work, self._sweep.timeout_seconds)
        self._on_progress()
        return result, time.perf_counter() - began

    async def _for_planner(self, runs: int, seconds: float, lengths: Sequence[Lengths]) -> dict[str, float]:
        """The further figures that a recommendation needs, after `runs` runs that took `seconds` each."""
        facts: dict[str, float] = {}
        engines = self._setup.layout.data
        if self._setup.phase == "generate":
            facts["group_seconds"] = seconds
            if self._groups > engines:  # an engine with one group shows how little more engines could gain
                alone = await self._generate(runs * self._groups, engines)
                facts["group_seconds"] = min(seconds, alone["seconds"])
        elif self._setup.phase == "train":
            answers = [tokens for _, episodes in lengths for tokens, _ in episodes]
            facts["sharded_bytes"] = estimate_rank(self._spec, lengths[0][0], max(answers)).sharded
            if self._bench.shares_cores:
                facts["shares_cores"] = True
        if self._spec.producers.colocate and self._setup.phase != "inference":
            _, facts["handover_seconds"] = await self.timed(self._bench.hand_over())
        return facts

    async def _generate(self, first: int, count: int) -> dict[str, float]:
        """One run of generation. Each run and batch size has its own prompts, which no engine's cache has seen."""
        first += 1000 * self._groups
        engines = self._setup.layout.data
        seeds = [range(first + engine, first + count, engines) for engine in range(engines)]
        orders = [[self._order(seed) for seed in own] for own in seeds]
        answers, seconds = await self.timed(self._bench.generate(orders))
        outcomes = [outcome for answer in answers for outcome in answer]
        groups = [outcome for outcome in outcomes if not isinstance(outcome, GroupFailed)]
        failed = count - len(groups)
        if failed > count * _FAILED_SHARE:
            cause = next(" ".join(str(outcome).split()) for outcome in outcomes if isinstance(outcome, GroupFailed))
            raise WorkerFailed(f"{failed} of {count} groups failed. The first: {cause}", quotes_out_of_memory(cause))
        self.found += groups
        tokens = sum(sampled for _, episodes in groups for _, sampled in episodes)
        return {"tokens": tokens, "seconds": seconds, "failed_groups": failed}

    async def _compute(self, run: int, lengths: Sequence[Lengths]) -> dict[str, float]:
        """One run of inference, or of a step with the publishing of its weights."""
        seeds = range(run * self._groups, (run + 1) * self._groups)
        groups = [random_group(lengths[seed % len(lengths)], self._vocabulary, seed) for seed in seeds]
        tokens = sum(len(group.prompt_tokens) + len(episode.tokens) for group in groups for episode in group.episodes)
        if self._setup.phase == "inference":
            return {"tokens": tokens, "seconds": (await self.timed(self._infer(groups)))[1]}
        step = run + 1 + (self._spec.critic.warmup_steps if self._spec.critic else 0)  # in which the policy learns too
        _, seconds = await self.timed(train_step(groups, self._spec, self._bench.trainers, None, step, step))
        publishing, capture = await self.timed(self._bench.publish(step))
        _, rest = await self.timed(publishing)
        return {"tokens": tokens, "seconds": seconds, "capture_seconds": capture, "publish_seconds": capture + rest}

    async def _infer(self, groups: list[Group]) -> None:
        _, batches = plan_step(groups, self._spec, {}, 1, 1, None, Stats())
        await self._bench.infer(batches[CONSUMER])

    def _assumed_lengths(self) -> Lengths:
        prompt = self._setup.dataset.prompt_tokens
        answer = self._setup.dataset.answer_tokens
        if not (prompt and answer):
            prompt, answer = episode_tokens(self._job)
        return prompt, [(answer, answer)] * self._spec.rollout.samples_per_prompt

    def _order(self, seed: int) -> Order:
        if not self._setup.dataset.prompt_tokens:
            return training_task(self._spec, self._job.data.train.prompt(seed), seed)
        prompt, episodes = self._assumed_lengths()
        tokens = np.random.default_rng(seed).integers(self._vocabulary, size=prompt).tolist()
        temperature = self._spec.rollout.temperature
        return [
            Request(tokens, SamplingParams(answer, temperature), seed * len(episodes) + index, ignore_end=True)
            for index, (answer, _) in enumerate(episodes)
        ]
