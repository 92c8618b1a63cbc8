"""One step's losses: what they need before the first update, their sums, and what is reported about them."""

import math

import numpy as np
import torch
from torch import Tensor

from rljob.consumer.microbatch import Microbatch
from rljob.consumer.model import ModelOutput
from rljob.consumer.parallel.dims import ParallelDims
from rljob.core import losses
from rljob.core.advantages import token_advantages
from rljob.core.recipe import Recipe
from rljob.stats.summary import Stats
from rljob.stats.tracker import collect


class Objective:
    def __init__(self, recipe: Recipe, dims: ParallelDims, kl_coefficient: float, updates: int, stats: Stats) -> None:
        self.recipe, self.dims, self.kl_coefficient, self.updates = recipe, dims, kl_coefficient, updates
        self._stats = stats
        self._reported = stats if dims.is_logging_rank else Stats()  # the others would count it again

    def assign_advantages(self, batches: list[Microbatch]) -> None:
        """A collective. Turns each episode's advantage into its tokens' advantages."""
        recipe = self.recipe
        if recipe.has_critic or recipe.has_kl_reward or recipe.advantage.discount < 1:
            for batch in batches:
                self._spread_rewards(batch)
        if recipe.advantage.whiten and batches:
            own = torch.cat([batch.advantages for batch in batches]).double()[
                : None if self.dims.is_logging_rank else 0
            ]
            total, count = self.dims.all_reduce(own.sum(), len(own))
            (squares,) = self.dims.all_reduce((own - total / count).square().sum())
            for batch in batches:
                centered = batch.advantages.double() - total / count
                batch.advantages = (centered / math.sqrt(squares / max(1, count - 1) + 1e-8)).float()

    def policy_loss(self, batch: Microbatch, output: ModelOutput, load_balancing_weight: float) -> Tensor:
        """This rank's term of the update's loss."""
        loss = output.load_balancing_loss * load_balancing_weight
        if load_balancing_weight and self.dims.tensor_rank == 0:
            part = 1 / (self.updates * self.dims.sequence)
            self._stats.total("router/imbalance", output.load_balancing_loss * part)
            self._stats.total("loss", loss * part)
        if not self.dims.is_last_stage or not batch.counts:
            return loss + output.scores.sum() * 0  # a rank with nothing to learn still joins the backward pass

        settings = self.recipe.loss
        old = output.scores.detach() if batch.old_logprobs is None else batch.old_logprobs
        tokens = losses.Tokens(
            output.scores, old, batch.engine_logprobs, batch.advantages, output.entropy, batch.episode
        )
        with collect(self._reported):
            per_token, clipped = losses.policy_loss(tokens, settings)
        importance = losses.importance_weights(tokens, settings.importance_cap)
        per_token = per_token * importance
        if settings.entropy_bonus:
            per_token = per_token - settings.entropy_bonus * output.entropy
        if self.recipe.has_reference:
            in_loss = self.recipe.kl.placement == "loss"
            kl = losses.kl_estimate(output.scores if in_loss else old, batch.reference_logprobs, self.recipe.kl)
            per_token = per_token + self.kl_coefficient * kl if in_loss else per_token
            self._reported.spread("kl", kl)
        own = (per_token * batch.weights).sum()

        self._reported.total("loss", own / self.updates)
        self._reported.total("tokens/trained", len(old))
        self._reported.spread("advantage", batch.advantages)
        self._reported.spread("entropy", output.entropy)
        self._reported.spread("logprob_gap", (old - batch.engine_logprobs).abs())
        self._reported.spread("importance_weight", importance)
        self._reported.average("clip_fraction", clipped)
        return loss + own

    def critic_loss(self, batch: Microbatch, output: ModelOutput, clip: float) -> Tensor:
        per_token = losses.value_loss(output.scores, batch.old_values, batch.returns, clip)
        loss = (per_token * batch.weights).sum()
        self._reported.total("critic/loss", loss / self.updates)
        self._reported.spread("critic/value", batch.old_values)
        return loss

    def _spread_rewards(self, batch: Microbatch) -> None:
        recipe = self.recipe
        rewards, values = np.zeros(len(batch.targets)), np.zeros(len(batch.targets))
        if recipe.has_kl_reward and batch.old_logprobs is not None:
            kl = losses.kl_estimate(batch.old_logprobs, batch.reference_logprobs, recipe.kl)
            rewards -= self.kl_coefficient * kl.cpu().numpy()
        if recipe.has_critic:
            values += batch.old_values.cpu().numpy()
        advantages, end = np.zeros_like(rewards), 0
        gae_lambda = recipe.advantage.gae_lambda if recipe.has_critic else 1.0
        for count, outcome in zip(batch.counts, batch.episode_advantages, strict=True):
            span = slice(end, end := end + count)
            rewards[end - 1] += outcome
            advantages[span] = token_advantages(rewards[span], values[span], recipe.advantage.discount, gae_lambda)
        batch.advantages = torch.from_numpy(advantages).to(batch.weights)
        batch.returns = torch.from_numpy(advantages + values).to(batch.weights)
