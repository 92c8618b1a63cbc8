"""Starts vLLM with the extension of `vllm_worker.py`, and compares what its workers hold with a policy's weights."""

import os
import tempfile
from unittest import mock

import torch

from rljob.producer.engines import start_engine
from rljob.producer.engines.vllm import launch
from rljob.weights.tensors import bits_of

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


async def start_open(spec, device="cpu", unpacked=False):
    with (
        mock.patch.object(launch, "WORKER_EXTENSION", "support.vllm_worker.OpenWorker"),
        mock.patch.dict(os.environ, UNPACKED="1" * unpacked),
    ):
        return await start_engine(spec, torch.device(device))


async def differing(engine, policy):
    """The parameters of a dense model that some worker does not hold bit for bit."""
    ranks = engine.llm.vllm_config.parallel_config.tensor_parallel_size
    with tempfile.TemporaryDirectory() as folder:
        await engine.llm.collective_rpc("save_weights", args=(folder,))
        workers = [torch.load(f"{folder}/{rank}.pt", map_location="cpu") for rank in range(ranks)]
    return {
        name
        for rank, weights in enumerate(workers)
        for name, held in weights.items()
        if not torch.equal(bits_of(held), bits_of(_expected(policy.model, name, len(held), rank, ranks)))
    }


def _expected(model, name, rows, rank, ranks):
    """A worker's share of a parameter, by Megatron's rules."""
    layer = name.split(".")[-2]
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    if layer in FUSED:
        parts = []
        for part in FUSED[layer]:
            pieces = min(ranks, model.config.num_key_value_heads) if part in ("k_proj", "v_proj") else ranks
            parts.append(weights[name.replace(layer, part)].chunk(pieces)[rank * pieces // ranks])
        return torch.cat(parts)
    whole = weights[name]
    if layer in ("embed_tokens", "lm_head"):
        return torch.cat([whole, whole.new_zeros(rows * ranks - len(whole), whole.shape[1])]).chunk(ranks)[rank]
    return whole.chunk(ranks, 1)[rank] if layer in ("o_proj", "down_proj") and whole.ndim == 2 else whole
