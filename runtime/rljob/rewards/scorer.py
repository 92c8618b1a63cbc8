"""A job's rewards, their weighted sum, and which of them says whether an episode is correct."""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rljob.core.episode import Message
from rljob.errors import GroupFailed
from rljob.processes.pool import CallFailed, Pool, all_or_none, stats_to
from rljob.redaction import redact
from rljob.rewards import code, functions, harbor, text
from rljob.rewards.functions import LARGEST_REWARD, RewardInputs, RewardResult, as_result
from rljob.rewards.settings import arguments_of
from rljob.sandbox import Sandbox, SandboxFailed
from rljob.stats.summary import Stats
from rljob_api.job import Spec
from rljob_api.pods import bytes_of
from rljob_api.rewards import Reward, reward_names

ENVIRONMENT_PART = "environment"
PROGRAM_PART = "program"

RewardModelClient = Callable[[list[Message]], Awaitable[tuple[float, bool]]]
"""A reward model, wherever it lives. It gives a score and whether it had to cut the text, or raises GroupFailed."""

_Function = Callable[[list[RewardInputs], bool], Awaitable[list[RewardResult] | None]]  # as `functions.prepare` makes

_CALL_SECONDS = 60
_MOST_CALLS = 1024
_IN_PROCESSES = {
    "math": "rljob.rewards.math:score",
    "exact": "rljob.rewards.text:exact",
    "regex": "rljob.rewards.text:regex",
    "http": "rljob.rewards.http:score",
}

_CORRECTNESS = re.compile(r"(?<![a-z])(acc|accuracy|correct|correctness)(?![a-z])", re.IGNORECASE)
_STYLE = re.compile(
    r"(?<!in)format|(?<![a-z])(len|length|brevity|style|penalty|tags?|xml(count)?)(?![a-z])", re.IGNORECASE
)
_CORRECTNESS_PARTS = ("accuracy", "acc", "correct")


@dataclass(frozen=True)
class Score:
    """What all of a job's rewards made of one episode."""

    reward: float
    parts: dict[str, float]  # before weighting
    notes: dict[str, dict[str, str | None]]  # by reward
    is_correct: bool | None  # None where the reward that judges correctness skipped the episode


@dataclass(frozen=True)
class Scoring:
    """An episode whose rewards are being called."""

    inputs: RewardInputs
    from_environment: float | None
    results: dict[str, RewardResult | None]  # by reward; None until one that takes the whole group has been called

    @property
    def waiting_for(self) -> list[str]:
        return [name for name, result in self.results.items() if result is None]


class _Evidence(NamedTuple):
    """The signs that a reward judges correctness, the strongest first."""

    is_named_accuracy: bool
    is_built_in_verifier: bool
    is_named_so: bool
    is_filtered_by: bool
    reads_the_answer: bool
    has_a_scale: bool  # a reward model's score has no value that means "correct"
    weight: float
    reads_the_row: bool


class Scorer:
    """Calls a job's rewards. It counts their failures in `stats`, since the groups that they fail carry none."""

    def __init__(
        self, spec: Spec, sandbox: Sandbox, stats: Stats, reward_models: Mapping[int, RewardModelClient] | None = None
    ) -> None:
        """`reward_models` has one for each reward of type `model`, by its index."""
        self._sandbox = sandbox
        self._stats = stats
        self._rewards = dict(zip(reward_names(spec.rewards), spec.rewards, strict=True))
        self._has_teacher = spec.teacher is not None
        self._filtered_by = spec.algorithm.filter.reward if spec.algorithm.filter else None
        self._pools: list[Pool] = []
        self._group_rewards: set[str] = set()  # found by calling, since only their own processes import them
        self._functions = {
            name: self._function(name, reward, f"rewards[{index}]", (reward_models or {}).get(index))
            for index, (name, reward) in enumerate(self._rewards.items())
        }
        if any(agent.program for agent in spec.data.agents(spec.agent).values()):
            self._rewards[PROGRAM_PART] = Reward.model_construct(type="python")  # weighed like one, but never called

    async def score(self, source: str, inputs: RewardInputs, from_environment: float | None = None) -> Score:
        """Scores an episode that is a group of its own. Raises GroupFailed, as do the three stages below."""
        scoring = await self.begin(source, inputs, from_environment)
        await self.compare([scoring])
        return self.weigh(scoring)

    async def begin(
        self,
        source: str,
        inputs: RewardInputs,
        from_environment: float | None = None,
        from_program: RewardResult | None = None,
    ) -> Scoring:
        """Calls the source's rewards that score an episode alone, which need not wait for the rest of its group."""
        inputs = inputs | {"source": source}
        names = [name for name in self._functions if self._rewards[name].applies_to(source)]
        returned = await all_or_none(self._call(name, [inputs], is_whole_group=False) for name in names)
        results = {name: each[0] if each else None for name, each in zip(names, returned, strict=True)}
        if from_program and (from_program.reward is not None or from_program.notes):
            results[PROGRAM_PART] = replace(_redacted(from_program), reads_the_answer=True, reads_the_row=True)
        return Scoring(inputs, from_environment, results)

    async def compare(self, group: Sequence[Scoring]) -> None:
        """Calls the rewards that take a whole group."""
        names = group[0].waiting_for
        episodes = [each.inputs for each in group]
        returned = await all_or_none(self._call(name, episodes, is_whole_group=True) for name in names)
        for name, results in zip(names, returned, strict=True):
            for scoring, result in zip(group, results or [], strict=True):
                scoring.results[name] = result

    def weigh(self, scoring: Scoring) -> Score:
        """The weighted sum of an episode's rewards, once all have been called."""
        assert not scoring.waiting_for
        results = {name: result for name, result in scoring.results.items() if result}
        from_environment = scoring.from_environment
        total = from_environment or 0.0
        parts: dict[str, float] = {}
        for name, result in results.items():
            if result.reward is None:
                (stats_to.get() or self._stats).total(f"reward_skips/{name}", 1)
                continue
            parts[name] = result.reward
            total += self._rewards[name].weight * result.reward
            for part, value in result.parts.items():
                parts[f"{name}/{part}" if part in (*parts, *self._rewards, ENVIRONMENT_PART) else part] = value
        if from_environment is None:
            self._require_a_score(results)
        else:
            parts[ENVIRONMENT_PART] = from_environment
        if abs(total) > LARGEST_REWARD:
            raise GroupFailed(f"the rewards add up to {total:g}, which is over {LARGEST_REWARD:g} in size")
        notes = {name: result.notes for name, result in results.items() if result.notes}
        return Score(total, parts, notes, self._is_correct(results, from_environment))

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self._pools))

    def _require_a_score(self, results: dict[str, RewardResult]) -> None:
        """A reward of weight 0 only reports, so it does not stand in for one that counts."""
        if self._has_teacher and not results.keys() - {PROGRAM_PART}:
            return
        counting = {name: result for name, result in results.items() if self._rewards[name].weight} or results
        if any(result.reward is not None for result in counting.values()):
            return
        notes = {name: f" with {result.notes}" if result.notes else "" for name, result in counting.items()}
        said = "; ".join(f"{name!r} gave None{note}" for name, note in notes.items())
        raise GroupFailed(f"no reward scored the episode: {said or 'none applies to its source'}")

    async def _call(self, name: str, episodes: list[RewardInputs], is_whole_group: bool) -> list[RewardResult] | None:
        """One reward alone. None if it needs the whole group, and this is not."""
        if name in self._group_rewards and not is_whole_group:
            return None
        try:
            results = await self._functions[name](episodes, is_whole_group)
        except (CallFailed, GroupFailed, SandboxFailed, ValueError) as error:
            self._stats.total(f"reward_errors/{name}", 1)
            raise GroupFailed(f"reward {name!r} failed: {redact(str(error))}") from None
        if results is None:
            self._group_rewards.add(name)
            return None
        return [_redacted(each) for each in results]

    def _function(self, name: str, reward: Reward, field: str, reward_model: RewardModelClient | None) -> _Function:
        args = arguments_of(reward, field)
        seconds = reward.timeout_seconds
        places = asyncio.Semaphore(reward.concurrency or _MOST_CALLS)

        async def match(inputs: RewardInputs) -> RewardResult:
            return as_result(text.exact(inputs["completion"], inputs["answer"], **args))

        async def test(inputs: RewardInputs) -> RewardResult:
            async with places:
                returned = await code.score(
                    self._sandbox, inputs["completion"], inputs["answer"], seconds, row=inputs["row"], **args
                )
            return as_result(returned)

        async def verify(inputs: RewardInputs) -> RewardResult:
            async with places:
                return as_result(await harbor.score(inputs.get("container"), inputs["row"], seconds, field, **args))

        async def ask_model(inputs: RewardInputs) -> RewardResult:
            assert reward_model
            try:
                async with places, asyncio.timeout(seconds):
                    score, was_cut = await reward_model(inputs["messages"])
            except TimeoutError:
                raise CallFailed(f"it timed out after {seconds} s") from None
            (stats_to.get() or self._stats).total(f"reward_cuts/{name}", was_cut)
            return as_result(score)

        if reward.type == "model":
            return _for_each(ask_model)
        if reward.type == "harbor":
            return _for_each(verify)
        if reward.type == "code":
            return _for_each(test)
        if reward.type == "exact" and args["pattern"] is None:  # only a pattern could take for ever
            return _for_each(match)
        setup = reward.function or _IN_PROCESSES[reward.type], args, field
        pool = Pool(functions.prepare, setup, reward.concurrency, bytes_of(reward.memory_limit))
        self._pools.append(pool)
        return functools.partial(pool.call, timeout=seconds or _CALL_SECONDS)

    def _is_correct(self, results: dict[str, RewardResult], from_environment: float | None) -> bool | None:
        """Whether the reward that judges correctness gave at least 1. None if it skipped this episode.

        The order of the rewards decides only between two that are alike in all else.
        """
        found: list[tuple[_Evidence, float | None]] = []
        of_style: list[tuple[_Evidence, float | None]] = []
        for name, result in results.items():
            reward = self._rewards[name]
            part = next((part for part in (*_CORRECTNESS_PARTS, self._filtered_by) if part in result.parts), None)
            evidence = _Evidence(
                is_named_accuracy=name == "accuracy",
                is_built_in_verifier=reward.type in ("math", "exact", "code", "harbor"),
                is_named_so=bool(_CORRECTNESS.search(name)) or part in _CORRECTNESS_PARTS,
                is_filtered_by=self._filtered_by in (name, *result.parts),
                reads_the_answer=result.reads_the_answer,
                has_a_scale=reward.type != "model",
                weight=reward.weight,
                reads_the_row=result.reads_the_row,
            )
            is_style = reward.type == "regex" or reward.weight < 0 or bool(_STYLE.search(name))
            is_sure = evidence.is_named_accuracy or part in _CORRECTNESS_PARTS
            score = result.parts[part] if part else result.reward
            (of_style if is_style and not is_sure else found).append((evidence, score))
        if from_environment is not None:
            evidence = _Evidence(False, False, False, self._filtered_by == ENVIRONMENT_PART, True, True, 1.0, True)
            found.append((evidence, from_environment))
        ranked = sorted(found or of_style, key=lambda candidate: candidate[0], reverse=True)
        return next((score >= 1 for _, score in ranked if score is not None), None)


def _redacted(result: RewardResult) -> RewardResult:
    return replace(result, notes={part: note and redact(note) for part, note in result.notes.items()})


def _for_each(function: Callable[[RewardInputs], Awaitable[RewardResult]]) -> _Function:
    async def call(episodes: list[RewardInputs], is_whole_group: bool) -> list[RewardResult]:
        return [await function(inputs) for inputs in episodes]

    return call
