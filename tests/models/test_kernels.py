"""The tuned path's pieces, each against the obvious computation."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedConfig

from rljob import cpu_tuning
from rljob.models import attention, logprobs
from rljob.models.segments import Segments

WARM = logprobs.LogitScaling(0.7)

# For each segment, its length, and how far back its parent is. Too far back makes it a root.
trees = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4)), min_size=1, max_size=9)


def dense(query, key, value, visible):
    key, value = (states.repeat_interleave(2, dim=1) for states in (key, value))
    scores = torch.einsum("qhw,khw->hqk", query, key) * 0.3
    return torch.einsum("hqk,khw->qhw", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


def kernel(query, key, value, query_bounds, key_bounds, most_queries, most_keys, *, scale, window_size, enable_gqa):
    """What torch's variable-length kernel does on a GPU: each segment's last query is level with its last key."""
    counts = query_bounds.diff().tolist(), key_bounds.diff().tolist()
    assert query.shape[-1] == value.shape[-1]
    assert (most_queries, most_keys, scale, query_bounds.dtype) == (*map(max, counts), 0.3, torch.int32)
    outputs = []
    for states in zip(query.split(counts[0]), key.split(counts[1]), value.split(counts[1]), strict=True):
        places = torch.arange(len(states[1]))
        back = places[-len(states[0]) :, None] - places
        reach = len(places) if window_size[0] < 0 else window_size[0]
        outputs.append(dense(*states, (back >= -window_size[1]) & (back <= reach)))
    return torch.cat(outputs)


def assert_same_values_and_gradients(found, expected, inputs):
    seeds = [torch.randn_like(each) for each in expected]
    gradients = [torch.autograd.grad(outputs, inputs, seeds) for outputs in (found, expected)]
    torch.testing.assert_close([*found, *gradients[0]], [*expected, *gradients[1]], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("attend", [attention._looped_attention, attention._varlen_attention])
@settings(max_examples=30)
@given(trees=trees, window=st.none() | st.integers(1, 12), value_width=st.sampled_from([8, 4]))
def test_a_segment_sees_its_ancestors_and_itself_within_the_window(attend, trees, window, value_width):
    lengths = [length for length, _ in trees]
    parents = [index - back if back <= index else None for index, (_, back) in enumerate(trees)]
    histories, ends = [], {None: []}  # a token's history is the places that lead to it, and its own
    for index, length in enumerate(lengths):
        history = ends[parents[index]]
        for _ in range(length):
            history = [*history, len(histories)]
            histories.append(history)
        ends[index] = history
    tokens = range(len(histories))
    visible = torch.tensor([[place in history[-(window or 99) :] for place in tokens] for history in histories])
    states = [torch.randn(len(tokens), *sizes, requires_grad=True) for sizes in ((4, 8), (2, 8), (2, value_width))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "varlen_attn", kernel)
        found = attend(*states, Segments(lengths, parents, torch.device("cpu"), None), 0.3, window)
    assert_same_values_and_gradients([found], [dense(*states, visible)], states)


@pytest.mark.parametrize(("prompt", "window"), [(8, None), (2000, None), (8, 300)])
def test_what_attention_keeps_for_the_backward_pass_is_linear_in_the_tokens(prompt, window):
    states = [torch.randn(prompt + 1000, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    segments, kept = Segments([prompt, 1000], [None, 0], torch.device("cpu"), None), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.untyped_storage().nbytes()), id):
        attention._looped_attention(*states, segments, None, window)
    assert max(kept) <= states[0].nbytes


@pytest.mark.parametrize("rows", [1, 4, 100])
@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(0, 2)])
def test_the_projection_in_chunks(monkeypatch, rows, used):
    monkeypatch.setattr(cpu_tuning, "CHUNK_LOGITS", rows * 50)
    inputs = [torch.randn(count, 8, requires_grad=True) for count in (10, 50)]
    targets = torch.randint(50, (10,))
    whole = torch.distributions.Categorical(logits=inputs[0] @ inputs[1].T / 0.7)
    found, expected = logprobs.head_logprobs(*inputs, targets, WARM), (whole.log_prob(targets), whole.entropy())
    assert_same_values_and_gradients(found[used], expected[used], inputs)
    from_logits = logprobs.logits_logprobs(inputs[0] @ inputs[1].T, targets, 0.7)
    assert_same_values_and_gradients(from_logits[used], logprobs.head_logprobs(*inputs, targets, WARM)[used], inputs)


@pytest.mark.parametrize("rows", [1, 3, 100])
@pytest.mark.parametrize("keep", [False, True])
def test_the_fused_head_computes_logits_twice_only_if_it_may_not_keep_them(monkeypatch, rows, keep):
    monkeypatch.setattr(cpu_tuning, "CHUNK_LOGITS", rows * 50)
    inputs = [torch.randn(count, 8, requires_grad=True) for count in (10, 50)]
    targets = torch.randint(50, (10,))
    whole = torch.distributions.Categorical(logits=inputs[0] @ inputs[1].T / 0.7)
    with mock.patch.object(cpu_tuning, "product", wraps=cpu_tuning.product) as product:
        found = logprobs.fused_logprobs(*inputs, targets, WARM, lambda function: function, keep)
        assert_same_values_and_gradients(found, (whole.log_prob(targets), whole.entropy()), inputs)
    chunks = math.ceil(10 / rows)
    assert product.call_count == (chunks if keep else 2 * chunks - 1)


@pytest.mark.parametrize("is_fused", [False, True])
def test_logits_that_are_scaled_and_then_capped(monkeypatch, is_fused):
    monkeypatch.setattr(cpu_tuning, "CHUNK_LOGITS", 200)
    inputs = [torch.randn(count, 8, requires_grad=True) for count in (10, 50)]
    targets = torch.randint(50, (10,))
    whole = torch.distributions.Categorical(logits=torch.tanh(inputs[0] @ inputs[1].T / 4 / 1.5) * 1.5 / 0.7)
    scaling = logprobs.LogitScaling.of(PreTrainedConfig(logits_scaling=4, final_logit_softcapping=1.5), 0.7)
    fused = partial(logprobs.fused_logprobs, compile=lambda function: function, keep_logits=False)
    found = (fused if is_fused else logprobs.head_logprobs)(*inputs, targets, scaling)
    assert_same_values_and_gradients(found, (whole.log_prob(targets), whole.entropy()), inputs)


@pytest.mark.parametrize("bias", [False, True])
def test_linear_layers_through_onednn(bias, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    layer, inputs = torch.nn.Linear(300, 500, bias), torch.randn(1, 301, 300, requires_grad=True)
    assert inputs.numel() * 500 >= cpu_tuning._ONEDNN_MIN_MULTIPLICATIONS
    expected = layer(inputs)
    cpu_tuning.speed_up_linear_layers(layer)
    assert (type(layer).__name__ == "OneDnnLinear") == torch.backends.mkldnn.is_available()
    assert_same_values_and_gradients([layer(inputs)], [expected], [inputs, *layer.parameters()])
