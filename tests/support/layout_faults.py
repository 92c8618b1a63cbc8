"""Actions for `ranks.run` that start another trainer, on a Llama whose code is changed as some families' is."""

from contextlib import ExitStack
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from transformers.models.llama import modeling_llama as llama

from rljob.consumer.parallel import agreement, tensor
from rljob.consumer.trainer import Trainer
from rljob.models import attention

_rotate = llama.apply_rotary_pos_emb
_sum_over = tensor._sum_between_graphs
_mlp = llama.LlamaMLP.forward
_layer = llama.LlamaDecoderLayer.forward


def _rotate_and_normalise(query, key, *arguments):
    return _rotate(query / query.norm(dim=(1, 3), keepdim=True) * 8, key, *arguments)


def _sum_with_own_gradient(values, group):
    return values + (_sum_over(values, group) - values).detach()


def _decoder(step):
    """A decoder's forward pass, in which each layer's output goes through `step(output, embedded)`."""

    def forward(self, input_ids=None, inputs_embeds=None, position_ids=None, **options):
        embedded = hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        positions = torch.arange(hidden.shape[1])[None] if position_ids is None else position_ids
        options["attention_mask"] = llama.create_causal_mask(self.config, embedded, None, None)
        options["position_embeddings"] = self.rotary_emb(hidden, positions)
        for layer in self.layers:
            hidden = step(layer(hidden, **options), embedded)
        return llama.BaseModelOutputWithPast(self.norm(hidden))

    return mock.patch.object(llama.LlamaModel, "forward", forward)


FAULTS = {
    "a norm over all heads": [mock.patch.object(llama, "apply_rotary_pos_emb", _rotate_and_normalise)],
    "no gradient for other ranks": [mock.patch.object(tensor, "_sum_between_graphs", _sum_with_own_gradient)],
    "layers that read the embeddings": [_decoder(torch.add)],
    "an MLP that reads the token before": [
        mock.patch.object(llama.LlamaMLP, "forward", lambda self, x: _mlp(self, torch.cat([x[:, :1], x[:, :-1]], 1)))
    ],
    "layers that give tuples": [
        _decoder(lambda output, embedded: output[0] if isinstance(output, tuple) else output),
        mock.patch.object(llama.LlamaDecoderLayer, "forward", lambda *args, **kwargs: (_layer(*args, **kwargs), None)),
    ],
}


def start_with(trainer, fault):
    with ExitStack() as stack:
        for patch in FAULTS[fault]:
            stack.enter_context(patch)
        Trainer(trainer.spec, trainer.dims.device)


def start_while_some_fail(trainer, ranks):
    """The notices of a trainer whose packed attention raises on these ranks."""
    attend = mock.Mock(side_effect=ValueError("no kernel")) if dist.get_rank() in ranks else attention._looped_attention
    patience = agreement.PATIENCE if len(ranks) == dist.get_world_size() else timedelta(seconds=0.2)
    with mock.patch.object(attention, "_looped_attention", attend), mock.patch.object(agreement, "PATIENCE", patience):
        return Trainer(trainer.spec, trainer.dims.device).notices
