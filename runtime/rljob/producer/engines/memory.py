"""How much of an accelerator's memory an engine may take, and how much it took."""

from typing import TYPE_CHECKING

from rljob.errors import UserError
from rljob.models.reward_model import resident_bytes
from rljob.processes import peak_resident_bytes
from rljob_api.job import Spec

if TYPE_CHECKING:
    import torch

_GIB = 2**30
_OFFLOADED_TRAINER = 4 * _GIB  # its context, kernels and buffers for collectives, which grow in the first step
_OWN_WORK = 2 * _GIB  # of the producer's process: its context, and a reward model's batch or a layer being merged
_VLLM_SHARE = 0.9
_LEAST_SHARE = 0.1


def reserved_bytes(spec: Spec, device_type: str) -> int:
    """What others on the engine's accelerator need while it is awake."""
    weights = resident_bytes(spec, device_type)
    work = _OWN_WORK if weights or spec.model.lora else 0
    return weights + work + (_OFFLOADED_TRAINER if spec.producers.colocate else 0)


def vllm_memory_settings(spec: Spec, device_type: str, total_bytes: int) -> dict[str, float | bool]:
    """vLLM takes a share of the whole accelerator, and refuses to start unless that much is free."""
    settings: dict[str, float | bool] = {"enable_sleep_mode": True} if spec.producers.colocate else {}
    if "gpu_memory_utilization" in spec.rollout.engine_args:
        return settings
    reserved = reserved_bytes(spec, device_type)
    if (share := _VLLM_SHARE - reserved / total_bytes) < _LEAST_SHARE:
        raise UserError(
            f"vLLM would have to leave {reserved / _GIB:.0f} of the accelerator's {total_bytes / _GIB:.0f} GiB to "
            "others. Give each reward model a `role`, or turn producers.colocate off."
        )
    return settings | {"gpu_memory_utilization": round(share, 3)}


def peak_bytes(device: "torch.device | None") -> int:
    """The most that this process has held: on its accelerator, or else on the host."""
    if device is None or device.type == "cpu":
        return peak_resident_bytes()
    import torch

    return torch.accelerator.max_memory_allocated(device)
