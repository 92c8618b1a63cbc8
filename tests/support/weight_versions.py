"""Publishes weight versions without Ray, and scores tokens with plain transformers."""

import asyncio
import os
import pickle
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from rljob.core.episode import Group, Prompt, SamplingParams
from rljob.models.lora import LoraLinear, add_adapter
from rljob.producer.engines.base import Request
from rljob.weights.checksum import checksum
from rljob.weights.sender import WeightSender
from rljob.weights.tensors import StoredShard, bits_of
from support.episodes import episode_of, train_here
from support.tiny import make_spec


def put_copy(chunk):
    """A chunk's handle is a copy of it. As in Ray, the copy's arrays are read-only views of buffers."""
    buffers = []
    header = pickle.dumps(chunk, protocol=5, buffer_callback=buffers.append)
    return pickle.loads(header, buffers=[bytes(buffer) for buffer in buffers])


def whole_shards(tensors):
    """What a rank publishes that holds each of these tensors whole."""
    return [StoredShard(name, tuple(each.shape), (0,) * each.ndim, each, each.dtype) for name, each in tensors.items()]


def rebuilt(chunks):
    """The tensors that these chunks lead to, by plain indexing. Every slice's base and checksum must be right."""
    tensors = {}
    for each in (each for chunk in chunks for each in chunk.slices):
        if each.name not in tensors:
            tensors[each.name] = torch.zeros(each.shape, dtype=getattr(torch, each.dtype))
        box = tensors[each.name][each.box]
        assert each.gaps is None or each.base == int(checksum(box, each.offset))
        bits_of(tensors[each.name]).view(-1).numpy()[each.positions()] = each.values
        assert each.checksum == int(checksum(box, each.offset))
    return tensors


class Policy:
    """Stands in for a trainer: it holds a model, changes it and publishes it."""

    def __init__(self, folder, dtype=torch.float32, device="cpu", **publisher_options):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
        self.model.to(device).requires_grad_(False)
        self.publisher = WeightSender(put_copy, **publisher_options)
        self.version = 0

    def weights(self):
        return revert_weight_conversion(self.model, dict(self.model.named_parameters()))

    def step(self, share=1.0):
        """Moves that share of the elements, and returns the new version's chunks."""
        self.version += 1
        torch.manual_seed(self.version)
        for parameter in self.model.parameters():
            parameter += 0.02 * torch.randn_like(parameter) * (torch.rand_like(parameter, dtype=torch.float32) < share)
        return self.publisher.capture(self.version, whole_shards(self.weights())).result().handles

    def logprobs(self, prompt, tokens, temperature):
        """[tokens, vocabulary]"""
        inputs = torch.tensor([[*prompt, *tokens]], device=self.model.device)
        logits = self.model(inputs, use_cache=False).logits[0, len(prompt) - 1 : -1]
        return (logits.float() / (temperature or 1)).log_softmax(-1).cpu()

    def gap(self, request, completion):
        """The largest difference between the engine's log-probabilities and this model's."""
        logprobs = self.logprobs(request.tokens, completion.tokens, request.sampling.temperature)
        chosen = logprobs.gather(1, torch.tensor(completion.tokens)[:, None])[:, 0]
        return (chosen - torch.tensor(completion.logprobs)).abs().max().item()


class LoraPolicy(Policy):
    """The same with an adapter, in the trainer's own layers. It starts at zero."""

    def __init__(self, model):
        super().__init__(model.name)
        add_adapter(self.model, model.lora)
        for layer in self.model.modules():
            if isinstance(layer, LoraLinear):
                for factor in (layer.lora_A, layer.lora_B):
                    factor.weight = torch.nn.Parameter(torch.zeros(factor.weight.shape), requires_grad=False)

    def weights(self):
        return {name: tensor for name, tensor in self.model.named_parameters() if ".lora_" in name}

    def step(self, share=1.0, only=""):
        """Moves that share of the elements, in the tensors whose names contain `only`."""
        self.version += 1
        torch.manual_seed(self.version)
        for name, tensor in self.weights().items():
            tensor += 0.05 * torch.randn_like(tensor) * (torch.rand_like(tensor) < share) * (only in name)
        return self.publisher.capture(self.version, whole_shards(self.weights())).result().handles


async def gaps_to_trainer(engine, folder, dtype="float32"):
    """Trains on the engine's samples for three steps. Returns the largest gap that the real trainer saw in each."""
    from rljob.consumer.trainer import Trainer

    spec = make_spec(folder, rollout={"temperature": 0.7}, training={"learningRate": 1e-2})
    spec = spec.model_copy(update={"model": spec.model.model_copy(update={"dtype": dtype})})
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            trainer, publisher, gaps = Trainer(spec, torch.device("cpu")), WeightSender(put_copy), []
            for step in (1, 2, 3):
                await engine.update(step, publisher.capture(step, trainer.weights()).result().handles)
                group = await _sample_group(engine, list(range(20, 60)))
                stats = (await train_here(trainer, [group], step, 3)).flatten()
                assert stats["grad_norm"] > 0
                gaps.append(stats["logprob_gap/max"])
        finally:
            dist.destroy_process_group()
    return gaps


async def _sample_group(engine, prompt):
    episodes = []
    for turn in await asyncio.gather(
        *(engine.generate(Request(prompt, SamplingParams(8, 0.7), seed)) for seed in range(4))
    ):
        episodes.append(episode_of(turn.tokens, turn.logprobs, turn.versions, reward=len(episodes)))
    return Group(Prompt("train", 0, [], None, {}), np.int32(prompt), episodes)


async def first_group(spec, context_length):
    """A group of the job's own engine and producer, as the driver gets it."""
    from rljob.driver.buffer import training_task
    from rljob.producer.engines import start_engine
    from rljob.producer.producer import Producer

    engine = await start_engine(spec, torch.device("cpu"))
    producer = Producer(spec, engine, context_length)
    prompt = Prompt("train", 0, [{"role": "user", "content": "Hello"}], "1", {})
    try:
        return pickle.loads(pickle.dumps(await producer.generate(training_task(spec, prompt, 0))))
    finally:
        await producer.close()
        await engine.close()
