"""The groups that a sweep trains on: random tokens, in the lengths that generation found or that the sweep gives."""

import math
from collections.abc import Sequence

import numpy as np

from rljob.core.episode import ENGINE_LOGPROBS, LOSS_MASK, ROOT, VERSIONS, Episode, Group, Node, Prompt, StopReason

Lengths = tuple[int, Sequence[tuple[int, int]]]
"""Of one group: its prompt's tokens, and for each episode the tokens that followed and how many were sampled."""


def lengths_of(group: Group) -> Lengths:
    return len(group.prompt_tokens), [(len(each.tokens), each.length) for each in group.episodes]


def uniform(prompt: int, answer: int, samples: int) -> Lengths:
    return prompt, [(answer, answer)] * samples


def random_group(lengths: Lengths, vocabulary: int, seed: int) -> Group:
    """Its rewards differ, because a group without an advantage would be spared the backward pass."""
    random = np.random.default_rng(seed)
    episodes = []
    for index, (tokens, sampled) in enumerate(lengths[1]):
        mask = np.arange(tokens) >= tokens - sampled
        logprobs, versions = np.where(mask, -math.log(vocabulary), 0).astype(np.float32), mask.astype(np.int32) - 1
        ids = random.integers(vocabulary, size=tokens, dtype=np.int32)
        node = Node(ROOT, ids, {LOSS_MASK: mask, ENGINE_LOGPROBS: logprobs, VERSIONS: versions})
        episodes.append(Episode([node], StopReason.END, reward=float(index % 2)))
    prompt = random.integers(vocabulary, size=lengths[0], dtype=np.int32)
    return Group(Prompt("synthetic", seed, [], None, {}), prompt, episodes)
