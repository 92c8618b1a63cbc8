import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rljob.core.batching import LOSS_WEIGHTS, PrefixTree, Trajectory, pack
from rljob.core.episode import Group, Prompt
from support.episodes import consumer_batches, episode_of, node_of
from support.tiny import make_spec


def tree(prompt, lengths):
    blank = [np.zeros(length, np.int32) for length in lengths]
    trajectories = [Trajectory(0, [node_of(each, each, each)], len(each), {}, {}) for each in blank]
    return PrefixTree(np.zeros(prompt, np.int32), trajectories)


def group(rewards, sampled=None):
    masks = [np.array(mask, bool) for mask in sampled or [[1, 1]] * len(rewards)]
    episodes = [
        episode_of(mask * 7, mask * -1, mask - 1, reward=reward) for mask, reward in zip(masks, rewards, strict=True)
    ]
    return Group(Prompt("train", 0, [{"content": "private text"}], None, {}), np.zeros(3, np.int32), episodes)


def trajectories(packs):
    return [trajectory for trees in packs for each in trees for trajectory in each.trajectories]


trees = st.lists(st.builds(tree, st.integers(1, 30), st.lists(st.integers(1, 40), min_size=1, max_size=6)), max_size=8)


@given(trees, st.integers(1, 5), st.integers(1, 200), st.integers(1, 4))
def test_packing_keeps_each_episode_once_within_the_budget_and_evenly(trees, ranks, budget, at_least):
    batches = pack(trees, ranks, budget, at_least)
    packs = [each for batch in batches for each in batch]
    assert len(batches) == ranks and len({len(batch) for batch in batches}) == 1

    def pairs(trees):
        return sorted((id(each.prompt), id(trajectory)) for each in trees for trajectory in each.trajectories)

    assert pairs([each for trees in packs for each in trees]) == pairs(trees)
    sizes = [sum(each.size for each in trees) for trees in packs]
    assert all(size <= budget or len(trajectories([each])) == 1 for size, each in zip(sizes, packs, strict=True))
    assert sum(map(bool, packs)) >= min(ranks * at_least, len(trajectories(packs)))
    if packs:
        assert max(sizes) - min(sizes) <= max(each.size for trees in packs for each in trees)


def test_a_group_that_fits_holds_its_prompt_once():
    assert [[each.size for each in trees] for trees in pack([tree(10, [5, 5, 5])], 1, 22)[0]] == [[22]]
    assert [[each.size for each in trees] for trees in pack([tree(10, [5, 5, 5])], 1, 21)[0]] == [[18], [14]]


def test_a_long_prompt_is_not_gathered_for_too_many_branches():
    assert [len(trajectories([trees])) for trees in pack([tree(80, [2] * 20)], 1, 100)[0]] == [10, 10]


@pytest.mark.parametrize(("prompts", "prompt", "answers"), [(1, 400, 96), (10, 100, 64)])
def test_the_pieces_of_such_a_group_do_not_meet_again_in_one_microbatch(prompts, prompt, answers):
    (packs,) = pack([tree(prompt, [2] * answers) for _ in range(prompts)], 1, 1600)
    assert max(len(trajectories([trees])) for trees in packs) * prompt <= 8 * 1600


@pytest.mark.parametrize(
    ("normalization", "weights"),
    [
        ("token", [1 / 8] * 4),
        ("episode", [1 / 4, 1 / 16, 1 / 4, 1 / 8]),
        ("group", [1 / 10, 1 / 10, 1 / 6, 1 / 6]),
        ("constant", [1 / 32] * 4),
    ],
)
def test_weights_are_counted_over_the_whole_update(normalization, weights):
    groups = [group([0, 1, 1], [[1], [1, 1, 0, 1, 1], [0]]), group([0, 1], [[1, 0, 0], [1, 1]])]
    (batch,), _ = consumer_batches(groups, make_spec(algorithm={"loss": {"normalization": normalization}}))
    found = trajectories(batch.minibatches[0].trainable)
    assert [trajectory.constants[LOSS_WEIGHTS] for trajectory in found] == pytest.approx(weights)
    assert [len(trajectory.nodes[0].tokens) for trajectory in found] == [1, 5, 1, 2]


@pytest.mark.parametrize(
    ("algorithm", "forward_only"),
    [
        ({}, 2),
        ({"kl": {"coefficient": 0.1}}, 0),
        ({"loss": {"entropyBonus": 0.1}}, 0),
        ({"advantage": {"whiten": True}}, 0),
    ],
)
def test_a_group_without_advantage_is_forward_only_unless_something_else_learns_from_it(algorithm, forward_only):
    (batch,), stats = consumer_batches([group([1, 1]), group([0, 1])], make_spec(algorithm=algorithm))
    (update,) = batch.minibatches
    assert (len(trajectories(update.forward_only)), len(trajectories(update.trainable))) == (
        forward_only,
        4 - forward_only,
    )
    assert stats.flatten()["groups/no_advantage"] == 1


def test_a_short_step_has_fewer_updates_and_batches_hold_no_text():
    spec = make_spec(training={"promptsPerStep": 4, "updatesPerStep": 4}, consumers={"replicas": 5})
    batches, _ = consumer_batches([group([0, 1]), group([1, 0])], spec)
    assert [[len(update.trainable) for update in batch.minibatches] for batch in batches] == [[1, 1]] * 5
    assert b"private text" not in pickle.dumps(batches)


@pytest.mark.parametrize(
    ("algorithm", "rewards", "at_the_limit"),
    [
        ({"name": "dapo"}, [-1, 1], 1),  # the paper's own
        ({"name": "dapo"}, [0, 1], 0.5),
        ({"name": "dapo", "lengthPenalty": {"bufferTokens": 4}}, [0, 100], 50),
        ({"name": "dapo", "lengthPenalty": {"factor": 2}}, [0, 1], 2),
        ({"lengthPenalty": {}}, [0, 100], 1),
    ],
)
def test_dapos_length_penalty_is_half_of_what_a_right_answer_gains(algorithm, rewards, at_the_limit):
    _, stats = consumer_batches([group(rewards, [[1] * 8, [1]])], make_spec(algorithm=algorithm))
    assert (stats.flatten()["length_penalty/min"], stats.flatten()["length_penalty/max"]) == (0, at_the_limit)
