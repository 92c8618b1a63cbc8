"""What vLLM is started with: its arguments, memory and environment, and the preflight's checks of them.

Importing this imports neither torch nor vLLM.
"""

import difflib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rljob.core.episode import SamplingParams
from rljob.errors import UserError
from rljob.models.families import (
    family_of,
    other_layer_types,
    rope_limit,
    sees_images,
    uses_longrope,
    within_rope_limit,
)
from rljob.models.resolve import compute_dtype, load_config, model_folder, stated_quantization, without_quantization
from rljob.producer.engines.base import reserved_bytes
from rljob.producer.engines.vllm import internals
from rljob_api.driver import QUIET_ENV
from rljob_api.job import Spec
from rljob_api.model import Model

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

_VLLM_MIN_TEMPERATURE = 0.01
_VLLM_MAX_TEMPERATURE = 2
VLLM_SHARE = 0.9  # of an accelerator's memory
VLLM_CPU_CACHE_BYTES = 1 << 30
WORKER_EXTENSION = f"{__package__}.worker.WorkerExtension"
_LEAST_SHARE = 0.1
_VLLM_REFUSED = {
    "it would break the tokens or log-probabilities that training relies on": (
        "logprobs_mode max_logprobs logits_processors *generation_config watermark_config speculative_config spec_* "
        "disable_sliding_window skip_tokenizer_init tokens_only runner convert diffusion_config mm_processor_cache_* "
        "return_sampling_mask enable_return_routed_experts aux_output_config mm_encoder_only max_num_queued_*"
    ),
    "it follows from spec.model": (
        "model model_weights tokenizer *revision dtype trust_remote_code hf_config_path hf_overrides load_format "
        "config_format mm_processor_kwargs"
    ),
    "it follows from spec.producers": (
        "*_parallel_size data_parallel_* nnodes node_rank master_* device_ids distributed_executor_backend "
        "enable_sleep_mode"
    ),
    "it would get in the way of weight updates": (
        "worker_extension_cls weight_transfer_config kv_transfer_config enable_lora enable_eplb"
    ),
}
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
_ACCELERATOR_ENV = {"VLLM_USE_FLASHINFER_SAMPLER": "0"}  # it has to be compiled, and takes no request's seed
_DEFAULTS = {"max_model_len": -1, "use_tqdm_on_load": False, "tokenizer_mode": "hf"}  # -1: as much as fits
_CPU_DEFAULTS = {"enforce_eager": True, "kv_cache_memory_bytes": VLLM_CPU_CACHE_BYTES, "block_size": 32}


def with_a_mask(sampling: SamplingParams, vocabulary: int) -> SamplingParams:
    """The same sampling, as a vLLM that returns masks needs it: every request has a temperature and a top-k."""
    if not sampling.temperature:
        return replace(sampling, temperature=1.0, top_k=1)
    return replace(sampling, top_k=sampling.top_k or vocabulary)


def _check_masks(spec: Spec) -> None:
    if not spec.engine_pods.gpus:
        raise UserError(
            "rollout.topP and topK need the tokens that the engine kept, which vLLM cannot return on a CPU. "
            "Set rollout.engine to transformers, or remove them."
        )
    for name in spec.data.source_names[len(spec.data.train_sources) :]:
        settings = spec.evaluation_of(name)
        if settings.temperature and (settings.top_p or 1) == 1 and not settings.top_k:
            raise UserError(
                f"With rollout.topP or topK, vLLM returns the tokens that it kept for every request, and for the "
                f"evaluation set {name} that would be all of them. Set evaluation.topP or topK."
            )


def check_vllm_arguments(spec: Spec) -> None:
    """Refuses the sampling settings and `rollout.engineArgs` that vLLM or training could not honour."""
    if spec.rollout.temperature < _VLLM_MIN_TEMPERATURE:
        raise UserError(
            f"rollout.temperature is {spec.rollout.temperature}, but vLLM would sample at {_VLLM_MIN_TEMPERATURE} "
            "and disagree with the trainer. Raise it."
        )
    temperatures = {"rollout": spec.rollout.temperature, "evaluation": spec.evaluation.temperature}
    for index, source in enumerate(spec.data.eval):
        if source.evaluation and source.evaluation.temperature:
            temperatures[f"data.eval[{index}].evaluation"] = source.evaluation.temperature
    for field, temperature in temperatures.items():
        if temperature > _VLLM_MAX_TEMPERATURE:
            raise UserError(
                f"{field}.temperature is {temperature}, but vLLM takes at most {_VLLM_MAX_TEMPERATURE}. "
                "Lower it, or set rollout.engine to transformers."
            )
    if spec.rollout.is_truncated:
        _check_masks(spec)
    if spec.rollout.replay_routing and not spec.engine_pods.gpus:
        raise UserError(
            "rollout.replayRouting needs each token's experts, which vLLM cannot return on a CPU. "
            "Set rollout.engine to transformers, or remove it."
        )
    length = spec.rollout.engine_args.get("max_model_len")
    for field, episode in spec.episode_limits.items():
        if isinstance(length, int) and length > 0 and not (episode and episode <= length):
            raise UserError(
                f"rollout.engineArgs.max_model_len is {length}, so a longer prompt or conversation would fail its "
                f"group. Set {field} to at most {length}, which ends episodes there."
            )
    known = internals.argument_names() if spec.rollout.engine_args else []
    for name in spec.rollout.engine_args:
        for reason, patterns in _VLLM_REFUSED.items():
            if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
                raise UserError(f"rollout.engineArgs.{name} cannot be set, because {reason}. Remove it.")
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
            remedy = f"Did you mean {close[0]}?" if close else "Remove it."
            raise UserError(f"rollout.engineArgs.{name} is not one of vLLM's engine arguments. {remedy}")


def check_vllm_model(spec: Spec) -> None:
    """Refuses a model that vLLM would run differently, by its config. The engine checks every tensor as it starts."""
    config = load_config(spec.model)
    if family_of(config).vllm_drops_attention_bias and config.attention_bias:
        raise ignored_by_vllm(spec, "the bias of each attention output (o_proj.bias)")
    for name, assumed in family_of(config).vllm_assumes.items():
        if (value := config.to_dict()[name]) != assumed:
            raise UserError(
                f"rollout.engine: the config of {spec.model.name!r} has {name}: {value}, but vLLM always computes with "
                f"{assumed}. Set rollout.engine to transformers."
            )
    if not spec.engine_pods.gpus:
        _check_runs_on_a_cpu(spec, config)
    limit = rope_limit(config)
    length = spec.rollout.engine_args.get("max_model_len")
    if limit is None or not uses_longrope(config) or length is None:
        return
    if not (isinstance(length, int) and 0 < length <= limit.tokens):
        raise UserError(
            f"rollout.engineArgs.max_model_len is {length}, but with over {limit.tokens} vLLM gives every token "
            f"LongRoPE's long factors, and disagrees with the trainer. Remove it, or set it to at most {limit.tokens}."
        )


def _check_runs_on_a_cpu(spec: Spec, config: Any) -> None:
    if sees_images(config) and family_of(config).attends_within_images:
        raise UserError(
            f"rollout.engine is vllm, but on a CPU its attention is causal within an image, unlike that of "
            f"{spec.model.name!r}. Set rollout.engine to transformers, or give the producers GPUs."
        )
    if spec.rollout.engine_args.get("enable_expert_parallel"):  # its kernel would read the experts of other ranks
        raise UserError("rollout.engineArgs.enable_expert_parallel is set, but vLLM has none on a CPU. Remove it.")
    if "linear_attention" in other_layer_types(config.get_text_config()) and spec.model.dtype != "bfloat16":
        raise UserError(
            f"rollout.engine: on a CPU, vLLM runs the delta nets of {spec.model.name!r} only in bfloat16. "
            "Set rollout.engine to transformers, or model.dtype to bfloat16."
        )


def ignored_by_vllm(spec: Spec, tensors: str) -> UserError:
    return UserError(
        f"rollout.engine: vLLM does not load {tensors} of {spec.model.name!r}, so it would sample from another model "
        "than the one that is trained. Set rollout.engine to transformers."
    )


def check_room(spec: Spec, fitted: int, context: int) -> None:
    """Reports that vLLM has shortened the context to what its cache holds, which it says only in a log that is off."""
    holds = f"vLLM has room for episodes of only {fitted:,} tokens"
    for field, asked in spec.episode_limits.items():
        if asked and fitted < min(asked, context):
            raise UserError(f"{field} is {asked}, but {holds}. Lower it, or give the engine more memory.")
    if not spec.rollout.max_episode_tokens and fitted < context:
        log.warning("%s. Set rollout.maxEpisodeTokens to that or less, or longer ones will fail their groups.", holds)


def launch(
    spec: Spec, device: "torch.device", adapter_args: dict[str, Any], folder: str, watchdog_env: dict[str, str]
) -> Any:
    """Starts vLLM, and returns its `AsyncLLM` once it is up. `folder` is for its processes' sockets and errors."""
    import torch

    if internals.device_type() != device.type:
        raise UserError(
            f"rollout.engine: the installed vLLM cannot run on a producer's {device.type} device. "
            "Check producers.gpus and vLLM's build, or set rollout.engine to transformers."
        )
    threads = max(1, torch.get_num_threads() // spec.producers.parallelism.tensor)
    env = _ENV | watchdog_env | {"VLLM_RPC_BASE_PATH": folder, "OMP_NUM_THREADS": str(threads)}
    if device.type == "cpu":
        env |= _CPU_ENV
        if (_CPU_DEFAULTS | spec.rollout.engine_args)["enforce_eager"]:
            env["TORCH_COMPILE_DISABLE"] = "1"  # or the sampler would still need a C++ compiler
    else:
        env |= _ACCELERATOR_ENV
    with _environment(env):
        arguments = adapter_args | _arguments(spec, device) | _dequantizing(spec.model, folder)
        return internals.start(arguments, device.type, folder)


def _dequantizing(model: Model, folder: str) -> dict[str, str]:
    """The arguments with which vLLM runs a quantised model as the trainer does. It writes a config into the folder."""
    source = Path(model_folder(model, weights=False))
    if not stated_quantization(source):
        return {}
    # `hf_overrides` can only set the key to None, at which vLLM's gpt-oss fails.
    config = Path(tempfile.mkdtemp(dir=folder))
    values = without_quantization(json.loads((source / "config.json").read_bytes()))
    (config / "config.json").write_text(json.dumps(values))
    for code in source.glob("*.py"):
        shutil.copy(code, config)
    return {"hf_config_path": str(config), "load_format": internals.DEQUANTIZED}


@contextmanager
def _environment(env: dict[str, str]) -> Iterator[None]:
    """Variables for vLLM's processes. They are undone, with vLLM's own, so that rewards and tools inherit none."""
    before = dict(os.environ)
    os.environ.update(env)
    try:
        yield
    finally:
        for name in os.environ.keys() - before:
            del os.environ[name]
        os.environ.update(before)


def _arguments(spec: Spec, device: "torch.device") -> dict[str, Any]:
    """vLLM's engine arguments: our defaults, then the job's own, then those that a job cannot set."""
    import torch

    defaults: dict[str, Any] = dict(_DEFAULTS)
    if device.type == "cpu":
        defaults |= _CPU_DEFAULTS
    else:
        # From torch, because vLLM would ask NVML, which tells nothing about a slice of a GPU.
        total_bytes = torch.get_device_module(device).get_device_properties(device).total_memory
        defaults |= vllm_memory_settings(spec, device.type, total_bytes)
        defaults |= internals.backends_without_flashinfer(spec.rollout.engine_args)
    config = load_config(spec.model)
    if uses_longrope(config):  # vLLM gives every token the short factors or the long ones, by this length
        context = within_rope_limit(config, config.get_text_config().max_position_embeddings)
        defaults["max_model_len"] = spec.longest_episode(context)
    if sees_images(config):
        # With its cache of processed images on, vLLM renders only references, which are good for one request.
        defaults |= {"mm_processor_kwargs": spec.model.image_processor_args, "mm_processor_cache_gb": 0}
        defaults["limit_mm_per_prompt"] = {"video": 0}  # or it would keep room for the longest
    tensor = spec.producers.parallelism.tensor
    return dict(
        defaults | spec.rollout.engine_args,
        model=model_folder(spec.model),
        dtype=compute_dtype(spec.model, device.type),
        trust_remote_code=spec.model.trust_remote_code,
        hf_overrides=_config_changes(spec.model),
        config_format="hf",  # it would prefer the files in Mistral's format that some models also have
        load_format="safetensors",
        tensor_parallel_size=tensor,
        distributed_executor_backend="mp" if tensor > 1 else "uni",  # inside an actor it could choose Ray
        logprobs_mode="processed_logprobs",  # after temperature
        return_sampling_mask=spec.rollout.is_truncated,
        enable_return_routed_experts=spec.rollout.replay_routing,
        generation_config="vllm",  # the model's own could bring top-p, top-k or penalties
        worker_extension_cls=WORKER_EXTENSION,
    )


def vllm_memory_settings(spec: Spec, device_type: str, total_bytes: int) -> dict[str, float | bool]:
    """The arguments on memory. vLLM takes a share of the whole accelerator, and starts only if that much is free."""
    settings: dict[str, float | bool] = {"enable_sleep_mode": True} if spec.producers.colocate else {}
    if "gpu_memory_utilization" in spec.rollout.engine_args:
        return settings
    reserved = reserved_bytes(spec, device_type)
    share = VLLM_SHARE - reserved / total_bytes
    if share < _LEAST_SHARE:
        raise UserError(
            f"vLLM would have to leave {reserved / 2**30:.0f} of the accelerator's {total_bytes / 2**30:.0f} GiB to "
            "others. Give each reward model a `role`, or turn producers.colocate off."
        )
    return settings | {"gpu_memory_utilization": round(share, 3)}


def _config_changes(model: Model) -> dict[str, Any]:
    """`configOverrides` with all that follows from them.

    vLLM sets them on a finished config, where `rope_theta` changes nothing and `rope_scaling` erases it.
    """
    base = load_config(model.model_copy(update={"config_overrides": {}})).to_dict()
    config = load_config(model)
    _state_longrope_scale(config.get_text_config())
    return {key: value for key, value in config.to_dict().items() if value != base.get(key)}


def _state_longrope_scale(config: Any) -> None:
    """transformers takes LongRoPE's attention factor from `factor` and `attention_factor`, and vLLM from `*_mscale`."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = getattr(config, "rope_parameters", None) or {}
    is_stated = rope.keys() & {"factor", "attention_factor", "short_mscale", "long_mscale"}
    if rope.get("rope_type") == "longrope" and is_stated and not family_of(config).reads_longrope_mscale:
        _, scale = ROPE_INIT_FUNCTIONS["longrope"](config)
        config.rope_parameters = config.rope_parameters | {"short_mscale": scale, "long_mscale": scale}
