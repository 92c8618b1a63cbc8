"""A model folder's safetensors files, as tensors that are read whole or by the box. Quantised ones come dequantised.

safetensors maps a file, and the kernel reads far around each page that is touched, which may be many times a rank's
rows. So a box is read with `pread`, and with read-ahead off.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from rljob.errors import UserError
from rljob.models.resolve import stated_quantization, weight_files

Box = tuple[slice, ...]  # a start and a stop for each dimension

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_FP8 = ("F8_E4M3", "F8_E5M2")
_MXFP4_BLOCK = 32  # values, in 16 bytes
# These are for quantising activations and the KV cache, which stay in the compute precision here.
_ACTIVATION_SCALES = ("input_scale", "input_scale_ub", "activation_scale", "q_scale", "k_scale", "v_scale", "kv_scale")
_LONGEST_HEADER = 100_000_000  # bytes, as in safetensors


class _Entry(NamedTuple):
    """A tensor's place in a file."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    start: int  # in bytes
    size: int


class _Scaled(NamedTuple):
    """An FP8 tensor's scales. Each covers a block, which is cut short at the tensor's edges."""

    scales: _Entry  # with as many dimensions as the tensor
    block: tuple[int, ...]


class WeightFiles:
    """The tensors of a model folder, as they would be in its unquantised form: with no scales among them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[str, _Entry] = {}
        try:
            for name in weight_files(folder):
                self._entries |= _header(str(folder / name))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"Cannot read the weights in {str(folder)!r}: {error}. Copy the model again.") from None
        self._fp8: dict[str, _Scaled] = {}
        self._mxfp4: dict[str, _Entry] = {}  # the exponents
        self._pair_with_scales(stated_quantization(folder))
        self.paths = {key: entry.path for key, entry in self._entries.items()}
        self.shapes = {key: entry.shape for key, entry in self._entries.items()}
        for key in self._mxfp4:
            experts, outputs, blocks, _ = self.shapes[key]
            self.shapes[key] = experts, blocks * _MXFP4_BLOCK, outputs

    def is_quantized(self, key: str) -> bool:
        return key in self._fp8 or key in self._mxfp4

    def nbytes(self, key: str, dtype: torch.dtype) -> int:
        """The size of what `read` gives."""
        return math.prod(self.shapes[key]) * dtype.itemsize if self.is_quantized(key) else self._entries[key].size

    def inner_dim(self, key: str) -> int:
        """The dimension along which neighbours are adjacent in the file. A box that cuts it is read with whole rows."""
        return 1 if key in self._mxfp4 else len(self.shapes[key]) - 1

    def read(self, keys: Iterable[str], dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors. Quantised ones come in `dtype`. The others are mapped, so only what is used gets read."""
        with ExitStack() as stack:
            opened: dict[str, Any] = {}
            for key in keys:
                if self.is_quantized(key):
                    yield key, self.read_box(key, tuple(slice(0, size) for size in self.shapes[key])).to(dtype)
                    continue
                path = self.paths[key]
                if path not in opened:
                    opened[path] = stack.enter_context(safe_open(path, framework="pt"))
                yield key, opened[path].get_tensor(key)

    def read_box(self, key: str, box: Box) -> Tensor:
        """A part of a tensor. FP8 comes in float32, and MXFP4 in bfloat16, which holds it exactly."""
        if key in self._mxfp4:
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            experts, inputs, outputs = box
            blocks = _read(self._entries[key], (experts, outputs))  # [experts, outputs, inputs / 32, 16]
            return convert_moe_packed_tensors(blocks, _read(self._mxfp4[key], (experts, outputs)))[:, inputs]
        values = _read(self._entries[key], box)
        return values.float().mul_(_scales_of(self._fp8[key], box)) if key in self._fp8 else values

    def _pair_with_scales(self, quantization: dict[str, Any]) -> None:
        """Takes the scales out of the entries. They may be in another file than their tensor."""
        entries = self._entries
        for key, entry in list(entries.items()):
            stem = key.removesuffix("_blocks")
            if stem != key and entry.dtype == "U8" and f"{stem}_scales" in entries:
                self._mxfp4[stem] = entries.pop(f"{stem}_scales")
                entries[stem] = entries.pop(key)
                if len(entry.shape) != 4 or entry.shape != (*self._mxfp4[stem].shape, _MXFP4_BLOCK // 2):
                    raise self._unusable(f"{key} has the shape {list(entry.shape)}, which is not MXFP4's")
            elif entry.dtype in _FP8:
                names = [name for name in (f"{key}_scale_inv", f"{key}_scale") if name in entries]
                if names:  # either one multiplies, whatever its name
                    self._fp8[key] = self._scaled(key, entries.pop(names[0]), _stated_block(quantization))
                elif quantization:
                    raise self._unusable(f"{key} is in FP8, but there is no {key}_scale_inv or {key}_scale")
            elif entry.dtype in ("I8", "U8") and entries.keys() & {f"{key}_scale_inv", f"{key}_scale"}:
                raise self._unusable(f"{key} is quantised to integers, or packed")
        if self._fp8 or self._mxfp4:
            self._entries = {key: each for key, each in entries.items() if key.split(".")[-1] not in _ACTIVATION_SCALES}

    def _scaled(self, key: str, scales: _Entry, stated: tuple[int, ...]) -> _Scaled:
        """Scales by the block, by the output channel or for the whole tensor."""
        shape = self._entries[key].shape
        grid = (*scales.shape, *[1] * len(shape))[: len(shape)]
        # The grid alone does not tell the block where the last one is short, as with DeepSeek's 576 rows.
        blocks = [(*[1] * (len(shape) - 2), *stated)] if len(stated) == 2 <= len(shape) else []
        blocks.append(tuple(size if count == 1 else 1 for size, count in zip(shape, grid, strict=True)))
        for block in blocks:
            counts = tuple(math.ceil(size / each) for size, each in zip(shape, block, strict=True))
            if counts == grid and math.prod(grid) == math.prod(scales.shape):
                return _Scaled(scales._replace(shape=grid), block)
        raise self._unusable(
            f"{key} has the shape {list(shape)} and its scales {list(scales.shape)}, which fits neither channels nor "
            f"the block size in quantization_config, {list(stated) or 'which states none'}"
        )

    def _unusable(self, reason: str) -> UserError:
        return UserError(f"Cannot dequantise {str(self._folder)!r}: {reason}. Name the unquantised model.")


def read_tensors(files: Mapping[str, str]) -> Iterator[tuple[str, Tensor]]:
    """Reads whole tensors of one model folder, given the file of each name."""
    if files:
        parents = Path(next(iter(files.values()))).parents
        yield from WeightFiles(next(each for each in parents if (each / "config.json").is_file())).read(files)


def _stated_block(quantization: dict[str, Any]) -> tuple[int, ...]:
    """The rows and columns that share a scale, in transformers' words or in those of compressed-tensors."""
    groups = quantization.get("config_groups") or {}
    stated = [(group.get("weights") or {}).get("block_structure") for group in groups.values()]
    return tuple(next(filter(None, [quantization.get("weight_block_size"), *stated]), ()))


def _scales_of(scaled: _Scaled, box: Box) -> Tensor:
    """The scale of each of a box's elements, in a shape that broadcasts to it."""
    indices = [torch.arange(part.start, part.stop) // size for part, size in zip(box, scaled.block, strict=True)]
    stored = _read(scaled.scales, tuple(slice(int(each[0]), int(each[-1]) + 1) for each in indices))
    scales = (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()
    for dim, each in reversed(list(enumerate(indices))):  # columns first, while there are few rows
        if scales.shape[dim] > 1:
            scales = scales.index_select(dim, each - each[0])
    return scales


def _header(path: str) -> dict[str, _Entry]:
    with open(path, "rb", buffering=0) as file:
        _read_no_further(file.fileno())
        length = int.from_bytes(file.read(8), "little")
        if length > _LONGEST_HEADER:
            raise ValueError(f"{Path(path).name} is not a safetensors file")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    entries = {}
    for key, each in header.items():
        start, end = each["data_offsets"]
        entries[key] = _Entry(path, each["dtype"], tuple(each["shape"]), 8 + length + start, end - start)
        if each["dtype"] in _DTYPES and end - start != math.prod(each["shape"]) * _DTYPES[each["dtype"]].itemsize:
            raise ValueError(f"{Path(path).name} gives {key} another size than its shape has")
    if max((each.start + each.size for each in entries.values()), default=8 + length) != os.path.getsize(path):
        raise ValueError(f"{Path(path).name} does not have the size that its header states")
    return entries


def _read(entry: _Entry, box: Box) -> Tensor:
    """A box, whose last dimensions may be left out. It reads whole rows: one run, or one for each expert's matrix."""
    dtype = _DTYPES[entry.dtype]
    cut = box[: 2 if len(entry.shape) > 2 else 1]
    extent = [part.stop - part.start for part in cut]
    row_shape = entry.shape[len(cut) :]
    row_bytes = math.prod(row_shape) * dtype.itemsize
    first_rows = [cut[0].start if cut else 0]
    if len(cut) == 2:
        first_rows = [matrix * entry.shape[1] + cut[1].start for matrix in range(cut[0].start, cut[0].stop)]
    content = torch.empty(math.prod(extent) * row_bytes, dtype=torch.uint8)
    with open(entry.path, "rb", buffering=0) as file:
        _read_no_further(file.fileno())
        for row, run in zip(first_rows, content.view(len(first_rows), -1).numpy(), strict=True):
            done = 0
            while done < len(run):  # one call reads at most 2 GiB
                count = os.preadv(file.fileno(), [run[done:].data], entry.start + row * row_bytes + done)
                if not count:
                    raise OSError(f"{entry.path} has been cut short")
                done += count
    return content.view(dtype).view([*extent, *row_shape])[(*[slice(None)] * len(cut), *box[len(cut) :])]


def _read_no_further(descriptor: int) -> None:
    if hasattr(os, "posix_fadvise"):  # which macOS lacks
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
