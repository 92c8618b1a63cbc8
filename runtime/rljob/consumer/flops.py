"""Counts the arithmetic that a rank's passes need, to be set against what its device could do."""

import torch
from transformers import PreTrainedModel

from rljob.consumer.microbatch import Microbatch
from rljob.consumer.parallel.dims import ParallelDims
from rljob.models.loading import layers_of

# Dense bfloat16 TFLOP/s. The first whose words are all in the device's name counts.
_PEAKS = {
    "GB200": 2500,
    "B200": 2250,
    "GH200": 989,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "H800 PCIe": 756,
    "H800": 989,
    "H20": 148,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "L40": 181,
    "L20": 119.5,
    "L4": 121,
    "A40": 150,
    "A30": 165,
    "A10": 125,
    "MI300X": 1307,
}


def peak_flops(device_name: str) -> float | None:
    words = set(device_name.replace("-", " ").split())
    known = (peak * 1e12 for name, peak in _PEAKS.items() if words.issuperset(name.split()))
    return None if "MIG" in words else next(known, None)


class Flops:
    """Matrix products only. What is computed twice to save memory counts once, and sliding windows count as whole."""

    def __init__(self, lm: PreTrainedModel, dims: ParallelDims, has_head: bool, is_frozen: bool) -> None:
        """`lm` holds this stage's layers, not yet divided any further."""
        config, layers = lm.config.get_text_config(), layers_of(lm)
        matrices = [each for layer in layers for each in layer.parameters() if each.ndim > 1]
        chosen = getattr(config, "num_experts_per_tok", None)
        weights = sum(each[0].numel() * chosen if chosen and each.ndim == 3 else each.numel() for each in matrices)
        heads = getattr(config, "num_attention_heads", 0)
        width = heads * (getattr(config, "head_dim", None) or 0) or config.hidden_size * bool(heads)
        self._per_token = 2 * weights / dims.tensor
        self._per_sampled = 2 * config.hidden_size * config.vocab_size * (has_head and dims.is_last_stage) / dims.tensor
        self._per_pair = 4 * width * len(layers) / (dims.tensor * dims.sequence)
        self._backward = 1 if is_frozen else 2  # frozen weights get no gradient of their own
        self._total = 0.0

    def count(self, batch: Microbatch) -> None:
        """A forward pass, and the backward pass that follows if gradients are on."""
        linear = self._per_token * len(batch.tokens) + self._per_sampled * len(batch.own)
        attention = self._per_pair * batch.pairs
        self._total += linear + attention + torch.is_grad_enabled() * (self._backward * linear + 2 * attention)

    def take(self) -> float:
        total, self._total = self._total, 0.0
        return total
