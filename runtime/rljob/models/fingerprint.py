"""Fingerprints of local models, which unlike the hub's have no commit that says whether they are still the same."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from rljob.errors import UserError
from rljob.models.resolve import ADAPTER_WEIGHTS, weight_files
from rljob_api.job import Spec
from rljob_api.model import Model
from rljob_api.roles import MODEL_SECTIONS

WHOLE_BYTES = 2**30  # weights up to this size are read whole, and larger ones are sampled
SAMPLE_BYTES = 2**12
STRIDE_BYTES = 2**23  # between two samples of one tensor

_CHUNK_BYTES = 2**22
_READERS = 16
_TOKENIZER_FILES = (
    "tokenizer*",
    "*_tokens*.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "*processor_config.json",
    "generation_config.json",
)

DigestWeights = Callable[[list[Path], dict], str]


def local_fingerprints(spec: Spec, digest: DigestWeights | None = None) -> dict[str, dict[str, str]]:
    """The fingerprint of each resolved model and adapter that is a folder, by its field."""
    models = {"model": spec.model}
    models |= {f"rewards.{index}.model": reward.model for index, reward in enumerate(spec.rewards) if reward.model}
    for name in MODEL_SECTIONS:
        section = getattr(spec, name)
        if section and section.model:
            models[f"{name}.model"] = section.model
    found = {}
    for owner, model in models.items():
        if fingerprint := model_fingerprint(model, digest):
            found[owner] = fingerprint
        if model.lora and model.lora.path and Path(model.lora.path).is_dir():
            files = [Path(model.lora.path, ADAPTER_WEIGHTS)]
            found[f"{owner}.lora"] = {"weights": (digest or weights_digest)(files, {})}
    return found


def model_fingerprint(model: Model, digest: DigestWeights | None = None) -> dict[str, str] | None:
    """Digests of the `weights` with the config, and of the `tokenizer` with the chat template. None for the hub's."""
    folder = Path(model.name)
    if model.revision or not folder.is_dir():
        return None
    try:
        config = json.loads((folder / "config.json").read_bytes())
        files = [folder / name for name in weight_files(folder)]
    except (FileNotFoundError, ValueError) as error:
        raise UserError(f"Cannot read the model in {folder}: {error}. Copy it again.") from None
    for key in ("transformers_version", "_name_or_path"):  # they change whenever the same model is saved again
        config.pop(key, None)
    tokenizer = xxhash.xxh3_128()
    for path in sorted({path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()}):
        tokenizer.update(path.name.encode() + path.read_bytes())
    return {"weights": (digest or weights_digest)(files, config), "tokenizer": tokenizer.hexdigest()}


def weights_digest(files: list[Path], config: dict) -> str:
    """A digest that depends on neither the files' dates nor the division of the tensors among them."""
    tensors = [tensor for file in files for tensor in _tensors_in(file)]
    is_small = sum(end - start for _, _, start, end in tensors) <= WHOLE_BYTES
    size, stride = (_CHUNK_BYTES, _CHUNK_BYTES) if is_small else (SAMPLE_BYTES, STRIDE_BYTES)

    def digest(tensor: tuple[str, Path, int, int]) -> bytes:
        label, file, start, end = tensor
        state = xxhash.xxh3_128(label.encode())
        with file.open("rb", buffering=0) as opened:
            for offset in range(start, end, stride):
                opened.seek(offset)
                state.update(opened.read(min(size, end - offset)))
        return state.digest()

    with ThreadPoolExecutor(_READERS) as readers:
        digests = b"".join(readers.map(digest, sorted(tensors)))
    return xxhash.xxh3_128_hexdigest(json.dumps(config, sort_keys=True).encode() + digests)


def _tensors_in(file: Path) -> Iterator[tuple[str, Path, int, int]]:
    """Each tensor's name, type and shape, and where its bytes are, which the safetensors library does not tell."""
    try:
        with file.open("rb") as opened:
            length = int.from_bytes(opened.read(8), "little")
            header = json.loads(opened.read(min(length, file.stat().st_size, 100_000_000)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            yield f"{name} {entry['dtype']} {entry['shape']}", file, 8 + length + start, 8 + length + end
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{file} is missing, or is no safetensors file. Copy the model again.") from None
