"""Writes a model folder that is its source's but for the trained values, a file's worth of weights at a time.

Puts the policy's tensors back together, one at a time, to be published or exported.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import AutoProcessor, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedModel

from rljob.consumer.checkpoint import SavedShards, Shard
from rljob.consumer.model import ShardedModel
from rljob.models.chat import Chat
from rljob.models.families import sees_images
from rljob.models.loading import ModelFiles, empty_model, named_tensors
from rljob.models.lora import adapter_files, add_adapter, merged
from rljob.models.resolve import WEIGHTS, WEIGHTS_INDEX, compute_dtype, load_config, model_folder, overridden_values
from rljob.storage import Folder
from rljob_api.job import Spec
from rljob_api.model import Model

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


def export_checkpoint(spec: Spec, shards_url: str, output_url: str) -> None:
    """A checkpoint's policy as a model folder, in the precision that the job's consumers compute in."""
    saved, folder = SavedShards(shards_url), Folder(output_url)
    dtype = compute_dtype(spec.model, saved.state["deviceType"])
    lm = empty_model(spec.model, torch.float32)
    files, tensors = ModelFiles(spec.model, lm), named_tensors(lm)
    plan = plan_files(files.shapes, dtype, files.extras)

    tower = dict(files.read(files.vision))

    def read(name: str, like: Tensor) -> Tensor:
        if name in tower:
            return tower[name]
        whole = torch.empty_like(like, device="cpu")
        saved.fill([Shard(f"policy/lm.{name}", tuple(whole.shape), (0,) * whole.ndim, whole)])
        return whole

    written: Written = {}
    if lora := spec.model.lora:
        add_adapter(lm, lora)
        adapter = {name: read(name, each) for name, each in lm.named_parameters() if each.requires_grad}
        write_adapter(folder / "adapter", spec.model, adapter)
    for number, names in enumerate(plan):
        if lora:
            trained = merged(files, names, adapter, lora.scale, dtype)
        else:
            trained = (
                (name, read(name, tensors[name]).to(dtype if name in files.parameters else None))
                for name in names
                if name in tensors
            )
        written |= write_weights(folder, file_content(files, names, trained), number, len(plan))
    write_description(folder, spec.model, lm, dtype, written)


def plan_files(shapes: Mapping[str, torch.Size], dtype: torch.dtype, extras: Mapping[str, int]) -> list[list[str]]:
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


def file_content(files: ModelFiles, names: list[str], trained: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """One planned file, under the source's names: the model's tensors as given, and the extra ones as they were."""
    stored = dict(files.read_stored(name for name in names if name in files.extras))
    for name, tensor in trained:
        stored |= files.as_exported(name, tensor)
    return stored


def write_weights(folder: Folder, stored: dict[str, Tensor], number: int, count: int) -> Written:
    file = WEIGHTS if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"
    # Views of one tensor, such as its experts, each need memory of their own.
    own = {name: tensor if tensor._base is None else tensor.clone() for name, tensor in stored.items()}
    folder.write(file, safetensors.torch.save(own, metadata={"format": "pt"}))
    return {name: (file, tensor.nbytes) for name, tensor in stored.items()}


def write_adapter(folder: Folder, model: Model, adapter: dict[str, Tensor]) -> None:
    for name, content in adapter_files(model, adapter).items():
        folder.write(name, content)


def write_description(folder: Folder, model: Model, lm: PreTrainedModel, dtype: torch.dtype, written: Written) -> None:
    """Everything but the weights. config.json comes last, so that a folder that was cut off does not load."""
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
    """A base model has learnt to stop where its template ends a turn, so a server must stop there too."""
    values = json.loads(generation_config)
    named = values.get("eos_token_id")
    ends = named if isinstance(named, list) else [chat.tokenizer.eos_token_id if named is None else named]
    if chat.turn_end_token is None or chat.turn_end_token in ends:
        return generation_config
    ends = [token for token in (*ends, chat.turn_end_token) if token is not None]
    # With this mark, transformers would take the values of config.json instead.
    values.pop("_from_model_config", None)
    return json.dumps(values | {"eos_token_id": ends}, indent=2).encode()


def _config_values(model: Model, source: Path, trained_class: str, dtype: torch.dtype) -> dict[str, Any]:
    """The source's config.json, with `configOverrides` and the export's precision."""
    config = load_config(model.model_copy(update={"config_overrides": {}}))
    values = overridden_values(json.loads((source / "config.json").read_bytes()), config, model)
    values["architectures"] = values.get("architectures") or [trained_class]
    values.setdefault("dtype", None)
    _set_dtype(values, config, str(dtype).removeprefix("torch."))
    return values


def _set_dtype(values: dict[str, Any], config: PreTrainedConfig, dtype: str) -> None:
    """Wherever the source states one, under either of transformers' names for it."""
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


File = tuple[dict[str, Tensor], int, int]  # its tensors, its number, and how many there are in all


def published_weights(policy: ShardedModel) -> Iterator[tuple[str, Tensor]]:
    """A collective. Each tensor comes out on one rank of its stage, the same every time."""
    dims, tensors = policy.dims, _stage_tensors(policy)
    loads, own = [0] * dims.ranks_per_stage, set()
    for name in sorted(tensors, key=lambda name: -tensors[name].numel()):
        owner = loads.index(min(loads))
        loads[owner] += tensors[name].numel()
        if owner == dims.rank % dims.ranks_per_stage:
            own.add(name)
    for name, tensor in tensors.items():
        whole = _whole(policy, name, tensor)
        if name in own:
            yield from ({name: whole} if policy.lora else policy.files.as_stored(name, whole)).items()


def export_policy(policy: ShardedModel, model: Model, url: str, adapter_url: str) -> None:
    """A collective. A rank that cannot write goes on with the others, and then all of them raise."""
    dims, folder = policy.dims, Folder(url)
    failures: list[Exception] = []
    if policy.lora:
        parts = dims.all_gather({name: tensor.cpu() for name, tensor in published_weights(policy)})
        adapter = {name: tensor for part in parts for name, tensor in part.items()}
        files = _merged_files(policy, adapter, policy.lora.scale)
        if dims.rank == 0:
            with _noted(failures):
                write_adapter(Folder(adapter_url), model, adapter)
    else:
        files = _gathered_files(policy)

    written: Written = {}
    for file in files:
        with _noted(failures):
            written |= {} if failures else write_weights(folder, *file)
    written = {name: place for part in dims.all_gather(written) for name, place in part.items()}
    _raise_together(policy, failures)
    if dims.rank == 0:
        with _noted(failures):
            write_description(folder, model, policy.lm, policy.dtype, written)
    _raise_together(policy, failures)


def _gathered_files(policy: ShardedModel) -> Iterator[File]:
    """A stage's ranks each collect one file, so that they can write at the same time."""
    dims, tensors = policy.dims, _stage_tensors(policy)
    extras = policy.files.extras if dims.is_first_stage else {}
    plan = plan_files({name: tensor.shape for name, tensor in tensors.items()}, policy.dtype, extras)
    counts = dims.all_gather(len(plan))[:: dims.ranks_per_stage]  # of each stage's files
    turn = dims.rank % dims.ranks_per_stage
    for first in range(0, len(plan), dims.ranks_per_stage):
        own: dict[str, Tensor] = {}
        for index, names in enumerate(plan[first : first + dims.ranks_per_stage]):
            for name in filter(tensors.__contains__, names):
                whole = _whole(policy, name, tensors[name])
                if index == turn:
                    own[name] = whole.cpu()
        if first + turn < len(plan):
            stored = file_content(policy.files, plan[first + turn], own.items())
            yield stored, sum(counts[: dims.stage]) + first + turn, sum(counts)


def _merged_files(policy: ShardedModel, adapter: dict[str, Tensor], scale: float) -> Iterator[File]:
    dims, files = policy.dims, policy.files
    plan = plan_files(files.shapes, policy.dtype, files.extras)
    for number in range(dims.rank, len(plan), dims.stages * dims.ranks_per_stage):
        trained = merged(files, plan[number], adapter, scale, policy.dtype)
        yield file_content(files, plan[number], trained), number, len(plan)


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


def _stage_tensors(policy: ShardedModel) -> dict[str, Tensor]:
    """The first stage also speaks for a vision tower, which it reads from the files that training began with."""
    own = {
        name.removeprefix("lm."): tensor for name, tensor in policy.tensors().items() if not policy.is_tied_copy(name)
    }
    if policy.files.vision and policy.dims.is_first_stage and not policy.lora:
        own |= policy.files.read(policy.files.vision)
    return own


def _whole(policy: ShardedModel, name: str, tensor: Tensor) -> Tensor:
    """Cast first, so that less is sent. An adapter stays float32, so that merging it rounds only once."""
    cast = tensor.detach().to(policy.dtype if name in policy.files.parameters else tensor.dtype)
    return cast.full_tensor() if isinstance(cast, DTensor) else cast
