"""One episode: the model's turns, and the observations between them. A plain completion is one pass of the loop."""

import asyncio
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rljob.core import reasoning
from rljob.core.episode import (
    CUT_OFF,
    ENGINE_LOGPROBS,
    LOSS_MASK,
    ROOT,
    VERSIONS,
    Columns,
    Episode,
    Message,
    Node,
    Prompt,
    SamplingParams,
    StopReason,
    Task,
    with_image_marks,
)
from rljob.errors import GroupFailed
from rljob.models.chat import Chat
from rljob.models.tool_calls import MalformedCall, Schema, ToolCall
from rljob.processes.pool import all_or_none
from rljob.producer.agent import RunningAgent
from rljob.producer.engines.base import Completion, Engine, ImageSet, Request
from rljob.producer.environment import EnvironmentClient, Observation
from rljob.producer.tools import ToolFailed
from rljob.redaction import redact
from rljob.rewards.scorer import Score
from rljob.stats.summary import Stats
from rljob_api.rollout import Rollout

MAX_CALLS_PER_TURN = 16


@dataclass(frozen=True)
class Setting:
    """What the episodes of one group share."""

    task: Task
    engine: Engine
    chat: Chat
    agent: RunningAgent
    tools: list[Schema]
    rollout: Rollout
    max_tokens: int  # of an episode, with its prompt
    prompt: list[int] | None  # None where an environment opens each episode
    images: ImageSet | None
    image_tokens: list[list[int]]  # of each image


@dataclass
class Transcript:
    """Append-only tokens from the start of the prompt, and the same as messages."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # -1 where the token was given, and not sampled
    messages: list[Message] = field(default_factory=list)
    prompt_length: int = 0
    completion: str = ""
    turns: int = 0
    stop_reason: StopReason = StopReason.END
    environment_reward: float | None = None

    def append(self, given: list[int], turn: Completion) -> None:
        self.tokens += given + turn.tokens
        self.logprobs += [0.0] * len(given) + turn.logprobs
        self.versions += [-1] * len(given) + turn.versions
        self.turns += 1

    def sampled_tokens(self) -> list[int]:
        return [token for token, version in zip(self.tokens, self.versions, strict=True) if version >= 0]

    def episode(self, start: int, score: Score) -> Episode:
        versions = np.array(self.versions[start:], np.int32)
        logprobs = np.array(self.logprobs[start:], np.float32)
        columns: Columns = {LOSS_MASK: versions >= 0, ENGINE_LOGPROBS: logprobs, VERSIONS: versions}
        return Episode(
            nodes=[Node(ROOT, np.array(self.tokens[start:], np.int32), columns)],
            stop_reason=self.stop_reason,
            messages=self.messages,
            reward=score.reward,
            reward_parts=score.parts,
            completion=self.completion,
            reward_notes=score.notes,
            is_correct=score.is_correct,
        )


@dataclass(frozen=True)
class _Turn:
    """What the model wrote in one go."""

    written: list[int]  # without the token that ended it
    opened: str  # the tag with which the template had opened its reasoning
    completion: str
    end: str  # what it ended its message with; nothing if it was stopped
    stop_reason: StopReason


def inert_tools(prompt: Prompt, running: list[Schema]) -> list[Schema]:
    """The row's tools that the agent lacks. The model is shown them, but a call of one is a turn like any other."""
    names = {tool["function"]["name"] for tool in running}
    return [tool for tool in prompt.tools or () if tool["function"]["name"] not in names]


async def play(setting: Setting, sample: int, stats: Stats) -> Transcript:
    """`stats` are this episode's own."""
    async with setting.agent.open_environment() as session:
        return await _Loop(setting, sample, session, stats).run()


class _Loop:
    def __init__(self, setting: Setting, sample: int, session: EnvironmentClient | None, stats: Stats) -> None:
        self._stats = stats
        self._setting = setting
        self._sample = sample
        self._session = session
        self._transcript = Transcript(messages=list(setting.task.prompt.messages))
        self._calls = self._errors = 0
        self._inert_tools = inert_tools(setting.task.prompt, setting.tools)
        # A template that ends a turn with ordinary text, such as "User:". The job's own stop texts come first.
        end, stops = setting.chat.turn_end, setting.rollout.stop
        is_ours = setting.chat.turn_end_token is None and not any(stop.strip() == end.strip() for stop in stops)
        self._end_text = end if is_ours else ""
        self._stops = [*stops, end] if self._end_text else stops

    async def run(self) -> Transcript:
        setting, transcript = self._setting, self._transcript
        if setting.tools or self._session:
            self._stats.average("time/tools", 0)  # an episode that calls no tool counts too
        seconds = setting.agent.spec.timeout_seconds
        deadline = asyncio.get_running_loop().time() + seconds if seconds else None
        prompt = setting.prompt or await self._opening()
        if len(prompt) >= setting.max_tokens:
            raise GroupFailed(f"the prompt has {len(prompt):,} tokens, which leaves no room for an answer")
        transcript.prompt_length = len(prompt)
        turn = await self._generate(prompt, [])  # outside the deadline: an episode needs a sampled token
        try:
            async with asyncio.timeout_at(deadline) as clock:
                transcript.stop_reason = await self._converse(turn)
        except TimeoutError:
            if not clock.expired():
                raise
            transcript.stop_reason = StopReason.TIMEOUT
        if setting.tools or self._session:
            self._stats.spread("turns", transcript.turns)
        if setting.tools:
            self._stats.spread("tool_calls", self._calls)
            self._stats.spread("tool_errors", self._errors)
        return transcript

    async def _converse(self, turn: _Turn) -> StopReason:
        chat, transcript = self._setting.chat, self._transcript
        while not isinstance(observation := await self._observe(turn), StopReason):
            if isinstance(observation, str) and turn.end:  # its message is closed and cannot go on
                observation = [{"role": "user", "content": observation}]
            if isinstance(observation, str):
                given = chat.text_tokens(observation)
            else:
                given = chat.observation_tokens(observation, turn.end)
            if len(transcript.tokens) + len(given) >= self._setting.max_tokens:
                return StopReason.MAX_EPISODE_TOKENS
            turn = await self._generate(given, observation)
        return observation

    async def _opening(self) -> list[int]:
        assert self._session
        messages = self._transcript.messages
        with self._stats.phase("tools"):
            opening = (await self._session.call("reset", self._setting.task.prompt.fields)).observation
        if isinstance(opening, str):
            opening = [{"role": "user", "content": opening}]
        if opening:
            keeps_system = messages and messages[0]["role"] == "system" and opening[0]["role"] != "system"
            messages[1 if keeps_system else 0 :] = opening
        if not any(message["role"] != "system" for message in messages):
            raise GroupFailed("the row has no prompt, and the environment's reset returned none")
        self._transcript.environment_reward = 0.0
        messages[:] = with_image_marks(messages, len(self._setting.image_tokens))
        shown = self._setting.tools + self._inert_tools
        return self._setting.chat.prompt_tokens(messages, shown, self._setting.image_tokens)

    async def _generate(self, given: list[int], observation: str | list[Message]) -> _Turn:
        """The observation enters the transcript only with the turn that answers it, so every episode ends sampled."""
        setting, transcript, chat = self._setting, self._transcript, self._setting.chat
        context = transcript.tokens + given
        room = min(setting.rollout.max_new_tokens, setting.max_tokens - len(context))
        seed = int(np.random.SeedSequence([setting.task.seed, self._sample, transcript.turns]).generate_state(1)[0])
        request = Request(
            context,
            SamplingParams(room, setting.task.sampling.temperature, self._stops),
            seed,
            setting.images,
            end_token=chat.turn_end_token,
        )
        with self._stats.phase("generate"):
            sampled = await setting.engine.generate(request)
        if not sampled.tokens:
            raise GroupFailed("the engine returned no tokens")
        transcript.append(given, sampled)
        if isinstance(observation, str):
            message = transcript.messages[-1]
            message["content"] += observation
            opened = reasoning.OPEN if reasoning.is_unfinished(message["content"]) else ""
            turn = self._read(sampled, opened)
            message["content"] += turn.completion.removeprefix(opened)
        else:
            turn = self._read(sampled, chat.opened_reasoning(context))
            transcript.messages += [*observation, {"role": "assistant", "content": turn.completion}]
        transcript.completion = turn.completion
        return turn

    def _read(self, sampled: Completion, opened: str) -> _Turn:
        """`opened` is the tag of the reasoning that the turn began in, if it began in any."""
        chat = self._setting.chat
        if sampled.stop_reason is StopReason.END:
            written = sampled.tokens[:-1]
            end = chat.decode(sampled.tokens[-1:], special=True)
            return _Turn(written, opened, chat.completion(written, opened), end, StopReason.END)
        completion = chat.completion(sampled.tokens, opened)
        if self._end_text and self._end_text in completion:
            return _Turn(
                sampled.tokens, opened, completion.partition(self._end_text)[0], self._end_text, StopReason.END
            )
        return _Turn(sampled.tokens, opened, completion, "", sampled.stop_reason)

    async def _observe(self, turn: _Turn) -> str | list[Message] | StopReason:
        """What the model hears next, or why the episode ends."""
        setting, transcript = self._setting, self._transcript
        is_last = transcript.turns >= setting.agent.spec.max_turns
        if setting.tools and turn.stop_reason not in CUT_OFF and (calls := self._calls_in(turn)):
            return StopReason.MAX_TURNS if is_last else await self._call_tools(calls)
        observation: Observation = None
        if self._session:
            with self._stats.phase("tools"):
                observation, reward, done = await self._session.call("step", transcript.completion)
            transcript.environment_reward = (transcript.environment_reward or 0.0) + reward
            if done and turn.stop_reason not in CUT_OFF:
                return StopReason.DONE
        if turn.stop_reason in CUT_OFF and len(transcript.tokens) >= setting.max_tokens:
            return StopReason.MAX_EPISODE_TOKENS
        if observation is None or turn.stop_reason in CUT_OFF:
            return turn.stop_reason
        return StopReason.MAX_TURNS if is_last else observation

    def _calls_in(self, turn: _Turn) -> list[ToolCall] | MalformedCall:
        setting = self._setting
        try:
            calls = setting.agent.calls_in(setting.chat.after_reasoning(turn.written, turn.opened), setting.tools)
        except MalformedCall as error:
            return error
        if len(calls) > MAX_CALLS_PER_TURN:
            return MalformedCall(f"make at most {MAX_CALLS_PER_TURN} tool calls at a time.")
        inert = {tool["function"]["name"] for tool in self._inert_tools}
        return [] if any(call.name in inert for call in calls) else calls

    async def _call_tools(self, calls: list[ToolCall] | MalformedCall) -> list[Message]:
        if isinstance(calls, MalformedCall):
            self._calls += 1
            self._errors += 1
            return [{"role": "tool", "name": "unknown", "content": f"Error: {calls}"}]
        by_id = {f"call{self._calls + index:05d}": call for index, call in enumerate(calls)}
        self._calls += len(calls)
        self._transcript.messages[-1]["tool_calls"] = [
            {"type": "function", "id": id, "function": {"name": call.name, "arguments": call.arguments}}
            for id, call in by_id.items()
        ]
        with self._stats.phase("tools"):
            return await all_or_none(self._call_tool(id, call) for id, call in by_id.items())

    async def _call_tool(self, id: str, call: ToolCall) -> dict[str, Any]:
        try:
            content = await self._setting.agent.toolbox.call(call, self._setting.task.prompt.fields)
        except ToolFailed as error:
            self._errors += 1
            content = redact(f"Error: {error}")  # which the model reads, and the episode log keeps
        return {"role": "tool", "name": re.sub(r"[^\w.-]", "", call.name)[:64], "tool_call_id": id, "content": content}
