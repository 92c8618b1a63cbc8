"""One rank of a role that holds networks. Most methods are collectives: all its ranks call them in the same order."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from rljob.consumer.build import build_model
from rljob.consumer.checkpoint import SavedShards, write_shards
from rljob.consumer.export import export_policy, published_weights
from rljob.consumer.model import ShardedModel
from rljob.consumer.optimizer import CpuOffload, Optimizer
from rljob.consumer.parallel.dims import ParallelDims
from rljob.consumer.self_check import packing_unsupported_reason
from rljob.consumer.step import Step
from rljob.consumer.vision import ImageEncoder
from rljob.core.batching import Scores, Share
from rljob.core.recipe import recipe_of
from rljob.core.roles import Part, host_of, models_in, own_pods
from rljob.stats.summary import Stats
from rljob_api.job import Spec
from rljob_api.model import Model
from rljob_api.roles import VISION


class Trainer:
    """What lasts from step to step.

    The caller has set the device and initialised the default process group, of this part's ranks alone.
    """

    def __init__(self, spec: Spec, device: torch.device, part: Part = "policy") -> None:
        self.spec, self.part = spec, part
        self.dims = ParallelDims(own_pods(spec)[part], device)
        self.notices: list[str] = []
        self.plain = False  # whether episodes go through the networks one by one, as plain rows
        self._kl_scale = 1.0  # what an adaptive coefficient has been multiplied by so far
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._offload = CpuOffload()

        self.networks = {each: self._network(each, model) for each, model in models_in(spec, part).items()}
        self.optimizers: dict[Part, Optimizer] = {
            each: Optimizer(network, spec.training) for each, network in self.networks.items() if each != "reference"
        }
        if part == "policy" == host_of(spec, "reference") and recipe_of(spec).has_reference:
            self.networks.setdefault("reference", self.policy)  # with its adapter off
        encodes = part == "policy" and self.policy.files.vision and VISION not in spec.worker_roles
        self._encoder = ImageEncoder(spec, device) if encodes else None

    @property
    def policy(self) -> ShardedModel:
        return self.networks["policy"]

    def encode(self, prompts: Sequence[Sequence[bytes]]) -> list[NDArray]:
        assert self._encoder
        self.onload()
        return self._encoder.encode(prompts)

    def train(self, share: Share, step: int, total_steps: int) -> Stats:
        """A whole step, where no part has pods of its own."""
        self.measure(share)
        self.assess({})
        return self.update({}, step, total_steps)

    def infer(self, share: Share) -> None:
        """For a sweep to time."""
        self._begin(share).infer()

    def measure(self, share: Share) -> Scores:
        """Begins a step, which `assess` and `update` go on with."""
        self._step = self._begin(share)
        return self._step.measure()

    def assess(self, measured: Scores) -> Scores:
        return self._step.assess(measured)

    def update(self, returns: Scores, step: int, total_steps: int) -> Stats:
        stats = self._step.update(returns, step, total_steps)
        self._kl_scale = self._step.kl_scale
        del self._step  # and its micro-batches, which would stay on the accelerator
        return stats

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The whole tensors that this rank publishes. Copy each before asking for the next, and take them all."""
        self.onload()
        return published_weights(self.policy)

    def save(self, url: str) -> Future[None]:
        """Copies the state to host memory, and writes it in the background. What is offloaded stays so."""
        if not self.optimizers:
            return self._writer.submit(lambda: None)
        shards = [
            replace(shard, values=self._offload.host_copy(shard.values))
            for optimizer in self.optimizers.values()
            for shard in optimizer.shards(primary_only=True)
        ]
        state: dict[str, Any] = {f"{part}Updates": optimizer.updates for part, optimizer in self.optimizers.items()}
        if "policy" in self.optimizers:
            state |= {"klScale": self._kl_scale, "deviceType": self.dims.device.type}
        if "critic" in self.optimizers:
            state["criticModel"] = self._critic_model()
        stem = f"{'' if self.part == 'policy' else 'critic-'}rank-{self.dims.rank}"
        return self._writer.submit(write_shards, url, stem, shards, state)

    def load(self, url: str) -> None:
        if not self.optimizers:
            return
        self.onload()
        saved = SavedShards(url)
        self._kl_scale = saved.state["klScale"]
        for part, optimizer in self.optimizers.items():
            if part == "policy" or saved.state.get("criticModel", "none") == self._critic_model():
                saved.fill(list(optimizer.shards(primary_only=False)))
                optimizer.updates = saved.state[f"{part}Updates"]
            else:
                self.notices.append("The checkpoint has no critic of this model, so the critic starts untrained.")

    def export(self, url: str, adapter_url: str | None = None) -> None:
        """A model folder. With LoRA it is merged, and the adapter goes in a folder of its own, by default inside."""
        self.onload()
        export_policy(self.policy, self.spec.model, url, adapter_url or f"{url}/adapter")

    def offload(self) -> None:
        """Frees the accelerator for an engine. Between steps there are no gradients."""
        if self.dims.device.type != "cpu":
            self._park()
            torch.accelerator.empty_cache()

    def onload(self) -> None:
        """Every method that computes with the tensors does this first."""
        self._offload.onload()

    def _park(self) -> None:
        modules = [*self.networks.values(), *([self._encoder.lm] if self._encoder else [])]
        moments = [each.moments.values() for each in self.optimizers.values() if not each.offload]
        parameters = [parameter for module in modules for parameter in module.parameters()]
        self._offload.offload(
            changing=[*(each for each in parameters if each.requires_grad), *chain(*chain(*moments))],
            frozen=[each for each in parameters if not each.requires_grad],
        )

    def _network(self, part: Part, model: Model) -> ShardedModel:
        network = build_model(part, model, self.spec, self.dims)
        if part != self.part and model == self.spec.model:  # what there is to say has been said of the policy
            return network
        if self.dims.tensor > 1 and hasattr(network.config, "num_experts_per_tok"):
            self.notices.append("Tensor parallelism does not divide experts. Without it, they take less memory.")
        if reason := packing_unsupported_reason(network):
            self.plain = True
            self.notices.append(
                f"Training on plain rows, which is slower: {model.name} cannot share prompts, because {reason}."
            )
        return network

    def _begin(self, share: Share) -> Step:
        self.onload()
        return Step(self.spec, self.networks, self.optimizers, share, self.plain, self._kl_scale)

    def _critic_model(self) -> dict[str, Any] | None:
        """Unlike the policy's, it may change between attempts."""
        model = self.spec.critic and self.spec.critic.model
        return (
            model.model_dump(mode="json", include={"name", "revision", "config_overrides", "lora"}) if model else None
        )
