"""Turns a step's groups into mini-batches, and packs each rank's micro-batches. It runs in the driver.

Every data-parallel rank gets the same number of micro-batches, of about the same size, because ranks wait for each
other in every layer. No micro-batch exceeds the budget, unless it holds a single episode.
"""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from rljob.core.advantages import episode_advantages, length_penalty, scaled_penalty
from rljob.core.episode import Episode, Group
from rljob.core.recipe import Recipe, recipe_of
from rljob.stats.summary import Stats
from rljob.stats.tracker import collect
from rljob_api.algorithm import Normalization
from rljob_api.job import Spec
from rljob_api.roles import Consumers

_GATHERED_KEYS = 8  # times the budget. Attention copies a prompt's keys and values for each of its branches.


@dataclass(frozen=True)
class Branch:
    """An episode, up to its last sampled token. The arrays are views of the episode's own."""

    tokens: NDArray[np.int32]
    sampled: NDArray[np.bool_]
    logprobs: NDArray[np.float32]
    advantage: float
    weight: float  # of each sampled token in the update's loss
    number: int = 0  # within its step. Roles that pack differently name an episode by it.

    @property
    def size(self) -> int:
        return len(self.tokens) - 1  # the last token is predicted, and never read


@dataclass(frozen=True)
class Tree:
    """A prompt and some or all of its group's episodes."""

    prompt: NDArray[np.int32]
    branches: list[Branch]
    image_embeddings: NDArray | None = None  # one row for each placeholder in the prompt; bfloat16 as int16

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(branch.size for branch in self.branches)


Scores = dict[tuple[str, int], NDArray[np.float32]]
"""What one role tells another, for each sampled token: by the quantity's name and the episode's number."""


Pack = list[Tree]
"""What one micro-batch holds. It is empty where a rank only keeps the others company."""


def pack(trees: list[Tree], ranks: int, budget: int, at_least: int = 1) -> list[list[Pack]]:
    """Each rank's micro-batches: `at_least` of them, where there are enough episodes."""
    if not trees:
        return [[] for _ in range(ranks)]
    pieces = _halved([piece for tree in trees for piece in _fitted(tree, budget)], ranks * at_least)
    sized = sorted(((piece.size, piece) for piece in pieces), key=lambda pair: -pair[0])
    most = math.ceil(len(sized) / ranks)  # then each piece has a micro-batch to itself
    count = min(most, max(at_least, math.ceil(sum(min(size, budget) for size, _ in sized) / (budget * ranks))))
    while (packs := _balanced(sized, count * ranks, budget)) is None:
        count = min(most, math.ceil(count * 1.05))
    return [packs[rank::ranks] for rank in range(ranks)]


def _fitted(tree: Tree, budget: int) -> list[Tree]:
    """Splits a tree that is too large. Each piece repeats the prompt."""
    pieces: list[Tree] = []
    room = -1
    for branch in tree.branches:
        if branch.size > room or (len(pieces[-1].branches) + 1) * len(tree.prompt) > _GATHERED_KEYS * budget:
            pieces.append(replace(tree, branches=[]))
            room = budget - len(tree.prompt)
        pieces[-1].branches.append(branch)
        room -= branch.size
    return pieces


def _halved(trees: list[Tree], wanted: int) -> list[Tree]:
    """Splits the largest trees until there are enough, since repeating a prompt beats leaving a rank idle."""
    while len(trees) < wanted:
        trees.sort(key=lambda tree: (len(tree.branches) > 1, tree.size))
        largest, branches = trees[-1], trees[-1].branches
        if len(branches) == 1:
            break
        trees[-1:] = [replace(largest, branches=branches[start::2]) for start in (0, 1)]
    return trees


def _balanced(sized: list[tuple[int, Tree]], count: int, budget: int) -> list[Pack] | None:
    """Puts each tree, largest first, in the emptiest pack. Returns the packs, largest first, if all of them fit."""
    loads = [(0, index) for index in range(count)]
    packs: list[Pack] = [[] for _ in range(count)]
    for size, tree in sized:
        load, index = loads[0]
        if load and load + size > budget:
            return None
        packs[index].append(tree)
        heapq.heapreplace(loads, (load + size, index))
    return [packs[index] for _, index in sorted(loads, reverse=True)]


@dataclass(frozen=True)
class Update:
    """One rank's micro-batches for one update of the weights."""

    learning: list[Pack]
    measuring: list[Pack]  # groups with no advantage, which need no backward pass


@dataclass(frozen=True)
class Trace:
    """What to write about a step that `tracking.trace` chooses."""

    url: str
    profile: bool
    tensors: bool


@dataclass(frozen=True)
class Share:
    """One rank's work in a step. Ranks that hold parts of one copy of the model get the same share."""

    updates: list[Update]
    trace: Trace | None = None

    def trees(self) -> list[Tree]:
        return [tree for update in self.updates for trees in update.learning + update.measuring for tree in trees]


def share_out(groups: Sequence[Group], spec: Spec) -> tuple[list[Share], Stats]:
    """A share for each consumer rank, of groups without images."""
    stats = Stats()
    return shares_for(plan_updates(groups, spec, {}, stats), spec, spec.consumers), stats


def plan_updates(
    groups: Sequence[Group], spec: Spec, embeddings: Mapping[int, NDArray], stats: Stats
) -> list[list[Tree]]:
    """Each update's groups, with their advantages and their weights in its loss. `embeddings` is by group's index."""
    recipe, limit, numbers = recipe_of(spec), spec.rollout.max_new_tokens, count()
    lengths = [np.array([np.count_nonzero(episode.sampled) for episode in group.episodes]) for group in groups]
    if recipe.length_penalty:
        rewards = np.array([episode.reward for group in groups for episode in group.episodes])
        recipe = replace(recipe, length_penalty=scaled_penalty(recipe.length_penalty, rewards))
    updates = []
    for indices in np.array_split(np.arange(len(groups)), min(recipe.updates, len(groups))):
        trees = []
        all_weights = _token_weights([lengths[index] for index in indices], recipe.loss.normalization, limit)
        for index, weights in zip(indices, all_weights, strict=True):
            group, counts = groups[index], lengths[index]
            with collect(stats):
                advantages = episode_advantages(_rewards(group, recipe, limit, stats), counts, recipe.advantage)
            branches = [
                _branch(group.episodes[i], advantages[i], weights[i], next(numbers)) for i in np.flatnonzero(counts)
            ]
            if branches:
                trees.append(Tree(group.prompt_tokens, branches, embeddings.get(index)))
                stats.total("groups/no_advantage", _is_flat(trees[-1]))
        updates.append(trees)
    return updates


def shares_for(updates: list[list[Tree]], spec: Spec, role: Consumers, trace: Trace | None = None) -> list[Share]:
    """A share for each of the role's ranks. Equal ones are one object, so that they can be sent once."""
    split, copies = role.parallelism, role.data_parallel
    budget = microbatch_tokens(spec, role)
    at_least = 1 if split.pipeline == 1 else 2 * split.pipeline  # or most stages would wait most of the time
    skips_flat = recipe_of(spec).learns_only_from_advantages

    shares = [Share([], trace) for _ in range(copies)]
    for trees in updates:
        learning: list[Tree] = []
        measuring: list[Tree] = []
        for tree in trees:
            (measuring if skips_flat and _is_flat(tree) else learning).append(tree)
        packed = [pack(trees, copies, budget * split.sequence, at_least) for trees in (learning, measuring)]
        for share, learned, measured in zip(shares, *packed, strict=True):
            share.updates.append(Update(learned, measured))

    return [shares[role.coordinates(rank)["data"]] for rank in range(role.ranks)]


def microbatch_tokens(spec: Spec, role: Consumers | None = None) -> int:
    """What one rank of the role, by default the consumers, computes at once."""
    return spec.training.max_tokens_per_microbatch or (16384 if (role or spec.consumers).gpus else 1024)


def _is_flat(tree: Tree) -> bool:
    return not any(branch.advantage for branch in tree.branches)


def _rewards(group: Group, recipe: Recipe, max_new_tokens: int, stats: Stats) -> NDArray[np.float64]:
    rewards = np.array([episode.reward for episode in group.episodes], dtype=np.float64)
    if penalty := recipe.length_penalty:
        penalties = [length_penalty(episode.sampled, max_new_tokens, penalty) for episode in group.episodes]
        stats.spread("length_penalty", penalties)
        rewards -= penalties
    return rewards


def _token_weights(
    lengths: list[NDArray[np.int64]], normalization: Normalization, max_new_tokens: int
) -> list[NDArray[np.float64]]:
    """Counted over the whole update, so that the gradient depends on neither the ranks nor the micro-batches."""
    everything = np.concatenate(lengths)
    tokens, episodes = everything.sum(), np.count_nonzero(everything)
    divisors = {
        "token": lambda counts: tokens,
        "episode": lambda counts: episodes * counts,
        "group": lambda counts: len(lengths) * counts.sum(),
        "constant": lambda counts: episodes * max_new_tokens,
    }
    return [np.ones(len(counts)) / np.maximum(divisors[normalization](counts), 1) for counts in lengths]


def _branch(episode: Episode, advantage: float, weight: float, number: int) -> Branch:
    end = len(episode.sampled) if episode.sampled[-1] else np.flatnonzero(episode.sampled)[-1] + 1
    arrays = episode.tokens[:end], episode.sampled[:end], episode.logprobs[:end]
    return Branch(*arrays, float(advantage), float(weight), number)
