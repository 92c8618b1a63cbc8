"""LoRA: frozen linear layers and experts plus trained low-rank terms, and their files in peft's format."""

import json
import zlib
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import _grouped_mm

from rljob.errors import UserError
from rljob.models.experts import GROUPED, fused_experts, standard_experts
from rljob.models.families import expert_count
from rljob.models.loading import ModelFiles, decoder_paths, empty_model, layers_of, named_tensors, replace_modules
from rljob.models.resolve import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS, adapter_file, load_config
from rljob.storage import Folder
from rljob_api.model import Lora, Model

_DOWN = "down_proj"  # the last of the experts' projections
_INNER = ".base_layer"  # peft's step through one of its wrappers
_ALIGNED_RANK = 8  # a grouped product needs rows that start at multiples of 16 bytes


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


class LoraExperts(nn.Module):
    """A layer's frozen experts, with a low-rank term for each expert in some of their projections.

    `lora_A` is [experts, in, rank] and `lora_B` [experts, out, rank], so both shard as the experts do. Their product is
    never formed: it would be as large as the experts, and so would its gradient.
    """

    def __init__(self, experts: Any, projections: list[str], lora: Lora) -> None:
        super().__init__()
        self.frozen_linear = experts  # `unwrapped` leaves this out of tensors' names
        self.num_experts: int = experts.num_experts  # those of this rank, under expert parallelism
        self.lora_A = nn.ParameterDict()
        self.lora_B = nn.ParameterDict()
        for name in projections:
            weight = experts.get_parameter(name)
            count, inputs, outputs = weight.shape if experts.is_transposed else weight.mT.shape
            self.lora_A[name] = nn.Parameter(torch.empty(count, inputs, lora.rank, device="meta"))
            self.lora_B[name] = nn.Parameter(torch.empty(count, outputs, lora.rank, device="meta"))
        self.scale = lora.scale
        self.is_enabled = True

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """[tokens, hidden] to the same, through the `chosen` experts by their `weights`: [tokens, top k] each."""
        frozen = self.frozen_linear
        experts, order = chosen.flatten().sort()  # [pairs] of a token and an expert
        every_expert = torch.arange(self.num_experts, device=hidden.device)
        ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)  # of each expert's pairs
        inputs = hidden[order // chosen.shape[1]]
        if frozen.has_gate:
            units = frozen._apply_gate(self._project("gate_up_proj", inputs, experts, ends))
        else:
            units = frozen.act_fn(self._project("up_proj", inputs, experts, ends))
        outputs = self._project(_DOWN, units, experts, ends)[order.argsort()].unflatten(0, chosen.shape)
        return (outputs * weights[..., None]).sum(1).to(hidden.dtype)

    def _project(self, name: str, inputs: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
        """[pairs, in] to [pairs, out], each by its own expert."""
        frozen = self.frozen_linear
        tensors = frozen._parameters
        is_grouped = frozen.config._experts_implementation == GROUPED
        product = _grouped_mm if is_grouped else torch.ops.transformers.grouped_mm_fallback
        outputs = product(inputs, tensors[name] if frozen.is_transposed else tensors[name].mT, ends)
        if frozen.has_bias:
            outputs = outputs + tensors[f"{name}_bias"][experts]
        if not self.is_enabled or name not in self.lora_A:
            return outputs
        padding = 0, -self.lora_A[name].shape[2] % _ALIGNED_RANK
        down = nn.functional.pad(self.lora_A[name], padding)
        up = nn.functional.pad(self.lora_B[name], padding)
        return outputs + product(product(inputs, down, ends) * self.scale, up.mT, ends)


def add_adapter(lm: PreTrainedModel, lora: Lora) -> dict[str, tuple[int, ...]]:
    """Freezes a model, and adapts the targets in its layers: never embedding or head. Returns the adapter's shapes."""
    lm.requires_grad_(False)
    replace_modules(lm, _adapted_linear_layers(lm, lora) | _adapted_experts(lm, lora))
    return {name: tuple(each.shape) for name, each in lm.named_parameters() if each.requires_grad}


def _adapted_linear_layers(lm: PreTrainedModel, lora: Lora) -> dict[nn.Module, nn.Module]:
    inside = {module for layer in layers_of(lm) for module in layer.modules() if isinstance(module, nn.Linear)}
    for path in fused_experts(lm):  # some routers are subclasses of a linear layer, which also choose the experts
        beside = lm.get_submodule(path.removesuffix(".experts")).children()
        inside -= {module for module in beside if type(module) is not nn.Linear}
    linear = {name: module for name, module in lm.named_modules() if module in inside}
    if not linear:
        raise UserError(f"model.lora: a {lm.config.model_type} model has no linear layers to adapt. Remove model.lora.")
    wanted = lora.target_modules
    targets = linear if wanted is None else _matching(linear, wanted, "targetModules")
    return {linear[name]: LoraLinear(linear[name], lora) for name in targets}


def _adapted_experts(lm: PreTrainedModel, lora: Lora) -> dict[nn.Module, nn.Module]:
    if not lora.target_parameters:
        return {}
    modules = standard_experts(lm)
    if not modules:
        raise UserError(
            f"model.lora.targetParameters is set, but a {lm.config.model_type} model has no experts that can be "
            "adapted. Remove it."
        )
    fused = [
        name for path, experts in modules.items() for name, each in experts.named_parameters(path) if each.ndim == 3
    ]
    projections = defaultdict(list)
    for name in _matching(fused, lora.target_parameters, "targetParameters"):
        path, _, projection = name.rpartition(".")
        projections[path].append(projection)
    return {modules[path]: LoraExperts(modules[path], own, lora) for path, own in projections.items()}


def _matching(names: Collection[str], wanted: list[str], field: str) -> list[str]:
    """The names that end in one of those wanted, each of which must match some."""
    for ending in wanted:
        if not any(name.endswith(f".{ending}") for name in names):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise UserError(f"model.lora.{field}: the model's layers have no {ending!r}. Choose from {known}.")
    endings = tuple(f".{ending}" for ending in wanted)
    return [name for name in names if name.endswith(endings)]


def initial_adapter(lm: PreTrainedModel, seed: int) -> Iterator[tuple[str, Tensor]]:
    """The random A matrices, which are the same under any layout. The B matrices start at zero."""
    for name, tensor in named_tensors(lm).items():
        if ".lora_A." in name:
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            bound = tensor.shape[1] ** -0.5
            yield name, torch.empty(tensor.shape).uniform_(-bound, bound, generator=generator)


@contextmanager
def adapter_off(lm: PreTrainedModel) -> Iterator[None]:
    """Makes the model its base model for a while."""
    layers = [module for module in lm.modules() if isinstance(module, LoraLinear | LoraExperts)]
    for layer in layers:
        layer.is_enabled = False
    try:
        yield
    finally:
        for layer in layers:
            layer.is_enabled = True


class LoraMerger:
    """Adds an adapter's terms to the tensors in its base model's files."""

    def __init__(self, model: Model, files: ModelFiles, dtype: torch.dtype) -> None:
        assert model.lora
        self._files = files
        self._scale = model.lora.scale
        self._dtype = dtype
        experts = standard_experts(empty_model(model, dtype)) if model.lora.target_parameters else {}
        self._transposed = {path for path, module in experts.items() if module.is_transposed}  # [experts, in, out]

    def merge(self, names: Container[str], adapter: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """These tensors, under the model's own names. The terms are added on the adapter's device."""
        for name, tensor in self._files.read(names):
            path, _, own_name = name.rpartition(".")
            down = adapter.get(f"{path}.lora_A.{own_name}")
            if down is not None:
                up = adapter[f"{path}.lora_B.{own_name}"]
                tensor = tensor.to(down.device, torch.float32, copy=True)
                if tensor.ndim == 2:
                    tensor.addmm_(up, down, alpha=self._scale)
                elif path in self._transposed:
                    tensor.baddbmm_(down, up.mT, alpha=self._scale)
                else:
                    tensor.baddbmm_(up, down.mT, alpha=self._scale)
            yield name, tensor.to("cpu", self._dtype if name in self._files.parameters else None)


def saved_adapter(model: Model) -> dict[str, Tensor]:
    """The adapter at `lora.path`, made for either of the model's classes, under the names that it is published by."""
    assert model.lora and model.lora.path
    tensors = safetensors.torch.load_file(adapter_file(model.lora.path, ADAPTER_WEIGHTS))
    trained, source = decoder_paths(model)
    return {
        _moved(name.removeprefix(ADAPTER_PREFIX), source, trained): tensor.float()
        for name, tensor in from_peft(tensors, model.lora).items()
    }


def write_adapter(folder: Folder, model: Model, adapter: Mapping[str, Tensor]) -> None:
    """Writes the folder that peft and vLLM load, onto the class that the base model's config names."""
    lora = model.lora
    assert lora
    trained, source = decoder_paths(model)
    adapter = {_moved(name, trained, source): tensor for name, tensor in adapter.items()}
    adapted = sorted(name.replace(".lora_A.", ".") for name in adapter if ".lora_A." in name)
    layers = [name.removesuffix(".weight") for name in adapted if name.endswith(".weight")]
    base = load_config(model)
    # A tower's layers have the same short names, and in a mixture peft would take some of them for the experts too.
    if "text_config" not in base.sub_configs and not expert_count(base):
        layers = lora.target_modules or sorted({name.rpartition(".")[2] for name in layers})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.name,
        "revision": model.revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": layers,
    }
    if lora.target_parameters:
        config["target_parameters"] = [name for name in adapted if not name.endswith(".weight")]
    tensors = {ADAPTER_PREFIX + name: tensor for name, tensor in to_peft(adapter).items()}
    folder.write(ADAPTER_WEIGHTS, safetensors.torch.save(tensors, metadata={"format": "pt"}))
    folder.write(ADAPTER_CONFIG, json.dumps(config, indent=2).encode())


def to_peft(adapter: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An adapter with its experts' factors as peft has them: A as [experts * rank, in], and B as [out, rank * experts].

    peft names no projection. It wraps the experts once for each, so the first of two lies under `base_layer`.
    """
    converted = {}
    for name, tensor in adapter.items():
        if tensor.ndim == 3:
            path, factor, projection = name.rsplit(".", 2)
            is_inner = projection != _DOWN and f"{path}.{factor}.{_DOWN}" in adapter
            name = f"{path}{_INNER if is_inner else ''}.{factor}.weight"
            tensor = tensor.mT.flatten(0, 1) if factor == "lora_A" else tensor.permute(1, 2, 0).flatten(1)
        converted[name] = tensor.contiguous()
    return converted


def from_peft(adapter: Mapping[str, Tensor], lora: Lora) -> dict[str, Tensor]:
    """Undoes `to_peft`. What does not fit is left as it is, for the preflight to name."""
    projections = {name.rpartition(".")[2] for name in lora.target_parameters or ()}
    outermost_first = sorted(projections, key=lambda name: name != _DOWN)
    wrappers = dict(zip((".experts", f".experts{_INNER}"), outermost_first, strict=False))
    converted = {}
    for name, tensor in adapter.items():
        path, factor, _ = name.rsplit(".", 2)
        projection = next((own for ending, own in wrappers.items() if path.endswith(ending)), None)
        if projection and tensor.ndim == 2 and tensor.shape[factor == "lora_B"] % lora.rank == 0:
            name = f"{path.removesuffix(_INNER)}.{factor}.{projection}"
            if factor == "lora_A":
                tensor = tensor.unflatten(0, (-1, lora.rank)).mT
            else:
                tensor = tensor.unflatten(1, (lora.rank, -1)).permute(2, 0, 1)
        converted[name] = tensor
    return converted


def _moved(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name
