"""What `engines/vllm/internals.py` takes for granted. After a change of vLLM's version, each failure names one use."""

import ast
import dataclasses
import inspect
import pkgutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from rljob.producer.engines.vllm import internals

WORKER = "vllm.v1.worker.gpu_worker:Worker"
RUNNER = "vllm.v1.worker.gpu_model_runner:GPUModelRunner"
LLM = "vllm.v1.engine.async_llm:AsyncLLM"
LAYERS = "vllm.model_executor.layers"
EXPERTS = f"{LAYERS}.fused_moe.unquantized_fused_moe_method:UnquantizedFusedMoEMethod"
# By the part of ours that relies on it: a name in vLLM, and what that name's source must hold.
USES = {
    "device_type": {"vllm.platforms:Platform": "device_type: str"},
    "backends_without_flashinfer": {
        "vllm.utils.flashinfer:has_flashinfer": "nvcc",
        "vllm.platforms:Platform.is_device_capability_family": "capability",
        "vllm:EngineArgs": "gdn_prefill_backend:",
    },
    "start": {
        "vllm:EngineArgs.create_engine_config": "usage_context",
        "vllm.usage.usage_lib:UsageContext": "LLM_CLASS",
        "vllm.utils.torch_utils": "OMP_NUM_THREADS_SET_BY_VLLM =",
        "vllm.v1.executor:Executor.get_class": "vllm_config",
        f"{LLM}.__init__": "log_requests",
    },
    "StartHook": {"vllm.config:VllmConfig": "additional_config: dict"},
    "record_errors": {
        "vllm.v1.engine.core:EngineCoreProc.run_engine_core": "logger.exception(",
        "vllm.v1.executor.multiproc_executor:WorkerProc.worker_main": "logger.exception(",
    },
    "core_process": {
        f"{LLM}.__init__": "self.engine_core =",
        "vllm.v1.engine.core_client:MPClient.__init__": "self.resources.engine_manager =",
        "vllm.v1.engine.utils:CoreEngineProcManager.__init__": "self.processes",
    },
    "on_core_death": {LLM: "self.output_handler = asyncio.create_task("},
    "stop_reading_outputs": {f"{LLM}.__init__": "self.output_handler"},
    "is_dead": {f"{LLM}.generate": "except EngineDeadError", "vllm.v1.engine.exceptions": "class EngineDeadError"},
    "render_image": {"vllm.renderers:BaseRenderer.process_for_engine_async": "arrival_time"},
    "with_images": {
        "vllm.inputs.engine:mm_input": "mm_placeholders:",
        "vllm.multimodal.inputs:PlaceholderRange": "is_embed:",
        "vllm.v1.engine.input_processor": "base_mm_hash = decoder_mm_hashes[modality][idx]",
    },
    "_register_dequantizing_loader": {
        "vllm.model_executor.model_loader.default_loader:DefaultModelLoader": "self.get_all_weights(model_config,"
    },
    "lora_ranks": {"vllm.config.lora": "MaxLoRARanks = Literal["},
    "lora_request": {
        "vllm.lora.request:LoRARequest": "load_inplace: bool",
        "vllm.lora.worker_manager:LRUCacheWorkerLoRAManager.add_adapter": "or lora_request.load_inplace",
    },
    "pin": {"vllm.v1.kv_offload.cpu.host_register:host_register": "(ptr: int, num_bytes: int) -> bool"},
    "allow_chunked_prefill_on_cpu": {f"{RUNNER}._bookkeeping_sync": "self.input_batch.generators"},
    "as_reloadable": {
        "vllm.model_executor.models.gpt_oss:GptOssModel._load_weights_other": "self._try_load_streamed_expert(",
        "vllm.model_executor.models.gpt_oss:OAIAttention": "self.sinks = ",
    },
    "reload_workarounds": {
        f"{WORKER}.reload_weights": "self.model_runner.reload_weights(",
        f"{RUNNER}.reload_weights": "self.reset_encoder_cache()",
        "vllm.model_executor.model_loader.reload.layerwise": "logger.warning(",
        "vllm.model_executor.model_loader.reload.inplace": "logger.warning(",
        EXPERTS: "self.moe_kernel is",
        f"{LAYERS}.vocab_parallel_embedding:ParallelLMHead": "def tie_weights",
        f"{LAYERS}.vocab_parallel_embedding:UnquantizedEmbeddingMethod": "def process_weights_after_loading",
    },
}


@pytest.fixture(autouse=True)
def vllm(missing):
    if not find_spec("vllm"):
        missing("vLLM", "run `make install`")


def parsed(module):
    return list(ast.walk(ast.parse(Path(internals.__file__).with_name(f"{module}.py").read_text())))


def attributes(module, owner):
    return {
        node.attr for node in parsed(module) if isinstance(node, ast.Attribute) and ast.unparse(node.value) == owner
    }


@pytest.mark.parametrize(("ours", "name"), [(ours, name) for ours, names in USES.items() for name in names])
def test_vllm_still_has_what_we_rely_on(ours, name):
    is_there = USES[ours][name] in inspect.getsource(pkgutil.resolve_name(name))
    assert is_there, f"internals.{ours} relies on {USES[ours][name]!r} in {name}"


def test_the_arguments_read_from_the_source_are_vllms_own():
    from vllm import AsyncEngineArgs

    assert set(internals.argument_names()) == {field.name for field in dataclasses.fields(AsyncEngineArgs)}


def test_every_part_of_the_module_is_listed():
    parts = {name for name, part in vars(internals).items() if getattr(part, "__module__", "") == internals.__name__}
    assert parts - USES.keys() == {"argument_names", "recorded_errors", "_on_start"}


def test_the_other_modules_keep_to_vllms_public_parts():
    """An import contract keeps vLLM's modules from all but the engine and the internals."""
    import vllm
    from vllm.engine.protocol import EngineClient

    imported = {node.module for node in parsed("engine") if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in parsed("engine") if isinstance(node, ast.Import) for alias in node.names}
    assert {name for name in imported if name.startswith("vllm")} <= {"vllm", "vllm.inputs", "vllm.sampling_params"}
    assert attributes("engine", "vllm") <= set(vllm.__all__)
    used = attributes("engine", "self.llm") | attributes("weights", "self.llm") | attributes("adapter", "llm")
    assert used <= {*dir(EngineClient), *EngineClient.__annotations__}
    own = {"_weights", "_model", "_reload", "_boxes", "_staging", "_staged", "_placements"}
    assert attributes("worker", "self") - own == {"device", "rank", "get_model", "reload_weights"}
