"""Prompts, episodes and groups: what travels between the driver, producers and consumers.

An episode is a tree of nodes below its group's prompt. The path from the prompt to a node is what the model had read
when it came to that node, so a history that is rewritten or shortened is a new branch. One completion is one node.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rljob.core.pictures import Pictures
from rljob.stats.summary import Stats

Message = dict[str, Any]

Columns = dict[str, NDArray]
"""Per-token arrays by name, each [tokens, ...]. Those that the loss needs reach it in `Microbatch.columns`."""

# The columns that a producer records.
LOSS_MASK = "loss_mask"  # bool: True where the policy sampled the token, end-of-sequence included
ENGINE_LOGPROBS = "engine_logprobs"  # float32: the engine's, after temperature; 0 where not sampled
VERSIONS = "versions"  # int32: the policy version that sampled the token; -1 where not sampled
# Only under top-p or top-k: the ids that the engine chose among, as the bytes of int32s. Such objects pickle quickly.
SAMPLING_MASK = "sampling_mask"
# Only with routing replay, [tokens, layers, top k]: the experts of the token before, which predicted this one.
ROUTED_EXPERTS = "routed_experts"

ROOT = -1  # the parent of a node that directly follows the group's prompt

IMAGE_MARK = "<image>"  # stands for the next image in a message's text
IMAGE_DIGESTS = "image_digests"  # a message's field that names those. To a session, a message without it is only text


@dataclass(frozen=True)
class Prompt:
    """One row of a source, ready to be asked."""

    source: str
    row: int  # its index in the source, from 0
    messages: list[Message]
    answer: Any
    fields: dict[str, Any]  # the whole row, as rewards receive it
    epoch: int = 0  # how many times the source has been gone through before
    images: tuple[bytes | str, ...] = field(default=(), repr=False)  # files' bytes, or where a producer reads them
    tools: list[dict[str, Any]] | None = None  # the row's own schemas, which the model is shown but nothing runs


@dataclass(frozen=True)
class SamplingParams:
    """How one turn is sampled."""

    max_new_tokens: int
    temperature: float  # 0 is greedy
    stop: Sequence[str] = ()
    top_p: float = 1.0  # of what `top_k` leaves
    top_k: int = 0  # 0 leaves every token
    keeps_masks: bool = False  # the engine also tells which tokens those two left
    keeps_routing: bool = False  # and which experts each token went to


@dataclass(frozen=True)
class Task:
    """An order for one group."""

    prompt: Prompt
    samples: int
    sampling: SamplingParams
    seed: int
    max_episode_tokens: int | None = None  # in place of `rollout.maxEpisodeTokens`


def with_image_marks(messages: list[Message], images: int) -> list[Message]:
    """Unless the messages say where the images are, they open the user's first message."""
    if not images or any(IMAGE_MARK in message["content"] for message in messages):
        return messages
    first = next((message for message in messages if message["role"] == "user"), None)
    return [each | {"content": IMAGE_MARK * images + each["content"]} if each is first else each for each in messages]


class StopReason(StrEnum):
    """Why a turn or an episode ended."""

    END = "end"  # the model ended its turn
    STOP_TEXT = "stop_text"  # it wrote one of `rollout.stop`
    MAX_NEW_TOKENS = "max_new_tokens"
    MAX_EPISODE_TOKENS = "max_episode_tokens"  # which is at most the model's context
    MAX_TURNS = "max_turns"
    TIMEOUT = "timeout"  # `agent.timeoutSeconds`
    DONE = "done"  # the environment ended the episode
    IMAGE_TOKEN = "image_token"  # the model sampled a token that stands for a part of an image


CUT_OFF = (StopReason.MAX_NEW_TOKENS, StopReason.MAX_EPISODE_TOKENS, StopReason.IMAGE_TOKEN)
"""The reasons for which a turn stops before the model has finished it."""


@dataclass
class Node:
    """A run of one or more tokens in an episode, with their columns. All nodes of a group have the same columns."""

    parent: int  # the index of an earlier node of the episode, or ROOT
    tokens: NDArray[np.int32]  # [tokens]
    columns: Columns


def paths(nodes: list[Node]) -> list[list[int]]:
    """For each leaf, the indices of the nodes from the prompt down to it."""
    parents = {node.parent for node in nodes}
    found = []
    for leaf in range(len(nodes)):
        if leaf in parents:
            continue
        path = [leaf]
        while nodes[path[-1]].parent != ROOT:
            path.append(nodes[path[-1]].parent)
        found.append(path[::-1])
    return found


@dataclass(frozen=True)
class Branch:
    """One of an episode's several conversations, such as a sub-agent's, or that after a history was shortened."""

    parent: int | None  # the index of the earlier branch with whose conversation it begins
    after: int  # how many messages of that conversation come before its own
    messages: list[Message]

    def title(self, index: int) -> str:
        """Says how it began. Readers count branches from 1."""
        if self.parent is None:
            return f"Branch {index + 1}: a new conversation"
        return f"Branch {index + 1}: after message {self.after} of branch {self.parent + 1}"


def branches_of(conversations: list[list[Message]]) -> list[Branch]:
    """Whole conversations, with no message told twice. A lone conversation is no branch."""
    branches = []
    for index, messages in enumerate(conversations):
        shared = [shared_length(messages, earlier) for earlier in conversations[:index]]
        after = min(max(shared, default=0), len(messages) - 1)  # its last reply is its own, even if it repeats another
        branches.append(Branch(shared.index(max(shared)) if after else None, after, messages[after:]))
    return branches if len(branches) > 1 else []


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the longest common prefix, of tokens or of messages."""
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


@dataclass
class Episode:
    """All that followed the prompt in one try. A sampled token is in one node, so it is trained on once."""

    nodes: list[Node]  # in the order in which they were sampled
    stop_reason: StopReason
    messages: list[Message] = field(default_factory=list)  # with the prompt's; for rewards and logs, never tokenised
    reward: float = 0.0
    reward_parts: dict[str, float] = field(default_factory=dict)
    completion: str = ""  # the text of the last turn
    reward_notes: dict[str, dict[str, str | None]] = field(default_factory=dict)  # by reward, such as what it read
    is_correct: bool | None = None  # by the reward that judges correctness; None where that skipped the episode
    branches: list[Branch] = field(default_factory=list)  # for logs: all its conversations, if there are several

    @property
    def tokens(self) -> NDArray[np.int32]:
        """All nodes' tokens, end to end."""
        return np.concatenate([node.tokens for node in self.nodes])

    def column(self, name: str) -> NDArray:
        """All nodes' values in one column, end to end."""
        return np.concatenate([node.columns[name] for node in self.nodes])

    @cached_property
    def length(self) -> int:
        """The number of tokens in the loss mask."""
        return sum(int(np.count_nonzero(node.columns[LOSS_MASK])) for node in self.nodes)


@dataclass
class Group:
    """The episodes of one prompt, which is the root of their trees."""

    prompt: Prompt  # without its images
    prompt_tokens: NDArray[np.int32]
    episodes: list[Episode]
    stats: Stats = field(default_factory=Stats)  # whatever the producer recorded while making it
    images: Pictures = field(default_factory=dict)  # by their negative ids among the prompt's and the nodes' tokens
    prompt_routing: NDArray | None = field(default=None, repr=False)  # the prompt's `ROUTED_EXPERTS`
    failures: tuple[str, ...] = ()  # why tries at its episodes failed, each of which was played again

    @cached_property
    def versions(self) -> set[int]:
        """The policy versions that sampled its tokens."""
        columns = [_compact(node.columns[VERSIONS]) for episode in self.episodes for node in episode.nodes]
        return {version for column in columns for version in np.unique(column).tolist() if version >= 0}

    def __getstate__(self) -> tuple[Any, ...]:
        """The driver unpickles every group, so the producer prepares it.

        Each column travels end to end, since thousands of small arrays would take much of a step. A node's versions
        are mostly one number, and in full they would be a third of the bytes.
        """
        nodes = [node for episode in self.episodes for node in episode.nodes]
        tokens = np.concatenate([node.tokens for node in nodes])
        names = [name for name in nodes[0].columns if name != VERSIONS]
        columns = {name: np.concatenate([node.columns[name] for node in nodes]) for name in names}
        episodes = []
        for episode in self.episodes:
            outline = [(node.parent, len(node.tokens), _compact(node.columns[VERSIONS])) for node in episode.nodes]
            episodes.append(vars(episode) | {"nodes": outline, "length": episode.length})
        return vars(self) | {"episodes": [], "versions": self.versions}, episodes, tokens, columns

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.__dict__, episodes, tokens, columns = state
        repeated = {version: np.broadcast_to(np.int32(version), len(tokens)) for version in (-1, *self.versions)}
        end = 0
        for fields in episodes:
            nodes = []
            for parent, size, versions in fields["nodes"]:
                span = slice(end, end + size)
                end += size
                own = {name: column[span] for name, column in columns.items()}
                own[VERSIONS] = repeated[versions][span] if isinstance(versions, int) else versions
                nodes.append(Node(parent, tokens[span], own))
            episode = Episode.__new__(Episode)
            episode.__dict__ = fields | {"nodes": nodes}
            self.episodes.append(episode)


def _compact(versions: NDArray[np.int32]) -> NDArray[np.int32] | int:
    return int(versions[0]) if (versions == versions[0]).all() else versions
