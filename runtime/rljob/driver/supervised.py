"""Supervised fine-tuning (SFT): steps whose episodes are a dataset's conversations.

Each of the assistant's turns is trained after the very tokens that the model would be prompted with for it. Where the
chat template rewrites earlier turns, as by dropping their reasoning, that opens a branch of the episode's tree.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rljob.core.episode import (
    ENGINE_LOGPROBS,
    LOSS_MASK,
    ROOT,
    VERSIONS,
    Episode,
    Group,
    Node,
    Prompt,
    StopReason,
    shared_length,
)
from rljob.data.messages import is_taught
from rljob.driver.buffer import Buffer, LedgerEntry, LedgerState, Ticket, TrainingStep
from rljob.driver.failures import FailureLog
from rljob.errors import GroupFailed, UserError
from rljob.models.chat import Chat
from rljob.models.images import Album, with_row_images
from rljob.models.tool_calls import Schema


class _Path(NamedTuple):
    """One turn, with all that the model reads before it."""

    tokens: list[int]
    given: int  # how many come before the turn


@dataclass(frozen=True)
class Demonstrations:
    """Makes each conversation into a group of one episode."""

    chat: Chat
    tools: Mapping[str, list[Schema]]  # those of each source's agent, which the model is shown as in a rollout
    max_tokens: int

    def group(self, prompt: Prompt, version: int) -> Group:
        """Raises UserError for a conversation that cannot be trained on."""
        album = Album(self.chat.images)
        messages = with_row_images(prompt.messages, album.add(prompt.images))
        root, nodes = _tree(self._paths(replace(prompt, messages=messages), album), version)
        episode = Episode(nodes, StopReason.END, messages, completion=messages[-1]["content"])
        return Group(replace(prompt, images=()), np.array(root, np.int32), [episode], images=album.pictures)

    def _paths(self, prompt: Prompt, album: Album) -> list[_Path]:
        tools = list(self.tools.get(prompt.source, ()))
        names = {tool["function"]["name"] for tool in tools}
        tools += [tool for tool in prompt.tools or () if tool["function"]["name"] not in names]
        paths = []
        for index, message in enumerate(prompt.messages):
            if not is_taught(message):
                continue
            if album.tokens_in([message]):
                raise UserError("an assistant's turn has an image, which a model cannot write. Move it to the user's")
            images = album.tokens_in(prompt.messages[:index])
            context, reply = self.chat.turn_tokens(prompt.messages[: index + 1], tools, images)
            if len(context) + len(reply) > self.max_tokens:
                raise UserError(f"a turn ends after {self.max_tokens:,} tokens, the most of an episode. Shorten it")
            paths.append(_Path(context + reply, len(context)))
        return paths


def _tree(paths: list[_Path], version: int) -> tuple[list[int], list[Node]]:
    """The root's tokens and the nodes below it. Each path shares what it can of its context with the one before."""
    starts = [paths[0].given]
    for before, path in pairwise(paths):
        starts.append(min(shared_length(before.tokens, path.tokens), path.given))
    starts[0] = min(starts)
    if not starts[0]:
        raise UserError("the chat template begins each turn's prompt with another token. Set model.chatTemplate")
    nodes: list[Node] = []
    ending_at = {starts[0]: ROOT}  # the last node that ends at each position
    for index, path in enumerate(paths):
        start = starts[index]
        forks = {later for later in starts[index + 1 :] if start < later < len(path.tokens)}
        for end in sorted({*forks, len(path.tokens)}):
            is_trained = np.arange(start, end) >= path.given
            columns = {
                LOSS_MASK: is_trained,
                ENGINE_LOGPROBS: np.zeros(end - start, np.float32),
                VERSIONS: np.where(is_trained, version, -1).astype(np.int32),
            }
            nodes.append(Node(ending_at[start], np.array(path.tokens[start:end], np.int32), columns))
            ending_at[end] = len(nodes) - 1
            start = end
    return paths[0].tokens[: starts[0]], nodes


class DatasetSteps:
    """The `StepSource` of SFT. It fills the buffer as producers would, so that the ledger is kept alike."""

    def __init__(self, buffer: Buffer, demonstrations: Demonstrations) -> None:
        self._buffer = buffer
        self._demonstrations = demonstrations
        self._failures = FailureLog()
        self._filling: asyncio.Task[None] | None = None

    @property
    def finished(self) -> bool:
        return self._buffer.finished

    async def next_step(self) -> TrainingStep | None:
        while not (step := self._buffer.take_step()) and not self.finished:
            await self._fill()
        return step

    async def upcoming(self) -> Sequence[Group]:
        await self._fill()
        return self._buffer.upcoming() or await asyncio.Future()  # after the last step, there never are any

    def settle(self) -> tuple[list[LedgerEntry], LedgerState]:
        self._failures.sum_up()
        return self._buffer.ledger.freeze()

    async def _fill(self) -> None:
        """Tokenises all that the buffer has room for. That goes on if the caller is cancelled, so no row is lost."""
        if not self._filling or self._filling.done():
            self._filling = asyncio.create_task(self._admit_all())
        await asyncio.shield(self._filling)

    async def _admit_all(self) -> None:
        buffer = self._buffer
        tickets = []
        while buffer.room(buffer.version):
            tickets.append(buffer.admit(buffer.version))
        for ticket, result in zip(tickets, await asyncio.to_thread(list, map(self._try, tickets)), strict=True):
            if isinstance(result, Group):
                buffer.accept(ticket, result)
            else:
                buffer.fail(ticket, result)
                self._failures.add(f"row {ticket.task.prompt.row} of {ticket.task.prompt.source}", result)

    def _try(self, ticket: Ticket) -> Group | GroupFailed:
        try:
            return self._demonstrations.group(ticket.task.prompt, ticket.version)
        except UserError as error:
            return GroupFailed(str(error))
