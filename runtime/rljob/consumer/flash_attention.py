"""Switches torch's FlashAttention 2 for version 3 or 4, where one is installed and computes the same."""

import torch
from torch.nn.attention import (
    activate_flash_attention_impl,
    current_flash_attention_impl,
    restore_flash_attention_impl,
)

from rljob.consumer.model import ShardedModel
from rljob.errors import first_line
from rljob.models.attention import KernelSample

_TOLERANCE = 0.05  # on a difference's norm, relative to the tensor's. bfloat16's rounding makes under 0.01
_MISSING = "it is not installed"


def choose_flash_attention(models: list[ShardedModel], asked: int | None, only_packed: bool) -> list[str]:
    """Activates the version asked for, or else the first of 3 and 4 that works. Returns notices. A collective.

    The switch also changes SDPA for the whole process, which is not checked. So all attention must be `only_packed`.
    """
    _restore()
    if asked == 2:
        return []
    samples = [KernelSample(model.config, model.dtype, model.dims.device, _has_sinks(model)) for model in models]
    samples = [sample for sample in samples if sample.has_kernel]
    if not samples or not only_packed:
        need = "bfloat16 on a GPU, packed micro-batches, and no image encoder in the trainer's process"
        return [f"FlashAttention {asked} is not used, because it needs {need}."] if asked else []
    notices = []
    for version in [asked] if asked else [3, 4]:
        reasons = models[0].dims.all_gather(_activate(version, samples))
        if not any(reasons):
            break
        _restore()
        if asked or set(reasons) != {_MISSING}:
            notices.append(f"FlashAttention {version} is not used, because {next(filter(None, reasons))}.")
    return notices


def _has_sinks(model: ShardedModel) -> bool:
    return any(name.endswith(".sinks") for name in model.files.parameters)


def _restore() -> None:
    if current_flash_attention_impl():
        restore_flash_attention_impl()


def _activate(version: int, samples: list[KernelSample]) -> str | None:
    """Returns why the version cannot serve this rank, if so."""
    try:
        activate_flash_attention_impl(f"FA{version}")
        gap = torch.stack([sample.gap() for sample in samples]).max().item()
    except ModuleNotFoundError:
        return _MISSING
    except Exception as error:
        return f"it fails here ({first_line(error)})"
    return None if gap <= _TOLERANCE else f"its outputs or gradients differ by {gap:.0%}"
