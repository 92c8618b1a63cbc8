"""Builds a model without weights, finds its modules, and reads its checkpoint one tensor at a time."""

from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from rljob.errors import UserError
from rljob.models.conversion import Conversion, StoredPart, StoredView, stored_views, to_checkpoint
from rljob.models.families import attention_for, model_class, sees_images
from rljob.models.resolve import (
    compute_dtype,
    irreversible_quantization,
    load_config,
    model_folder,
    stated_quantization,
)
from rljob.models.weight_files import Box, WeightFiles
from rljob_api.model import Model

_TIE_ROWS = 8  # of a tied tensor that is stored twice, which every process compares. A rank also compares its own
_EXTRAS_DTYPE = torch.bfloat16  # of those that were quantised


def empty_model(model: Model, dtype: torch.dtype) -> PreTrainedModel:
    """A model whose parameters are on the meta device. Its buffers are real, as a checkpoint lacks most of them."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    config = load_config(model)
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        built = model_class(config).from_config(
            config, dtype=dtype, attn_implementation=attention_for(config), trust_remote_code=model.trust_remote_code
        )
    # As `from_pretrained` does. In bfloat16, DeepSeek's router biases would choose other experts than the engine's.
    for name, buffer in built.named_buffers():
        if any(part in name for part in built._keep_in_fp32_modules_strict or ()):
            buffer.data = buffer.float()
    return built.eval()  # dropout would make the trainer's policy differ from the engine's


def whole_model(model: Model, auto_class: Any, config: PreTrainedConfig, device_type: str) -> tuple[Any, set[str]]:
    """A model with all its weights on the host, as transformers loads it, and the names of any that its files lack."""
    folder = Path(model_folder(model))
    files = None if irreversible_quantization(config) else WeightFiles(folder)  # only a reward model may be
    dtype = compute_dtype(model, device_type)
    options = {"config": config, "dtype": dtype, "attn_implementation": attention_for(config)}
    if files and (stated_quantization(folder) or any(map(files.is_quantized, files.shapes))):
        with torch.device("meta"):
            own_class = type(auto_class.from_config(**options, trust_remote_code=model.trust_remote_code))
        tensors = dict(files.read(files.shapes, dtype))
        loaded, report = own_class.from_pretrained(None, **options, state_dict=tensors, output_loading_info=True)
    else:
        options["trust_remote_code"] = model.trust_remote_code
        loaded, report = auto_class.from_pretrained(str(folder), **options, output_loading_info=True)
    if files:  # so that it converts back to its checkpoint as a trainer's model does
        Conversion(loaded, files.shapes)
    return loaded, set(report["missing_keys"])


def decoder_of(lm: PreTrainedModel) -> PreTrainedModel:
    """The decoder, from the embedding to the last norm: without the head, and without a vision tower."""
    return lm.get_decoder() if sees_images(lm.config) else lm.base_model


def layers_of(lm: PreTrainedModel) -> list[nn.Module]:
    """The decoder's layers, without those of other pipeline stages."""
    classes = lm._no_split_modules or ()
    # FSDP gives each layer a subclass, under the name of its own class with this prefix.
    return [module for module in decoder_of(lm).modules() if type(module).__name__.removeprefix("FSDP") in classes]


def vision_parts(lm: PreTrainedModel) -> list[str]:
    """The children of `lm.base_model` that turn pixels into embeddings: the tower and its connector."""
    return towers_of(lm) if sees_images(lm.config) else []


def towers_of(lm: PreTrainedModel) -> list[str]:
    """The children of `lm.base_model` that encode images or sound, whether or not training shows the model any."""
    children = dict(lm.base_model.named_children())
    if "text_config" not in lm.config.sub_configs or lm.get_decoder() not in children.values():
        return []
    return [name for name, child in children.items() if child is not lm.get_decoder()]


def decoder_paths(model: Model) -> tuple[str, str]:
    """The path to the decoder in the class that is trained, and in the class that the checkpoint names.

    They differ where the first is only the text model of the second, as with Qwen3.5. Both are empty where not.
    """
    config = load_config(model)
    whole_class = getattr(transformers, (config.architectures or [""])[0], None)
    if not whole_class or "text_config" not in config.sub_configs:
        return "", ""
    trained = empty_model(model, torch.float32)
    if isinstance(trained, whole_class):
        return "", ""
    with torch.device("meta"):
        modules = whole_class(config).named_modules()
    path = next((name for name, module in modules if type(module) is type(trained.base_model)), None)
    return (f"{trained.base_model_prefix}.", f"{path}.") if path else ("", "")


def replace_modules(root: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """Puts new modules wherever the old ones are. A new one may wrap its old one."""
    for path, module in reversed(list(root.named_modules(remove_duplicate=False))):  # children first
        if module in replacements:
            root.set_submodule(path, replacements[module])


def unwrapped(name: str) -> str:
    """A tensor's name without the step through LoRA's wrapper."""
    return name.replace(".frozen_linear.", ".")


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers. A tied tensor appears once, under its first name."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (unwrapped(name), tensor))
    return dict(first.values())


def _box_of(offset: tuple[int, ...], extent: Iterable[int]) -> Box:
    return tuple(slice(start, start + size) for start, size in zip(offset, extent, strict=True))


class ModelFiles:
    """The weights that a model starts from. `empty` must still have all its layers."""

    def __init__(self, model: Model, empty: PreTrainedModel, trains_tower: bool = False) -> None:
        self.name = model.name
        self._stored = WeightFiles(Path(model_folder(model)))
        self._files = self._stored.paths
        self.parameters = {name for name, _ in empty.named_parameters()}  # the other tensors are buffers
        self._model = model
        self._empty = empty
        self.shapes = {name: tensor.shape for name, tensor in named_tensors(empty).items()}
        parts = tuple(f"{empty.base_model_prefix}.{part}." for part in towers_of(empty) if not trains_tower)
        self.towers = {name for name in self.shapes if name.startswith(parts)}  # which training never changes
        self.vision = self.towers if sees_images(empty.config) else set()  # a frozen one, which trainers drop

        self._conversion = Conversion(empty, self._stored.shapes)
        self._views: dict[str, dict[str, StoredView] | None] = {}
        found = self._conversion.sources
        state = empty.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in named_tensors(empty).items()}
        # A tied tensor may be stored under any of its names, or under several.
        self._sources: dict[str, list[StoredPart]] = {}
        self._copies: dict[str, list[str]] = {}
        for name in filter(found.__contains__, state):
            first = first_names[id(state[name])]
            if first in self._sources:
                self._copies.setdefault(first, []).append(found[name][0].key)
                rows, *others = self.shapes[first]
                self._check_tie(first, _box_of((0,) * (1 + len(others)), (min(rows, _TIE_ROWS), *others)))
            else:
                self._sources[first] = found[name]

    @cached_property
    def extras(self) -> dict[str, int]:
        """The bytes of each stored tensor that the model does not hold, such as MTP layers or another class's tower.

        Those that `configOverrides` took out of the model, such as layers, are not among them.
        """
        keys = self._files.keys() - self._conversion.keys
        if keys and self._model.config_overrides:
            original = empty_model(self._model.model_copy(update={"config_overrides": {}}), torch.float32)
            keys -= Conversion(original, {key: self._stored.shapes[key] for key in keys}).keys
        return {key: self._stored.nbytes(key, _EXTRAS_DTYPE) for key in sorted(keys)}

    def trained_keys(self) -> dict[str, str]:
        """The file of each stored tensor that training may change."""
        names = [name for name in self._sources if name in self.parameters and name not in self.towers]
        return {key: self._files[key] for name in names for key, _ in self._sources[name]}

    def keys_besides(self, held: Container[str]) -> dict[str, str]:
        """The file of each stored tensor of the model but these. A tied tensor is there once."""
        keys = (key for parts in self._sources.values() for key, _ in parts)
        return {key: self._files[key] for key in keys if key not in held}

    def extra_keys(self) -> dict[str, str]:
        """The file of each of `extras`."""
        return {key: self._files[key] for key in self.extras}

    def read_stored(self, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Tensors under the checkpoint's names, as they are in its files, but dequantised."""
        return self._stored.read(keys, _EXTRAS_DTYPE)

    def read(self, names: Container[str]) -> Iterator[tuple[str, Tensor]]:
        """Reads whole tensors. Most are mapped from their file, so that only what is used gets read."""
        wanted = [name for name in self.shapes if name in names]
        stored = self._stored.read(part.key for name in wanted for part in self._sources.get(name, ()))
        for name in wanted:
            if name not in self._sources:
                raise UserError(f"The weights of {self.name!r} lack {name}. Check the model and configOverrides.")
            tensor = self._conversion.from_checkpoint(name, {part: next(stored)[1] for part in self._sources[name]})
            if tensor.shape != self.shapes[name]:
                raise UserError(
                    f"In {self.name!r}, {name} has the shape {list(tensor.shape)}, but the config calls for "
                    f"{list(self.shapes[name])}. Check the model and configOverrides."
                )
            yield name, tensor

    def read_into(self, name: str, shard: Tensor, offset: tuple[int, ...]) -> None:
        """Fills a box of one of the model's tensors, from only the stored rows that it overlaps."""
        if not shard.numel():
            return
        views = self._source_views(name)
        if views is None:
            [(_, whole)] = self.read([name])
            shard.copy_(whole[_box_of(offset, shard.shape)])
            return
        for key, view in views.items():
            if overlap := view.part_in(shard, offset):
                inside, part = overlap
                part.copy_(self._stored.read_box(key, _box_of(inside, part.shape)))
        self._check_tie(name, _box_of(offset, shard.shape))

    def inner_dim(self, name: str) -> int | None:
        """The dimension of a tensor that runs along its stored rows. To cut it saves no reading."""
        for key, view in (self._source_views(name) or {}).items():
            return view.dims[self._stored.inner_dim(key)] if view.dims else None
        return None

    def _source_views(self, name: str) -> dict[str, StoredView] | None:
        """The stored tensors as boxes of the model's. None if they are not, or are missing or do not fit."""
        parts = self._sources.get(name)
        if not parts:
            return None
        shape = tuple(self.shapes[name])
        if parts[0].pattern is None:
            parts = parts[:1]
            views = {parts[0].key: StoredView(shape, (0,) * len(shape), tuple(range(len(shape))))}
        else:
            views = self.stored_views(name) or {}
        stored = {key: self._stored.shapes[key] for key, _ in parts}
        return views if stored == {key: view.shape for key, view in views.items()} else None

    def as_stored(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """One whole tensor of the model, under the checkpoint's names and in its layout."""
        return {key: part.contiguous() for key, part in to_checkpoint(self._empty, name, tensor).items()}

    def stored_views(self, name: str) -> dict[str, StoredView] | None:
        """The tensors of `as_stored` as boxes of the model's, so that a shard converts alone. None if they are not."""
        if name not in self._views:
            self._views[name] = stored_views(self._empty, name, self.shapes[name])
        return self._views[name]

    def as_exported(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Like `as_stored`, but under every name that the checkpoint has for the tensor, with its very prefix."""
        key, pattern = self._sources[name][0]
        if pattern is not None:
            return self.as_stored(name, tensor)
        return {key: tensor.contiguous()} | {copy: tensor.clone() for copy in self._copies.get(name, [])}

    def _check_tie(self, name: str, box: Box) -> None:
        """transformers and vLLM would untie copies that differ, and so run another model than the trainer."""
        first = self._sources[name][0].key
        for key in self._copies.get(name, []):
            if self._stored.shapes[first] != self.shapes[name]:
                return  # which reading it reports
            has_shape = self._stored.shapes[key] == self.shapes[name]
            if not (has_shape and torch.equal(self._stored.read_box(key, box), self._stored.read_box(first, box))):
                raise UserError(
                    f"The config of {self.name!r} ties {key} to {first}, but the weights have two different tensors. "
                    "Set model.configOverrides.tie_word_embeddings to false."
                )
