"""This rank's part of one model: the policy, the reference or the critic."""

import inspect
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from rljob.consumer.microbatch import Microbatch
from rljob.consumer.parallel import parallelize
from rljob.consumer.parallel.dims import ParallelDims, is_tensor_parallel, local_shard, shared, summed
from rljob.cpu_tuning import speed_up_linear_layers
from rljob.models.attention import BRANCHING
from rljob.models.loading import ModelFiles, decoder_of, empty_model, named_tensors, vision_parts
from rljob.models.logprobs import project, score_logits
from rljob.models.lora import add_adapter, initial_adapter, saved_adapter
from rljob.models.resolve import compute_dtype
from rljob_api.job import Spec
from rljob_api.model import Model


class ModelOutput(NamedTuple):
    scores: Tensor  # for each sampled token, its log-probability or the critic's value; zeros before the last stage
    entropy: Tensor
    load_balancing_loss: Tensor  # the routers' auxiliary loss, for this rank's layers and stretch of the row
    hidden: Tensor | None = None  # for the next stage


class Pass(NamedTuple):
    """The size of one forward pass on this rank, from which its arithmetic is counted."""

    tokens: int
    scored: int  # the tokens that reach the head
    pairs: int  # of a query and a key that it attends to
    has_backward: bool


class ShardedModel(nn.Module):
    def __init__(self, name: str, model: Model, spec: Spec, dims: ParallelDims) -> None:
        super().__init__()
        self.name, self.dims, self.temperature = name, dims, spec.rollout.temperature
        self.dtype, self.lora = compute_dtype(model, dims.device.type), model.lora
        self.lm = empty_model(model, self.dtype if name == "reference" or model.lora else torch.float32)
        self.files = ModelFiles(model, self.lm)
        for part in vision_parts(self.lm):  # images arrive as embeddings
            setattr(self.lm.base_model, part, None)
        self.config = self.lm.config.get_text_config()
        self.load_balancing_weight = (name == "policy" and getattr(self.config, "router_aux_loss_coef", None)) or 0.0
        self._plain_attention = self.lm.config._attn_implementation
        embedding = self.lm.get_input_embeddings().weight
        self._embedding = next(name for name, parameter in self.named_parameters() if parameter is embedding)
        tied = self.lm.get_output_embeddings().weight is embedding
        self._twin_stage: int | None = None  # the other stage that holds the tied embedding
        if name == "critic":
            self.lm.set_output_embeddings(None)
            self.value = nn.Linear(self.config.hidden_size, 1, device="meta") if dims.is_last_stage else None
        elif tied and dims.is_first_stage != dims.is_last_stage:
            self._twin_stage = dims.stages - 1 - dims.stage

        self.requires_grad_(name != "reference")
        for path, parameter in self.lm.named_parameters():
            if path in self.files.towers:  # text gives them no gradient, but weight decay would wear them down
                parameter.requires_grad_(False)
        if model.lora:
            add_adapter(self.lm, model.lora)
        if dims.stages > 1:
            parallelize.keep_stage(self.lm, dims)
        self.passes: list[Pass] = []  # since the profiler last took them
        if dims.tensor > 1:
            parallelize.split_layers(self.lm, dims)
        elif dims.device.type == "cpu" and self.dtype == torch.float32:
            speed_up_linear_layers(self.lm)
        recompute = spec.training.activation_checkpointing
        if name != "reference" and (dims.device.type != "cpu" if recompute is None else recompute):
            parallelize.recompute_layers(self.lm)
        parallelize.shard(self, self.lm, dims, self.dtype)
        own, adapter = named_tensors(self.lm), initial_adapter(self.lm, spec.training.seed)
        if model.lora and model.lora.path:
            adapter = ((name, tensor) for name, tensor in saved_adapter(model).items() if name in own)
        parallelize.materialize(self, self.lm, chain(self.files.read(own), adapter), dims.device)

    def forward(self, batch: Microbatch, received: Tensor | None = None) -> ModelOutput:
        """`received` is the hidden states from the stage before."""
        self.passes.append(Pass(batch.tokens.numel(), len(batch.own), batch.pairs, torch.is_grad_enabled()))
        self.lm.config._attn_implementation = BRANCHING if batch.segments else self._plain_attention
        inputs: dict = self._first_inputs(batch) if received is None else {"inputs_embeds": received}
        inputs |= {"position_ids": batch.positions[None], "segments": batch.segments} if batch.segments else {}
        inputs |= {"output_router_logits": True} if self.load_balancing_weight else {}
        # A plain row goes through the model's own head, whatever that does to the logits.
        own_head = not batch.segments and self.dims.is_last_stage and self.name != "critic"
        if (
            selects := own_head
            and batch.rows == 1
            and "logits_to_keep" in inspect.signature(self.lm.forward).parameters
        ):
            inputs["logits_to_keep"] = batch.own_sources
        result = (self.lm if own_head else decoder_of(self.lm))(**inputs, use_cache=False)

        imbalance = self._imbalance(batch, getattr(result, "router_logits", None) or ())
        zeros = torch.zeros_like(batch.weights)
        if not self.dims.is_last_stage:
            return ModelOutput(zeros, zeros, imbalance, result.last_hidden_state)
        if own_head:
            logits = (
                result.logits.squeeze(0) if selects else result.logits.flatten(0, 1).index_select(0, batch.own_sources)
            )
            return ModelOutput(*score_logits(logits, batch.targets, self.temperature), imbalance)
        return ModelOutput(
            *self._head(batch, result.last_hidden_state.flatten(0, 1).index_select(0, batch.own_sources)), imbalance
        )

    def hidden_like(self, batch: Microbatch) -> Tensor:
        """Room for what two stages exchange."""
        shape = batch.rows, len(batch.tokens) // batch.rows, self.config.hidden_size
        return batch.tokens.new_empty(shape, dtype=self.dtype)

    def release(self) -> None:
        """After forward passes alone, FSDP still holds the embedding and the head whole, and a list of the passes."""
        if isinstance(self, FSDPModule):
            self.reset_iter_state()

    def is_primary(self, name: str, tensor: Tensor) -> bool:
        """Whether this rank speaks for its part of a tensor, of which other ranks may hold copies."""
        return not self.is_twin(name) and (self.dims.tensor_rank == 0 or is_tensor_parallel(tensor))

    def is_twin(self, name: str) -> bool:
        return name == self._embedding and self._twin_stage == 0

    def tensors(self) -> dict[str, Tensor]:
        """What training may change: all of it, or with LoRA the adapter."""
        return {name: tensor for name, tensor in named_tensors(self).items() if tensor.requires_grad or not self.lora}

    def trained_parameters(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    @torch.no_grad()
    def reconcile_gradients(self) -> None:
        """Gives all copies of a parameter the same, whole gradient. FSDP has done so across its own ranks."""
        for name, parameter in self.trained_parameters().items():
            if parameter.grad is None:  # nothing was learned, but the optimiser's momentum goes on
                parameter.grad = torch.zeros_like(parameter)
            gradient = local_shard(parameter.grad)
            if not gradient.numel():
                continue
            if self.dims.tensor_group:  # each of its ranks counted the loss once
                if not is_tensor_parallel(parameter):
                    torch.distributed.all_reduce(gradient, group=self.dims.tensor_group)
                gradient /= self.dims.tensor
            if name == self._embedding and self._twin_stage is not None:
                self.dims.send_recv(self._twin_stage, gradient, other := torch.empty_like(gradient))
                gradient += other

    def _first_inputs(self, batch: Microbatch) -> dict[str, Tensor]:
        if not self.files.vision:
            return {"input_ids": batch.tokens.view(batch.rows, -1)}
        embedded = self.lm.get_input_embeddings()(batch.tokens)
        for places, images in batch.images(self.lm.config.image_token_id):
            embedded = embedded.index_copy(0, places, images.to(embedded.dtype))
        return {"inputs_embeds": embedded.unflatten(0, (batch.rows, -1))}

    def _head(self, batch: Microbatch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The ranks that share a micro-batch each score some of its sampled tokens, and all get all the scores."""
        dims = self.dims
        turn = slice(dims.tensor_rank, None, dims.tensor)
        hidden, own = shared(hidden, dims.tensor_group)[turn], batch.own[turn]
        if self.name == "critic":
            assert self.value is not None
            scores = nn.functional.linear(hidden.float(), self.value.weight.float(), self.value.bias.float()).squeeze(1)
            entropy = torch.zeros_like(scores)
        else:
            head = self.lm.get_output_embeddings()
            scores, entropy = project(hidden, head.weight, batch.targets[own], self.temperature)

        def from_all(values: Tensor) -> Tensor:
            whole = summed(torch.zeros_like(batch.weights).index_copy(0, own, values), dims.tensor_group)
            return summed(whole, batch.segments.ranks if batch.segments else None)

        return from_all(scores), from_all(entropy)

    def _imbalance(self, batch: Microbatch, router_logits: tuple[Tensor, ...]) -> Tensor:
        """The load-balancing loss, within each episode and layer, so that packing and layout cannot change it."""
        total = batch.weights.new_zeros(())
        ranks = batch.segments.ranks if batch.segments else None
        episode, weights = batch.episode[batch.own], batch.weights[batch.own]
        for logits in router_logits if self.load_balancing_weight else ():
            preference = logits.flatten(0, -2).index_select(0, batch.own_sources).float().softmax(-1)  # [own, experts]
            top = preference.topk(self.config.num_experts_per_tok).indices
            chosen = torch.zeros_like(preference).scatter(1, top, 1.0)
            load = summed(chosen.new_zeros(len(batch.counts), chosen.shape[1]).index_add(0, episode, chosen), ranks)
            load = load / load.sum(-1, keepdim=True) * self.config.num_experts_per_tok
            total = total + ((preference * load[episode]).sum(-1) * weights).sum() * chosen.shape[1]
        return total * (ranks.size() if ranks else 1) / self.config.num_hidden_layers if router_logits else total
