"""Finds the files of a model and of its saved adapter, and reads their configs. It loads no weights, and no torch."""

import dataclasses
import json
import math
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.dataclasses import type_validator
from huggingface_hub.utils import tqdm
from safetensors import SafetensorError, safe_open

from rljob.errors import UserError
from rljob.models.families import FAMILIES, sees_images
from rljob.processes.heartbeat import beat
from rljob_api.driver import MANAGED_ENV
from rljob_api.model import Lora, Model
from rljob_api.pods import STORAGE_MOUNT

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
WATCH_SECONDS = 2.0  # between two looks at a download


class _Silent(tqdm):
    """The hub draws a bar even when every file is cached."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def resolve_model(model: Model) -> Model:
    """The model, pinned, if it exists and can be trained. Downloads its config and tokenizer, but no weights."""
    pinned = pin(model).model_copy(update={"lora": model.lora and resolve_lora(model.lora)})
    _check_architecture(pinned, load_config(pinned))
    check_weights(pinned)
    return pinned


def pin(model: Model) -> Model:
    """The model at the hub's commit, so that all workers and attempts read the same files. A folder has no revision."""
    commit = None if _is_folder(model) else Path(model_folder(model, weights=False)).name
    return model.model_copy(update={"revision": commit})


@contextmanager
def within(section: str) -> Iterator[None]:
    """Puts a section's name before the `model.` with which errors here begin, for any model but the policy."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{section}.{error}") from None


def model_folder(model: Model, *, weights: bool = True) -> str:
    """A local folder with the config, the tokenizer and, if asked for, the weights. The hub's cache locks each file."""
    if _is_folder(model):
        return model.name
    fetch = partial(hub.snapshot_download, model.name, tqdm_class=_Silent)
    with _explained(model):
        folder = fetch(revision=model.revision, allow_patterns=SMALL_FILES, ignore_patterns="*/*")
        if weights:
            with _beating_while_growing(Path(folder).parents[1] / "blobs"):
                fetch(revision=Path(folder).name, allow_patterns=weight_files(Path(folder)))
    return folder


@contextmanager
def _beating_while_growing(blobs: Path) -> Iterator[None]:
    """Counts a download as this process's progress, although it may only be waiting for another's lock."""
    ended = threading.Event()

    def watch() -> None:
        last = 0
        while not ended.wait(WATCH_SECONDS):
            with suppress(OSError):  # a file that has been finished meanwhile
                size = sum(file.stat().st_size for file in blobs.iterdir())
                if size != last:
                    beat()
                last = size

    threading.Thread(target=watch, name="download", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def weight_files(folder: Path) -> list[str]:
    if not (folder / WEIGHTS_INDEX).is_file():
        return [WEIGHTS]
    return sorted(set(json.loads((folder / WEIGHTS_INDEX).read_text())["weight_map"].values()))


def load_config(model: Model) -> "PreTrainedConfig":
    """The config of the model as it is run: with `configOverrides` applied, and dequantised."""
    from transformers import AutoConfig

    folder = model_folder(model, weights=False)
    if not Path(folder, "config.json").is_file():
        remedy = "Name a model that transformers can load."
        if Path(folder, ADAPTER_CONFIG).is_file():
            remedy = "It is an adapter: name its base model, and set model.lora.path to it."
        elif Path(folder, "run.json").is_file() or Path(folder).parent.name == "checkpoints":
            remedy = "Name the run's model/, or make a model folder of a checkpoint with `rljob export`."
        raise UserError(f"model.name: {model.name!r} has no config.json. {remedy}")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    except (OSError, ValueError, hub_errors.StrictDataclassError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"model.name: {model.name!r} needs its own Python code. If you trust it, set model.trustRemoteCode."
            ) from None
        raise UserError(f"model.name: cannot read the config of {model.name!r}: {_first_line(error)}") from None
    config = _overridden(config, model) if model.config_overrides else config
    for part in (config, config.get_text_config()):
        if not _irreversible_method(vars(part).get("quantization_config")):
            vars(part).pop("quantization_config", None)
    if model.images:
        config.is_shown_images = True
    return config


def stated_quantization(folder: Path) -> dict[str, Any]:
    """The `quantization_config` of a folder's config.json, which is empty if it has none."""
    values = json.loads((folder / "config.json").read_bytes())
    return values.get("quantization_config") or (values.get("text_config") or {}).get("quantization_config") or {}


def without_quantization(values: dict[str, Any]) -> dict[str, Any]:
    """A config.json's values for the dequantised model."""
    kept = {key: value for key, value in values.items() if key != "quantization_config"}
    return kept | ({"text_config": without_quantization(kept["text_config"])} if kept.get("text_config") else {})


def irreversible_quantization(config: "PreTrainedConfig") -> str | None:
    """The method by which a model is quantised, unless a scale alone brings its weights back."""
    stated = (vars(part).get("quantization_config") for part in (config, config.get_text_config()))
    return next(filter(None, map(_irreversible_method, stated)), None)


def _irreversible_method(quantization: dict[str, Any] | None) -> str | None:
    if not quantization:
        return None
    method = str(quantization.get("quant_method"))
    if method == "compressed-tensors":
        is_transformed = quantization.get("transform_config") or quantization.get("sparsity_config")
        method += f" ({'with transforms or sparsity' if is_transformed else quantization.get('format')})"
    return None if method in ("fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors (float-quantized)") else method


def load_tokenizer(model: Model) -> Any:
    from transformers import AutoTokenizer

    folder = model_folder(model, weights=False)
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"model.name: cannot load the tokenizer of {model.name!r}: {cause}") from None


def compute_dtype(model: Model, device_type: str) -> "torch.dtype":
    import torch

    if model.dtype == "auto":
        return torch.float32 if device_type == "cpu" else torch.bfloat16
    return getattr(torch, model.dtype)


def _overridden(config: "PreTrainedConfig", model: Model) -> "PreTrainedConfig":
    values, _ = config.get_config_dict(config.name_or_path)
    # Built again from the file's own values, so that what the class derives from them follows the overrides.
    try:
        changed = type(config).from_dict(overridden_values(values, config, model))
    except (TypeError, ValueError, KeyError, hub_errors.StrictDataclassError) as error:
        raise UserError(f"model.configOverrides: {' '.join(str(error).split())}") from None
    changed.name_or_path = config.name_or_path
    return changed


def _is_folder(model: Model) -> bool:
    if Path(model.name).is_dir():
        return True
    if model.name.startswith(("/", ".", "~")) or model.name.count("/") > 1:
        remedy = "Give a model's folder or a hub id."
        if os.environ.get(MANAGED_ENV):
            remedy = f"Pods cannot see your own files. Give a hub id, or a folder on the claim at {STORAGE_MOUNT}."
        raise UserError(f"model.name: there is no folder {model.name!r}. {remedy}")
    return False


def _check_architecture(model: Model, config: "PreTrainedConfig") -> None:
    from transformers.models.auto import modeling_auto as classes

    known = config.model_type in classes.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or sees_images(config)
    known = known or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    # Encoders such as BERT have a causal class too, which their checkpoints were not trained as.
    encoder = config.model_type in classes.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if not known or encoder or config.is_encoder_decoder:
        kind = (config.architectures or [config.model_type])[0]
        seeing = [name for name, family in FAMILIES.items() if family.sees_images]
        raise UserError(
            f"model.name: {model.name!r} is a {kind}. Name a decoder-only text model, "
            f"or a vision-language model of the families {', '.join(seeing)}."
        )
    if method := irreversible_quantization(config):
        raise UserError(
            f"model.name: {model.name!r} is quantised with {method}, and only FP8 and MXFP4 can be dequantised. "
            "Name the unquantised model."
        )


def check_weights(model: Model) -> None:
    folder = Path(model_folder(model, weights=False))
    for name in weight_files(folder):
        if (folder / name).is_file():
            continue
        with _explained(model):
            if _is_folder(model) or not hub.file_exists(model.name, name, revision=model.revision):
                raise UserError(
                    f"model.name: {model.name!r} has no {name}. Name a model whose weights are in safetensors format."
                )
        return  # one look-up shows that the hub serves this model's weights to us


@contextmanager
def _explained(model: Model) -> Iterator[None]:
    """Translates the hub's errors."""
    name = f"model.name: {model.name!r}"
    try:
        yield
    except hub_errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on the hub, and set HF_TOKEN.") from None
    except hub_errors.RevisionNotFoundError:
        raise UserError(f"model.revision: {model.name!r} has no branch, tag or commit {model.revision!r}.") from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise UserError(
            f"{name} is neither a folder nor a model on the hub. Check the spelling; a private model needs HF_TOKEN."
        ) from None
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HTTPError, ConnectionError) as error:
        # A job that has been pinned to a commit had the right name, so another attempt may well get through.
        kind = ConnectionError if re.fullmatch(r"[0-9a-f]{40}", model.revision or "") else UserError
        raise kind(
            f"{name} is not a folder, is not in the cache and could not be fetched from the hub "
            f"({_first_line(error.__cause__ or error)}). Check the spelling, the network and HF_TOKEN."
        ) from None


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def overridden_values(values: dict[str, Any], config: "PreTrainedConfig", model: Model) -> dict[str, Any]:
    """A config.json's values with `configOverrides` laid over them. `config` is what transformers makes of them."""
    return _overlaid(deepcopy(values), config, deepcopy(model.config_overrides), f"the config of {model.name!r}")


def _overlaid(
    values: dict[str, Any], config: "PreTrainedConfig", overrides: dict[str, Any], where: str
) -> dict[str, Any]:
    if overrides.keys() & {"rope_scaling", "rope_parameters"}:
        # Two names for one setting. The newer also holds values that the older left to keys of their own.
        own = (values.pop("rope_scaling", None) or {}) | (values.pop("rope_parameters", None) or {})
        values |= {key: own[key] for key in ("rope_theta", "partial_rotary_factor") if key in own}
    for key, value in overrides.items():
        if key not in values and not hasattr(config, key):
            raise UserError(f"model.configOverrides: {where} has no {key!r}. {_override_remedy(config, key)}")
        part = getattr(config, key, None) if key in config.sub_configs else None
        if part is not None and isinstance(value, dict):  # or what it leaves out would fall back to the class's default
            values[key] = _overlaid(values.get(key) or part.to_dict(), part, value, f"{key} in {where}")
        else:
            name = config.attribute_map.get(key, key)
            aliases = [each for each in values if config.attribute_map.get(each, each) == name]
            values |= dict.fromkeys([key, *aliases], _as_declared(config, name, value))
    return values


def _override_remedy(config: "PreTrainedConfig", key: str) -> str:
    homes = [name for name in config.sub_configs if hasattr(getattr(config, name, None), key)]
    homes.sort(key=lambda name: name != "text_config")
    return f"Write {{{homes[0]}: {{{key}: ...}}}}." if homes else "See its config.json."


def _as_declared(config: "PreTrainedConfig", name: str, value: Any) -> Any:
    """The value with the type of number that the config's field declares.

    transformers refuses 0 for a float and 4096.0 for an integer, but JSON has one type of number, and the API server
    stores 0.0 as 0.
    """
    declared = {field.name: field.type for field in dataclasses.fields(config)}.get(name, Any)
    for candidate in (value, _with_numbers(value, float), _with_numbers(value, int)):
        with suppress(TypeError):
            type_validator(name, candidate, declared)
            return candidate
    return value  # for transformers to refuse, in its own words


def _with_numbers(value: Any, kind: Callable[[Any], float]) -> Any:
    """Converts those numbers that lose nothing by it."""
    if isinstance(value, list):
        return [_with_numbers(item, kind) for item in value]
    if isinstance(value, dict):
        return {key: _with_numbers(item, kind) for key, item in value.items()}
    is_whole = type(value) in (int, float) and abs(value) <= 2**53 and value == int(value)
    return kind(value) if is_whole else value


ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_PREFIX = "base_model.model."
# Each changes what the two matrices mean, without leaving a tensor that would give it away.
_VARIANTS = ("rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication", "use_qalora")
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def resolve_lora(lora: Lora) -> Lora:
    """The settings with the shape of the adapter that peft saved at `path`, if there is one."""
    if not lora.path:
        return lora
    config, layers = _read_adapter(lora.path)
    fused = _last_names(config.get("target_parameters"))
    rank = config["r"]
    alpha = config["lora_alpha"]
    own = {"rank": rank, "alpha": alpha * math.sqrt(rank) if config.get("use_rslora") else alpha}
    given = {"rank": lora.rank, "alpha": lora.alpha, "targetModules": sorted(lora.target_modules or layers)}
    given["targetParameters"] = _last_names(lora.target_parameters)
    # The API server fills in defaults, so a default cannot be told from a field that was left out.
    defaults = Lora().model_dump()
    for field, value in (own | {"targetModules": layers, "targetParameters": fused}).items():
        if given[field] not in (value, defaults.get(field)):
            raise UserError(f"model.lora.{field} is {given[field]}, but {lora.path!r} has {value}. Remove the field.")
    return lora.model_copy(update=own | {"target_modules": layers, "target_parameters": fused})


def _last_names(paths: list[str] | None) -> list[str] | None:
    return sorted({path.rpartition(".")[2] for path in paths or ()}) or None


def adapter_file(path: str, name: str) -> str:
    """The local path of a saved adapter's file. `path` is a folder or a hub id."""
    if Path(path, name).is_file():
        return str(Path(path, name))
    if Path(path).is_dir():
        raise UserError(f"model.lora.path: {path!r} has no {name}. Name a folder that peft saved.")
    try:
        return hub.hf_hub_download(path, name)
    except (hub_errors.HFValidationError, hub_errors.HTTPError, hub_errors.EntryNotFoundError, ConnectionError):
        raise UserError(
            f"model.lora.path: {path!r} is not a folder, and the hub gave no {name} for it. "
            "Check the spelling, the network and HF_TOKEN."
        ) from None


def _read_adapter(path: str) -> tuple[dict[str, Any], list[str]]:
    """The adapter's config, and the kinds of linear layer that it adapts."""
    try:
        config = json.loads(Path(adapter_file(path, ADAPTER_CONFIG)).read_text())
        config["r"] = int(config.get("r", 8))  # peft's defaults
        config["lora_alpha"] = float(config.get("lora_alpha", 8))
        with safe_open(adapter_file(path, ADAPTER_WEIGHTS), framework="numpy") as file:
            names = file.offset_keys()
    except (OSError, ValueError, TypeError, AttributeError, SafetensorError) as error:
        raise UserError(f"model.lora.path: cannot read {path!r}: {error}. Copy the adapter again.") from None
    extras = [name for name in names if not name.endswith((".lora_A.weight", ".lora_B.weight"))]
    extras += [key for key in _VARIANTS if config.get(key)]
    if config.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE:
        extras.append(f"init_lora_weights: {config['init_lora_weights']}")
    if config.get("peft_type") != "LORA":
        extras.insert(0, f"peft_type: {config.get('peft_type')}")
    if extras or not names:
        raise UserError(
            f"model.lora.path: {path!r} is not plain LoRA: it has {extras[0] if extras else 'no tensors'}. "
            "Merge it into the model with peft, and name the result in model.name."
        )
    return config, sorted({name.split(".")[-3] for name in names} - {"experts", "base_layer"})
