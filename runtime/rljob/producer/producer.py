"""Makes a scored group out of a task."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from rljob.core.episode import IMAGE_MARK, Group, Prompt, Task
from rljob.core.images import image_size, read_image
from rljob.errors import GroupFailed, UserError
from rljob.models.chat import Chat
from rljob.models.reward_model import RewardModel
from rljob.processes.pool import all_or_none, stats_to
from rljob.producer.agent import start_agents
from rljob.producer.engines.base import Engine, ImageSet, peak_bytes
from rljob.producer.episode_loop import Setting, Transcript, inert_tools, play
from rljob.redaction import remember_secrets
from rljob.rewards.scorer import RewardModelClient, Score, Scorer
from rljob.sandbox import Sandbox
from rljob.stats.summary import Stats
from rljob.stats.tracker import PREFIX as USERS_PREFIX
from rljob_api.job import Spec

if TYPE_CHECKING:
    import torch


class Producer:
    def __init__(
        self,
        spec: Spec,
        engine: Engine,
        context_length: int,
        device: "torch.device | None" = None,
        judges: Mapping[int, RewardModelClient] | None = None,
    ) -> None:
        """`judges` are the reward models that live elsewhere, by index. The others are loaded here, onto `device`."""
        remember_secrets(spec.model_dump())
        self._rollout = spec.rollout
        self._engine = engine
        self._max_tokens = min(spec.rollout.max_episode_tokens or context_length, context_length)
        self._unreported = Stats()  # goes out with the next group that succeeds
        # What users' code recorded in groups that failed. By source, which keeps evaluation apart from training.
        self._leftovers: defaultdict[str, Stats] = defaultdict(Stats)
        self._device = device
        sandbox = Sandbox(spec.sandbox)
        self._chat = Chat(spec.model)
        judges = judges or {}
        own = {index: reward for index, reward in enumerate(spec.rewards) if reward.model and index not in judges}
        self._models = {index: RewardModel(reward, device) for index, reward in own.items()}
        judges = {**judges, **{index: model.score for index, model in self._models.items()}}
        self._scorer = Scorer(spec, sandbox, self._unreported, judges)
        self._agents = start_agents(spec, self._chat, sandbox)

    async def generate(self, task: Task) -> Group:
        """Raises GroupFailed if this try failed, and WorkerLost if the engine did."""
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

    async def sleep(self) -> None:
        """Leaves the accelerator's memory to the trainer. No group may be under way."""
        # One after another, since vLLM takes a change in free memory during its own turn for a fault.
        for model in self._models.values():
            await model.sleep()
        await self._engine.sleep()

    async def wake(self) -> None:
        await self._engine.wake()
        for model in self._models.values():
            await model.wake()

    async def close(self) -> None:
        await asyncio.gather(self._scorer.close(), *(agent.close() for agent in set(self._agents.values())))
        await asyncio.gather(*(model.close() for model in self._models.values()))

    async def _group(self, task: Task, stats: list[Stats]) -> Group:
        setting = await self._setting(task)
        scored = await all_or_none(self._scored_episode(setting, sample, own) for sample, own in enumerate(stats))
        prompt = self._shared([transcript.tokens[: transcript.prompt_length] for transcript, _ in scored])
        episodes = [transcript.episode(len(prompt), score) for transcript, score in scored]
        files = tuple(setting.images.files) if setting.images else ()
        return Group(replace(task.prompt, images=()), np.array(prompt, np.int32), episodes, images=files)

    def _shared(self, openings: list[list[int]]) -> list[int]:
        """An environment may open each episode differently. Only what all have in common is the group's prompt."""
        pairs = zip(min(openings), max(openings), strict=False)
        if not (prompt := [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]):
            raise GroupFailed("the environment's openings share no first token. Start them with the same text")
        if (images := self._chat.images) and images.placeholder_id in openings[0][len(prompt) :]:
            raise GroupFailed(f"the environment's openings differ before an image. Put {IMAGE_MARK} first")
        return prompt

    async def _setting(self, task: Task) -> Setting:
        # A prompt that came from no source, as in a benchmark, gets the first source's agent.
        agent = self._agents.get(task.prompt.source) or next(iter(self._agents.values()))
        tools = await agent.toolbox.schemas()
        images, expanded = await asyncio.to_thread(self._read, task.prompt) if task.prompt.images else (None, [])
        shown = tools + inert_tools(task.prompt, tools)
        prompt = None if agent.spec.environment else self._chat.prompt_tokens(task.prompt.messages, shown, expanded)
        return Setting(
            task, self._engine, self._chat, agent, tools, self._rollout, self._max_tokens, prompt, images, expanded
        )

    def _read(self, prompt: Prompt) -> tuple[ImageSet, list[list[int]]]:
        """The prompt's image files, and the tokens of each."""
        assert self._chat.images
        files = [read_image(image) for image in prompt.images]
        return ImageSet(files), [self._chat.images.tokens(image_size(file)) for file in files]

    async def _scored_episode(self, setting: Setting, sample: int, stats: Stats) -> tuple[Transcript, Score]:
        stats_to.set(stats)  # each episode is a task, with a context of its own
        transcript = await play(setting, sample, stats)
        prompt = setting.task.prompt
        offer = {
            "completion": transcript.completion,
            "row": prompt.fields,
            "answer": prompt.answer,
            "messages": transcript.messages,
            "tokens": transcript.sampled_tokens(),
            "stop_reason": transcript.stop_reason.value,
        }
        with stats.phase("score"):
            return transcript, await self._scorer.score(prompt.source, offer, transcript.environment_reward)
