"""From rewards to advantages. All of it runs in the driver, in this order:

1. the length penalty, which lowers an episode's reward;
2. the group's baseline, which gives each episode one advantage;
3. the KL penalty in the reward, the discount and GAE, which give each trained token its own;
4. whitening, over the whole step.

A teacher's term is added last, by `with_teacher`. The objective calls that, which spares the policy a forward pass.

An episode's trained tokens are one trajectory, in the order in which they were sampled, however its tree branches.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from rljob import usercode
from rljob.core.episode import LOSS_MASK, Columns, Episode, Group, paths
from rljob.core.recipe import AdvantageRecipe, KLRecipe, Recipe
from rljob.core.roles import OLD_LOGPROBS, OLD_VALUES, REFERENCE_LOGPROBS
from rljob.errors import UserError
from rljob.stats.summary import Stats
from rljob.stats.tracker import collect
from rljob_api.algorithm import LengthPenalty

if TYPE_CHECKING:
    from torch import Tensor

Floats = NDArray[np.float64]
Array = TypeVar("Array", np.ndarray, "Tensor")

# The columns that this module gives.
ADVANTAGES = "advantages"
RETURNS = "returns"  # the critic's targets

MAX_LOG_RATIO = 20.0  # keeps `exp` finite


def episode_advantages(groups: Sequence[Group], recipe: Recipe, max_new_tokens: int, stats: Stats) -> list[Floats]:
    """Stages 1 and 2, for a step's groups: [episodes] for each."""
    rewards = [np.array([episode.reward for episode in group.episodes], np.float64) for group in groups]
    if recipe.length_penalty:
        penalty = recipe.length_penalty
        if penalty.factor is None:  # DAPO's is 1 on rewards of -1 and 1: half of their range
            penalty = penalty.model_copy(update={"factor": float(np.ptp(np.concatenate(rewards)) or 1) / 2})
        for group, own in zip(groups, rewards, strict=True):
            penalties = [length_penalty(episode, max_new_tokens, penalty) for episode in group.episodes]
            stats.spread("length_penalty", penalties)
            own -= penalties
    lengths = [np.array([episode.length for episode in group.episodes]) for group in groups]
    with collect(stats):
        return [subtract_baseline(*pair, recipe.advantage) for pair in zip(rewards, lengths, strict=True)]


def length_penalty(episode: Episode, max_new_tokens: int, penalty: LengthPenalty) -> float:
    """DAPO's soft overlong punishment. The limit applies to each turn, so the longest one counts."""
    assert penalty.factor is not None
    longest = 0
    for path in paths(episode.nodes):
        mask = np.concatenate([episode.nodes[index].columns[LOSS_MASK] for index in path])
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        longest = int((edges[1::2] - edges[::2]).max(initial=longest))
    buffer = penalty.buffer_tokens or max(1, max_new_tokens // 5)
    return penalty.factor * min(1.0, max(0.0, (longest - max_new_tokens + buffer) / buffer))


def subtract_baseline(rewards: Floats, lengths: NDArray[np.int64], recipe: AdvantageRecipe) -> Floats:
    """The advantages of one group's episodes. All three arrays are [episodes]."""
    if recipe.function:
        return _users_advantages(rewards, lengths, recipe.function)
    if recipe.type in ("reinforce", "gae"):
        return rewards  # their baseline comes later: the step's mean, or the critic
    if rewards.min() == rewards.max():
        return np.zeros_like(rewards)  # exactly: the mean's rounding error over a tiny deviation is not small
    centered = rewards - rewards.mean()
    if recipe.type == "grpo":
        return centered / (rewards.std(ddof=1) + 1e-6)
    if recipe.type == "rloo":
        return centered * len(rewards) / (len(rewards) - 1)
    return centered


def assign_token_advantages(episodes: Sequence[Columns], recipe: Recipe, kl_coefficient: float) -> None:
    """Stages 3 and 4, in place, on the columns of a step's episodes, whose `ADVANTAGES` are still those of stage 2."""
    if recipe.assigns_credit:
        for columns in episodes:
            _assign_credit(columns, recipe, kl_coefficient)
    if recipe.advantage.whiten and episodes:
        count = sum(len(columns[ADVANTAGES]) for columns in episodes)
        mean = sum(columns[ADVANTAGES].sum(dtype=np.float64) for columns in episodes) / count
        squares = sum(np.square(columns[ADVANTAGES] - mean).sum() for columns in episodes)
        deviation = math.sqrt(squares / max(1, count - 1) + 1e-8)
        for columns in episodes:
            columns[ADVANTAGES] = ((columns[ADVANTAGES] - mean) / deviation).astype(np.float32)


def _assign_credit(columns: Columns, recipe: Recipe, kl_coefficient: float) -> None:
    rewards = np.zeros(len(columns[ADVANTAGES]))
    if recipe.has_kl_reward:
        rewards -= kl_coefficient * kl_estimate(columns[OLD_LOGPROBS] - columns[REFERENCE_LOGPROBS], recipe.kl)
    rewards[-1] += columns[ADVANTAGES][-1]
    if recipe.has_critic:
        values = columns[OLD_VALUES].astype(np.float64)
        advantages = gae(rewards, values, recipe.advantage.discount, recipe.advantage.gae_lambda)
        columns[RETURNS] = (advantages + values).astype(np.float32)
    else:
        advantages = _discounted_sums(rewards, recipe.advantage.discount)
    columns[ADVANTAGES] = advantages.astype(np.float32)


def gae(rewards: Floats, values: Floats, discount: float, gae_lambda: float) -> Floats:
    """Generalised advantage estimation over one episode. All arrays are [trained tokens]."""
    td_errors = rewards + discount * np.append(values[1:], 0.0) - values
    return _discounted_sums(td_errors, discount * gae_lambda)


def _discounted_sums(terms: Floats, decay: float) -> Floats:
    """For each term, its sum with all later ones, each weighted by `decay` to the power of its distance."""
    if decay == 1:
        return np.cumsum(terms[::-1])[::-1]
    sums = terms.copy()
    reach = 1  # each pass doubles how many terms a sum covers
    while reach < len(sums):
        sums[:-reach] += decay**reach * sums[reach:]
        reach *= 2
    return sums


def with_teacher(advantages: Array, policy_logprobs: Array, teacher_logprobs: Array, weight: float) -> Array:
    """On-policy distillation: with this advantage, the policy gradient descends the reverse KL at each token."""
    return advantages + weight * (teacher_logprobs - policy_logprobs).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def kl_estimate(log_ratio: Array, recipe: KLRecipe, expm1: Callable[[Any], Any] = np.expm1) -> Array:
    """Schulman's estimators, for each token, from log(policy / reference). For a tensor, pass `torch.expm1`."""
    log_ratio = log_ratio.clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    estimator = recipe.estimator or ("k3" if recipe.placement == "loss" else "k1")
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio**2 / 2
    return (expm1(-log_ratio) + log_ratio).clip(max=10.0)  # or one rare token would be the whole gradient


def _users_advantages(rewards: Floats, lengths: NDArray[np.int64], reference: str) -> Floats:
    field = "algorithm.advantage.function"
    function = usercode.load(reference, field)
    try:
        advantages = np.asarray(function(rewards.copy(), lengths.copy()), dtype=np.float64)
    except Exception as error:
        raise UserError(f"{field}: {reference} failed: {usercode.describe(error)}") from None
    if advantages.shape != rewards.shape or not np.isfinite(advantages).all():
        raise UserError(
            f"{field}: {reference} returned {advantages} for the rewards {rewards}. "
            "Return one finite number for each reward."
        )
    return advantages
