"""A delta net on any tree against transformers' own layer on each path, and the choice of its kernels."""

import sys
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import Qwen3_5TextConfig
from transformers.integrations import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

from rljob.models import delta_net, delta_rule
from rljob.models.delta_net import adapt_delta_nets
from rljob.models.segments import Segments

CPU = torch.device("cpu")
# For each segment, its length, and how far back its parent is. Too far back makes it a root.
trees = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 3)), min_size=1, max_size=9)


def make_layer(width=4):
    torch.manual_seed(0)
    sizes = {"linear_key_head_dim": width, "linear_value_head_dim": 2 * width, "linear_num_key_heads": 2}
    config = Qwen3_5TextConfig(hidden_size=16, num_hidden_layers=1, linear_num_value_heads=4, **sizes)
    layer = modeling.Qwen3_5GatedDeltaNet(config, 0)
    torch.nn.init.uniform_(layer.A_log, -5, -1)  # so that a state lasts
    return layer


def assert_each_path_is_its_own_row(layer, tree, tolerance=1e-4):
    lengths = [length for length, _ in tree]
    parents = [index - back if back <= index else None for index, (_, back) in enumerate(tree)]
    segments = Segments(lengths, parents, layer.A_log.device, None)
    hidden = torch.randn(1, sum(lengths), 16).to(layer.A_log).requires_grad_()
    pieces = hidden.split(lengths, dim=1)
    rows = [torch.cat([pieces[part] for part in segments.context(index)], dim=1) for index in range(len(tree))]
    expected = torch.cat([layer(row)[:, -length:] for row, length in zip(rows, lengths, strict=True)], dim=1)
    seed = torch.randn_like(expected)
    results = [
        [output, *torch.autograd.grad(output, [hidden, *layer.parameters()], seed)]
        for output in (layer(hidden, segments=segments), expected)
    ]
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).norm() <= tolerance * max(wanted.norm(), 0.01)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(tree=trees)
@example(tree=[(1, 1)] * 12)  # the convolution reaches over several ancestors
@example(tree=[(70, 1), (1100, 1), (64, 2), (3, 2)])  # several chunks, and several calls for one segment
def test_a_branch_starts_from_its_parents_state(tree):
    layer = make_layer()
    assert adapt_delta_nets(layer, torch.float32, CPU, backward=True) == []
    assert_each_path_is_its_own_row(layer, tree)


def kernel(q, k, v, g, beta, *, initial_state, cu_seqlens, cu_seqlens_cpu, fault=None, **options):
    """What fla's `chunk_gated_delta_rule` does on a GPU, a token at a time."""
    if fault == "fails":
        raise RuntimeError("Triton is too old")
    states = {"state": initial_state * 0, "gradient": initial_state.detach() + 0 * initial_state}
    q, k = (each.repeat_interleave(v.shape[2] // k.shape[2], dim=2) for each in (q, k))
    rule = partial(modeling.torch_recurrent_gated_delta_rule, **options)
    results = []
    for state, (start, end) in zip(states.get(fault, initial_state), pairwise(cu_seqlens.tolist()), strict=True):
        results.append(rule(*(each[:, start:end] for each in (q, k, v, g, beta)), initial_state=state[None]))
    outputs, last_states = zip(*results, strict=True)
    return torch.cat(outputs, dim=1), torch.cat(last_states)


@pytest.mark.parametrize(
    ("fault", "dtype", "notice"),
    [
        (None, torch.bfloat16, None),
        (None, torch.float32, "they need bfloat16"),
        ("missing", torch.bfloat16, "is not installed"),
        ("fails", torch.bfloat16, "they fail here (RuntimeError: Triton is too old"),
        ("state", torch.bfloat16, "outputs or gradients differ"),
        ("gradient", torch.bfloat16, "outputs or gradients differ by 100%"),
    ],
    ids=str,
)
def test_flas_kernels_serve_a_gpu_only_if_they_equal_torch(monkeypatch, fault, dtype, notice):
    stand_in = None if fault == "missing" else SimpleNamespace(chunk_gated_delta_rule=partial(kernel, fault=fault))
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", stand_in)
    monkeypatch.setattr(delta_net, "_is_gpu", lambda device: True)
    layer = make_layer()
    told = adapt_delta_nets(layer, dtype, CPU, backward=True)
    assert [notice in each for each in told] == [True] * bool(notice)
    assert layer.delta_rule is (delta_rule.torch_delta_rule if notice else delta_rule.fla_delta_rule)
    assert_each_path_is_its_own_row(layer, [(5, 1), (2, 1), (4, 2), (3, 1), (2, 9)])


def test_flas_kernels_can_be_turned_off(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=kernel))
    monkeypatch.setattr(delta_net, "_is_gpu", lambda device: True)
    layer = make_layer()
    assert adapt_delta_nets(layer, torch.bfloat16, CPU, backward=True, use_fla=False) == []
    assert layer.delta_rule is delta_rule.torch_delta_rule


def test_on_a_cpu_transformers_own_layer_never_reaches_fla(monkeypatch):
    operators = SimpleNamespace(gated_delta_rule=SimpleNamespace(chunk_gated_delta_rule=lambda *args: 1 / 0))
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(ops=operators))
    as_if_installed = use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fla")
    rule = as_if_installed(modeling.torch_chunk_gated_delta_rule)
    monkeypatch.setattr(modeling, "torch_chunk_gated_delta_rule", rule)
    layer = make_layer()
    with pytest.raises(ZeroDivisionError):
        layer(torch.randn(1, 3, 16))
    adapt_delta_nets(layer, torch.bfloat16, CPU, backward=True)
    assert_each_path_is_its_own_row(layer, [(5, 1), (2, 1)])


@pytest.mark.gpu
def test_flas_kernels():
    pytest.importorskip("fla.ops.gated_delta_rule")
    layer = make_layer(width=64).to("cuda", torch.bfloat16)
    assert adapt_delta_nets(layer, torch.bfloat16, torch.device("cuda"), backward=True) == []
    assert_each_path_is_its_own_row(layer, [(70, 1), (300, 1), (1, 2), (64, 1), (9, 9)], tolerance=0.1)
