"""A pack of trees as tensors on the device."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rljob.consumer.parallel.dims import ParallelDims
from rljob.core.batching import Pack, Scores, Tree
from rljob.models.attention import Segments

_FILLER = Tree(np.zeros(1, np.int32), [])


class Microbatch:
    """One row of tokens. `tokens` and `positions` cover this rank's stretch of it, the rest its sampled tokens.

    A plain micro-batch holds at most one episode, which makes it an ordinary row that any model can read.
    """

    # Filled in before the updates, where the algorithm needs them.
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor
    old_values: Tensor
    returns: Tensor

    def __init__(self, trees: Pack, dims: ParallelDims, plain: bool = False) -> None:
        def tensor(parts: list, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.from_numpy(np.concatenate(parts) if parts else np.zeros(0)).to(dims.device, dtype)

        row = _Row()
        for tree in trees or [_FILLER]:
            row.add_tree(tree)
        stretches, stretch = (1, 0) if plain else (dims.sequence, dims.sequence_rank)
        row.add_segment(np.zeros(-row.size % stretches, np.int32))
        own = slice(stretch * row.size // stretches, (stretch + 1) * row.size // stretches)
        self.tokens, self.positions = tensor(row.tokens)[own], tensor(row.positions)[own]
        lengths = [len(tokens) for tokens in row.tokens]
        self.segments = None if plain else Segments(lengths, row.parents, dims.device, dims.sequence_group)

        self.trees, self.prompt_starts, self.stretch = trees, row.prompt_starts, own
        self.pairs = row.pairs

        branches = [branch for tree in trees for branch in tree.branches]
        self.counts = [len(each) for each in row.sources]  # of each episode's sampled tokens
        self.numbers = [branch.number for branch in branches]
        self.episode_advantages = [branch.advantage for branch in branches]
        # The place in the whole row that predicts each sampled token.
        sources = np.concatenate(row.sources) if branches else np.zeros(0, np.int64)
        self.targets = tensor([branch.tokens[branch.sampled] for branch in branches])
        self.engine_logprobs = tensor([branch.logprobs[branch.sampled] for branch in branches], torch.float32)
        self.episode = tensor([np.repeat(np.arange(len(branches)), self.counts)] if branches else [])
        self.advantages = tensor([self.episode_advantages], torch.float32)[self.episode]
        self.weights = tensor([[branch.weight for branch in branches]], torch.float32)[self.episode]
        here = np.flatnonzero((own.start <= sources) & (sources < own.stop))
        self.own, self.own_sources = tensor([here]), tensor([sources[here] - own.start])

    def images(self, placeholder: int) -> Iterator[tuple[Tensor, Tensor]]:
        """For each prompt with images, its placeholders' places in this rank's stretch, and their embeddings."""
        for tree, start in zip(self.trees, self.prompt_starts, strict=False):
            if tree.image_embeddings is None:
                continue
            places = start + np.flatnonzero(tree.prompt == placeholder)
            if len(places) != len(tree.image_embeddings):
                raise ValueError(f"{len(tree.image_embeddings)} image embeddings for {len(places)} placeholders")
            here = (self.stretch.start <= places) & (places < self.stretch.stop)
            embeddings = torch.from_numpy(tree.image_embeddings[here]).to(self.tokens.device)
            yield (
                torch.from_numpy(places[here] - self.stretch.start).to(self.tokens.device),
                embeddings.view(torch.bfloat16) if embeddings.dtype == torch.int16 else embeddings,
            )

    def scores(self, name: str) -> Scores:
        """One of the tensors that are filled in before the updates, for a role that packs its episodes otherwise."""
        episodes = getattr(self, name).cpu().split(self.counts) if self.counts else []
        return {(name, number): values.numpy() for number, values in zip(self.numbers, episodes, strict=True)}

    def fill(self, name: str, scores: Scores) -> None:
        values = np.concatenate([np.zeros(0, np.float32), *(scores[name, number] for number in self.numbers)])
        setattr(self, name, torch.from_numpy(values).to(self.tokens.device))


def collate(packs: list[Pack], dims: ParallelDims, plain: bool) -> list[Microbatch]:
    """A collective. Every rank gets as many micro-batches as every other."""
    if plain:
        packs = [[replace(tree, branches=[each])] for trees in packs for tree in trees for each in tree.branches]
        (most,) = dims.all_reduce(len(packs), op=torch.distributed.ReduceOp.MAX)
        packs += [[] for _ in range(int(most) - len(packs))]
    return [Microbatch(trees, dims, plain) for trees in packs]


class _Row:
    def __init__(self) -> None:
        self.size = 0
        self.pairs = 0  # of a query and a key that it sees
        self.prompt_starts: list[int] = []
        self.tokens: list[np.ndarray] = []
        self.positions: list[np.ndarray] = []
        self.parents: list[int | None] = []
        self.sources: list[np.ndarray] = []

    def add_tree(self, tree: Tree) -> None:
        parent = len(self.tokens)
        self.prompt_starts.append(self.size)
        self.add_segment(tree.prompt)
        prompt_end = self.size - 1
        for branch in tree.branches:
            before = np.append(prompt_end, self.size + np.arange(branch.size))
            self.sources.append(before[branch.sampled])
            self.add_segment(branch.tokens[:-1], parent)

    def add_segment(self, tokens: np.ndarray, parent: int | None = None) -> None:
        if len(tokens):
            self.positions.append(np.arange(len(tokens)) + (0 if parent is None else len(self.tokens[parent])))
            self.pairs += int(self.positions[-1].sum()) + len(tokens)
            self.tokens.append(tokens)
            self.parents.append(parent)
            self.size += len(tokens)
