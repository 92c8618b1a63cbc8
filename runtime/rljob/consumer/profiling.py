"""What a rank records about one step: time, FLOPs and memory, and on traced steps a profile and its tensors' norms."""

import json
import logging
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.dims import ParallelDims, local_shard
from rljob.core.batching import Trace
from rljob.models.families import experts_per_token, stated
from rljob.models.loading import layers_of
from rljob.processes import peak_bytes
from rljob.stats.summary import Stats
from rljob.storage import Folder
from rljob_api.roles import CONSUMER

log = logging.getLogger(__name__)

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
    """A device's rated FLOP/s, if it is known."""
    words = set(device_name.replace("-", " ").split())
    known = (peak * 1e12 for name, peak in _PEAKS.items() if words.issuperset(name.split()))
    return None if "MIG" in words else next(known, None)


def _take_flops(model: ShardedModel) -> float:
    """This rank's arithmetic in the model's passes since the last call.

    Only matrix products count. What is recomputed to save memory counts once, and sliding windows count as whole.
    """
    config = model.config
    dims = model.dims
    layers = layers_of(model.lm)
    active_experts = experts_per_token(config)
    weights = 0
    for layer in layers:
        for parameter in layer.parameters():
            if active_experts and parameter.ndim == 3:  # [experts, outputs, inputs]
                weights += parameter.shape[1:].numel() * active_experts
            elif parameter.ndim > 1:
                weights += parameter.numel()
    heads = stated(config, "num_attention_heads")
    width = (heads * stated(config, "head_dim") or config.hidden_size) if heads else 0  # of a token's queries
    has_head = dims.is_last_stage and not model.has_value_head
    head_weights = config.hidden_size * config.vocab_size if has_head else 0

    total = 0.0
    for work in model.passes:
        linear = 2 * (weights * work.tokens + head_weights * work.scored) / dims.tensor
        attention = 4 * width * len(layers) * work.pairs / (dims.tensor * dims.sequence)
        total += linear + attention
        if work.has_backward:  # in which frozen weights get no gradient of their own
            total += (1 if model.lora else 2) * linear + 2 * attention
    model.passes.clear()
    return total


class StepProfiler:
    """Collects one rank's stats for one step."""

    def __init__(self, role: str, dims: ParallelDims, trace: Trace | None) -> None:
        self.stats = Stats()
        self._role = role
        self._dims = dims
        self._trace = trace
        self._updates: Counter[str] = Counter()
        self._lines: list[dict] = []
        self._profiler = None
        if trace and trace.profile and dims.rank_in_stage == 0:  # a stage's ranks move in step
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times a phase. Other roles work at the same time as the consumers, so of them only the spans are kept."""
        timed = self.stats.phase if self._role == CONSUMER else self.stats.spans.span
        with timed(name), torch.profiler.record_function(name):
            yield
            if self._dims.device.type != "cpu":  # or queued work would be put down to the next phase
                torch.accelerator.synchronize()

    def inspect(self, model: ShardedModel) -> None:
        """On a traced step, notes each whole tensor and its gradient before an update. A collective."""
        if not (self._trace and self._trace.tensors):
            return
        self._updates[model.name] += 1
        own = {
            name: torch.cat([_health(each), _health(each.grad)])
            for name, each in model.trained_parameters().items()
            if each.grad is not None and model.is_primary(name, each)
        }
        totals: dict[str, Tensor] = {}
        for part in self._dims.all_gather({name: numbers.cpu() for name, numbers in own.items()}):
            for name, numbers in part.items():
                totals[name] = totals.get(name, 0) + numbers
        for name, numbers in totals.items():
            line = {"network": model.name, "update": self._updates[model.name], "name": name.removeprefix("lm.")}
            for kind, (squares, bad) in zip(("weight", "gradient"), numbers.view(2, 2).tolist(), strict=True):
                line |= {f"{kind}_norm": squares**0.5, f"{kind}_non_finite": int(bad)}
            self._lines.append(line)

    def finish(self, models: Collection[ShardedModel]) -> Stats:
        """Adds FLOPs and memory to the stats, and writes the trace."""
        stats = self.stats
        dims = self._dims
        flops = sum(map(_take_flops, models))
        if self._role == CONSUMER:
            stats.total("flops/step", flops)
            is_rated = dims.device.type == "cuda" and all(model.dtype == torch.bfloat16 for model in models)
            peak = peak_flops(torch.cuda.get_device_name(dims.device)) if is_rated else None
            if peak:
                stats.total("flops/peak", peak)
        stats.maximum(f"memory/{self._role}_peak_bytes", peak_bytes(dims.device))
        if dims.device.type != "cpu":  # so that it is this step's. A CPU's peak is that since the process began
            torch.accelerator.reset_peak_memory_stats()
        stats.spans.claim(f"{self._role} {dims.rank}")
        try:
            self._write_trace()
        except OSError as error:
            log.warning("Cannot write this step's trace: %s", error)
        return stats

    def _write_trace(self) -> None:
        if not self._trace:
            return
        if self._profiler:
            self._profiler.stop()
            with tempfile.TemporaryDirectory() as scratch:
                file = Path(scratch, f"{self._role}-{self._dims.rank}.pt.trace.json.gz")
                self._profiler.export_chrome_trace(str(file))
                Folder(self._trace.url).write(file.name, file.read_bytes())
        if self._lines and self._dims.rank == 0:
            text = "".join(json.dumps(line) + "\n" for line in self._lines)
            Folder(self._trace.url).write(f"{self._role}-tensors.jsonl", text.encode())


def _health(tensor: Tensor) -> Tensor:
    """The sum of the squares of a shard's finite values, and how many of its values are not finite."""
    values = local_shard(tensor)
    norm = torch.linalg.vector_norm(values.nan_to_num(0, 0, 0), dtype=torch.float64)
    return torch.stack([norm.square(), (~values.isfinite()).sum().double()])
