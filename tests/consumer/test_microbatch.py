"""However an episode branches, each trained token is predicted once, from exactly the tokens that led to it."""

from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from rljob.consumer.microbatch import Microbatch
from rljob.core.episode import LOSS_MASK, ROOT, Episode, Group, Prompt, StopReason
from support.episodes import consumer_batches, node_of
from support.tiny import make_spec

ONE_RANK = SimpleNamespace(device=torch.device("cpu"), sequence=1, sequence_rank=0, sequence_group=None)
PROMPT = [1, 2, 3]
SPEC = make_spec(algorithm={"advantage": {"type": "reinforce"}})

# For each node, how far back its parent is, and its loss mask.
shapes = st.lists(st.tuples(st.integers(1, 4), st.lists(st.booleans(), min_size=1, max_size=3)), min_size=1, max_size=9)


def microbatch_of(shape, packed, prompt=PROMPT):
    """Every token is a different number. Also returns each trained one with its history."""
    nodes, histories, expected = [], {ROOT: prompt}, []
    for index, (back, mask) in enumerate(shape):
        parent = max(ROOT, index - back)
        mask = mask if histories[parent] else [False, *mask]  # a request has at least one token
        tokens = [10 * (index + 1) + offset for offset in range(len(mask))]
        nodes.append(node_of(tokens, tokens, np.array(mask) - 1, parent))
        nodes[-1].columns["experts"] = np.array([[token, -token] for token in tokens])
        expected += [(histories[parent] + tokens[:at], tokens[at]) for at in np.flatnonzero(mask)]
        histories[index] = histories[parent] + tokens
    group = Group(Prompt("train", 0, [], None, {}), np.int32(prompt), [Episode(nodes, StopReason.END, reward=1)])
    (batch,), _ = consumer_batches([group], SPEC)
    (trees,) = batch.minibatches[0].trainable
    return Microbatch(trees, ONE_RANK, packed), expected


def visible_from(batch, place):
    if not batch.segments:
        return list(range(place - place % (len(batch.tokens) // batch.rows), place + 1))
    places = torch.arange(len(batch.tokens)).split(batch.segments.lengths)
    own = next(index for index, segment in enumerate(places) if place in segment)
    return [each for index in batch.segments.context(own) for each in places[index].tolist() if each <= place]


@given(shapes, st.booleans(), st.sampled_from([PROMPT, []]))
def test_each_trained_token_has_its_own_history_and_columns(shape, packed, prompt):
    assume(any(any(mask) for _, mask in shape))
    batch, expected = microbatch_of(shape, packed, prompt)
    visible = [visible_from(batch, place) for place in batch.local_sources.tolist()]
    histories = [batch.tokens[places].tolist() for places in visible]
    assert list(zip(histories, batch.targets.tolist(), strict=True)) == expected
    assert all(batch.positions[places].tolist() == list(range(len(places))) for places in visible)
    assert batch.columns["experts"].tolist() == [[token, -token] for _, token in expected]
    assert LOSS_MASK not in batch.columns
    if packed:
        assert sorted(batch.tokens.tolist()) == sorted({token for history, _ in expected for token in history})
        assert batch.size == len(batch.tokens)


def test_a_dialogue_is_one_segment():
    batch, _ = microbatch_of([(1, [True, True]), (1, [False]), (1, [True]), (1, [False]), (1, [True])], packed=True)
    assert batch.segments.lengths == [3, 5]
