"""Puts the policy's tensors back together, to be exported.

An export is a model folder that is its source's but for the trained values. It is written one file of weights at a
time, from the ranks' shards or from a checkpoint's.
"""

import json
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import AutoProcessor, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedModel

from rljob.consumer.checkpoint import SavedShards
from rljob.consumer.model import ShardedModel
from rljob.models.chat import Chat
from rljob.models.families import sees_images
from rljob.models.loading import ModelFiles, empty_model, named_tensors
from rljob.models.lora import LoraMerger, add_adapter, write_adapter
from rljob.models.resolve import (
    WEIGHTS,
    WEIGHTS_INDEX,
    compute_dtype,
    load_config,
    model_folder,
    overridden_values,
    without_quantization,
)
from rljob.processes.heartbeat import beat
from rljob.storage import Folder
from rljob_api.job import Spec
from rljob_api.model import Model

# It would warn on every rank that a tensor on two mesh axes takes two all-gathers.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)

FILE_BYTES = 2 * 2**30
# What an export takes over from its source. A local folder may hold anything else too.
_COPIED = (
    "generation_config.json",
    "*processor*.json",
    "tokenizer*.json",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
)

Written = dict[str, tuple[str, int]]
"""For each stored tensor, its file and its bytes."""

_Values = Callable[[list[str]], Iterator[tuple[str, Tensor]]]


class _WeightsFile(NamedTuple):
    """One of an export's safetensors files."""

    number: int  # from 0
    total: int
    names: list[str]  # the model's tensors, and the source's extra ones
    trained: Iterable[tuple[str, Tensor]]  # the values of the former


def export_policy(policy: ShardedModel, model: Model, url: str, adapter_url: str) -> None:
    """Exports from the ranks. A collective: one that cannot write goes on with the others, and then all raise."""
    dims = policy.dims
    folder = Folder(url)
    failures: list[Exception] = []
    if policy.lora:
        stage = {name: gathered(policy, name, tensor).cpu() for name, tensor in stage_tensors(policy).items()}
        adapter = _union(dims.all_gather(stage if dims.rank_in_stage == 0 else {}))
        if dims.rank == 0:
            with _noted(failures):
                write_adapter(Folder(adapter_url), model, adapter)
        values = partial(LoraMerger(model, policy.files, policy.dtype).merge, adapter=adapter)
        every_file = _model_files(policy.files, policy.dtype, values)
        own_files: Iterable[_WeightsFile] = every_file[dims.rank :: dims.stages * dims.ranks_per_stage]
    else:
        own_files = _gathered_files(policy)

    written: Written = {}
    for file in own_files:
        if not failures:
            with _noted(failures):
                written |= _write_weights(folder, policy.files, file)
    written = _union(dims.all_gather(written))
    _raise_together(policy, failures)
    if dims.rank == 0:
        with _noted(failures):
            write_description(folder, model, policy.lm, policy.dtype, written)
    _raise_together(policy, failures)


def export_checkpoint(spec: Spec, shards_url: str, output_url: str) -> None:
    """Exports from a checkpoint, in one process, in the precision that the job's consumers computed in."""
    saved = SavedShards(shards_url)
    folder = Folder(output_url)
    dtype = compute_dtype(spec.model, saved.state["deviceType"])
    lm = empty_model(spec.model, torch.float32)
    files = ModelFiles(spec.model, lm, spec.trains_tower)
    tensors = named_tensors(lm)

    def trained(names: list[str]) -> Iterator[tuple[str, Tensor]]:
        tower = dict(files.read(files.vision.intersection(names)))  # which no checkpoint has
        for name in filter(tensors.__contains__, names):
            whole = tower[name] if name in tower else saved.whole(f"policy/lm.{name}", tensors[name])
            yield name, whole.to(dtype if name in files.parameters else None)

    values: _Values = trained
    lora = spec.model.lora
    if lora:
        shapes = add_adapter(lm, lora)
        adapter = {name: saved.whole(f"policy/lm.{name}", torch.empty(shape)) for name, shape in shapes.items()}
        write_adapter(folder / "adapter", spec.model, adapter)
        values = partial(LoraMerger(spec.model, files, dtype).merge, adapter=adapter)
    written = _union(_write_weights(folder, files, file) for file in _model_files(files, dtype, values))
    write_description(folder, spec.model, lm, dtype, written)


def _plan_files(shapes: Mapping[str, torch.Size], dtype: torch.dtype, extras: Mapping[str, int]) -> list[list[str]]:
    """The names that go in each file: of the model's tensors, and then of the source's extra ones."""
    sizes = {name: shape.numel() * dtype.itemsize for name, shape in shapes.items()}
    plan: list[list[str]] = []
    room = 0
    for name, size in (sizes | dict(extras)).items():
        if size > room or not plan:
            plan.append([])
            room = FILE_BYTES
        plan[-1].append(name)
        room -= size
    return plan


def _model_files(files: ModelFiles, dtype: torch.dtype, values: _Values) -> list[_WeightsFile]:
    """The whole model's files. `values` is a generator, so nothing is read until a file is written."""
    plan = _plan_files(files.shapes, dtype, files.extras)
    return [_WeightsFile(number, len(plan), names, values(names)) for number, names in enumerate(plan)]


def _gathered_files(policy: ShardedModel) -> Iterator[_WeightsFile]:
    """This rank's files. A stage's ranks each collect one in a round, so that they can write at the same time."""
    dims = policy.dims
    tensors = stage_tensors(policy)
    extras = policy.files.extras if dims.is_first_stage else {}
    plan = _plan_files({name: tensor.shape for name, tensor in tensors.items()}, policy.dtype, extras)
    counts = dims.all_gather(len(plan))[:: dims.ranks_per_stage]  # of each stage's files
    for first in range(0, len(plan), dims.ranks_per_stage):
        own = first + dims.rank_in_stage
        trained = {}
        for index, names in enumerate(plan[first : first + dims.ranks_per_stage], first):
            for name in filter(tensors.__contains__, names):
                whole = gathered(policy, name, tensors[name])
                if index == own:
                    trained[name] = whole.cpu()
        if own < len(plan):
            yield _WeightsFile(sum(counts[: dims.stage]) + own, sum(counts), plan[own], trained.items())


def stage_tensors(policy: ShardedModel) -> dict[str, Tensor]:
    """This stage's tensors. The first also speaks for a frozen tower, which it reads from the model's own files."""
    tensors = policy.tensors().items()
    own = {name.removeprefix("lm."): tensor for name, tensor in tensors if not policy.is_tied_copy(name)}
    if policy.files.vision and policy.dims.is_first_stage and not policy.lora:
        own |= policy.files.read(policy.files.vision)
    return own


def gathered(policy: ShardedModel, name: str, tensor: Tensor) -> Tensor:
    """A whole tensor, cast first so that less is sent. An adapter stays float32, so that merging rounds only once."""
    cast = tensor.detach().to(policy.dtype if name in policy.files.parameters else tensor.dtype)
    return cast.full_tensor() if isinstance(cast, DTensor) else cast


def _union(parts: Iterable[dict]) -> dict:
    return {key: value for part in parts for key, value in part.items()}


@contextmanager
def _noted(failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures.append(error)


def _raise_together(policy: ShardedModel, failures: list[Exception]) -> None:
    messages = [message for part in policy.dims.all_gather([repr(error) for error in failures]) for message in part]
    if messages:
        raise failures[0] if failures else OSError(messages[0])


def _write_weights(folder: Folder, files: ModelFiles, file: _WeightsFile) -> Written:
    """Writes under the source's names: the model's tensors as trained, and the extra ones as they were."""
    stored = dict(files.read_stored(name for name in file.names if name in files.extras))
    for name, tensor in file.trained:
        stored |= files.as_exported(name, tensor)
    path = WEIGHTS if file.total == 1 else f"model-{file.number + 1:05d}-of-{file.total:05d}.safetensors"
    # Views of one tensor, such as its experts, each need memory of their own.
    own = {name: tensor if tensor._base is None else tensor.clone() for name, tensor in stored.items()}
    folder.write(path, safetensors.torch.save(own, metadata={"format": "pt"}))
    beat()
    return {name: (path, tensor.nbytes) for name, tensor in stored.items()}


def write_description(folder: Folder, model: Model, lm: PreTrainedModel, dtype: torch.dtype, written: Written) -> None:
    """Writes all but the weights. config.json comes last, so that a folder that was cut off does not load."""
    weight_map = {name: file for name, (file, _) in sorted(written.items())}
    for name in set(folder.names()) - set(weight_map.values()):  # an earlier export's files would be loaded too
        if name in (WEIGHTS, WEIGHTS_INDEX) or fnmatch(name, "model-*-of-*.safetensors"):
            folder.remove(name)
    if WEIGHTS not in weight_map.values():
        index = {"metadata": {"total_size": sum(size for _, size in written.values())}, "weight_map": weight_map}
        folder.write(WEIGHTS_INDEX, json.dumps(index, indent=2).encode())

    source = Path(model_folder(model, weights=False))
    config = _config_values(model, source, type(lm).__name__, dtype)
    has_code = model.trust_remote_code or "auto_map" in config
    patterns = [*_COPIED, "*.py"] if has_code else _COPIED
    copied = {path.name: path.read_bytes() for pattern in patterns for path in source.glob(pattern) if path.is_file()}
    chat = Chat(model)
    saved = _processor_files(model, source, sees_images(lm.config), chat)
    if model.chat_template:
        copied.pop("chat_template.json", None)  # the older file, which processors prefer
    small = copied | saved if model.chat_template or model.image_processor_args else saved | copied
    if "generation_config.json" not in small:
        small["generation_config.json"] = GenerationConfig.from_model_config(lm.config).to_json_string().encode()
    small["generation_config.json"] = _with_turn_end(small["generation_config.json"], chat)
    for name, content in small.items():
        folder.write(name, content)
    folder.write("config.json", json.dumps(config, indent=2).encode())


def _with_turn_end(generation_config: bytes, chat: Chat) -> bytes:
    """Adds the tokens that end a turn to the end tokens. A base model has learnt to stop there, so a server must."""
    values = json.loads(generation_config)
    named = values.get("eos_token_id")
    if named is None:
        named = chat.tokenizer.eos_token_id
    ends = named if isinstance(named, list) else [named]
    missing = [token for token in chat.end_tokens if token not in ends]
    if not missing:
        return generation_config
    ends = [token for token in (*ends, *missing) if token is not None]
    # With this mark, transformers would take the values of config.json instead.
    values.pop("_from_model_config", None)
    return json.dumps(values | {"eos_token_id": ends}, indent=2).encode()


def _config_values(model: Model, source: Path, trained_class: str, dtype: torch.dtype) -> dict[str, Any]:
    """The source's config.json, with `configOverrides` and the export's precision."""
    config = load_config(model.model_copy(update={"config_overrides": {}}))
    values = without_quantization(overridden_values(json.loads((source / "config.json").read_bytes()), config, model))
    values["architectures"] = values.get("architectures") or [trained_class]
    values.setdefault("dtype", None)
    _set_dtype(values, config, str(dtype).removeprefix("torch."))
    return values


def _set_dtype(values: dict[str, Any], config: PreTrainedConfig, dtype: str) -> None:
    """Sets the dtype wherever the source states one, under either of transformers' names for it."""
    values |= dict.fromkeys(values.keys() & {"dtype", "torch_dtype"}, dtype)
    for name in config.sub_configs:
        if values.get(name):
            _set_dtype(values[name], getattr(config, name), dtype)


def _processor_files(model: Model, source: Path, has_images: bool, chat: Chat) -> dict[str, bytes]:
    """The tokenizer, or a processor with it, set up as in training."""
    kind = AutoProcessor if has_images else AutoTokenizer
    processor = kind.from_pretrained(source, trust_remote_code=model.trust_remote_code)
    if model.chat_template:
        processor.chat_template = chat.tokenizer.chat_template  # with the BOS that training put before it
    with tempfile.TemporaryDirectory() as scratch:
        if has_images:
            own = processor.image_processor
            processor.image_processor = type(own).from_dict(own.to_dict() | model.image_processor_args)
            processor.image_processor.save_pretrained(scratch)  # the older file, which the source may have too
        processor.save_pretrained(scratch)
        paths = [path for path in Path(scratch).rglob("*") if path.is_file()]
        return {str(path.relative_to(scratch)): path.read_bytes() for path in paths}
