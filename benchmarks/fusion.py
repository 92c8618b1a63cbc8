"""The kernels that Inductor would make of a compiled graph for an H100, and their bytes by its scheduler's count."""

import copy
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import sympy
import torch
from counting import Counting
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

_CUDA = torch.device("cuda", 0)
_H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)
_inductor = compile_fx.compile_fx


def compile_for_counting(counting: Counting, *args, **kwargs):
    """Inductor's `compile_fx`, with its own decompositions and its own choice of what to keep for the backward pass."""
    with _disable_current_modes():
        return _inductor(*args, inner_compile=partial(_ScheduledGraph, counting), **kwargs)


class _ScheduledGraph:
    """Stands in for Inductor's last stage, which gets a forward or backward graph. It fuses, but writes no code.

    A call runs the graph one operation at a time, which counts its products, and adds the bytes of the other kernels.
    """

    def __init__(self, counting: Counting, graph: torch.fx.GraphModule, example_inputs: list, **options) -> None:
        self._boxed_call = True  # it takes its inputs as one list
        self._counting = counting
        self._graph = graph
        self._placeholders = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        self._kernels: dict[tuple, list[tuple[str, int]]] = {}  # by the symbols' values
        with _disable_current_modes():
            self._lowering = _schedule(graph, example_inputs, options)

    def __call__(self, inputs: list):
        values = {}
        for symbolic, given in zip(self._placeholders, inputs, strict=True):
            pairs = zip(symbolic.shape, given.shape, strict=True) if torch.is_tensor(given) else [(symbolic, given)]
            values |= {size.node.expr: value for size, value in pairs if isinstance(size, torch.SymInt)}
        key = tuple(values.values())
        if key not in self._kernels:
            self._kernels[key] = self._kernel_bytes(values)
        for name, size in self._kernels[key]:
            self._counting.add_kernel(name, size)
        with patch.object(self._counting, "fused", True):
            outputs = self._graph(*inputs)
        self._counting.memory.note_tensors(outputs)
        return outputs

    def _kernel_bytes(self, values: dict) -> list[tuple[str, int]]:
        """The name and bytes of each kernel but the products, where the symbolic sizes have these values."""

        def evaluate(size, **options) -> int:
            return int(self._lowering.sizevars.simplify(sympy.sympify(size)).subs(values))

        kernels = []
        with V.set_graph_handler(self._lowering), patch.object(self._lowering.sizevars, "optimization_hint", evaluate):
            for kernel in self._lowering.scheduler.nodes:
                origins = {origin for part in kernel.get_nodes() for origin in part.node.get_origins()}
                if kernel.is_extern() and self._counting.is_product(getattr(kernel.node, "op_overload", None)):
                    continue
                names = {each.name.rstrip("_0123456789") for each in origins if each.op == "call_function"}
                size = sum(kernel.get_read_write_buffer_accesses(include_reads=True, include_writes=True).values())
                kernels.append((" ".join(sorted(names)), size))
        return kernels


def _schedule(graph: torch.fx.GraphModule, example_inputs: list, options: dict) -> GraphLowering:
    """Moves a copy of the graph to a fake CUDA device, and runs Inductor on it up to the end of fusion."""
    fake_mode = detect_fake_mode(example_inputs)

    def on_cuda(tensor: torch.Tensor) -> torch.Tensor:
        device = _CUDA if tensor.is_meta else tensor.device
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    graph = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
    for node in graph.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs),
            lambda each: _CUDA if isinstance(each, torch.device) and each.type == "meta" else each,
        )
    with ExitStack() as stack:
        stack.enter_context(patch.object(DeviceProperties, "create", lambda device: _H100))
        stack.enter_context(patch("torch._inductor.scheduler.has_triton", lambda: True))
        stack.enter_context(V.set_fake_mode(fake_mode))
        stack.enter_context(DebugContext())
        stack.enter_context(torch.no_grad())
        with fake_mode:
            inputs = tree_map_only(torch.Tensor, on_cuda, list(example_inputs))
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx._recursive_record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference=options.get("is_inference", False))
        lowering = GraphLowering(
            graph,
            inputs,
            fake_mode.shape_env,
            is_inference=options.get("is_inference", False),
            is_backward=options.get("is_backward", False),
        )
        stack.enter_context(V.set_graph_handler(lowering))
        stack.enter_context(V.set_extern_kernel_nodes([]))
        lowering.run(*inputs)
        lowering.init_wrapper_code()
        lowering._update_scheduler()
    return lowering
