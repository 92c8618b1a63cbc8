"""Tree attention, for a packed micro-batch in which every shared prefix stands once, with Ulysses sequence parallelism.

The micro-batch is one row of segments. A segment attends to itself, causally, and to the whole of its ancestors.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedConfig

from rljob.models.families import SCORE_OPTIONS, stated
from rljob.models.segments import Segments, all_to_all, repeat_heads
from rljob.models.softmax import Softmax, VarlenWithSinks
from rljob.models.vision import attend_within_images

TREE_ATTENTION = "rljob_tree"

_PLAIN = Softmax()


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, width], like key and value
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    segments: Segments,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """An attention function for transformers. Returns [1, tokens, heads, width], and no weights."""
    # The graph before attention ends here. In the kernel's own layout, its gradients need no copy on their way back.
    query, key, value = (states.squeeze(0).transpose(0, 1).contiguous() for states in (query, key, value))
    return _attend(module, query, key, value, attention_mask, segments, scaling, options).unsqueeze(0), None


AttentionInterface.register(TREE_ATTENTION, tree_attention)


@torch.compiler.disable  # or each tree would be compiled
def _attend(
    module: torch.nn.Module,
    query: Tensor,  # [tokens, heads, width], like key, value and the result
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    segments: Segments,
    scaling: float | None,
    options: dict[str, Any],
) -> Tensor:
    segments.unsupported_reason = segments.unsupported_reason or _unsupported_reason(module, mask, options)
    softmax = Softmax.of(options)
    if segments.ranks:  # from this rank's shard of the row with all heads, to the whole row with some heads
        key, value = (repeat_heads(states, segments.ranks.size()) for states in (key, value))
        query, key, value = (all_to_all(states, segments.ranks, scatter=1, gather=0) for states in (query, key, value))
        if softmax.sinks is not None:
            softmax = softmax._replace(sinks=softmax.sinks.chunk(segments.ranks.size())[segments.ranks.rank()])
    attend = _varlen_attention if _has_kernel(query, value) and not softmax.cap else _looped_attention
    output = attend(query, key, value, segments, scaling, options.get("sliding_window"), softmax)
    if segments.images:
        output = attend_within_images(output, query, key, value, segments.images, scaling, options["sliding_window"])
    if segments.ranks:
        output = all_to_all(output, segments.ranks, scatter=0, gather=1)
    return output


class KernelSample:
    """Random attention in a model's shape, on which the variable-length kernel is compared with SDPA."""

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device, has_sinks: bool) -> None:
        # A tree of depth three and a second root, with segments of one token and of several of a kernel's tiles.
        self._segments = Segments([300, 1, 450, 70, 200, 9], [None, 0, 0, 2, 2, None], device, None)
        heads = stated(config, "num_attention_heads") or 1
        key_heads = stated(config, "num_key_value_heads") or heads
        width = stated(config, "qk_head_dim", "head_dim") or stated(config, "hidden_size") // heads
        self._shapes = [(sum(self._segments.lengths), count, width) for count in (heads, key_heads, key_heads, heads)]
        self._sinks = [(heads,)] if has_sinks else []
        self._windows = [None, 100] if stated(config, "sliding_window") else [None]
        self._like = torch.empty(0, width, dtype=dtype, device=device)
        self.has_kernel = _has_kernel(self._like, self._like)

    def gap(self) -> Tensor:
        """The kernel's largest relative error, in the output or a gradient. SDPA in float32 is never FlashAttention."""
        generator = torch.Generator().manual_seed(0)
        *states, seed = (torch.randn(shape, generator=generator).to(self._like) for shape in self._shapes)
        states += [(torch.randn(shape, generator=generator) + 5).to(self._like) for shape in self._sinks]
        gaps = []
        for window in self._windows:
            results = []
            for attend, dtype in (_varlen_attention, seed.dtype), (_looped_attention, torch.float32):
                query, key, value, *sinks = inputs = [each.detach().to(dtype).requires_grad_() for each in states]
                output = attend(query, key, value, self._segments, None, window, Softmax(None, *sinks))
                results.append([output, *torch.autograd.grad(output, inputs, seed.to(dtype))])
            gaps += [(found - expected).norm() / expected.norm() for found, expected in zip(*results, strict=True)]
        return torch.stack(gaps).max()


def _unsupported_reason(module: torch.nn.Module, mask: Tensor | None, options: dict[str, Any]) -> str | None:
    """What a layer asks for that is not computed here. Some of it shows only in longer episodes than start-up tries."""
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    windowed = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if mask is not None or (windowed and "sliding_window" not in options):
        return "it builds its own attention mask"
    if any(options.get(name) is not None for name in SCORE_OPTIONS):
        return "it alters the attention scores"
    return None


def _has_kernel(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    suits = query.dtype == torch.bfloat16 and value.shape[-1] <= width <= 256 and width % 8 == 0
    return suits and query.is_cuda and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float | None,
    window: int | None,
    softmax: Softmax = _PLAIN,
) -> Tensor:
    """One call of the kernel, which aligns a segment's last query with its last key. All [tokens, heads, width]."""
    if missing := query.shape[-1] - value.shape[-1]:  # the kernel has one width, and DeepSeek's values are narrower
        output = _varlen_attention(query, key, pad(value, (0, missing)), segments, scale, window, softmax)
        return output[:, :, :-missing].contiguous()
    places, *bounds = segments.gathered
    reach = (window - 1 if window else -1, 0)
    if softmax.sinks is not None:
        return VarlenWithSinks.apply(query, key[places], value[places], softmax.sinks, bounds, scale, reach)
    return varlen_attn(query, key[places], value[places], *bounds, scale=scale, window_size=reach, enable_gqa=True)  # type: ignore


def _looped_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float | None,
    window: int | None,
    softmax: Softmax = _PLAIN,
) -> Tensor:
    """One call of SDPA, or one run of blocks, for each segment. All [tokens, heads, width]."""
    attend = _attend_to_end if softmax.is_plain else softmax.attend_in_blocks
    if softmax.is_plain and query.device.type != "cpu":  # where SDPA would serve grouped heads by storing every score
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    queries, keys, values = (states.split(segments.lengths) for states in (query, key, value))
    outputs = []
    for index, own in enumerate(queries):
        context = (torch.cat([pieces[part] for part in segments.context(index)]) for pieces in (keys, values))
        heads_first = (states.transpose(0, 1).unsqueeze(0) for states in (own, *context))
        outputs.append(attend(*heads_first, scale=scale, window=window).squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def _attend_to_end(query: Tensor, key: Tensor, value: Tensor, *, scale: float | None, window: int | None) -> Tensor:
    """Causal attention in linear memory, for queries that are the last of the keys. All [1, heads, tokens, width]."""
    own = query.shape[2]
    everything = key.shape[2]
    before = everything - own
    window = window or everything
    if window >= everything and before <= own:  # a few blank queries cost less than a mask, which skips no block
        padded = pad(query, (0, 0, before, 0)) if before else query
        output = scaled_dot_product_attention(padded, key, value, is_causal=True, scale=scale, enable_gqa=True)
        return output[:, :, before:] if before else output
    # With the queries reversed, the mask depends only on row plus column, so all its rows are views of one line.
    line = query.new_full((own + everything - 1,), -torch.inf)
    line[max(0, everything - window) : everything] = 0
    mask = line.as_strided((own, everything), (1, 1))
    return scaled_dot_product_attention(query.flip(2), key, value, mask, scale=scale, enable_gqa=True).flip(2)
