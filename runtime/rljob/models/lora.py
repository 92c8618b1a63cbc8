"""LoRA: a frozen linear layer plus a trained low-rank term, under the names that peft gives them."""

import json
import zlib
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rljob.errors import UserError
from rljob.models.loading import ModelFiles, decoder_paths, layers_of, named_tensors, replace_modules
from rljob.models.resolve import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS, adapter_file, load_config
from rljob.storage import Folder
from rljob_api.model import Lora, Model


class LoraLinear(nn.Module):
    """A frozen linear layer plus `scale * lora_B(lora_A(inputs))`. The adapter is float32, on the meta device."""

    def __init__(self, linear: nn.Linear, lora: Lora) -> None:
        super().__init__()
        self.frozen_linear = linear  # `unwrapped` leaves this out of tensors' names
        self.lora_A = nn.Linear(linear.in_features, lora.rank, bias=False, device="meta")
        self.lora_B = nn.Linear(lora.rank, linear.out_features, bias=False, device="meta")
        self.scale = lora.scale
        self.is_enabled = True

    def __getattr__(self, name: str) -> Any:
        """A model's code may read a layer's attributes, such as its weight's dtype."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("frozen_linear"), name)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.frozen_linear(inputs)
        if not self.is_enabled:
            return outputs
        return outputs + self.lora_B(self.lora_A(inputs) * self.scale)


def add_adapter(lm: PreTrainedModel, lora: Lora) -> dict[str, tuple[int, ...]]:
    """Freezes a model, and adapts the targeted linear layers: never embedding or head. Returns the adapter's shapes."""
    inside = {module for layer in layers_of(lm) for module in layer.modules() if isinstance(module, nn.Linear)}
    linear = {name: module for name, module in lm.named_modules() if module in inside}
    if not linear:
        raise UserError(f"model.lora: a {lm.config.model_type} model has no linear layers to adapt. Remove model.lora.")
    for wanted in lora.target_modules or ():
        if not any(name.endswith(f".{wanted}") for name in linear):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise UserError(f"model.lora.targetModules: the model's layers have no {wanted!r}. Choose from {known}.")
    endings = tuple(f".{wanted}" for wanted in lora.target_modules or ())
    targets = [module for name, module in linear.items() if not endings or name.endswith(endings)]
    lm.requires_grad_(False)
    replace_modules(lm, {module: LoraLinear(module, lora) for module in targets})
    return {name: tuple(each.shape) for name, each in lm.named_parameters() if each.requires_grad}


def initial_adapter(lm: PreTrainedModel, seed: int) -> Iterator[tuple[str, Tensor]]:
    """The random A matrices, which are the same under any layout. The B matrices start at zero."""
    for name, tensor in named_tensors(lm).items():
        if name.endswith(".lora_A.weight"):
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            bound = tensor.shape[1] ** -0.5
            yield name, torch.empty(tensor.shape).uniform_(-bound, bound, generator=generator)


def saved_adapter(model: Model) -> dict[str, Tensor]:
    """The adapter at `lora.path`, made for either of the model's classes, under the names that it is published by."""
    assert model.lora and model.lora.path
    tensors = safetensors.torch.load_file(adapter_file(model.lora.path, ADAPTER_WEIGHTS))
    trained, source = decoder_paths(model)
    return {
        _moved(name.removeprefix(ADAPTER_PREFIX), source, trained): tensor.float() for name, tensor in tensors.items()
    }


@contextmanager
def adapter_off(lm: PreTrainedModel) -> Iterator[None]:
    """Makes the model its base model for a while."""
    layers = [module for module in lm.modules() if isinstance(module, LoraLinear)]
    for layer in layers:
        layer.is_enabled = False
    try:
        yield
    finally:
        for layer in layers:
            layer.is_enabled = True


def merged(
    files: ModelFiles, names: Container[str], adapter: Mapping[str, Tensor], scale: float, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """The base model's tensors plus the adapter's terms, under the model's own names. Added on the adapter's device."""
    for name, tensor in files.read(names):
        layer = name.removesuffix(".weight")
        down = adapter.get(f"{layer}.lora_A.weight")
        if down is not None:
            tensor = torch.addmm(tensor.to(down.device).float(), adapter[f"{layer}.lora_B.weight"], down, alpha=scale)
        yield name, tensor.to("cpu", dtype if name in files.parameters else None)


def write_adapter(folder: Folder, model: Model, adapter: Mapping[str, Tensor]) -> None:
    """Writes the folder that peft and vLLM load, onto the class that the base model's config names."""
    lora = model.lora
    assert lora
    trained, source = decoder_paths(model)
    adapter = {_moved(name, trained, source): tensor for name, tensor in adapter.items()}
    layers = lora.target_modules or sorted({name.split(".")[-3] for name in adapter})
    if "text_config" in load_config(model).sub_configs:  # a tower's layers have the same short names
        layers = sorted({name.rsplit(".", 2)[0] for name in adapter})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.name,
        "revision": model.revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": layers,
    }
    tensors = {ADAPTER_PREFIX + name: tensor for name, tensor in adapter.items()}
    folder.write(ADAPTER_WEIGHTS, safetensors.torch.save(tensors, metadata={"format": "pt"}))
    folder.write(ADAPTER_CONFIG, json.dumps(config, indent=2).encode())


def _moved(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name
