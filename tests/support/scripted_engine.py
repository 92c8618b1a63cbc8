"""An engine that says what it is told to, and ways to run a job's producer and rewards on it."""

import contextlib
import json
import time

import psutil

from rljob import usercode
from rljob.core.episode import SamplingParams, StopReason, Task
from rljob.data.dataset import load_data
from rljob.models.chat import Chat
from rljob.producer.agent import check_agents
from rljob.producer.engines.base import Completion
from rljob.producer.producer import Producer
from rljob.rewards.checks import check_rewards


class ScriptedEngine:
    """Each episode gets the same turns. A turn is closed by `end`, unless it ends in a stop text or is too long."""

    worker_peak_bytes = 0

    def __init__(self, spec, turns, end=None):
        self.chat = Chat(spec.model)
        self.turns = turns
        self.end = self.chat.encode(end or self.chat.tokenizer.eos_token)
        self.seen = []

    async def generate(self, request):
        earlier = {tuple(context) for context, _ in self.seen}
        turn = sum(len(c) < len(request.tokens) and c == tuple(request.tokens[: len(c)]) for c in earlier)
        text = self.turns[min(turn, len(self.turns) - 1)]
        stopped = text.endswith(tuple(request.sampling.stop))
        tokens = self.chat.encode(text) + ([] if stopped else self.end)
        reason = StopReason.STOP_TEXT if stopped else StopReason.END
        if len(tokens) > request.sampling.max_new_tokens:
            tokens, reason = tokens[: request.sampling.max_new_tokens], StopReason.MAX_NEW_TOKENS
        self.seen.append((list(request.tokens), tokens))
        return Completion(tokens, [-1.0] * len(tokens), [0] * len(tokens), reason)


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def checked_data(spec, folder=None, context_length=4096):
    """The preflight, as far as it concerns users' code and data."""
    usercode.install(spec.code, folder)
    check_rewards(spec)
    chat = Chat(spec.model)
    tool_tokens = {source: shown.tokens for source, shown in check_agents(spec, chat).items()}
    return load_data(spec, chat.count_tokens, context_length - 1, tool_tokens, images=chat.image_tokens)


@contextlib.asynccontextmanager
async def producing(spec, engine, folder=None, context_length=4096, remote_models=None):
    """Gives a function that makes the group of one training row."""
    usercode.install(spec.code, folder)
    chat = Chat(spec.model)
    prompts = list(load_data(spec, chat.count_tokens, context_length - 1, images=chat.image_tokens).train.sources)
    producer = Producer(spec, engine, context_length, remote_models=remote_models)
    sampling = SamplingParams(spec.rollout.max_new_tokens, 1.0, spec.rollout.stop)
    try:
        yield lambda row=0, source=0, samples=1: producer.generate(Task(prompts[source][row], samples, sampling, row))
    finally:
        await producer.close()


def ends(pid, seconds=10):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False
