"""An episode's calls to the model: messages in, a reply out, and a tree of tokens to train on.

Tokenising a reply's text seldom gives back the sampled tokens, and chat templates rewrite earlier turns. So a request
goes on from the token ids of the last reply that it repeats, and only the messages after that are rendered. Where its
tokens part from those that are recorded, the tree branches.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from rljob.core import reasoning
from rljob.core.episode import (
    CUT_OFF,
    ENGINE_LOGPROBS,
    LOSS_MASK,
    ROOT,
    ROUTED_EXPERTS,
    SAMPLING_MASK,
    VERSIONS,
    Columns,
    Message,
    Node,
    SamplingParams,
    StopReason,
    shared_length,
)
from rljob.core.pictures import Picture
from rljob.errors import GroupFailed
from rljob.models.chat import Chat
from rljob.models.images import Album
from rljob.models.tool_calls import Schema
from rljob.producer.engines.base import Completion, Engine, Request
from rljob.stats.summary import Stats, Summary
from rljob_api.agent import Truncation


class ContextFull(GroupFailed):
    """A request's tokens leave no room for a reply."""

    def __init__(self, message: str, length: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.length = length  # the request's tokens
        self.limit = limit  # the most that it may have


@dataclass
class GroupContext:
    """What the sessions of one group share."""

    engine: Engine
    chat: Chat
    sampling: SamplingParams
    seed: int
    max_tokens: int  # of a request with its reply
    album: Album = field(init=False)
    row_images: list[str] = field(default_factory=list)  # their digests
    is_multi_turn: bool = False  # whether an engine should keep a call's cache for the next
    max_response_tokens: int | None = None  # after a conversation's prompt
    truncation: tuple[Truncation, int] | None = None  # what a prompt loses, and the length that it keeps
    _rendered: tuple[list[Message], list[Schema], list[int]] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.album = Album(self.chat.images)

    def prompt_tokens(self, messages: list[Message], tools: list[Schema]) -> list[int]:
        """A whole conversation's tokens. The last are kept, since a group's episodes mostly open alike."""
        if not self._rendered or self._rendered[:2] != (messages, tools):
            tokens = self.chat.prompt_tokens(messages, tools, self.album.tokens_in(messages))
            self._rendered = messages, tools, _truncated(tokens, *self.truncation) if self.truncation else tokens
        return self._rendered[2]


@dataclass
class Reply:
    """What the model wrote in one turn."""

    messages: list[Message]  # the request's, and last the model's own
    completion: str  # as rewards read it
    written: list[int]  # the sampled tokens, without the one that ended the turn
    opened: str  # the tag of the reasoning that the turn began in, if it began in any
    end: str  # what the model closed its message with; nothing if it was stopped
    stop_reason: StopReason
    context: int  # how many tokens the model read,
    sampled: int  # and how many it wrote
    span: "_Span"  # ends with them


@dataclass(eq=False)
class _Span:
    """A node that may yet be split. Its given tokens come before its sampled ones."""

    parent: "_Span | None"
    tokens: list[int]
    columns: Columns

    @property
    def given(self) -> int:
        return int(np.count_nonzero(~self.columns[LOSS_MASK]))


@dataclass(eq=False)
class _Turn:
    """What one call added to the conversation, by which a later request is known to repeat it."""

    parent: "_Turn | None"
    span: _Span  # ends with the reply
    tools: list[Schema]
    heard: list[Message]  # the request's messages, from the parent's reply on
    index: int  # of the reply among the messages
    text: str  # what it added to that message's content,
    length: int  # and how long that then was
    end: str

    def is_in(self, messages: list[Message]) -> bool:
        """Whether the messages repeat it. A reply is known by its text alone, since clients add its parsed calls."""
        return (
            self.index < len(messages)
            and messages[self.index - len(self.heard) : self.index] == self.heard
            and messages[self.index]["role"] == "assistant"
            and messages[self.index]["content"].startswith(self.text, self.length - len(self.text))
        )


class Session:
    """Samples one episode's replies, and records each sampled token once. Calls may overlap."""

    def __init__(self, group: GroupContext, index: int, stats: Stats) -> None:
        """`index` is the episode's place in its group, and `stats` are its own."""
        self.group = group
        self._index = index
        self.stats = stats
        self._cache_key = object() if group.is_multi_turn else None
        self._calls = 0
        self._prompt_length = 0  # of the first request
        self._turns: list[_Turn] = []
        self._spans: list[_Span] = []  # in the order sampled, and so each after its parent
        # A template may end a turn with ordinary text, such as "User:". The job's own stop texts come first.
        end = group.chat.turn_end
        is_ours = group.chat.turn_end_token is None and all(stop.strip() != end.strip() for stop in group.sampling.stop)
        self._end_text = end if is_ours else ""

    async def sample(self, messages: list[Message], tools: list[Schema], continuing: bool = False) -> Reply:
        """The model's reply to a conversation. A call that fails or is cancelled records nothing.

        With `continuing` the model goes on with the last message: a reply that it left open, with text added to it.
        """
        chat = self.group.chat
        base = self._longest_prefix(messages, tools, continuing)
        index = len(messages) - 1 if continuing else len(messages)
        heard = [dict(message) for message in messages[base.index if base else 0 : index]]
        if continuing:
            if not base or base.index != index:
                raise ValueError("only a reply that the model left open can be continued")
            given = chat.text_tokens(messages[-1]["content"][base.length :])
        elif base:
            given = chat.observation_tokens(heard[1:], base.end, self.group.album.tokens_in(heard[1:]))
        else:
            given = self.group.prompt_tokens(heard, tools)
        reply = await self._sample(base.span if base else None, given, messages, self.group.sampling, continuing)
        content = reply.messages[-1]["content"]
        added = content[base.length :] if base and continuing else content
        self._turns.append(_Turn(base, reply.span, list(tools), heard, index, added, len(content), reply.end))
        return reply

    async def sample_after(
        self,
        earlier: Reply | None,
        heard: list[Message],
        tools: list[Schema],
        max_new_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        """As `sample`, for a caller that knows which reply its messages follow, if any.

        It may lower the group's limit on new tokens, and add to its stop texts.
        """
        own = self.group.sampling
        limit = min(own.max_new_tokens, max_new_tokens or own.max_new_tokens)
        sampling = replace(own, max_new_tokens=limit, stop=(*own.stop, *stop))
        given = self._given_after(earlier, heard, tools)
        if not earlier:
            return await self._sample(None, given, heard, sampling)
        return await self._sample(earlier.span, given, earlier.messages + heard, sampling)

    def count_after(self, earlier: Reply | None, heard: list[Message], tools: list[Schema]) -> int:
        """How many tokens the model would read in `sample_after`."""
        return (earlier.context + earlier.sampled if earlier else 0) + len(self._given_after(earlier, heard, tools))

    def opening(self) -> list[int]:
        """The given tokens with which all requests began."""
        roots = [span for span in self._spans if span.parent is None]
        return roots[0].tokens[: roots[0].given] if len(roots) == 1 else []

    def opening_routing(self, length: int) -> NDArray | None:
        """`ROUTED_EXPERTS` for that many tokens of the opening, if they are recorded."""
        routed = self._spans[0].columns.get(ROUTED_EXPERTS)
        return None if routed is None else routed[:length]

    def nodes(self, prompt_length: int) -> list[Node]:
        """The tree below the group's prompt, which is that many tokens of the opening."""
        nodes: list[Node] = []
        indices: dict[_Span | None, int] = {None: ROOT}
        for span in self._spans:
            start = 0 if span.parent else prompt_length
            if start == len(span.tokens):
                indices[span] = ROOT
                continue
            columns = {name: column[start:] for name, column in span.columns.items()}
            indices[span] = len(nodes)
            nodes.append(Node(indices[span.parent], np.array(span.tokens[start:], np.int32), columns))
        return nodes

    def sampled_tokens(self) -> list[int]:
        """Those of all replies, in order."""
        return [token for span in self._spans for token in span.tokens[span.given :]]

    def newest_version(self) -> int:
        """The step of the newest weights that sampled a token."""
        return max(int(span.columns[VERSIONS].max(initial=0)) for span in self._spans)

    def _longest_prefix(self, messages: list[Message], tools: list[Schema], continuing: bool) -> _Turn | None:
        """The turn that the messages go on from. Of replies with the same text, it is the latest."""
        repeated: set[_Turn | None] = {None}
        usable = []
        for turn in self._turns:
            if turn.parent in repeated and turn.tools == tools and turn.is_in(messages):
                repeated.add(turn)
                is_whole = turn.length == len(messages[turn.index]["content"])
                if (continuing and not turn.end) or (is_whole and not continuing):
                    usable.append(turn)
        return max(reversed(usable), key=lambda turn: (turn.index, turn.length), default=None)

    def _given_after(self, earlier: Reply | None, heard: list[Message], tools: list[Schema]) -> list[int]:
        if earlier:
            return self.group.chat.observation_tokens(heard, earlier.end, self.group.album.tokens_in(heard))
        return self.group.prompt_tokens(self.group.chat.template.with_results_placed(heard), tools)

    async def _sample(
        self,
        above: _Span | None,
        given: list[int],
        messages: list[Message],
        sampling: SamplingParams,
        continuing: bool = False,
    ) -> Reply:
        """Samples after the given tokens, which follow a node, and records them all."""
        context, images = self.group.album.for_engine(_path_tokens(above, given))
        sampled = await self._generate(context, images, len(given), sampling)
        return self._read(messages, context, sampled, self._record(above, given, sampled), continuing)

    async def _generate(
        self, context: list[int], images: tuple[Picture, ...], given: int, sampling: SamplingParams
    ) -> Completion:
        """`given` is how many tokens at the context's end are not yet recorded."""
        group = self.group
        prompt_length = self._prompt_length or len(context)
        room = group.max_tokens - len(context)
        if group.max_response_tokens:
            room = min(room, prompt_length + group.max_response_tokens - len(context))
        if room <= 0:
            message = f"the prompt has {len(context):,} tokens, which leaves no room for an answer"
            raise ContextFull(message, len(context), len(context) + room - 1)
        self._prompt_length = prompt_length
        sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, room))
        if self._end_text:
            sampling = replace(sampling, stop=(*sampling.stop, self._end_text))
        seed = int(np.random.SeedSequence([group.seed, self._index, self._calls]).generate_state(1)[0])
        self._calls += 1
        request = Request(context, sampling, seed, images, end_tokens=group.chat.end_tokens)
        request = replace(request, routing_start=max(0, len(context) - given - 1), episode=self._cache_key)
        with self.stats.phase("generate"):
            sampled = await group.engine.generate(request)
        self.stats.add("cache_hit_rate", Summary("average", sampled.cached_tokens, len(context)))
        if not sampled.tokens:
            raise GroupFailed("the engine returned no tokens")
        if sampled.stop_reason in CUT_OFF and len(sampled.tokens) >= room:
            return replace(sampled, stop_reason=StopReason.MAX_EPISODE_TOKENS)
        return sampled

    def _read(
        self, messages: list[Message], context: list[int], sampled: Completion, span: _Span, continuing: bool
    ) -> Reply:
        """The sampled tokens as text, and the conversation with them."""
        chat = self.group.chat
        if continuing:
            opened = reasoning.OPEN if reasoning.is_unfinished(messages[-1]["content"]) else ""
        else:
            opened = chat.opened_reasoning(context)
        written = sampled.tokens
        stop_reason = sampled.stop_reason
        end = ""
        if stop_reason is StopReason.END:
            written = sampled.tokens[:-1]
            end = chat.decode(sampled.tokens[-1:], special=True)
        completion = chat.completion(written, opened)
        if stop_reason is not StopReason.END and self._end_text and self._end_text in completion:
            completion, end, _ = completion.partition(self._end_text)
            stop_reason = StopReason.END
        if continuing:
            content = messages[-1]["content"] + completion.removeprefix(opened)
            messages = [*messages[:-1], messages[-1] | {"content": content}]
        else:
            messages = [*messages, {"role": "assistant", "content": completion}]
        return Reply(messages, completion, written, opened, end, stop_reason, len(context), len(sampled.tokens), span)

    def _record(self, above: _Span | None, given: list[int], sampled: Completion) -> _Span:
        """Adds a node with the sampled tokens, and with those of the given ones that are not yet below `above`."""
        parent = above  # the node in which the given tokens leave the tree
        starts = {above: 0}  # for each node that they pass through, where its children begin in them
        shared = 0
        for span in self._spans:
            if span.parent in starts:
                start = starts[span.parent]
                length = shared_length(span.tokens, given[start : start + len(span.tokens)])
                if length == len(span.tokens):
                    starts[span] = start + length
                if length and start + length > shared:
                    parent = span
                    shared = start + length
        if parent and parent not in starts:
            parent = self._split(parent, shared - starts[parent.parent])
        new = given[shared:]
        columns: Columns = {
            LOSS_MASK: np.array([False] * len(new) + [True] * len(sampled.tokens)),
            ENGINE_LOGPROBS: np.array([0.0] * len(new) + sampled.logprobs, np.float32),
            VERSIONS: np.array([-1] * len(new) + sampled.versions, np.int32),
        }
        if self.group.sampling.keeps_masks:
            if len(sampled.masks) != len(sampled.tokens):
                raise GroupFailed("the engine did not tell which tokens top-p and top-k left. Remove those settings")
            columns[SAMPLING_MASK] = np.array([b""] * len(new) + sampled.masks, object)
        if self.group.sampling.keeps_routing:
            columns[ROUTED_EXPERTS] = _routing_column(sampled, len(given), above is None)[shared:]
        self._spans.append(_Span(parent, new + sampled.tokens, columns))
        return self._spans[-1]

    def _split(self, span: _Span, length: int) -> _Span:
        """Moves a node's first tokens to a new parent. It keeps its end, which its children and its turn refer to."""
        head = _Span(span.parent, span.tokens[:length], {name: each[:length] for name, each in span.columns.items()})
        span.tokens = span.tokens[length:]
        span.columns = {name: each[length:] for name, each in span.columns.items()}
        span.parent = head
        self._spans.insert(self._spans.index(span), head)
        return head


def _routing_column(sampled: Completion, given: int, is_first: bool) -> NDArray:
    """`ROUTED_EXPERTS` for a call's given and sampled tokens. Nothing predicts a conversation's first."""
    routed = sampled.routed_experts
    if routed is None or len(routed) != given + len(sampled.tokens) - is_first:
        raise GroupFailed("the engine did not tell each token's experts. Remove rollout.replayRouting")
    return np.pad(routed, ((int(is_first), 0), (0, 0), (0, 0)))


def _truncated(tokens: list[int], side: Truncation, length: int) -> list[int]:
    if len(tokens) <= length or min(tokens) < 0:  # an image's tokens cannot be cut
        return tokens
    head = {"left": 0, "middle": length // 2, "right": length}[side]
    return tokens[:head] + tokens[len(tokens) - length + head :]


def _path_tokens(span: _Span | None, given: list[int]) -> list[int]:
    """The tokens from the root to the end of this node, and then the given ones."""
    path = [given]
    while span:
        path.append(span.tokens)
        span = span.parent
    return functools.reduce(operator.iadd, reversed(path), [])
