"""Lays a pack of prefix trees out as the tensors of one micro-batch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rljob.consumer.images import ImageLayout
from rljob.consumer.parallel.dims import ParallelDims
from rljob.core.batching import LOSS_WEIGHTS, Pack, PrefixTree, Trajectory, pack, trajectories_in
from rljob.core.episode import LOSS_MASK, ROOT, ROUTED_EXPERTS, SAMPLING_MASK, Node, paths
from rljob.models.routing import Routing
from rljob.models.segments import Segments
from rljob.models.transfer import to_device

_FILLER = PrefixTree(np.zeros(1, np.int32), [])


class Microbatch:
    """The input of one forward pass, and the columns that its loss needs.

    Packed, it is one row in which every node stands once, and `segments` says which others it attends to. Unpacked,
    it holds one episode as ordinary rows that any model can read: one for each leaf, padded on the right.

    Shapes: `tokens` are this rank's sequence shard of the rows, end to end. `trained` are the tokens in the loss mask,
    episode after episode, on every rank. `local` are those of them that a token of this rank's shard predicts.
    """

    def __init__(self, trees: Pack, dims: ParallelDims, packed: bool = True) -> None:
        layout = _Layout()
        if packed or not trees:
            for tree in trees or [_FILLER]:
                layout.add_tree(tree)
        else:
            layout.add_rows(trees[0])
        shards = dims.sequence if packed else 1
        layout.add_segment(np.zeros(-layout.size % shards, np.int32))
        start = dims.sequence_rank * layout.size // shards if packed else 0
        self._shard = slice(start, start + layout.size // shards)
        self.images = None
        if any(tree.images for tree in trees):
            self.images = ImageLayout(layout.tokens, layout.parents, layout.prompts, self._shard, dims.device)

        self.rows = layout.rows
        lengths = [len(tokens) for tokens in layout.tokens]
        self.segments = Segments(lengths, layout.parents, dims.device, dims.sequence_group) if packed else None
        self.size = layout.size if trees and not packed else sum(tree.size for tree in trees)  # over all shards
        self.pairs = sum(int(positions.sum()) + len(positions) for positions in layout.positions)  # of query and key

        trajectories = trajectories_in(trees)
        nodes = [node for trajectory in trajectories for node in trajectory.nodes]
        self._indices = [trajectory.index for trajectory in trajectories]
        self.counts = [trajectory.length for trajectory in trajectories]  # of each episode's trained tokens
        columns = [trajectory.all_columns() for trajectory in trajectories] or [{LOSS_WEIGHTS: np.zeros(0, np.float32)}]
        masks = [each.pop(SAMPLING_MASK) for each in columns if SAMPLING_MASK in each]
        self.sampling_masks = np.concatenate(masks) if masks else None  # [trained]. They stay on the host
        sources = _joined(layout.sources)
        local = np.flatnonzero(self._in_shard(sources))
        (
            self.tokens,  # [tokens]
            self.positions,  # [tokens]
            self.episode,  # [trained], from 0
            self.targets,  # [trained]
            self.local,  # [local]: indices into `trained`
            self.local_sources,  # [local]: the indices into `tokens` that predict them
            *values,
        ) = to_device(
            dims.device,
            _joined(layout.tokens)[self._shard].clip(min=0),  # features replace the embeddings of images' ids
            _joined(layout.positions)[self._shard],
            np.repeat(np.arange(len(trajectories)), self.counts),
            _joined([node.tokens[node.columns[LOSS_MASK]] for node in nodes]),
            local,
            sources[local] - start,
            *(np.concatenate([each[name] for each in columns]) for name in columns[0]),
        )
        self.columns = dict(zip(columns[0], values, strict=True))
        self.weights = self.columns[LOSS_WEIGHTS]  # [trained], like every column
        self.routing = self._routing(layout) if layout.routed_places else None

    def by_trajectory(self, values: Tensor) -> dict[int, NDArray]:
        """Splits [trained, ...] values into each trajectory's, by its index."""
        pieces = np.split(values.cpu().numpy(), list(accumulate(self.counts)))
        return dict(zip(self._indices, pieces[:-1], strict=True))

    def _routing(self, layout: "_Layout") -> Routing:
        """Each branch has recorded the experts of the token that it leaves from. The first's hold."""
        places, first = np.unique(_joined(layout.routed_places), return_index=True)
        here = self._in_shard(places)
        experts = np.concatenate(layout.routed_experts)[first[here]]
        indices, chosen = to_device(self.tokens.device, places[here] - self._shard.start, experts.astype(np.int16))
        return Routing(indices, chosen)

    def _in_shard(self, places: NDArray[np.int64]) -> NDArray[np.bool_]:
        return (self._shard.start <= places) & (places < self._shard.stop)


class Microbatches(Sequence[Microbatch]):
    """A rank's micro-batches for one run of passes. Every rank has as many, so making or fitting them is a collective.

    Each is laid out when it is first needed. An accelerator is then still busy with the one before.
    """

    def __init__(self, packs: list[Pack], budget: int, dims: ParallelDims, packed: bool) -> None:
        """The packs were made for `budget` tokens on each rank."""
        self._budget = budget
        self._dims = dims
        self._packed = packed
        self._made: dict[int, Microbatch] = {}
        self._packs = packs
        if not packed:
            alone = [[replace(tree, trajectories=[each])] for tree in chain(*packs) for each in tree.trajectories]
            self._packs = _padded(alone, max(dims.all_gather(len(alone))))

    def __len__(self) -> int:
        return len(self._packs)

    def __getitem__(self, index: int) -> Microbatch:  # type: ignore[override]
        if index not in self._made:
            self._made[index] = Microbatch(self._packs[index], self._dims, self._packed)
        return self._made[index]

    def fit(self, budget: int) -> None:
        """Packs this rank's episodes again, if the memory plan wants smaller micro-batches than they were made for."""
        if budget >= self._budget or not self._packed or not self._packs:
            return
        trees = list(chain(*self._packs))
        tokens = budget * self._dims.sequence
        (fewest,) = pack(trees, 1, tokens)
        count = max(len(self._packs), *self._dims.all_gather(len(fewest)))
        (even,) = pack(trees, 1, tokens, at_least=count)  # ranks wait for each other, so each should fill them all
        self._packs = _padded(even if len(even) <= count else fewest, count)
        self._budget = budget
        self._made = {}


def _padded(packs: list[Pack], count: int) -> list[Pack]:
    return packs + [[] for _ in range(count - len(packs))]


class _Layout:
    """A micro-batch's tokens as segments, end to end. A place is an index into all of them."""

    def __init__(self) -> None:
        self.size = 0
        self.rows = 1
        self.prompts: list[tuple[PrefixTree, int]] = []  # with the place of its first token
        # For each segment:
        self.tokens: list[NDArray] = []
        self.positions: list[NDArray] = []
        self.parents: list[int | None] = []
        # For each node, the places that predict its trained tokens.
        self.sources: list[NDArray] = []
        # With routing replay, runs of places and their experts.
        self.routed_places: list[NDArray] = []
        self.routed_experts: list[NDArray] = []

    def add_segment(self, tokens: NDArray, parent: int | None = None) -> None:
        if len(tokens):
            first = 0 if parent is None else self.positions[parent][-1] + 1
            self.positions.append(first + np.arange(len(tokens)))
            self.tokens.append(tokens)
            self.parents.append(parent)
            self.size += len(tokens)

    def add_tree(self, tree: PrefixTree) -> None:
        self._note_prompt(tree)
        self.add_segment(tree.prompt)
        prompt_end = self._end() if len(tree.prompt) else (None, 0)  # an agent's requests may share no token
        for trajectory in tree.trajectories:
            self._add_trajectory(trajectory, prompt_end)

    def add_rows(self, tree: PrefixTree) -> None:
        """A row for each leaf of the tree's only episode. A node is trained in the first row that holds it."""
        (trajectory,) = tree.trajectories
        nodes = trajectory.nodes
        leaves = paths(nodes)
        rows = [np.concatenate([tree.prompt, *(nodes[index].tokens for index in path)])[:-1] for path in leaves]
        width = max(map(len, rows))
        starts: dict[int, int] = {}
        for path, row in zip(leaves, rows, strict=True):
            self._note_prompt(tree)
            start = self.size + len(tree.prompt)
            for index in path:
                starts.setdefault(index, start)
                self._note_routing(nodes[index], start - 1, start)
                start += len(nodes[index].tokens)
            self.add_segment(np.pad(row, (0, width - len(row))))
        self.rows = len(rows)
        self.sources += [_sources(node, starts[index] - 1, starts[index]) for index, node in enumerate(nodes)]

    def _add_trajectory(self, trajectory: Trajectory, prompt_end: tuple[int | None, int]) -> None:
        """Attention copies a segment's ancestors' keys, so a chain of nodes, such as a dialogue, is one segment."""
        nodes = trajectory.nodes
        children = Counter(node.parent for node in nodes)
        ends = {ROOT: prompt_end}
        run: list[NDArray] = []
        for index, node in enumerate(nodes):
            if not run:
                parent_segment, before = ends[node.parent]
                start = self.size
            self.sources.append(_sources(node, before, start))
            self._note_routing(node, before, start)
            run.append(node.tokens if children[index] else node.tokens[:-1])
            start += len(run[-1])
            before = start - 1
            if children[index] != 1 or nodes[index + 1].parent != index:
                self.add_segment(np.concatenate(run), parent_segment)
                ends[index] = self._end()
                run = []

    def _note_prompt(self, tree: PrefixTree) -> None:
        """Call it before the prompt is added."""
        self.prompts.append((tree, self.size))
        if tree.prompt_routing is not None:
            self.routed_places.append(self.size + np.arange(len(tree.prompt) - 1))
            self.routed_experts.append(tree.prompt_routing[1:])

    def _note_routing(self, node: Node, before: int, start: int) -> None:
        if ROUTED_EXPERTS in node.columns:
            self.routed_places.append(_predicting(node, before, start))
            self.routed_experts.append(node.columns[ROUTED_EXPERTS])

    def _end(self) -> tuple[int, int]:
        """The last segment, and the place of its last token."""
        return len(self.tokens) - 1, self.size - 1


def _predicting(node: Node, before: int, start: int) -> NDArray:
    """The places that predict a node's tokens, if it is laid out at `start` and its parent ends at `before`."""
    return np.append(before, start + np.arange(len(node.tokens) - 1))


def _sources(node: Node, before: int, start: int) -> NDArray:
    """Those that predict its trained tokens."""
    return _predicting(node, before, start)[node.columns[LOSS_MASK]]


def _joined(arrays: list[NDArray]) -> NDArray[np.int64]:
    return np.concatenate([np.zeros(0, np.int64), *arrays])
