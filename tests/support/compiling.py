"""Actions for `support.ranks` that compile a trainer's models by another backend than Inductor."""

from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
from torch._dynamo.backends.registry import lookup_backend

from rljob.consumer.compiler import Compiler
from rljob.consumer.layers import keep_experts_uncompiled
from rljob.consumer.microbatch import Microbatch
from rljob.consumer.parallel.pipeline import accumulate_gradients, forward_only
from rljob.consumer.self_check import check_compiled
from rljob.core.batching import LOSS_WEIGHTS, PrefixTree, Trajectory
from rljob.core.episode import LOSS_MASK, ROOT, Node
from rljob.models.lora import adapter_off


def compile_with(trainer, backend):
    """Compiles and checks each model, as at start-up."""
    for model in dict.fromkeys(trainer.models.values()):
        model.compiler = Compiler(backend)
        if model.dtype != torch.bfloat16:
            keep_experts_uncompiled(model.lm)
        trainer.notices += check_compiled(model, trainer.packed, 48)


class Recording:
    """A backend that counts its graphs, and passes them on to another, changed by `edit`."""

    def __init__(self, edit=None, backend="eager"):
        self._backend = lookup_backend(backend)
        self.graphs = 0
        self._edit = edit

    def __call__(self, graph, inputs):
        self.graphs += 1
        if self._edit:
            self._edit(graph)
            graph.recompile()
        return self._backend(graph, inputs)


def fail(graph):
    raise RuntimeError("no C++ compiler")


def drop_the_activation(graph):
    for node in graph.graph.find_nodes(op="call_function", target=torch.nn.functional.silu):
        node.replace_all_uses_with(node.args[0])


def detach_the_activation(graph):
    """The outputs stay right."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.nn.functional.silu):
        with graph.graph.inserting_before(node):
            node.update_arg(0, graph.graph.call_method("detach", node.args[:1]))


def compile_with_a_fault(trainer, edit):
    """Only the last rank's compiler has it. Returns whether the policy stays compiled, and the notices."""
    compile_with(trainer, Recording(edit if dist.get_rank() == dist.get_world_size() - 1 else None))
    return trainer.policy.compiler is not None, trainer.notices


def fail_from_now_on(trainer):
    """The start-up check has passed, but every graph has yet to be compiled, and the last rank cannot."""
    compiler = Compiler(Recording(fail if dist.get_rank() == dist.get_world_size() - 1 else None))
    compiler.is_checked = True
    trainer.policy.compiler = compiler


def graphs_over_lengths(trainer, lengths, backend):
    """How many graphs there are after start-up, and after every kind of pass over micro-batches of these lengths."""
    backend = Recording(backend=backend)
    compile_with(trainer, backend)
    at_start = backend.graphs
    model = trainer.policy
    for length in lengths:
        batch = Microbatch(_pack_of(length), trainer.dims)
        assert batch.size == length
        model.set_recomputed_layers(length % 3)
        accumulate_gradients(model, [batch], lambda batch, output: output.scores.sum())
        with adapter_off(model.lm) if length % 2 else nullcontext():
            forward_only(model, [batch])
    return at_start, backend.graphs, trainer.notices


def _pack_of(length):
    """A prompt with up to four replies, which take this many tokens. A reply's last token takes none."""
    if not length:
        return []
    prompt, *replies = np.array_split(np.arange(length, dtype=np.int32) % 256, 2 + length % 4)
    replies = [np.append(reply, np.int32(1)) for reply in replies[:length]]
    nodes = [Node(ROOT, reply, {LOSS_MASK: np.ones(len(reply), bool)}) for reply in replies]
    return [PrefixTree(prompt, [Trajectory(0, nodes, sum(map(len, replies)), {LOSS_WEIGHTS: 1.0}, {})])]
