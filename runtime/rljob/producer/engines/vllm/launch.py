"""Starts vLLM with the arguments and the environment that a job calls for."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from vllm import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.flashinfer import has_flashinfer
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.executor import Executor

from rljob.errors import UserError
from rljob.models.families import (
    family_of,
    sees_images,
    uses_longrope,
    within_rope_limit,
)
from rljob.models.resolve import compute_dtype, load_config, model_folder
from rljob.producer.engines.lifeline import Lifeline
from rljob.producer.engines.memory import vllm_memory_settings
from rljob_api.driver import QUIET_ENV
from rljob_api.job import Spec
from rljob_api.model import Model

log = logging.getLogger(__name__)

# An engine never spans machines, so nothing of it listens beyond loopback.
_ENV = QUIET_ENV | {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
_CPU_ENV = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # the cores are shared with the trainer
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a single worker then runs inside the core's process
}
_ACCELERATOR_ENV = {"VLLM_USE_FLASHINFER_SAMPLER": "0"}  # it is only for top-p and top-k, and has to be compiled
_DEFAULTS = {"max_model_len": -1, "use_tqdm_on_load": False, "tokenizer_mode": "hf"}  # -1: as much as fits
_CPU_DEFAULTS = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 30, "block_size": 32}


def launch(spec: Spec, device: torch.device, lifeline: Lifeline) -> AsyncLLM:
    """Blocks until vLLM is up."""
    if current_platform.device_type != device.type:
        raise UserError(
            f"rollout.engine: the installed vLLM cannot run on a producer's {device.type} device. "
            "Check producers.gpus and vLLM's build, or set rollout.engine to transformers."
        )
    with _environment(spec, device, lifeline.folder):
        return _started(spec, device, lifeline)


def check_room(spec: Spec, fitted: int, context: int) -> None:
    """vLLM shortens the context to what its cache holds, and says so only in a log that is off."""
    asked = spec.rollout.max_episode_tokens
    holds = f"vLLM has room for episodes of only {fitted:,} tokens"
    if asked and fitted < min(asked, context):
        raise UserError(f"rollout.maxEpisodeTokens is {asked}, but {holds}. Lower it, or give the engine more memory.")
    if not asked and fitted < context:
        log.warning("%s. Set rollout.maxEpisodeTokens to that or less, or longer ones will fail their groups.", holds)


@contextmanager
def _environment(spec: Spec, device: torch.device, sockets: str) -> Iterator[None]:
    """For vLLM's processes to inherit. It is undone, with vLLM's own additions, so that rewards and tools don't."""
    before = dict(os.environ)
    on_cpu, threads = device.type == "cpu", max(1, torch.get_num_threads() // spec.producers.parallelism.tensor)
    os.environ.update(_ENV | (_CPU_ENV if on_cpu else _ACCELERATOR_ENV))
    os.environ.update(VLLM_RPC_BASE_PATH=sockets, OMP_NUM_THREADS=str(threads))
    if on_cpu and (_CPU_DEFAULTS | spec.rollout.engine_args)["enforce_eager"]:
        os.environ["TORCH_COMPILE_DISABLE"] = "1"  # or the sampler would still need a C++ compiler
    try:
        yield
    finally:
        for name in os.environ.keys() - before:
            del os.environ[name]
        os.environ.update(before)


def _started(spec: Spec, device: torch.device, lifeline: Lifeline) -> AsyncLLM:
    tensor, on_cpu = spec.producers.parallelism.tensor, device.type == "cpu"
    defaults: dict[str, Any] = _DEFAULTS | (_CPU_DEFAULTS if on_cpu else _accelerator_defaults(spec, device))
    model_config = load_config(spec.model)
    if uses_longrope(model_config):  # vLLM gives every token the short factors or the long ones, by this length
        context = within_rope_limit(model_config, model_config.get_text_config().max_position_embeddings)
        defaults["max_model_len"] = min(context, spec.rollout.max_episode_tokens or context)
    if sees_images(model_config):
        # With its cache of processed images on, vLLM renders only references, which are good for one request.
        defaults |= {"mm_processor_kwargs": spec.model.image_processor_args, "mm_processor_cache_gb": 0}
    try:
        config = AsyncEngineArgs(
            **defaults | spec.rollout.engine_args,
            model=model_folder(spec.model),
            dtype=compute_dtype(spec.model, device.type),
            trust_remote_code=spec.model.trust_remote_code,
            hf_overrides=_config_changes(spec.model),
            config_format="hf",  # it would prefer the files in Mistral's format that some models also have
            load_format="safetensors",
            tensor_parallel_size=tensor,
            distributed_executor_backend="mp" if tensor > 1 else "uni",  # inside an actor it could choose Ray
            logprobs_mode="processed_logprobs",  # after temperature
            generation_config="vllm",  # the model's own could bring top-p, top-k or penalties
            worker_extension_cls=f"{__package__}.worker.WorkerExtension",
        ).create_engine_config(None if on_cpu else UsageContext.LLM_CLASS)  # which sizes batches to the GPU
    except (ValueError, TypeError) as error:
        raise UserError(
            f"vLLM refuses the model, rollout.engineArgs or producers.parallelism: {' '.join(str(error).split())}"
        ) from None
    lifeline.update(config.additional_config)  # where vLLM keeps some of its own arguments too
    config.additional_config = lifeline
    if not on_cpu:
        # Lets the workers go down to one thread after loading; more would spin at every token. It is set only now,
        # because making the config warns of it as unknown.
        os.environ[OMP_NUM_THREADS_SET_BY_VLLM] = "1"
    return AsyncLLM(config, Executor.get_class(config), log_stats=False, log_requests=False)


def _accelerator_defaults(spec: Spec, device: torch.device) -> dict[str, Any]:
    # From torch, because vLLM would ask NVML, which tells nothing about a slice of a GPU.
    total_bytes = torch.get_device_module(device).get_device_properties(device).total_memory
    defaults: dict[str, Any] = vllm_memory_settings(spec, device.type, total_bytes)
    if current_platform.is_cuda() and not has_flashinfer():
        # FlashInfer needs nvcc, which our image lacks. vLLM checks for that, except in these two choices.
        defaults["gdn_prefill_backend"] = "triton"
        if current_platform.is_device_capability_family(100) and "attention_config" not in spec.rollout.engine_args:
            defaults["attention_backend"] = "FLASH_ATTN"
    return defaults


def _config_changes(model: Model) -> dict[str, Any]:
    """`configOverrides` with all that follows from them.

    vLLM sets them on a finished config, where `rope_theta` changes nothing and `rope_scaling` erases it.
    """
    base = load_config(model.model_copy(update={"config_overrides": {}})).to_dict()
    config = load_config(model)
    _state_longrope_scale(config.get_text_config())
    return {key: value for key, value in config.to_dict().items() if value != base.get(key)}


def _state_longrope_scale(config: PreTrainedConfig) -> None:
    """transformers takes LongRoPE's attention factor from `factor` and `attention_factor`, and vLLM from `*_mscale`."""
    rope = getattr(config, "rope_parameters", None) or {}
    is_stated = rope.keys() & {"factor", "attention_factor", "short_mscale", "long_mscale"}
    if rope.get("rope_type") == "longrope" and is_stated and not family_of(config).reads_longrope_mscale:
        _, scale = ROPE_INIT_FUNCTIONS["longrope"](config)
        config.rope_parameters = config.rope_parameters | {"short_mscale": scale, "long_mscale": scale}
