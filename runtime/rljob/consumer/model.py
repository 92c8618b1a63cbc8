"""The forward pass and the heads of this rank's shard of a model. Shapes are in the terms of `Microbatch`."""

import inspect
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from rljob.consumer.compiler import Compiler
from rljob.consumer.images import ImageReader
from rljob.consumer.layers import LayerForward
from rljob.consumer.microbatch import Microbatch
from rljob.consumer.parallel.dims import ParallelDims, is_tensor_parallel, sum_over
from rljob.core.roles import POLICY, NamedModel
from rljob.models.attention import TREE_ATTENTION
from rljob.models.delta_net import adapt_delta_nets
from rljob.models.families import experts_per_token, sees_images
from rljob.models.loading import ModelFiles, decoder_of, named_tensors, unwrapped
from rljob.models.logprobs import LogitScaling, autograd_logprobs, fused_logprobs, head_logprobs, logits_logprobs
from rljob.models.lora import adapter_off
from rljob.models.recurrent import adapt_recurrent_layers, unpackable_reason
from rljob.models.resolve import compute_dtype
from rljob.models.routing import tap_routers
from rljob.processes.heartbeat import beat
from rljob_api.model import Model
from rljob_api.rollout import Rollout


class ModelOutput(NamedTuple):
    """What a forward pass gives. It is the same on all ranks of a stage that share the micro-batch."""

    scores: Tensor  # [trained]: log-probabilities, or a value head's values. Zeros before the last stage
    entropy: Tensor  # [trained]
    load_balancing_loss: Tensor  # []: of this stage's routers
    hidden: Tensor | None = None  # [rows, tokens / rows, hidden]: for the next stage


class Pass(NamedTuple):
    """The size of one forward pass on this rank, from which its arithmetic is counted."""

    tokens: int
    scored: int  # the tokens that reach the head
    pairs: int  # of a query and a key that it attends to
    has_backward: bool


class ShardedModel(nn.Module):
    """A transformers model that scores tokens. It is whole when it is made, and `parallelize` then divides it."""

    def __init__(
        self, named: NamedModel, lm: PreTrainedModel, files: ModelFiles, dims: ParallelDims, rollout: Rollout
    ) -> None:
        super().__init__()
        self.name = named.name
        self.lora = named.model.lora
        self.is_trained = named.is_trained
        self.has_value_head = named.has_value_head
        self.dtype = compute_dtype(named.model, dims.device.type)
        self.lm = lm
        self.config = lm.config.get_text_config()
        self.files = files
        self.dims = dims
        self.temperature = rollout.temperature
        self.load_balancing_weight = load_balancing_weight(named.model) if named.name == POLICY else 0.0
        self._mixture_layers = sum(name.endswith(".experts") for name, _ in lm.named_modules())  # of all stages
        self.routers = tap_routers(lm) if named.name == POLICY and rollout.replay_routing else {}
        self.logit_scaling = LogitScaling.of(self.config, rollout.temperature)
        self.notices = adapt_delta_nets(
            lm, self.dtype, dims.device, named.is_trained, named.model.flash_linear_attention
        )
        self.unpackable_reason = unpackable_reason(lm)
        adapt_recurrent_layers(lm)
        self.passes: list[Pass] = []  # since the profiler last took them
        self.layer_forwards: list[LayerForward] = []  # of this stage's layers, from `parallelize`
        self.norm_forward: LayerForward | None = None  # of the final norm, where that is compiled
        self.compiler: Compiler | None = None
        self._own_attention = lm.config._attn_implementation
        self.image_reader = None
        if sees_images(lm.config):
            self.image_reader = ImageReader(lm, named.model, self.dtype, dims.is_first_stage)

        embedding = lm.get_input_embeddings().weight
        self.embedding_name = next(name for name, parameter in self.named_parameters() if parameter is embedding)
        self.tied_stage: int | None = None  # the other stage that holds a copy of a tied embedding
        self.value: nn.Linear | None = None
        if named.has_value_head:
            lm.set_output_embeddings(None)
            if dims.is_last_stage:
                self.value = nn.Linear(self.config.hidden_size, 1, device="meta")
        elif lm.get_output_embeddings().weight is embedding and dims.is_first_stage != dims.is_last_stage:
            self.tied_stage = dims.stages - 1 - dims.stage

    @property
    def recomputed_layers(self) -> int:
        return sum(forward.is_recomputed for forward in self.layer_forwards)

    @property
    def keeps_logits(self) -> bool:
        """Whether a compiled head keeps its logits for the backward pass. They go when every layer's activations do."""
        return self.recomputed_layers < len(self.layer_forwards)

    def set_recomputed_layers(self, count: int) -> None:
        """Has the first `count` of this stage's layers keep only their inputs, and run again in the backward pass.

        The first, because by their turn the later layers' activations are free. Nothing is compiled again.
        """
        for index, forward in enumerate(self.layer_forwards):
            forward.is_recomputed = index < count

    def run(self, batch: Microbatch, received: Tensor | None) -> ModelOutput:
        """A counted forward pass, with the attention that suits the micro-batch."""
        self.passes.append(Pass(len(batch.tokens), len(batch.local), batch.pairs, torch.is_grad_enabled()))
        attention = TREE_ATTENTION if batch.segments else self._own_attention
        config = self.config if self.image_reader else self.lm.config  # a tower keeps its own attention
        if config._attn_implementation != attention:  # only around the start-up check
            config._attn_implementation = attention
        is_compiled = batch.segments and len(batch.tokens) > 1  # plain rows are the reference
        for forward in filter(None, [*self.layer_forwards, self.norm_forward]):
            forward.compiler = self.compiler if is_compiled else None
        output = self(batch, received)
        beat()
        if self.routers and batch.routing:
            batch.routing.require_replayed(sum(bool(forward.router) for forward in self.layer_forwards))
        return output

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """In the block, the policy is the model that it started from: without its adapter, and routing by itself."""
        routers, self.routers = self.routers, {}
        try:
            with adapter_off(self.lm):
                yield
        finally:
            self.routers = routers

    def forward(self, batch: Microbatch, received: Tensor | None) -> ModelOutput:
        """Runs this stage. After the first, `received` has the hidden states of the stage before."""
        tokens = batch.tokens.view(batch.rows, -1)
        inputs: dict[str, Any] = {"input_ids": tokens} if received is None else {"inputs_embeds": received}
        if self.load_balancing_weight:
            inputs["output_router_logits"] = True
        if self.routers and batch.routing:
            inputs["routing"] = batch.routing
        if batch.segments:
            inputs |= {"position_ids": batch.positions[None], "segments": batch.segments}
        if self.image_reader and batch.images:
            inputs = self.image_reader.inputs(batch.images, inputs, batch.positions.view_as(tokens))
        if not batch.segments and self.dims.is_last_stage and not self.has_value_head:
            return self._forward_with_own_head(batch, inputs)

        result = decoder_of(self.lm)(**inputs, use_cache=False)
        load_balancing_loss = self._load_balancing_loss(batch, result)
        if not self.dims.is_last_stage:
            zeros = torch.zeros_like(batch.weights)
            return ModelOutput(zeros, zeros, load_balancing_loss, result.last_hidden_state)
        hidden = result.last_hidden_state.flatten(0, 1).index_select(0, batch.local_sources)
        return ModelOutput(*self._head(batch, hidden), load_balancing_loss)

    def _forward_with_own_head(self, batch: Microbatch, inputs: dict[str, Any]) -> ModelOutput:
        """Plain rows go through the model's own head, whatever that does to the logits."""
        if batch.rows == 1 and "logits_to_keep" in inspect.signature(self.lm.forward).parameters:
            result = self.lm(**inputs, logits_to_keep=batch.local_sources, use_cache=False)
            logits = result.logits.squeeze(0)
        else:
            result = self.lm(**inputs, use_cache=False)
            logits = result.logits.flatten(0, 1).index_select(0, batch.local_sources)
        logprobs, entropy = logits_logprobs(logits, batch.targets, self.temperature, batch.sampling_masks)
        return ModelOutput(logprobs, entropy, self._load_balancing_loss(batch, result))

    def _head(self, batch: Microbatch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """From [local, hidden] to the scores and entropies, [trained]. Each rank computes a share, and gets all."""
        share = slice(self.dims.tensor_rank, None, self.dims.tensor)
        hidden = hidden[share]
        local = batch.local[share]
        if self.value:
            scores = nn.functional.linear(hidden.float(), self.value.weight.float(), self.value.bias.float()).squeeze(1)
            entropy = torch.zeros_like(scores)
        else:
            head = self.lm.get_output_embeddings()
            inputs = hidden, head.weight, batch.targets[local], self.logit_scaling
            masks = None if batch.sampling_masks is None else batch.sampling_masks[local.cpu().numpy()]
            if masks is not None or head.bias is not None:
                scores, entropy = autograd_logprobs(*inputs, head.bias, masks)
            elif self.compiler:
                scores, entropy = fused_logprobs(*inputs, self.compiler.compile, self.keeps_logits)
            else:
                scores, entropy = head_logprobs(*inputs)

        def gathered(values: Tensor) -> Tensor:
            scattered = torch.zeros_like(batch.weights).index_copy(0, local, values)
            return self._sum_over_sequence(batch, sum_over(scattered, self.dims.tensor_group))

        return gathered(scores), gathered(entropy)

    def _load_balancing_loss(self, batch: Microbatch, result: Any) -> Tensor:
        """The routers' auxiliary loss, within each episode and layer, so that packing and layout cannot change it."""
        total = batch.weights.new_zeros(())
        if not self.load_balancing_weight or not getattr(result, "router_logits", None):
            return total
        top_k = experts_per_token(self.config)
        episode = batch.episode[batch.local]  # [local]
        weights = batch.weights[batch.local]  # [local]
        for logits in result.router_logits:
            experts = logits.shape[-1]
            probs = logits.flatten(0, -2).index_select(0, batch.local_sources).float().softmax(-1)  # [local, experts]
            chosen = torch.zeros_like(probs).scatter(1, probs.topk(top_k).indices, 1.0)
            load = chosen.new_zeros(len(batch.counts), experts).index_add(0, episode, chosen)  # [episodes, experts]
            load = self._sum_over_sequence(batch, load)
            load = load / load.sum(-1, keepdim=True) * top_k
            total = total + ((probs * load[episode]).sum(-1) * weights).sum() * experts
        return self._sum_over_sequence(batch, total) / self._mixture_layers

    def _sum_over_sequence(self, batch: Microbatch, values: Tensor) -> Tensor:
        """Plain rows are not sharded: each rank already has the sum."""
        return sum_over(values, self.dims.sequence_group) if batch.segments else values

    def hidden_like(self, batch: Microbatch) -> Tensor:
        """Room for the hidden states that a stage receives."""
        shape = batch.rows, len(batch.tokens) // batch.rows, self.config.hidden_size
        return batch.tokens.new_empty(shape, dtype=self.dtype)

    def end_passes(self) -> None:
        """Frees what FSDP holds after passes with no backward: the whole embedding and head, and a list of them."""
        if isinstance(self, FSDPModule):
            self.reset_iter_state()

    def tensors(self) -> dict[str, Tensor]:
        """What training may change: all parameters and persistent buffers, or with LoRA the adapter."""
        return {name: tensor for name, tensor in named_tensors(self).items() if tensor.requires_grad or not self.lora}

    def trained_parameters(self) -> dict[str, Tensor]:
        return {unwrapped(name): parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def is_primary(self, name: str, tensor: Tensor) -> bool:
        """Whether this rank speaks for its shard of a tensor, of which other ranks may hold copies."""
        # Replicas divide the tensors, so that no pod has to copy and write more of a checkpoint than without them.
        if zlib.crc32(name.encode()) % self.dims.replicas != self.dims.replica or self.is_tied_copy(name):
            return False
        if not isinstance(tensor, DTensor) and self.dims.mesh.get_local_rank("shard"):  # a buffer, which all hold whole
            return False
        return self.dims.tensor_rank == 0 or is_tensor_parallel(tensor)

    def is_tied_copy(self, name: str) -> bool:
        """Whether this is the last stage's copy of a tied embedding."""
        return name == self.embedding_name and self.tied_stage == 0


def load_balancing_weight(model: Model) -> float:
    """The weight that the job gives the routers' auxiliary loss. The one in a model's own config is for pretraining."""
    overrides = model.config_overrides
    return (overrides | overrides.get("text_config", {})).get("router_aux_loss_coef") or 0.0
