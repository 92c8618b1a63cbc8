"""Chooses and starts an engine. Importing this imports neither torch nor vLLM."""

import asyncio
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from rljob.errors import UserError
from rljob.producer.engine import Engine
from rljob.producer.engines.arguments import check_vllm_arguments, check_vllm_model, transformers_arguments
from rljob_api.job import Spec

if TYPE_CHECKING:
    import torch


def engine_name(spec: Spec) -> Literal["vllm", "transformers"]:
    """The engine that the job will use. Raises UserError if it cannot run with the job's settings."""
    asked, installed = spec.rollout.engine, find_spec("vllm") is not None
    if asked == "vllm" and not installed:
        raise UserError(
            "rollout.engine is vllm, but vLLM is not installed. "
            "Install rljob's vllm extra, or set rollout.engine to transformers."
        )
    if asked == "vllm" or (asked == "auto" and installed and spec.engine_pods.gpus):
        check_vllm_arguments(spec)
        return "vllm"
    if (tensor := spec.producers.parallelism.tensor) > 1:
        raise UserError(
            f"producers.parallelism.tensor is {tensor}, but the transformers engine runs on one device. "
            "Set it to 1, or set rollout.engine to vllm."
        )
    transformers_arguments(spec)
    return "transformers"


def check_engine_runs(spec: Spec) -> None:
    """Raises UserError if the job's engine would run another model than the trainer does."""
    if engine_name(spec) == "vllm":
        check_vllm_model(spec)


async def start_engine(spec: Spec, device: "torch.device") -> Engine:
    """An engine that holds the base model's weights, as version 0."""
    return await (await asyncio.to_thread(_import_engine, engine_name(spec), device)).start(spec, device)


def _import_engine(name: str, device: "torch.device") -> Any:
    """Takes seconds, which the event loop must not wait for."""
    if name == "vllm":
        # Both are read on import. On a CPU, vLLM warns of every GPU feature that it turns off.
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR" if device.type == "cpu" else "WARNING")
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
        from rljob.producer.engines.vllm.engine import VllmEngine

        return VllmEngine
    from rljob.producer.engines.transformers.engine import TransformersEngine

    return TransformersEngine
