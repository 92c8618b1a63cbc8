"""One rank of a role that holds models: its part of each step, and its state between steps."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from rljob.consumer.build import build_model
from rljob.consumer.checkpoint import SavedShards, ShardWriter
from rljob.consumer.compile_cache import signed_compile_cache, write_compile_cache
from rljob.consumer.export import export_policy
from rljob.consumer.flash_attention import choose_flash_attention
from rljob.consumer.grouped_products import check_grouped_products
from rljob.consumer.layout_check import check_layout
from rljob.consumer.microbatch import Microbatches
from rljob.consumer.model import ShardedModel
from rljob.consumer.objective import Objective
from rljob.consumer.optimizer import Optimizer, schedule_factor
from rljob.consumer.parallel.dims import ParallelDims, local_shard
from rljob.consumer.parallel.pipeline import LossFunction
from rljob.consumer.passes import PassRunner
from rljob.consumer.profiling import StepProfiler
from rljob.consumer.publish import gathered_names, published_shards
from rljob.consumer.self_check import check_compiled, packing_unsupported_reason
from rljob.consumer.vision import ImageEncoder
from rljob.core.batching import Batch, ForwardResult, HeldBatch, Pack, RankBatch, microbatch_tokens
from rljob.core.colocation import TrainerState
from rljob.core.episode import Columns
from rljob.core.recipe import recipe_of
from rljob.core.roles import POLICY, NamedModel, models_of, needs_frozen_tower, trainer_roles
from rljob.models.families import expert_count
from rljob.models.offload import CpuOffload
from rljob.stats.summary import Stats, Summary
from rljob.weights.tensors import StoredShard
from rljob_api.algorithm import Critic
from rljob_api.job import Spec
from rljob_api.roles import CONSUMER, CRITIC, VISION


class Trainer:
    """One rank's shards of its role's models, with their optimisers.

    The caller has set the device, and initialised the default process group with this role's ranks alone. Most methods
    are collectives: all those ranks call them in the same order.
    """

    def __init__(self, spec: Spec, device: torch.device, role: str = CONSUMER, shards: str | None = None) -> None:
        """With a checkpoint's `shards` it resumes, and reads nothing that they hold from the models' own files."""
        self.spec = spec
        self.role = role
        self.dims = ParallelDims(trainer_roles(spec)[role], device)
        self.runner = PassRunner(spec, role, self.dims)
        self.notices: list[str] = []
        self.packed = True  # until the start-up check finds a model that needs plain rows
        self._recipe = recipe_of(spec)
        self._kl_scale = 1.0  # what an adaptive coefficient has been multiplied by so far
        self._profiler: StepProfiler | None = None  # of the step under way
        self._held: dict[int, RankBatch] = {}  # by step
        self._writer = ShardWriter(device)
        self._offload = CpuOffload(device)

        self._named = [named for named in models_of(spec).values() if named.role == role]
        self.models: dict[str, ShardedModel] = {}
        self.optimizers: dict[str, Optimizer] = {}
        saved = SavedShards(shards) if shards and any(named.is_trained for named in self._named) else None
        for named in self._named:
            own = saved if named.is_trained else None
            self.models[named.name] = self.policy if named.is_policy_base else self._build(named, own)
        encodes = role == CONSUMER and self.policy.image_reader and VISION not in spec.worker_roles
        self._encoder = ImageEncoder(spec, device) if encodes and needs_frozen_tower(spec) else None
        distinct = list(dict.fromkeys(self.models.values()))
        self.notices += choose_flash_attention(distinct, spec.training.flash_attention, self.packed and not encodes)
        for model in distinct:
            self.notices += self.runner.check_deferred_sync(model, self.packed)
            self.notices += check_compiled(model, self.packed, microbatch_tokens(spec, trainer_roles(spec)[role]))

    @property
    def policy(self) -> ShardedModel:
        return self.models[POLICY]

    @property
    def _kl_coefficient(self) -> float:
        return self._recipe.kl.coefficient * (self._kl_scale if self._recipe.kl.target else 1)

    def _build(self, named: NamedModel, saved: SavedShards | None) -> ShardedModel:
        if saved and named.name == CRITIC and saved.state.get("criticModel", "none") != self._critic_model():
            self.notices.append("The checkpoint has no critic of this model, so the critic starts untrained.")
            saved = None
        is_known = self.models and named.model == self.spec.model  # what there is to say has been said of the policy
        if not is_known:
            check_layout(named, self.spec, self.dims)
        model = build_model(named, self.spec, self.dims, is_resumed=saved is not None)
        self.notices += check_grouped_products(model)
        if named.is_trained:
            self.optimizers[named.name] = Optimizer(model, self.spec.training)
        if saved:  # which any layout may have written. The start-up checks need its weights
            saved.fill(list(self.optimizers[named.name].shards(primary_only=False)))
            self.optimizers[named.name].updates = saved.state[f"{named.name}Updates"]
            self._kl_scale = saved.state["klScale"]
        if is_known:
            return model
        self.notices += model.notices
        if self.dims.tensor > 1 and self.dims.expert == 1 and expert_count(model.config):
            self.notices.append("Tensor parallelism does not divide experts. Set parallelism.expert, which does.")
        if named.name == POLICY and (names := gathered_names(model)):
            self.notices.append(
                f"Each weight update gathers {len(names)} tensors such as {names[0]}, which is slower: "
                "the checkpoint stores them in an order that a shard does not keep."
            )
        if reason := packing_unsupported_reason(model):
            self.packed = False
            self.notices.append(
                f"Training on plain rows, which is slower: {named.model.name} cannot share prompts, because {reason}."
            )
        return model

    # A step. `driver/train_step.py` makes these calls.

    def encode(self, files: Sequence[bytes]) -> list[NDArray]:
        """The frozen tower's features of each image."""
        assert self._encoder
        self.onload()
        return self._encoder.encode(files)

    def hold(self, batch: RankBatch) -> None:
        """Keeps a later step's batch. Another thread may call this while a step trains."""
        self._held[batch.step] = batch

    def forward(self, sent: Batch) -> ForwardResult:
        """Each model's column, under the weights from before the step's first update."""
        batch = self._take(sent)
        if self.optimizers:
            self.hold(batch)
        self._profiler = StepProfiler(self.role, self.dims, batch.trace)
        (first, *later), _ = self._begin(batch)
        parts = [self._collate(packs, batch) for packs in (first, list(chain(*later)))]
        columns: defaultdict[int, Columns] = defaultdict(dict)
        for named in self._named:
            # The first update's own pass gives the policy's column, unless the advantages or a later pass need it.
            skips_first = named.name == POLICY and not self._recipe.has_kl_reward and self._recipe.passes == 1
            model = self.models[named.name]
            with self._profiler.phase("inference"), model.as_reference() if named.is_policy_base else nullcontext():
                results = [(part, self.runner.forward(model, part)) for part in (parts[1:] if skips_first else parts)]
            for microbatches, outputs in results if self.dims.is_logging_rank else []:
                for microbatch, output in zip(microbatches, outputs, strict=True):
                    for index, values in microbatch.by_trajectory(output.scores).items():
                        columns[index][named.column] = values
        stats = Stats() if self.optimizers else self._finish(self._profiler)  # otherwise `train` follows, and reports
        return ForwardResult(dict(columns), self._kl_coefficient, stats)

    def train(self, sent: Batch) -> Stats:
        """Updates each trained model, once for each mini-batch in each pass."""
        batch = self._take(sent)
        profiler = self._profiler or StepProfiler(self.role, self.dims, batch.trace)
        updates, unlearned_packs = self._begin(batch)
        minibatches = [self._collate(packs, batch) for packs in updates] * self._recipe.passes
        unlearned = self._collate(unlearned_packs, batch)
        objective = Objective(self._recipe, self._kl_coefficient, len(minibatches), self.dims, self.runner.loss_stats)
        factor = schedule_factor(self.spec.training.schedule, batch.step, batch.total_steps)
        for named in self._named:
            if named.learning_rate is None:
                continue
            loss_of = self._loss_function(named, objective)
            if batch.step > named.warmup_steps:
                rate = named.learning_rate * factor
                self._report_only(named.name, unlearned, loss_of, profiler)
                norms = []
                for index, each in enumerate(minibatches):
                    objective.is_later_pass = index >= len(updates)
                    norms.append(self._update(named.name, each, loss_of, rate, profiler))
            else:
                rate = 0.0
                for each in (unlearned, *minibatches[: len(updates)]):
                    self._report_only(named.name, each, loss_of, profiler)
                norms = [0.0]
            if named.name == POLICY:
                self._end_policy_step([*minibatches, unlearned], norms, rate, profiler.stats)
            elif self.dims.rank == 0:
                profiler.stats.total(f"{named.name}/skipped", not all(map(math.isfinite, norms)))
                profiler.stats.average(f"{named.name}/grad_norm", norms)
        return self._finish(profiler)

    def infer(self, batch: RankBatch) -> None:
        """The policy's forward passes and nothing else, for a sweep to time."""
        updates, unlearned = self._begin(batch)
        self.runner.forward(self.policy, self._collate(list(chain(*updates, unlearned)), batch))
        self.policy.passes.clear()

    def _take(self, sent: Batch) -> RankBatch:
        if isinstance(sent, HeldBatch):
            return sent.applied_to(self._held.pop(sent.step))
        self._held.pop(sent.step, None)
        return sent

    def _begin(self, batch: RankBatch) -> tuple[list[list[Pack]], list[Pack]]:
        """Makes the device ready. Returns the packs of each update, and those from which nothing can be learnt."""
        self.onload()
        self.runner.begin(batch, self.packed)
        if any(model.load_balancing_weight for model in self.models.values()):  # routers learn from every episode
            updates = [each.trainable + each.forward_only for each in batch.minibatches]
            unlearned = []
        else:
            updates = [each.trainable for each in batch.minibatches]
            unlearned = [trees for each in batch.minibatches for trees in each.forward_only]
        return updates, unlearned

    def _collate(self, packs: list[Pack], batch: RankBatch) -> Microbatches:
        return Microbatches(packs, batch.sizes.budget, self.dims, self.packed)

    def _loss_function(self, named: NamedModel, objective: Objective) -> LossFunction:
        if named.has_value_head:
            return partial(objective.critic_loss, clip=(self.spec.critic or Critic()).value_clip)
        return partial(objective.policy_loss, load_balancing_weight=self.models[named.name].load_balancing_weight)

    def _report_only(self, name: str, batches: Microbatches, loss_of: LossFunction, profiler: StepProfiler) -> None:
        """Records the loss's stats. Without these, entropy would look healthy just when no group has an advantage."""
        with profiler.phase("inference"):
            outputs = self.runner.forward(self.models[name], batches)
            for batch, output in zip(batches, outputs, strict=True):
                loss_of(batch, output)
        profiler.stats.merge(self.runner.loss_stats.take())

    def _update(
        self, name: str, batches: Microbatches, loss_of: LossFunction, rate: float, profiler: StepProfiler
    ) -> float:
        """One update of one model. Returns the gradient's norm. Unless that is finite, nothing changes."""
        model = self.models[name]
        optimizer = self.optimizers[name]
        with profiler.phase("backward"):
            self.runner.backward(model, batches, loss_of)
            norm = optimizer.gradient_norm()
        profiler.stats.merge(self.runner.loss_stats.take())
        profiler.inspect(model)
        with profiler.phase("optimizer"):
            if math.isfinite(norm):
                optimizer.update(rate, norm)
            model.zero_grad()
        return norm

    def _end_policy_step(self, parts: list[Microbatches], norms: list[float], rate: float, stats: Stats) -> None:
        """Records the step's own stats, and moves an adaptive KL coefficient."""
        batches = list(chain(*parts))
        skipped = not all(map(math.isfinite, norms))
        if self.dims.is_logging_rank:
            stats.total("tokens/packed", [batch.size for batch in batches])
        if self.dims.rank == 0:
            stats.total("microbatches", len(batches))
            stats.total("steps/skipped", skipped)
            stats.average("learning_rate", rate)
            stats.average("grad_norm", norms)
            stats.average("kl/coefficient", [self._kl_coefficient] if self._recipe.has_reference else [])
        target = self._recipe.kl.target
        if self._recipe.has_reference and target and not skipped:
            kl = stats.summaries.get("kl", Summary("spread"))
            total, count = self.dims.all_reduce(kl.sum, kl.count)
            self._kl_scale *= 1 + 0.1 * min(0.2, max(-0.2, total / max(1, count) / target - 1))

    def _finish(self, profiler: StepProfiler) -> Stats:
        self._profiler = None
        retries = self.runner.take_retries()
        if self.dims.rank == 0:
            profiler.stats.total("memory/retries", retries)
        return profiler.finish(set(self.models.values()))

    # Between steps.

    def weights(self) -> Iterator[StoredShard]:
        """The shards that this rank publishes, as views of its weights. Take them all."""
        self.onload()
        return published_shards(self.policy)

    def save(self, url: str) -> Future[None]:
        """Copies the state to host memory, and writes it in the background. What is offloaded stays so."""
        if not self.optimizers:
            return self._writer.thread.submit(lambda: None)
        shards = [
            replace(shard, values=self._offload.readable(shard.values))
            for optimizer in self.optimizers.values()
            for shard in optimizer.shards(primary_only=True)
        ]
        state: dict[str, Any] = {f"{name}Updates": optimizer.updates for name, optimizer in self.optimizers.items()}
        if POLICY in self.optimizers:
            state |= {"klScale": self._kl_scale, "deviceType": self.dims.device.type}
        if CRITIC in self.optimizers:
            state["criticModel"] = self._critic_model()
        prefix = "" if self.role == CONSUMER else f"{self.role}-"
        is_compiled = any(model.compiler for model in self.models.values())
        if is_compiled and self.dims.rank_in_stage == 0 and (cache := signed_compile_cache()):
            self._writer.thread.submit(write_compile_cache, url, f"{prefix}stage-{self.dims.stage}", cache)
        saving = self._writer.write(url, f"{prefix}rank-{self.dims.rank}", shards, state)
        for optimizer in self.optimizers.values():
            optimizer.savings.append(saving)
        return saving

    def _critic_model(self) -> dict[str, Any] | None:
        """What a checkpoint records of the critic's model, which unlike the policy's may change between attempts."""
        if not self.spec.critic or not self.spec.critic.model:
            return None
        return self.spec.critic.model.model_dump(mode="json", include={"name", "revision", "config_overrides", "lora"})

    def export(self, url: str, adapter_url: str | None = None) -> None:
        """Writes a model folder. LoRA is merged, and its adapter goes in a folder of its own, by default inside."""
        self.onload()
        export_policy(self.policy, self.spec.model, url, adapter_url or f"{url}/adapter")

    def offload(self, parts: Collection[TrainerState], published: Sequence[Tensor] = ()) -> None:
        """Frees the accelerator for an engine, of these parts and of the allocator's cache.

        Between steps there are no gradients. `published` is the weight sender's copy of the last version.
        """
        modules = [*self.models.values(), *([self._encoder.lm] if self._encoder else [])]
        parameters = [parameter for module in modules for parameter in module.parameters()]
        moments = [each.moments.values() for each in self.optimizers.values() if not each.offload]
        state = {
            TrainerState.WEIGHTS: [each for each in parameters if each.requires_grad],
            TrainerState.MOMENTS: list(chain(*chain(*moments))),
            TrainerState.FROZEN: [each for each in parameters if not each.requires_grad],
            TrainerState.PUBLISHED: published,
        }
        leaving = {part: [local_shard(tensor) for tensor in state[part]] for part in parts}
        frozen = leaving.pop(TrainerState.FROZEN, [])
        self._offload.offload(chain(*leaving.values()), frozen)
        if self.dims.device.type != "cpu":
            torch.accelerator.empty_cache()

    def onload(self) -> None:
        """Undoes `offload`. Every method that computes with the tensors does this first."""
        self._offload.onload()
