"""Chooses and starts an engine. Importing this imports neither torch nor vLLM."""

import asyncio
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rljob.errors import UserError
from rljob.producer.engines.base import Engine
from rljob.producer.engines.vllm.launch import check_vllm_arguments, check_vllm_model
from rljob_api.job import Spec

if TYPE_CHECKING:
    import torch


class TransformersArguments(BaseModel):
    """`rollout.engineArgs` for the transformers engine."""

    model_config = ConfigDict(extra="forbid", strict=True)

    max_batch_size: int = Field(256, ge=1)
    max_batch_tokens: int | None = Field(None, ge=1)


def transformers_arguments(spec: Spec) -> TransformersArguments:
    try:
        return TransformersArguments.model_validate(spec.rollout.engine_args)
    except ValidationError as error:
        name = error.errors()[0]["loc"][0]
        raise UserError(
            f"rollout.engineArgs.{name} is {error.errors()[0]['input']!r}, but the transformers engine takes only "
            f"{' and '.join(TransformersArguments.model_fields)}, as positive whole numbers. "
            "Change it, or set rollout.engine to vllm if it is one of vLLM's arguments."
        ) from None


def engine_name(spec: Spec) -> Literal["vllm", "transformers"]:
    """The engine that the job will use. Raises UserError if it cannot run with the job's settings."""
    asked = spec.rollout.engine
    installed = find_spec("vllm") is not None
    if asked == "vllm" and not installed:
        raise UserError(
            "rollout.engine is vllm, but vLLM is not installed. "
            "Install rljob's vllm extra, or set rollout.engine to transformers."
        )
    if asked == "vllm" or (asked == "auto" and installed and spec.engine_pods.gpus):
        check_vllm_arguments(spec)
        return "vllm"
    tensor = spec.producers.parallelism.tensor
    if tensor > 1:
        raise UserError(
            f"producers.parallelism.tensor is {tensor}, but the transformers engine runs on one device. "
            "Set it to 1, or set rollout.engine to vllm."
        )
    if spec.model.lora and spec.rollout.merge_lora is False:
        raise UserError(
            "rollout.mergeLora is false, but the transformers engine always merges an adapter. "
            "Remove it, or set rollout.engine to vllm."
        )
    transformers_arguments(spec)
    return "transformers"


def check_engine_runs(spec: Spec) -> None:
    """Raises UserError if the job's engine would run another model than the trainer does."""
    if engine_name(spec) == "vllm":
        check_vllm_model(spec)


async def start_engine(spec: Spec, device: "torch.device") -> Engine:
    """An engine that holds the base model's weights, as version 0."""
    engine_class = await asyncio.to_thread(_import_engine, engine_name(spec), device)
    return await engine_class.start(spec, device)


def _import_engine(name: str, device: "torch.device") -> Any:
    """The engine's class. It takes seconds, which the event loop must not wait for."""
    if name == "vllm":
        # Both are read on import. On a CPU, vLLM warns of every GPU feature that it turns off.
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR" if device.type == "cpu" else "WARNING")
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
        from rljob.producer.engines.vllm.engine import VllmEngine

        return VllmEngine
    from rljob.producer.engines.transformers.engine import TransformersEngine

    return TransformersEngine
