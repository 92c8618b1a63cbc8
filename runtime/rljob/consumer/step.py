"""One rank's way through one step: measure, assess, update. Each is a collective."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from itertools import chain

from rljob.consumer.microbatch import Microbatch, collate
from rljob.consumer.model import ShardedModel
from rljob.consumer.objective import Objective
from rljob.consumer.optimizer import Optimizer, schedule_factor
from rljob.consumer.parallel.pipeline import LossFunction, accumulate_gradients, forward_only
from rljob.consumer.profiling import StepProfiler
from rljob.core.batching import Scores, Share
from rljob.core.recipe import recipe_of
from rljob.core.roles import Part, own_pods
from rljob.models.lora import adapter_off
from rljob.stats.summary import Stats, Summary
from rljob_api.algorithm import Critic
from rljob_api.job import Spec

_MEASURES = {"policy": "old_logprobs", "reference": "reference_logprobs", "critic": "old_values"}


class Step:
    def __init__(
        self,
        spec: Spec,
        networks: Mapping[Part, ShardedModel],
        optimizers: Mapping[Part, Optimizer],
        share: Share,
        plain: bool,
        kl_scale: float,
    ) -> None:
        """`networks` begins with the one that these ranks exist for."""
        self._spec, self._recipe, self._critic = spec, recipe_of(spec), spec.critic or Critic()
        self._networks, self._optimizers = networks, optimizers
        self._host, own = next(iter(networks.items()))
        self._dims, self.kl_scale = own.dims, kl_scale
        self._profiler = StepProfiler(self._host, own.dims, share.trace)
        coefficient = self._recipe.kl.coefficient * (kl_scale if self._recipe.kl.target else 1)
        self._objective = Objective(self._recipe, own.dims, coefficient, len(share.updates), self._profiler.stats)

        if own.load_balancing_weight:  # the routers learn from every episode
            learning, measuring = [update.learning + update.measuring for update in share.updates], []
        else:
            learning = [update.learning for update in share.updates]
            measuring = [trees for update in share.updates for trees in update.measuring]
        self._updates = [collate(packs, own.dims, plain) for packs in learning]
        self._batches = list(chain(*self._updates))
        self._only_measured = collate(measuring, own.dims, plain)

    def infer(self) -> None:
        """In place of the step, the policy's forward passes and nothing else."""
        forward_only(self._networks["policy"], self._batches + self._only_measured)
        self._networks["policy"].passes.clear()

    def measure(self) -> Scores:
        """The forward passes that must precede the first update. Returns what the policy lacks."""
        with self._profiler.phase("inference"):
            for part, network in self._networks.items():
                batches = self._batches
                if part == "policy" and not self._recipe.has_kl_reward:
                    batches = batches[len(self._updates[0]) :]  # the first update's own pass sees the same weights
                with adapter_off(network.lm) if part == "reference" else nullcontext():
                    for batch, output in zip(batches, forward_only(network, batches), strict=True):
                        setattr(batch, _MEASURES[part], output.scores)
        return {} if self._host == "policy" else self._scores(_MEASURES[self._host])

    def assess(self, measured: Scores) -> Scores:
        """The policy takes what other pods measured, and works out advantages. Returns what the critic lacks."""
        apart = own_pods(self._spec).keys() - {"policy"}
        for batch in self._batches:
            for part in apart:
                batch.fill(_MEASURES[part], measured)
        self._objective.assign_advantages(self._batches)
        return self._scores("returns") if "critic" in apart else {}

    def update(self, returns: Scores, number: int, total_steps: int) -> Stats:
        factor = schedule_factor(self._spec.training.schedule, number, total_steps)
        if "policy" in self._optimizers:
            self._count_work()
            warming_up = number <= self._critic.warmup_steps
            self._train_policy(None if warming_up else self._spec.training.learning_rate * factor)
        if "critic" in self._optimizers:
            for batch in self._batches if self._host == "critic" else ():
                batch.fill("returns", returns)
            self._train_critic(self._critic.learning_rate * factor)
        return self._profiler.finish(set(self._networks.values()))

    def _count_work(self) -> None:
        """As collated, since a plain row is a micro-batch of its own and repeats its prompt."""
        batches = self._batches + self._only_measured
        if self._dims.is_logging_rank:
            self._profiler.stats.total("tokens/packed", [tree.size for batch in batches for tree in batch.trees])
        if self._dims.rank == 0:
            self._profiler.stats.total("microbatches", len(batches))

    def _scores(self, name: str) -> Scores:
        batches = self._batches if self._dims.is_logging_rank else []
        return {key: values for batch in batches for key, values in batch.scores(name).items()}

    def _train_policy(self, rate: float | None) -> None:
        """With no rate, it is only measured."""
        policy, recipe, stats = self._networks["policy"], self._recipe, self._profiler.stats
        loss_of = partial(self._objective.policy_loss, load_balancing_weight=policy.load_balancing_weight)
        # These teach nothing, but the entropy would look healthy without them just when every group has become flat.
        unlearned = self._only_measured + (self._batches if rate is None else [])
        with self._profiler.phase("inference"):
            for batch, output in zip(unlearned, forward_only(policy, unlearned), strict=True):
                loss_of(batch, output)
        norms = [0.0] if rate is None else [self._update("policy", each, loss_of, rate) for each in self._updates]
        skipped = not all(map(math.isfinite, norms))
        if recipe.has_reference and recipe.kl.target and not skipped:
            self._adapt_kl(stats.summaries.get("kl", Summary("spread")), recipe.kl.target)
        if self._dims.rank == 0:
            stats.total("steps/skipped", skipped)
            stats.average("learning_rate", rate or 0.0)
            stats.average("grad_norm", norms)
            stats.average("kl/coefficient", [self._objective.kl_coefficient] if recipe.has_reference else [])

    def _train_critic(self, rate: float) -> None:
        loss_of = partial(self._objective.critic_loss, clip=self._critic.value_clip)
        norms = [self._update("critic", batches, loss_of, rate) for batches in self._updates]
        if self._dims.rank == 0:
            self._profiler.stats.total("critic/skipped", not all(map(math.isfinite, norms)))
            self._profiler.stats.average("critic/grad_norm", norms)

    def _update(self, part: Part, batches: list[Microbatch], loss_of: LossFunction, rate: float) -> float:
        """Returns the gradient's norm. Unless that is finite, nothing changes."""
        optimizer, network = self._optimizers[part], self._networks[part]
        with self._profiler.phase("backward"):
            accumulate_gradients(network, batches, loss_of)
            norm = optimizer.gradient_norm()
        self._profiler.inspect(network)
        with self._profiler.phase("optimizer"):
            if math.isfinite(norm):
                optimizer.update(rate, norm)
            network.zero_grad()
        return norm

    def _adapt_kl(self, kl: Summary, target: float) -> None:
        total, count = self._dims.all_reduce(kl.sum, kl.count)
        self.kl_scale *= 1 + 0.1 * min(0.2, max(-0.2, total / max(1, count) / target - 1))
