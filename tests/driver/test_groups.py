"""A group, as it reaches the driver."""

import pickle
from dataclasses import asdict

import numpy as np
import pytest

from rljob.core.episode import ROOT, Episode, Group, SamplingParams, StopReason, Task
from rljob.core.pictures import Picture
from rljob.core.recipe import PRESETS
from rljob.driver.buffer import passes
from rljob.driver.eval_results import evaluation_stats
from support.episodes import node_of
from support.simulated_workers import group_of, prompt_at


def episode_of(*versions):
    """With a node for each list of versions, each below the one before."""
    nodes = [
        node_of(np.arange(len(own)) + 7, -np.arange(len(own)), own, parent) for parent, own in enumerate(versions, ROOT)
    ]
    return Episode(nodes, StopReason.END, reward=len(versions))


def test_a_group_knows_the_versions_that_sampled_it():
    group = Group(prompt_at(0), np.int32([1]), [episode_of([3, 3], [-1, -1], [-1, 3, 4]), episode_of([5])])
    assert group.versions == {3, 4, 5}


def test_a_version_that_holds_for_a_whole_node_travels_once():
    sizes = [
        len(pickle.dumps(Group(prompt_at(0), np.int32([1]), [episode_of([3] * 9_999 + [last])]))) for last in (3, 4)
    ]
    assert sizes[1] - sizes[0] >= 4 * 9_999


def test_pickling_changes_nothing():
    episodes = [episode_of([0]), episode_of([0, 0], [-1, -1], [0, -1, 1]), episode_of([1, 1])]
    for node in (node for episode in episodes for node in episode.nodes):
        node.columns["experts"] = np.stack([node.tokens, -node.tokens], axis=1)
    sent = Group(prompt_at(0), np.int32([1, 2]), episodes, images={-1: Picture(b"a", 1)})
    sent.stats.total("calls", 2)
    got = pickle.loads(pickle.dumps(sent, protocol=5))
    for before, after in zip(sent.episodes, got.episodes, strict=True):
        np.testing.assert_equal(asdict(after), asdict(before))
        assert after.tokens.dtype == np.int32
        assert all(after.column(name).dtype == before.column(name).dtype for name in before.nodes[0].columns)
    assert (got.prompt, got.images[-1].file, got.stats, list(got.prompt_tokens)) == (
        sent.prompt,
        b"a",
        sent.stats,
        [1, 2],
    )


@pytest.mark.parametrize(
    ("rewards", "is_kept"),
    [
        ((1, -1, -1, -1), True),
        ((1, 1, -1, -1), True),
        ((0, 10, 10, 10), True),
        ((1e-9, 2e-9), True),
        ((-1, -1), False),
        ((0.5, 0.5), False),
        ((0.1 + 0.2, 0.3), False),
    ],
)
def test_dapo_drops_the_groups_whose_rewards_are_all_equal(rewards, is_kept):
    assert (
        passes(group_of(Task(prompt_at(0), 4, SamplingParams(8, 1), 0), [0], rewards), PRESETS["dapo"].filter)
        == is_kept
    )


def test_accuracy_and_pass_at_k_follow_correctness_and_not_the_reward():
    group = group_of(Task(prompt_at(0), 4, SamplingParams(8, 1), 0), [0], rewards=(5,))
    for episode, is_correct in zip(group.episodes, (True, False, False, False), strict=True):
        episode.is_correct = is_correct
    values = evaluation_stats(group).flatten()
    assert [values[key] for key in ("accuracy", "pass@1", "pass@2", "pass@4")] == [0.25, 0.25, 0.5, 1]
    group.episodes[1].is_correct = group.episodes[2].is_correct = None
    values = evaluation_stats(group).flatten()
    assert values["accuracy"] == 0.5 and "pass@1" not in values
