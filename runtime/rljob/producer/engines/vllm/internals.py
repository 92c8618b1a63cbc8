"""Every use of vLLM's private parts. Any of them may break with a new version of vLLM.

tests/engines/test_vllm_internals.py says which, and keeps them out of other modules. The preflight imports this one,
so each function imports what it needs of vLLM.
"""

import ast
import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, get_args

from rljob.errors import UserError
from rljob.redaction import redact

DEQUANTIZED = "rljob_dequantized"  # a `load_format`
_LONGEST_ERROR = 600  # characters, for each process


def argument_names() -> list[str]:
    """vLLM's engine arguments, from its source. Importing it takes many seconds, and a GPU that the preflight lacks."""
    package = find_spec("vllm")
    assert package and package.origin
    source = ast.parse((Path(package.origin).parent / "engine" / "arg_utils.py").read_bytes())
    classes = [node for node in source.body if isinstance(node, ast.ClassDef) and node.name.endswith("EngineArgs")]
    return [ast.unparse(field.target) for node in classes for field in node.body if isinstance(field, ast.AnnAssign)]


def device_type() -> str:
    """The kind of device that the installed vLLM runs on."""
    from vllm.platforms import current_platform

    return current_platform.device_type


def backends_without_flashinfer(engine_args: dict[str, Any]) -> dict[str, str]:
    """Arguments that avoid FlashInfer, which needs the nvcc that our image lacks. Elsewhere vLLM checks by itself."""
    from vllm.platforms import current_platform
    from vllm.utils.flashinfer import has_flashinfer

    backends = {}
    if current_platform.is_cuda() and not has_flashinfer():
        backends["gdn_prefill_backend"] = "triton"
        if current_platform.is_device_capability_family(100) and "attention_config" not in engine_args:
            backends["attention_backend"] = "FLASH_ATTN"
    return backends


def start(arguments: dict[str, Any], device_type: str, folder: str) -> Any:
    """An `AsyncLLM` whose processes keep their errors and temporary files in the folder."""
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.executor import Executor

    usage = None if device_type == "cpu" else UsageContext.LLM_CLASS  # which sizes batches to the GPU
    try:
        config = AsyncEngineArgs(**arguments).create_engine_config(usage)
    except (ValueError, TypeError) as error:
        raise UserError(
            f"vLLM refuses the model, rollout.engineArgs or producers.parallelism: {' '.join(str(error).split())}"
        ) from None
    config.additional_config = StartHook(config.additional_config, os.getpid(), folder, arguments["load_format"])
    if device_type != "cpu":
        # Lets the workers go down to one thread after loading; more would spin at every token. It is set only now,
        # because making the config warns of it as unknown.
        os.environ[OMP_NUM_THREADS_SET_BY_VLLM] = "1"
    return AsyncLLM(config, Executor.get_class(config), log_stats=False, log_requests=False)


class StartHook(dict[str, Any]):
    """vLLM's `additional_config`, which calls `_on_start` in each of its processes as that unpickles its config.

    vLLM's own hooks are a plugin, which would load wherever else it is used, and a logging config, which is the user's.
    """

    def __init__(self, items: dict[str, Any], producer_pid: int, folder: str, load_format: str) -> None:
        super().__init__(items)
        self._arguments = producer_pid, folder, load_format

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_start, (dict(self), *self._arguments)


def _on_start(items: dict[str, Any], producer_pid: int, folder: str, load_format: str) -> StartHook:
    if os.getpid() != producer_pid and tempfile.tempdir != folder:
        tempfile.tempdir = folder
        record_errors(folder)
        if load_format == DEQUANTIZED:
            _register_dequantizing_loader()
    return StartHook(items, producer_pid, folder, load_format)


def _register_dequantizing_loader() -> None:
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    from rljob.models.weight_files import WeightFiles

    class DequantizingLoader(DefaultModelLoader):
        def get_all_weights(self, model_config: Any, model: Any) -> Any:
            files = WeightFiles(Path(model_config.model))
            return files.read(files.shapes, model_config.dtype)

    register_model_loader(DEQUANTIZED)(DequantizingLoader)


def record_errors(folder: str) -> None:
    """Keeps the last exception that this process logs in a file of the folder. vLLM tells its client of none."""
    make_record = logging.getLogRecordFactory()  # not a handler, which vLLM would remove as it sets up its log

    def noting(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        error = record.exc_info and record.exc_info[1]
        if error and record.levelno >= logging.ERROR:
            with contextlib.suppress(OSError):  # the folder goes when the producer does
                Path(folder, f"error-{os.getpid()}").write_text(f"{type(error).__name__}: {error}", errors="replace")
        return record

    logging.setLogRecordFactory(noting)


def recorded_errors(folder: str) -> str:
    """The processes' errors on one line, beginning with the earliest, which usually caused the others."""
    files = sorted(Path(folder).glob("error-*"), key=lambda file: file.stat().st_mtime_ns)
    errors = dict.fromkeys(" ".join(redact(file.read_text()).split())[:_LONGEST_ERROR] for file in files)
    return " Then: ".join(list(errors)[:2])


def core_process(llm: Any) -> BaseProcess:
    """The process of vLLM's scheduler. The workers are inside it, or are its children."""
    return llm.engine_core.resources.engine_manager.processes[0]


def on_core_death(llm: Any, callback: Callable[[], None]) -> None:
    """Calls back when the task that reads the core's outputs ends. The first request starts that task."""
    llm.output_handler.add_done_callback(lambda _: callback())


def stop_reading_outputs(llm: Any) -> None:
    """Keeps vLLM from logging the core's coming end as a failure."""
    if llm.output_handler:
        llm.output_handler.cancel()


def is_dead(llm: Any, error: Exception) -> bool:
    """Whether a request failed because the core has died."""
    from vllm.v1.engine.exceptions import EngineDeadError

    return isinstance(error, EngineDeadError) or llm.errored


async def render_image(llm: Any, image: Any, mark: int) -> dict[str, Any]:
    """The engine's input for this image alone. vLLM knows an image by its content, and encodes it once."""
    prompt = {"prompt_token_ids": [mark], "multi_modal_data": {"image": [image]}}
    return await llm.renderer.process_for_engine_async(prompt, time.time())


def with_images(tokens: list[int], rendered: list[dict[str, Any]], placeholder: int, salt: str) -> dict[str, Any]:
    """Puts rendered images at the placeholders in our tokens, which vLLM would expand a second time.

    vLLM caches an image's features by its hash, so another `salt` has it encoded again.
    """
    import torch
    from vllm.inputs.engine import mm_input
    from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

    is_placeholder = torch.tensor(tokens) == placeholder
    counts = [each["prompt_token_ids"].count(placeholder) for each in rendered]
    spans = []
    for places in is_placeholder.nonzero()[:, 0].split(counts):
        within = is_placeholder[places[0] : places[-1] + 1]
        spans.append(PlaceholderRange(int(places[0]), len(within), None if within.all() else within.clone()))
    items = MultiModalKwargsItems({"image": [each["mm_kwargs"]["image"][0] for each in rendered]})
    hashes = [each["mm_hashes"]["image"][0] + salt for each in rendered]
    return mm_input(tokens, items, {"image": hashes}, {"image": spans})


def lora_ranks() -> tuple[int, ...]:
    """The ranks that vLLM can make room for. A lower one is padded."""
    from vllm.config.lora import MaxLoRARanks

    return get_args(MaxLoRARanks)


def lora_request(folder: str, replaces: bool) -> Any:
    """Names the one adapter. With `replaces`, a worker reads the folder again, although it has that adapter."""
    from vllm.lora.request import LoRARequest

    return LoRARequest("policy", 1, folder, load_inplace=replaces)


def pin(memory: Any) -> None:
    """Pins a host tensor's memory where the platform can. vLLM warns if that fails, and copies are then slower."""
    from vllm.v1.kv_offload.cpu.host_register import host_register

    host_register(memory.data_ptr(), memory.nbytes)


def allow_chunked_prefill_on_cpu(worker: Any) -> None:
    """Keeps vLLM from winding a request's generator back after a chunk of a prompt, which a CPU's refuses."""
    runner = worker.model_runner
    bookkeeping = runner._bookkeeping_sync

    def without_generators(*arguments: Any, **options: Any) -> Any:
        batch = runner.input_batch
        generators = batch.generators
        batch.generators = {}
        try:
            return bookkeeping(*arguments, **options)
        finally:
            batch.generators = generators

    runner._bookkeeping_sync = without_generators


@contextlib.contextmanager
def reload_workarounds(worker: Any) -> Iterator[None]:
    """Mends what a worker's `reload_weights` in the block gets wrong."""
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    # At each update it would warn of layers with nothing to load: those that are patched, or have no weights.
    logging.getLogger("vllm.model_executor.model_loader.reload").setLevel(logging.ERROR)
    # The CPU's kernels compute with packed weights, and a reload forgets to pack two kinds of layer again.
    layers = list(worker.get_model().modules()) if worker.device.type == "cpu" else []
    methods = [getattr(layer, "quant_method", None) for layer in layers]
    kernels = {method: method.moe_kernel for method in methods if isinstance(method, UnquantizedFusedMoEMethod)}
    for method in kernels:
        method.moe_kernel = None  # experts are packed only when their kernel is built
    # A reload would drop images' features behind the scheduler's back. `with_images` keeps stale ones from use.
    worker.model_runner.reset_encoder_cache = lambda: None
    yield
    del worker.model_runner.reset_encoder_cache
    for method, kernel in kernels.items():
        method.moe_kernel = method.moe_kernel or kernel  # if its experts were not among the tensors
    for layer in layers:
        if isinstance(layer, ParallelLMHead):  # which a reload skips if it is tied
            layer.quant_method.process_weights_after_loading(layer)


def as_reloadable(worker: Any, tensors: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The tensors in the form that a reload takes. Call it before the reload, which hides the model's parameters.

    gpt-oss copies its sinks and its stacks of experts straight into parameters, which a reload has replaced with empty
    ones. So experts go one at a time, which takes them through a loader, and sinks are written here.
    """
    if worker.model_config.hf_config.model_type != "gpt_oss":
        return tensors
    sinks = {name: each for name, each in worker.get_model().named_parameters() if name.endswith(".sinks")}

    def converted() -> Iterator[tuple[str, Any]]:
        for name, tensor in tensors:
            owner, _, last = name.rpartition(".")
            if last == "sinks":
                own = sinks[name.replace(".self_attn.", ".attn.")].data
                own.copy_(tensor.narrow(0, worker.rank * len(own), len(own)))
            elif owner.endswith(".experts"):
                yield from ((f"{owner}.{index}.{last}", expert) for index, expert in enumerate(tensor))
            else:
                yield name, tensor

    return converted()
