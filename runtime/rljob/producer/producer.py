"""Makes a scored group out of a task."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from rljob.core.episode import Episode, Group, Node, Prompt, StopReason, Task
from rljob.core.pictures import shown_in
from rljob.errors import GroupFailed, UserError
from rljob.models.chat import Chat
from rljob.models.reward_model import RewardModel
from rljob.models.tool_calls import Schema
from rljob.processes import peak_bytes
from rljob.processes.pool import all_or_none, stats_to
from rljob.producer.agent import AgentLoop, RunningAgent, start_agents
from rljob.producer.engines.base import Engine
from rljob.producer.session import GroupContext, Session, shared_length
from rljob.redaction import remember_secrets
from rljob.rewards.scorer import RewardModelClient, Scorer, Scoring
from rljob.sandbox import Sandbox
from rljob.stats.summary import Stats
from rljob.stats.tracker import PREFIX as USERS_PREFIX
from rljob_api.job import Spec

if TYPE_CHECKING:
    import torch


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

    async def generate(self, task: Task) -> Group:
        """The task's group. Raises GroupFailed if this try failed, and WorkerLost if the engine did."""
        own = [Stats() for _ in range(task.samples)]
        leftover = self._leftovers[task.prompt.source]
        try:
            group = await self._group(task, own)
        except (GroupFailed, UserError) as error:  # a mistake may show only now, as when an MCP server has gone
            for name, summary in (entry for stats in own for entry in stats.summaries.items()):
                if name.startswith(USERS_PREFIX):
                    leftover.add(name, summary)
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

    async def _group(self, task: Task, stats: list[Stats]) -> Group:
        # A prompt that came from no source, as in a benchmark, gets the first source's agent.
        agent = self._agents.get(task.prompt.source) or next(iter(self._agents.values()))
        tools = await agent.toolbox.schemas()
        max_tokens = min(task.max_episode_tokens or self._max_tokens, self._context_length)
        context = GroupContext(self._engine, self._chat, task.sampling, task.seed, max_tokens)
        context.max_response_tokens = agent.spec.max_response_tokens
        context.truncation = self._truncation
        if task.prompt.images:
            context.row_images = await asyncio.to_thread(context.album.add, task.prompt.images)
        sessions = [Session(context, index, own) for index, own in enumerate(stats)]
        scorings = await all_or_none(self._episode(agent, tools, task.prompt, session) for session in sessions)
        stats_to.set(stats[0])
        if scorings[0].waiting_for:
            with stats[0].phase("score"):
                await self._scorer.compare(scorings)
        prompt = self._shared_prompt([session.opening() for session in sessions])
        episodes = [
            self._scored(scoring, session.nodes(len(prompt)))
            for scoring, session in zip(scorings, sessions, strict=True)
        ]
        runs = [np.array(prompt), *(node.tokens for episode in episodes for node in episode.nodes)]
        images = shown_in(runs, context.album.pictures)
        group = Group(replace(task.prompt, images=()), np.array(prompt, np.int32), episodes, images=images)
        group.prompt_routing = sessions[0].opening_routing(len(prompt))
        return group

    async def _episode(self, agent: RunningAgent, tools: list[Schema], prompt: Prompt, session: Session) -> Scoring:
        """Runs an episode, and calls the rewards that need no other."""
        stats_to.set(session.stats)  # each episode is a task, with a context of its own
        loop = AgentLoop(agent, tools, prompt, session)
        stop_reason = await loop.run()
        inputs = {
            "completion": loop.completion,
            "row": prompt.fields,
            "answer": prompt.answer,
            "messages": loop.messages,
            "replies": loop.replies,
            "step": session.newest_version(),
            "tokens": session.sampled_tokens(),
            "stop_reason": stop_reason.value,
        }
        with session.stats.phase("score"):
            return await self._scorer.begin(prompt.source, inputs, loop.environment_reward)

    def _scored(self, scoring: Scoring, nodes: list[Node]) -> Episode:
        score = self._scorer.weigh(scoring)
        inputs = scoring.inputs
        stop_reason = StopReason(inputs["stop_reason"])
        messages = inputs["messages"]
        return Episode(
            nodes, stop_reason, messages, score.reward, score.parts, inputs["completion"], score.notes, score.is_correct
        )

    def _shared_prompt(self, openings: list[list[int]]) -> list[int]:
        """The group's prompt: what all episodes begin with. An environment may open each differently."""
        length = shared_length(min(openings), max(openings))
        if not length:
            raise GroupFailed("the environment's openings share no first token. Start them with the same text")
        return openings[0][:length]
