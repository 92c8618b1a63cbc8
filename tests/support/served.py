"""An endpoint over an engine that says what it is told to, the real clients, and the check of an episode's tree."""

import asyncio
import contextlib
import re
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import aiohttp
import anthropic
import httpx2
import openai
from transformers import AutoTokenizer

from rljob.core.episode import LOSS_MASK, ROOT, VERSIONS, SamplingParams, StopReason
from rljob.models.chat import Chat
from rljob.producer.endpoint import ServedEpisode
from rljob.producer.engines.base import Completion
from rljob.producer.session import GroupContext, Session
from rljob.stats.summary import Stats
from rljob_api.model import Model

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"


_TAG = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")


def chat_with(template, tiny_model, folder):
    """The tiny tokenizer under a published template, with a token for "ab" that no engine here samples."""
    shutil.copy(f"{tiny_model}/config.json", folder)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted(set(_TAG.findall(tokenizer.chat_template))), special_tokens=True)
    tokenizer.add_tokens(["ab"])
    tokenizer.save_pretrained(folder)
    return Chat(Model(name=str(folder)))


class SpellingEngine:
    """Samples its texts with "ab" as two tokens, which tokenising would not give. A call's number is its version."""

    worker_peak_bytes = 0

    def __init__(self, chat, texts):
        self.chat = chat
        self.texts = iter(texts)
        self.calls = []  # each finished request, with its tokens
        self.started = 0
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def generate(self, request):
        self.started += 1
        await self.may_answer.wait()
        text = next(self.texts)
        if isinstance(text, Exception):
            raise text
        reason = StopReason.END
        for stop in request.sampling.stop:
            if stop in text:
                text, reason = text[: text.index(stop) + len(stop)], StopReason.STOP_TEXT
        tokens = [token for piece in text.replace("ab", "a\0b").split("\0") for token in self.chat.encode(piece)]
        if reason is StopReason.END and not any(token in self.chat.end_tokens for token in tokens[-1:]):
            tokens.append(self.chat.turn_end_token)
        if len(tokens) > request.sampling.max_new_tokens:
            tokens, reason = tokens[: request.sampling.max_new_tokens], StopReason.MAX_NEW_TOKENS
        self.calls.append((request, tokens))
        return Completion(tokens, [-1.0] * len(tokens), [len(self.calls) - 1] * len(tokens), reason)


@dataclass
class Served:
    """An episode under way, with clients that have its key."""

    episode: ServedEpisode
    session: Session
    engine: SpellingEngine
    http: aiohttp.ClientSession

    @property
    def openai(self):
        return openai.AsyncOpenAI(base_url=self.episode.base_url, api_key=self.episode.api_key, http_client=self._http)

    @property
    def anthropic(self):
        origin = self.episode.environment["ANTHROPIC_BASE_URL"]
        return anthropic.AsyncAnthropic(base_url=origin, api_key=self.episode.api_key, http_client=self._http)

    @property
    def _http(self):
        return httpx2.AsyncClient(verify=False, trust_env=False, limits=httpx2.Limits(max_keepalive_connections=0))

    async def post(self, path, body=None, headers=None, **options):
        """The status and the JSON of a response."""
        url = f"{self.episode.base_url}/{path}"
        headers = {"Authorization": f"Bearer {self.episode.api_key}"} | (headers or {})
        async with self.http.post(url, json=body, headers=headers, **options) as response:
            return response.status, await response.json()

    def context(self, call):
        """What the model read in a call, as text."""
        return self.session.group.chat.decode(self.engine.calls[call][0].tokens, special=True)

    def parents(self):
        """For each call, the latest earlier one from whose own tokens it went on, or None."""
        wholes = [[*request.tokens, *tokens] for request, tokens in self.engine.calls]
        parents = []
        for request, _ in self.engine.calls:
            found = [call for call, whole in enumerate(wholes) if request.tokens[: len(whole)] == whole]
            parents.append(max(reversed(found), key=lambda call: len(wholes[call]), default=None))
        return parents


@contextlib.asynccontextmanager
async def serving(endpoint, chat, *texts, max_calls=50, max_tokens=10_000):
    """An episode whose tree is checked when it ends."""
    engine = SpellingEngine(chat, texts)
    session = Session(GroupContext(engine, chat, SamplingParams(500, 0.7), 0, max_tokens), 0, Stats())
    async with aiohttp.ClientSession() as http, endpoint.episode(session, max_calls) as episode:
        yield Served(episode, session, engine, http)
    prompt = session.opening()
    calls = [(request.tokens, tokens) for request, tokens in engine.calls]
    trained = trained_calls(prompt, session.nodes(len(prompt)))
    assert [(session.group.album.for_engine(context)[0], tokens) for context, tokens in trained] == calls


def trained_calls(prompt, nodes):
    """The context and the tokens of each call in a tree's loss mask, where a token's version is its call's number."""
    paths = {ROOT: list(prompt)}
    calls = {}
    for index, node in enumerate(nodes):
        before = paths[node.parent]
        paths[index] = before + node.tokens.tolist()
        for place in node.columns[LOSS_MASK].nonzero()[0]:
            read = paths[index][: len(before) + place]
            context, tokens = calls.setdefault(int(node.columns[VERSIONS][place]), (read, []))
            assert read == context + tokens
            tokens.append(int(node.tokens[place]))
    return [calls[number] for number in sorted(calls)]
