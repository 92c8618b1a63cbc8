"""The whole objective. For one mini-batch, with sums over its trained tokens:

    policy:  sum(loss_weight * (importance * surrogate - entropy_bonus * entropy + kl_coefficient * kl)) + router loss
    sft:     sum(loss_weight * -logprob) + router loss
    critic:  sum(loss_weight * clipped squared error / 2)

This is decoupled PPO: the surrogate's clip holds the policy near the step's first weights, and a truncated importance
weight corrects for the lag between those and the weights that sampled the token. The driver has given each token its
advantage (`core/advantages.py`) and its loss weight (`core/batching.py`). Every tensor here is [trained tokens].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rljob import usercode
from rljob.consumer.microbatch import Microbatch
from rljob.consumer.model import ModelOutput
from rljob.consumer.parallel.dims import ParallelDims
from rljob.core.advantages import ADVANTAGES, MAX_LOG_RATIO, RETURNS, kl_estimate, with_teacher
from rljob.core.episode import ENGINE_LOGPROBS
from rljob.core.recipe import LossRecipe, Recipe
from rljob.core.roles import OLD_LOGPROBS, OLD_VALUES, REFERENCE_LOGPROBS, TEACHER_LOGPROBS
from rljob.errors import UserError, is_out_of_memory
from rljob.stats.summary import Stats
from rljob.stats.tracker import collect
from rljob_api.algorithm import SequenceMask, TokenMask


@dataclass(frozen=True)
class Tokens:
    """What a surrogate loss is given, a user's own included. An episode is never divided between micro-batches."""

    logprobs: Tensor  # under the current weights, with gradient
    old_logprobs: Tensor  # under the weights at the start of the step
    engine_logprobs: Tensor  # under the weights that sampled the token
    advantages: Tensor
    entropy: Tensor  # with gradient
    episode: Tensor  # which of the micro-batch's episodes the token belongs to, from 0, in order

    def episode_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its episode."""
        return torch.zeros_like(values).index_add(0, self.episode, values).index_select(0, self.episode)

    def episode_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean of `values` over its episode."""
        return self.episode_sum(values) / self.episode_sum(torch.ones_like(values))


class Objective:
    """One step's losses on one rank. Each method returns a micro-batch's term of its mini-batch's loss."""

    def __init__(self, recipe: Recipe, kl_coefficient: float, updates: int, dims: ParallelDims, stats: Stats) -> None:
        self.is_later_pass = False  # over tokens that the stats have counted already
        self._recipe = recipe
        self._kl_coefficient = kl_coefficient
        self._updates = updates
        self._dims = dims
        self._stats = stats
        self._logged = stats if dims.is_logging_rank else Stats()  # its peers would count the same tokens again

    def policy_loss(self, batch: Microbatch, output: ModelOutput, load_balancing_weight: float) -> Tensor:
        router_loss = self._router_loss(output, load_balancing_weight)
        if batch.routing and self._dims.tensor_rank == 0 and not self.is_later_pass:
            for differs in batch.routing.differs.values():
                self._stats.average("router/differing", differs)
        if not self._has_tokens(batch):
            return router_loss + output.scores.sum() * 0
        recipe = self._recipe
        if recipe.is_supervised:
            return router_loss + self._cross_entropy(batch, output)
        columns = batch.columns
        old = columns.get(OLD_LOGPROBS, output.scores.detach())  # a step's first update needs no pass before it
        advantages = columns[ADVANTAGES]
        if recipe.teacher_weight:
            advantages = with_teacher(advantages, old, columns[TEACHER_LOGPROBS], recipe.teacher_weight)
            self._logged.spread("teacher_kl", old - columns[TEACHER_LOGPROBS])
        tokens = Tokens(output.scores, old, columns[ENGINE_LOGPROBS], advantages, output.entropy, batch.episode)

        with collect(self._logged):
            surrogate, clipped = surrogate_loss(tokens, recipe.loss)
        importance = importance_weights(tokens, recipe.loss)
        per_token = surrogate * importance
        if recipe.loss.masks_mismatch:
            masked = mismatch_mask(tokens, recipe.loss)
            per_token = per_token.masked_fill(masked, 0)
            self._logged.average("masked_fraction", masked)
        if recipe.loss.entropy_bonus:
            per_token = per_token - recipe.loss.entropy_bonus * output.entropy
        if recipe.has_kl_reward:  # it is in the advantages already
            self._logged.spread("kl", kl_estimate(old - columns[REFERENCE_LOGPROBS], recipe.kl, torch.expm1))
        elif recipe.has_reference:
            kl = kl_estimate(output.scores - columns[REFERENCE_LOGPROBS], recipe.kl, torch.expm1)
            per_token = per_token + self._kl_coefficient * kl
            self._logged.spread("kl", kl)
        loss = (per_token * batch.weights).sum()

        self._logged.total("loss", loss / self._updates)
        self._logged.average("clip_fraction", clipped)
        if self.is_later_pass:
            return router_loss + loss
        self._logged.total("tokens/trained", len(old))
        self._logged.spread("advantage", tokens.advantages)
        self._logged.spread("entropy", output.entropy)
        self._logged.spread("logprob_gap", (old - tokens.engine_logprobs).abs())
        self._logged.spread("importance_weight", importance)
        return router_loss + loss

    def critic_loss(self, batch: Microbatch, output: ModelOutput, clip: float) -> Tensor:
        if not self._has_tokens(batch):
            return output.scores.sum() * 0
        per_token = value_loss(output.scores, batch.columns[OLD_VALUES], batch.columns[RETURNS], clip)
        loss = (per_token * batch.weights).sum()
        self._logged.total("critic/loss", loss / self._updates)
        self._logged.spread("critic/value", batch.columns[OLD_VALUES])
        return loss

    def _cross_entropy(self, batch: Microbatch, output: ModelOutput) -> Tensor:
        loss = -(output.scores * batch.weights).sum()
        self._logged.total("loss", loss / self._updates)
        if not self.is_later_pass:
            self._logged.total("tokens/trained", len(output.scores))
            self._logged.spread("entropy", output.entropy)
        return loss

    def _router_loss(self, output: ModelOutput, weight: float) -> Tensor:
        """A mixture's load-balancing loss, of which every stage and sequence shard has a part."""
        loss = output.load_balancing_loss * weight
        if weight and self._dims.tensor_rank == 0:
            share = 1 / (self._updates * self._dims.sequence)
            self._stats.total("router/imbalance", output.load_balancing_loss * share)
            self._stats.total("loss", loss * share)
        return loss

    def _has_tokens(self, batch: Microbatch) -> bool:
        """Whether this rank has any to learn from. One that has none still joins the backward pass."""
        return self._dims.is_last_stage and bool(batch.counts)


def surrogate_loss(tokens: Tokens, recipe: LossRecipe) -> tuple[Tensor, Tensor]:
    """PPO's, GSPO's, CISPO's or the user's loss for each token, and where its clip acted."""
    if recipe.function:
        return _users_loss(tokens, recipe.function), torch.zeros_like(tokens.episode, dtype=torch.bool)
    log_ratio = tokens.logprobs - tokens.old_logprobs
    if recipe.type == "gspo":  # the episode's ratio in value, and the token's own in gradient
        log_ratio = tokens.episode_mean(log_ratio.detach()) + (log_ratio - log_ratio.detach())
    ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    bounded = ratio.clamp(1 - recipe.clip_low, 1 + recipe.clip_high)
    if recipe.type == "cispo":
        return -bounded.detach() * tokens.advantages * tokens.logprobs, bounded != ratio
    unclipped = -ratio * tokens.advantages
    loss = torch.maximum(unclipped, -bounded * tokens.advantages)
    if recipe.dual_clip:
        loss = torch.where(tokens.advantages < 0, torch.minimum(loss, -recipe.dual_clip * tokens.advantages), loss)
    return loss, loss != unclipped


def importance_weights(tokens: Tokens, recipe: LossRecipe) -> Tensor:
    """Truncated importance sampling, from the engine's policy to that of the step's start."""
    log_weights = tokens.old_logprobs - tokens.engine_logprobs
    if recipe.importance_level == "none":
        return torch.ones_like(log_weights)
    if recipe.importance_level == "sequence":
        log_weights = tokens.episode_sum(log_weights)
    return log_weights.exp().clamp(max=recipe.importance_cap)


@torch.no_grad()
def mismatch_mask(tokens: Tokens, recipe: LossRecipe) -> Tensor:
    """True where a token is so far off-policy that its surrogate is dropped. It still counts in the normalisation."""
    log_weights = tokens.old_logprobs - tokens.engine_logprobs
    masked = torch.zeros_like(log_weights, dtype=torch.bool)
    if recipe.token_mask:
        masked |= _is_outside(log_weights.exp(), recipe.token_mask)
    if recipe.sequence_mask:
        statistics = {
            "geometricMean": lambda: tokens.episode_mean(log_weights).exp(),
            "product": lambda: tokens.episode_sum(log_weights).exp(),
            "k3": lambda: tokens.episode_mean(log_weights.expm1() - log_weights).clamp(min=0),
        }
        masked |= _is_outside(statistics[recipe.sequence_mask.statistic](), recipe.sequence_mask)
    if recipe.off_policy_mask:
        drift = tokens.episode_mean(tokens.engine_logprobs - tokens.logprobs)
        masked |= (tokens.advantages < 0) & (drift > recipe.off_policy_mask)
    return masked


def _is_outside(values: Tensor, band: TokenMask | SequenceMask) -> Tensor:
    return (values < band.low) | (values > band.high)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """PPO's clipped value loss for each token."""
    bounded = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - returns).square(), (bounded - returns).square()) / 2


def _users_loss(tokens: Tokens, reference: str) -> Tensor:
    field = "algorithm.loss.function"
    function = usercode.load(reference, field)
    try:
        loss = function(tokens)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"{field}: {reference} failed: {usercode.describe(error)}") from None
    if not isinstance(loss, Tensor) or loss.shape != tokens.logprobs.shape:
        returned = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UserError(f"{field}: {reference} returned {returned}. Return a tensor shaped like `tokens.logprobs`.")
    if tokens.logprobs.requires_grad and not loss.requires_grad:
        raise UserError(f"{field}: what {reference} returned has no gradient. Compute it from `tokens.logprobs`.")
    return loss
