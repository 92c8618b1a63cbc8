"""Makes a scored group out of a task."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from rljob.core.episode import Episode, Group, Prompt, Task, shared_length
from rljob.core.pictures import shown_in
from rljob.errors import GroupFailed, UserError
from rljob.models.chat import Chat
from rljob.models.reward_model import RewardModel
from rljob.models.tool_calls import Schema
from rljob.processes import peak_bytes
from rljob.processes.pool import all_or_none, stats_to
from rljob.producer.agent import AgentLoop, RunningAgent, start_agents
from rljob.producer.endpoint import Endpoint
from rljob.producer.engines.base import Engine
from rljob.producer.session import ContextFull, GroupContext, Session
from rljob.producer.transcript import Transcript
from rljob.redaction import remember_secrets
from rljob.rewards.scorer import RewardModelClient, Score, Scorer, Scoring
from rljob.sandbox import Sandbox
from rljob.stats.summary import Stats
from rljob.stats.tracker import PREFIX as USERS_PREFIX
from rljob_api.job import Spec

if TYPE_CHECKING:
    import torch

EPISODE_TRIES = 3  # at an agent's episode, before its group fails


@dataclass(frozen=True)
class _Played:
    """An episode that waits for the rest of its group."""

    session: Session
    transcript: Transcript
    scoring: Scoring
    score: Score | None  # unless a reward takes the whole group
    failures: tuple[str, ...] = ()  # of earlier tries


class Producer:
    """Runs and scores episodes on one engine."""

    def __init__(
        self,
        spec: Spec,
        engine: Engine,
        context_length: int,
        device: "torch.device | None" = None,
        remote_models: Mapping[int, RewardModelClient] | None = None,
    ) -> None:
        """`remote_models` are the reward models that live elsewhere, by index. The others are loaded onto `device`."""
        remember_secrets(spec.model_dump())
        self._engine = engine
        self._context_length = context_length
        self._max_tokens = spec.rollout.max_episode_tokens or context_length
        side, length = spec.data.truncation, spec.data.max_prompt_tokens
        self._truncation = (side, length) if side and length else None
        self._unreported = Stats()  # goes out with the next group that succeeds
        # What users' code recorded in groups that failed. By source, which keeps evaluation apart from training.
        self._leftovers: defaultdict[str, Stats] = defaultdict(Stats)
        self._device = device
        sandbox = Sandbox(spec.sandbox)
        self._chat = Chat(spec.model)
        clients = dict(remote_models or {})
        own = {index: reward for index, reward in enumerate(spec.rewards) if reward.model and index not in clients}
        self._models = {index: RewardModel(reward, device) for index, reward in own.items()}
        clients |= {index: model.score for index, model in self._models.items()}
        self._scorer = Scorer(spec, sandbox, self._unreported, clients)
        self._agents = start_agents(spec, self._chat, sandbox)
        self._endpoint: Endpoint | None = None  # only a program's episode starts it
        self._starting_endpoint = asyncio.Lock()

    async def generate(self, task: Task) -> Group:
        """The task's group. Raises GroupFailed if this try failed, and WorkerLost if the engine did."""
        own = [Stats() for _ in range(task.samples)]
        leftover = self._leftovers[task.prompt.source]
        try:
            group = await self._group(task, own)
        except (GroupFailed, UserError) as error:  # a mistake may show only now, as when an MCP server has gone
            for stats in own:
                leftover.merge(_users_own(stats))
            raise GroupFailed(str(error)) from None
        for stats in (*own, leftover.take(), self._unreported.take()):
            group.stats.merge(stats)
        group.stats.maximum("memory/producer_peak_bytes", peak_bytes(self._device) + self._engine.worker_peak_bytes)
        return group

    async def sleep(self, keep_weights: bool = False) -> None:
        """Leaves the accelerator's memory to the trainer, but for weights that it keeps. No group may be under way."""
        # One after another, since vLLM takes a change in free memory during its own turn for a fault.
        if not keep_weights:
            for model in self._models.values():
                await model.sleep()
        await self._engine.sleep(keep_weights)

    async def wake(self) -> None:
        await self._engine.wake()
        for model in self._models.values():
            await model.wake()

    async def close(self) -> None:
        await asyncio.gather(self._scorer.close(), *(agent.close() for agent in set(self._agents.values())))
        await asyncio.gather(*(model.close() for model in self._models.values()))
        if self._endpoint:
            await self._endpoint.close()

    async def _group(self, task: Task, stats: list[Stats]) -> Group:
        # A prompt that came from no source, as in a benchmark, gets the first source's agent.
        agent = self._agents.get(task.prompt.source) or next(iter(self._agents.values()))
        tools = await agent.toolbox.schemas()
        max_tokens = min(task.max_episode_tokens or self._max_tokens, self._context_length)
        context = GroupContext(self._engine, self._chat, task.sampling, task.seed, max_tokens)
        context.is_multi_turn = agent.spec.is_multi_turn
        context.max_response_tokens = agent.spec.max_response_tokens
        context.truncation = self._truncation
        if task.prompt.images:
            context.row_images = await asyncio.to_thread(context.album.add, task.prompt.images)
        played = await all_or_none(
            self._episode(agent, tools, task, context, index, own) for index, own in enumerate(stats)
        )
        stats_to.set(stats[0])
        if played[0].scoring.waiting_for:
            with stats[0].phase("score"):
                await self._scorer.compare([each.scoring for each in played])
        prompt = self._shared_prompt([each.session.opening() for each in played])
        if not prompt and task.sampling.keeps_routing:
            raise GroupFailed("rollout.replayRouting needs requests with one first token. Give each a system message")
        episodes = [self._scored(each, len(prompt)) for each in played]
        runs = [np.array(prompt, np.int32), *(node.tokens for episode in episodes for node in episode.nodes)]
        images = shown_in(runs, context.album.pictures)
        group = Group(replace(task.prompt, images=()), runs[0], episodes, images=images)
        group.prompt_routing = played[0].session.opening_routing(len(prompt))
        group.failures = tuple(cause for each in played for cause in each.failures)
        return group

    async def _episode(
        self, agent: RunningAgent, tools: list[Schema], task: Task, context: GroupContext, index: int, stats: Stats
    ) -> _Played:
        """Plays an episode. An agent's is long and leans on the world outside, so if it fails it is played again alone.

        A plain completion's failure is seldom by chance, and its group is cheap to make again on another producer.
        """
        stats_to.set(stats)  # each episode is a task, with a context of its own
        tries = EPISODE_TRIES if agent.spec.is_multi_turn else 1
        failures: list[str] = []
        while True:
            session = Session(context, index + len(failures) * task.samples, stats)  # each try has its own seeds
            try:
                played = await self._try(agent, tools, task.prompt, session)
            except GroupFailed as error:
                failures.append(str(error))
                if len(failures) == tries or isinstance(error, ContextFull):
                    raise
                stats.merge(_users_own(stats.take()))
            else:
                if agent.spec.is_multi_turn:
                    stats.total("episodes/retried", len(failures))
                return replace(played, failures=tuple(failures))

    async def _try(self, agent: RunningAgent, tools: list[Schema], prompt: Prompt, session: Session) -> _Played:
        """One try at an episode, with the rewards that need no other episode."""
        async with agent.open_container(prompt.fields) as container:
            if agent.program:
                transcript = await agent.program.run(await self._started_endpoint(), prompt, session, container)
            else:
                transcript = await AgentLoop(agent, tools, prompt, session).run(container)
            inputs = {
                "completion": transcript.completion,
                "row": prompt.fields,
                "answer": prompt.answer,
                "messages": transcript.messages,
                "replies": transcript.replies,
                "step": session.newest_version(),
                "tokens": session.sampled_tokens(),
                "stop_reason": transcript.stop_reason.value,
            }
            if container:
                await container.stop_commands()  # nothing of the agent's may run on beside the rewards
                inputs["container"] = container
            with session.stats.phase("score"):
                scoring = await self._scorer.begin(
                    prompt.source, inputs, transcript.environment_reward, transcript.program_result
                )
        return _Played(session, transcript, scoring, None if scoring.waiting_for else self._scorer.weigh(scoring))

    async def _started_endpoint(self) -> Endpoint:
        async with self._starting_endpoint:
            self._endpoint = self._endpoint or await Endpoint.start()
        return self._endpoint

    def _scored(self, played: _Played, prompt_length: int) -> Episode:
        score = played.score or self._scorer.weigh(played.scoring)
        transcript = played.transcript
        return Episode(
            played.session.nodes(prompt_length),
            transcript.stop_reason,
            transcript.messages,
            score.reward,
            score.parts,
            transcript.completion,
            score.notes,
            score.is_correct,
            transcript.branches,
        )

    def _shared_prompt(self, openings: list[list[int]]) -> list[int]:
        """The group's prompt: what all episodes begin with, if anything. An agent may open each differently."""
        length = shared_length(min(openings), max(openings))
        return openings[0][:length]


def _users_own(stats: Stats) -> Stats:
    """What users' code recorded, which counts even in a try that failed."""
    own = Stats()
    for name, summary in stats.summaries.items():
        if name.startswith(USERS_PREFIX):
            own.add(name, summary)
    return own
