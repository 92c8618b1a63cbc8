"""Turns a step's groups into mini-batches, and packs each rank's micro-batches.

The driver does it, so no tokens are copied. Every data-parallel rank gets the same number of micro-batches, of about
the same size, because ranks wait for each other in every layer. No micro-batch exceeds the budget, unless it holds a
single episode.
"""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray

from rljob.core.advantages import ADVANTAGES
from rljob.core.episode import CUT_OFF, LOSS_MASK, ROOT, ROUTED_EXPERTS, VERSIONS, Columns, Group, Node
from rljob.core.pictures import Pictures, shown_in
from rljob.core.recipe import recipe_of
from rljob.stats.summary import Stats
from rljob_api.algorithm import Normalization
from rljob_api.job import Spec
from rljob_api.roles import Consumers

LOSS_WEIGHTS = "loss_weights"  # the column that normalises the loss: a mini-batch's is the weighted sum over its tokens

_GATHERED_KEYS = 8  # times the budget. Attention copies a prompt's keys and values for each branch.


@dataclass
class Trajectory:
    """An episode as trainers get it: no text, and no token that is neither trained on nor read by one that is."""

    index: int  # within its step. Roles that pack differently know the episode by it.
    nodes: list[Node]  # views of the episode's own
    length: int  # the number of trained tokens
    constants: dict[str, float]  # columns with one value for all of those
    columns: Columns  # [trained tokens, ...]: what the step has computed so far
    leaves: int = field(init=False)
    size: int = field(init=False)  # the tokens that a model reads. A leaf's last one is only predicted.

    def __post_init__(self) -> None:
        self.leaves = len(self.nodes) - len({node.parent for node in self.nodes} - {ROOT})
        self.size = sum(len(node.tokens) for node in self.nodes) - self.leaves

    def all_columns(self) -> Columns:
        """Every column, its nodes' included: [trained tokens, ...]."""
        columns = {name: np.full(self.length, value, np.float32) for name, value in self.constants.items()}
        for name in self.nodes[0].columns.keys() - {LOSS_MASK, ROUTED_EXPERTS}:
            columns[name] = np.concatenate([node.columns[name][node.columns[LOSS_MASK]] for node in self.nodes])
        return columns | self.columns


@dataclass(frozen=True)
class PrefixTree:
    """A prompt and some or all of its group's episodes, which branch from one copy of it."""

    prompt: NDArray[np.int32]
    trajectories: list[Trajectory]
    images: Pictures = field(default_factory=dict)
    prompt_routing: NDArray | None = None  # its `ROUTED_EXPERTS`

    @cached_property
    def size(self) -> int:
        return len(self.prompt) + sum(trajectory.size for trajectory in self.trajectories)

    @cached_property
    def copied_keys(self) -> int:
        """The tokens of the prompt's copies in attention, one for each leaf."""
        return len(self.prompt) * sum(trajectory.leaves for trajectory in self.trajectories)

    @cached_property
    def cost(self) -> float:
        """What it takes of a micro-batch's budget: its tokens, unless the copies of its prompt's keys weigh more."""
        return max(self.size, self.copied_keys / _GATHERED_KEYS)

    def with_own_images(self) -> "PrefixTree":
        """Without the images that only its group's other episodes were shown."""
        runs = [self.prompt, *(node.tokens for each in self.trajectories for node in each.nodes)]
        return replace(self, images=shown_in(runs, self.images))

    @property
    def has_advantage(self) -> bool:
        return any(trajectory.constants[ADVANTAGES] for trajectory in self.trajectories)


Pack = list[PrefixTree]
"""The contents of one micro-batch. A rank gets an empty one where it must only join the others' collectives."""


@dataclass(frozen=True)
class MiniBatch:
    """One rank's micro-batches for one update of the weights."""

    trainable: list[Pack]
    forward_only: list[Pack]  # groups with no advantage, which need no backward pass


@dataclass(frozen=True)
class Trace:
    """What to write about a step that `tracking.trace` chooses."""

    url: str
    profile: bool
    tensors: bool


@dataclass(frozen=True)
class StepSizes:
    """What a role's memory plan needs to know of a step. Tokens are counted on one rank of a sequence's shards."""

    budget: int  # the tokens that micro-batches were packed for
    largest: float  # the tokens of the largest micro-batch, on any rank
    longest: float  # those of the longest episode, with its prompt. No micro-batch can be made smaller
    keys_per_token: float  # in attention, where each branch has a copy of its prompt's keys


@dataclass(frozen=True)
class RankBatch:
    """One rank's work in a step. The ranks that hold one copy of the model get the same."""

    minibatches: list[MiniBatch]
    step: int
    total_steps: int
    sizes: StepSizes
    trace: Trace | None = None
    room: float | None = None  # the bytes to plan for, if the role's ranks of an earlier attempt ran out of memory

    @property
    def trajectories(self) -> list[Trajectory]:
        packs = [trees for each in self.minibatches for trees in each.trainable + each.forward_only]
        return trajectories_in(tree for trees in packs for tree in trees)


@dataclass(frozen=True)
class HeldBatch:
    """Stands for the `RankBatch` of a step that its rank was sent before, and has only what is new since."""

    step: int
    total_steps: int
    columns: dict[int, Columns]  # by a trajectory's index

    def applied_to(self, batch: RankBatch) -> RankBatch:
        for trajectory in batch.trajectories:
            trajectory.columns = self.columns.get(trajectory.index, {})
        return replace(batch, total_steps=self.total_steps)


Batch = RankBatch | HeldBatch


def split_minibatches(
    groups: Sequence[Group], advantages: Sequence[NDArray], images: Mapping[int, Pictures], spec: Spec
) -> list[list[PrefixTree]]:
    """Each update's groups. `advantages` has [episodes] for each group, and `images` is by a group's index."""
    recipe = recipe_of(spec)
    numbers = count()
    minibatches = []
    for indices in np.array_split(np.arange(len(groups)), min(recipe.updates, len(groups))):
        lengths = [_trained_lengths(groups[index], recipe.loss.mask_cut_off) for index in indices]
        all_weights = _loss_weights(lengths, recipe.loss.normalization, spec.rollout.max_new_tokens)
        trees = []
        for index, counts, weights in zip(indices, lengths, all_weights, strict=True):
            group = groups[index]
            rows = zip(group.episodes, counts, advantages[index].tolist(), weights.tolist(), strict=True)
            trajectories = [
                Trajectory(next(numbers), _pruned(each.nodes), each.length, {ADVANTAGES: own, LOSS_WEIGHTS: weight}, {})
                for each, length, own, weight in rows
                if length
            ]
            if trajectories:
                trees.append(PrefixTree(group.prompt_tokens, trajectories, images.get(index, {}), group.prompt_routing))
        minibatches.append(trees)
    return minibatches


def _trained_lengths(group: Group, mask_cut_off: bool) -> NDArray[np.int64]:
    """The tokens that each episode has in the loss: [episodes]."""
    return np.array([0 if mask_cut_off and each.stop_reason in CUT_OFF else each.length for each in group.episodes])


def _loss_weights(
    lengths: list[NDArray[np.int64]], normalization: Normalization, max_new_tokens: int
) -> list[NDArray[np.float64]]:
    """The weight of each episode's tokens: [episodes] for each group, like `lengths`.

    They are counted over the whole mini-batch, so that the gradient depends on neither ranks nor micro-batches.
    """
    everything = np.concatenate(lengths)
    tokens = everything.sum()
    episodes = np.count_nonzero(everything)
    groups = sum(counts.any() for counts in lengths)
    divisors = {
        "token": lambda counts: tokens,
        "episode": lambda counts: episodes * counts,
        "group": lambda counts: groups * counts.sum(),
        "constant": lambda counts: episodes * max_new_tokens,
    }
    return [np.ones(len(counts)) / np.maximum(divisors[normalization](counts), 1) for counts in lengths]


def _pruned(nodes: list[Node]) -> list[Node]:
    """Without the tokens that no trained token follows, and without the versions, which only the driver reads."""
    ends: dict[int, int] = {}  # of the nodes to keep
    for index in reversed(range(len(nodes))):
        mask = nodes[index].columns[LOSS_MASK]
        if index in ends or mask[-1]:
            ends[index] = len(mask)
        elif mask.any():
            ends[index] = np.flatnonzero(mask)[-1] + 1
        else:
            continue
        ends[nodes[index].parent] = 0  # its own turn comes later
    kept: list[Node] = []
    new_indices = {ROOT: ROOT}
    for index, node in enumerate(nodes):
        if index in ends:
            new_indices[index] = len(kept)
            columns = {name: column[: ends[index]] for name, column in node.columns.items() if name != VERSIONS}
            kept.append(Node(new_indices[node.parent], node.tokens[: ends[index]], columns))
    return kept


def rank_batches(
    minibatches: list[list[PrefixTree]], spec: Spec, role: Consumers, step: int, total_steps: int, trace: Trace | None
) -> list[RankBatch]:
    """A batch for each of the role's ranks. Equal ones are one object, so that they can be sent once."""
    tokens = microbatch_tokens(spec, role)
    sequence = role.parallelism.sequence
    at_least = min_microbatches(role)
    needs_advantage = recipe_of(spec).learns_only_from_advantages

    shares: list[list[MiniBatch]] = [[] for _ in range(role.data_parallel)]
    for trees in minibatches:
        trainable = [tree for tree in trees if not needs_advantage or tree.has_advantage]
        forward_only = [tree for tree in trees if needs_advantage and not tree.has_advantage]
        packed = [pack(each, len(shares), tokens * sequence, at_least) for each in (trainable, forward_only)]
        for share, own_trainable, own_forward_only in zip(shares, *packed, strict=True):
            share.append(MiniBatch(own_trainable, own_forward_only))
    packs = [trees for share in shares for each in share for trees in each.trainable + each.forward_only]
    sizes = _sizes_of(packs, tokens, sequence)
    batches = [RankBatch(share, step, total_steps, sizes, trace) for share in shares]
    return [batches[role.coordinates(rank)["data"]] for rank in range(role.ranks)]


def _sizes_of(packs: list[Pack], budget: int, sequence: int) -> StepSizes:
    largest = longest = keys = 1
    for trees in packs:
        size = sum(tree.size for tree in trees)
        largest = max(largest, size)
        keys = max(keys, size + sum(tree.copied_keys for tree in trees))
        longest = max([longest, *(len(tree.prompt) + each.size for tree in trees for each in tree.trajectories)])
    return StepSizes(budget, largest / sequence, longest / sequence, keys / largest)


def microbatch_tokens(spec: Spec, role: Consumers | None = None) -> int:
    """The most tokens that one rank of the role, by default the consumers, computes at once. Its plan may use fewer."""
    return spec.training.max_tokens_per_microbatch or (16384 if (role or spec.consumers).gpus else 1024)


def min_microbatches(role: Consumers) -> int:
    """The fewest for a rank's update. With fewer, most stages of a pipeline would wait most of the time."""
    stages = role.parallelism.pipeline
    return 1 if stages == 1 else 2 * stages


def compiles(spec: Spec, accelerated: bool) -> bool:
    """Whether the trainer's models are compiled."""
    return accelerated if spec.training.compile is None else spec.training.compile


def pack(trees: list[PrefixTree], ranks: int, budget: int, at_least: int = 1) -> list[list[Pack]]:
    """Each rank's micro-batches: `at_least` of them, where there are enough episodes."""
    if not trees:
        return [[] for _ in range(ranks)]
    pieces = _halved([piece for tree in trees for piece in _fitted(tree, budget)], ranks * at_least)
    pieces = [piece.with_own_images() if piece.images else piece for piece in pieces]
    pieces.sort(key=lambda piece: -piece.cost)
    most = math.ceil(len(pieces) / ranks)  # then each piece has a micro-batch to itself
    fewest = math.ceil(sum(min(piece.cost, budget) for piece in pieces) / (budget * ranks))
    each = min(most, max(at_least, fewest))
    while (packs := _balanced(pieces, each * ranks, budget)) is None:
        each = min(most, math.ceil(each * 1.05))
    return [packs[rank::ranks] for rank in range(ranks)]


def _fitted(tree: PrefixTree, budget: int) -> list[PrefixTree]:
    """Splits a tree that is too large, between its episodes. Each piece repeats the prompt."""
    pieces: list[list[Trajectory]] = []
    room = -1
    gathered = 0
    for trajectory in tree.trajectories:
        copied = trajectory.leaves * len(tree.prompt)
        if trajectory.size > room or gathered + copied > _GATHERED_KEYS * budget:
            pieces.append([])
            room = budget - len(tree.prompt)
            gathered = 0
        pieces[-1].append(trajectory)
        room -= trajectory.size
        gathered += copied
    return [replace(tree, trajectories=piece) for piece in pieces]


def _halved(trees: list[PrefixTree], wanted: int) -> list[PrefixTree]:
    """Splits the largest trees until there are enough, since repeating a prompt beats leaving a rank idle."""
    while len(trees) < wanted:
        trees.sort(key=lambda tree: (len(tree.trajectories) > 1, tree.size))
        largest = trees[-1]
        if len(largest.trajectories) == 1:
            break
        trees[-1:] = [replace(largest, trajectories=largest.trajectories[start::2]) for start in (0, 1)]
    return trees


def _balanced(trees: list[PrefixTree], wanted: int, budget: int) -> list[Pack] | None:
    """Puts each tree, largest first, in the emptiest pack. Returns the packs, largest first, if all of them fit."""
    loads = [(0.0, index) for index in range(wanted)]
    packs: list[Pack] = [[] for _ in range(wanted)]
    for tree in trees:
        load, index = loads[0]
        if load and load + tree.cost > budget:
            return None
        packs[index].append(tree)
        heapq.heapreplace(loads, (load + tree.cost, index))
    return [packs[index] for _, index in sorted(loads, reverse=True)]


def trajectories_in(trees: Iterable[PrefixTree]) -> list[Trajectory]:
    return [trajectory for tree in trees for trajectory in tree.trajectories]


@dataclass(frozen=True)
class ForwardResult:
    """What one rank's models computed before a step's first update."""

    columns: dict[int, Columns]  # by a trajectory's index; empty unless the rank speaks for its copy of the model
    kl_coefficient: float  # which the policy's ranks adapt, and keep in their checkpoints
    stats: Stats
