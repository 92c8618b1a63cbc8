"""A LoRA adapter that vLLM serves as such, beside base weights that never change."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from rljob.models.lora import write_adapter
from rljob.models.resolve import compute_dtype
from rljob.producer.engines.vllm import internals
from rljob.storage import Folder
from rljob.weights.format import Chunk, TensorSlice
from rljob.weights.receiver import LoraReceiver
from rljob_api.model import Model

_TRIAL_STRENGTH = 0.2  # of the trial adapter's term, relative to the weights that it is added to


class ServedAdapter:
    """vLLM's one adapter. Each version takes the last one's place, so that running requests go on under it."""

    def __init__(self, model: Model, device: torch.device, folder: str) -> None:
        """ValueError where vLLM is known not to serve it."""
        if model.lora and model.lora.target_parameters:
            raise ValueError("it adapts experts")
        self.request = internals.lora_request(folder, replaces=False)  # for every sample
        self._model = model
        self._folder = folder
        self._dtype = compute_dtype(model, device.type)
        self._receiver = LoraReceiver(model, device)
        ranks = [rank for rank in internals.lora_ranks() if rank >= self._receiver.lora.rank]
        if not ranks:
            raise ValueError(f"it takes ranks of up to {max(internals.lora_ranks())}")
        if device.type != "cpu" and self._dtype == torch.float32:
            raise ValueError("its kernels for adapters do not take float32")
        # With the layers named, vLLM refuses one that it cannot adapt, and spends no time on the others.
        layers = sorted({name.split(".")[-2] for name in self._receiver.adapted})
        if "kv_b_proj" in layers:  # which the trial would not show, as it only reads a prompt
            raise ValueError("it adapts kv_b_proj, and vLLM decodes with a copy of that layer's base weights")
        self.engine_args = {"enable_lora": True, "max_lora_rank": min(ranks), "lora_target_modules": layers}

    async def stage(self, version: int, chunks: Iterable[Chunk]) -> None:
        await self._write(await asyncio.to_thread(self._receiver.receive_adapter, version, chunks))

    async def stage_initial(self) -> None:
        """Version 0's, which is zero without `lora.path`. A request cannot take an adapter on midway."""
        await self._write(self._receiver.adapter)

    async def stage_trial(self) -> list[TensorSlice]:
        """A random one, which moves each adapted layer by the same share. Returns the model with it merged in."""
        tensors = await asyncio.to_thread(self._random_adapter)
        await self._write(tensors)
        return await asyncio.to_thread(self._receiver.merge, tensors)

    async def load(self, llm: Any) -> None:
        """Puts what was staged last on the device. vLLM must be paused, or idle."""
        await llm.add_lora(internals.lora_request(self._folder, replaces=True))

    def judge_trial(self, base: Tensor, served: Tensor, merged: Tensor) -> None:
        """Takes log-probabilities, [tokens]. ValueError unless the trial adapter does the same served and merged."""
        gap = (served - merged).abs().mean().item()
        effect = (base - merged).abs().mean().item()
        allowed = 0.01 if self._dtype == torch.float32 else 0.25  # of the effect. Merging rounds the weights anew
        if not gap <= allowed * effect:
            raise ValueError(f"a trial adapter that moves log-probabilities by {effect:.2g} was off by {gap:.2g}")

    async def _write(self, tensors: Mapping[str, Tensor]) -> None:
        await asyncio.to_thread(write_adapter, Folder(self._folder), self._model, tensors)

    def _random_adapter(self) -> dict[str, Tensor]:
        lora = self._receiver.lora
        generator = torch.Generator().manual_seed(0)
        tensors = {name: torch.randn(each.shape, generator=generator) for name, each in self._receiver.adapter.items()}
        for name, weight in self._receiver.files.read(self._receiver.adapted):
            term = _TRIAL_STRENGTH * weight[:16].float().std()  # the size of its elements
            size = (term / (lora.scale * lora.rank**0.5)).sqrt()
            for factor in ("lora_A", "lora_B"):
                tensors[f"{name.removesuffix('.weight')}.{factor}.weight"] *= size
        return tensors
