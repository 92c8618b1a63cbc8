"""What runs inside vLLM's workers."""

import mmap
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypedDict

import torch
from torch import Tensor

from rljob.models.weight_files import read_tensors
from rljob.processes import peak_bytes
from rljob.producer.engines.vllm import internals
from rljob.producer.engines.vllm.tracing import KernelWatcher, LoadedBox, LoadTracer
from rljob.weights.checksum import checksum
from rljob.weights.format import Index, TensorSlice, box_at
from rljob.weights.placement import Placement
from rljob.weights.staging import Letter, StagedTensors, open_letter, read_staged

Box = tuple[str, Index, Index]  # a checkpoint's tensor, an offset and an extent


class WorkerLayout(TypedDict):
    """How a worker holds a checkpoint's tensors. It is a dict, as vLLM passes only plain values back."""

    shapes: dict[str, Index]
    read: list[str]
    derived_from: list[str]
    boxes: list[tuple[Box, str]]  # each with the dtype in which it is held
    layers: list[tuple[list[str], bool]]


@dataclass
class Order:
    """What brings every worker to a version."""

    staging_path: str
    staged: StagedTensors
    is_lasting: bool = True  # the staging buffer is the same in every order, and worth pinning
    patches: Sequence[TensorSlice] = ()  # deltas
    copies: Sequence[Box] = ()  # from the staging buffer, straight to their places
    reloads: Sequence[str] = ()  # from the staging buffer, through vLLM's loaders
    files: dict[str, str] = field(default_factory=dict)  # more tensors to reload, each from its file
    copied_files: dict[str, str] = field(default_factory=dict)  # and to copy straight to their places
    checked_in_place: Sequence[str] = ()
    checked_on_arrival: Sequence[str] = ()  # of the reloads, before the loaders rearrange them


class WorkerWeights:
    """One worker's share of the model."""

    def __init__(self, model: torch.nn.Module, reload: Callable[[Iterator[tuple[str, Tensor]]], None]) -> None:
        self._model = model
        self._reload = reload
        self._boxes: dict[str, set[LoadedBox]] = {}  # by the name of vLLM's parameter
        self._staging: mmap.mmap | None = None

    def trace(self, files: dict[str, str], halved: Container[str]) -> WorkerLayout:
        """Reloads these tensors, each from its file and some at half their values, and sees where they go."""
        shapes = {}

        def tensors() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in read_tensors(files):
                shapes[name] = tuple(tensor.shape)
                yield name, tensor / 2 if name in halved else tensor

        with LoadTracer() as tracer, KernelWatcher(tracer):
            self._reload(tracer.watched(tensors()))
        self._boxes = tracer.boxes_in(self._model)
        boxes = [
            ((name, each.offset, tuple(each.values.shape)), str(each.values.dtype).removeprefix("torch."))
            for name, placements in self._placements().items()
            for each in placements
        ]
        return WorkerLayout(
            shapes=shapes,
            read=list(tracer.read),
            derived_from=list(tracer.derived_from),
            boxes=boxes,
            layers=list(tracer.layers_of(self._model)),
        )

    def carry_out(self, order: Order, device: torch.device, rank: int, ranks: int) -> list[tuple[Box, int]]:
        """Returns the checksums of the boxes that this worker holds or has seen to."""
        staged = self._staged(order)
        checksums: list[tuple[Box, Tensor]] = []
        on_arrival = set(order.checked_on_arrival)

        def arriving(name: str) -> tuple[str, Tensor]:
            whole = staged[name]
            if name not in on_arrival:
                return name, whole
            offset, share = _share_of(whole, rank, ranks)
            share = share.to(device)
            checksums.append(((name, offset, tuple(share.shape)), checksum(share, offset)))
            return name, share if ranks == 1 else whole  # of which the loaders take another part

        if order.reloads or order.files:
            self._reload(chain(map(arriving, order.reloads), read_tensors(order.files)))
        placements = self._placements()
        for name, offset, extent in order.copies:
            for placement in placements[name]:
                placement.copy(offset, staged[name][box_at(offset, extent)])
        for name, whole in read_tensors(order.copied_files):
            for placement in placements[name]:
                placement.copy((0,) * whole.ndim, whole)
        for each in order.patches:
            for placement in placements[each.name]:
                placement.write(each)
        for name in order.checked_in_place:
            for offset, values in placements[name]:
                checksums.append(((name, offset, tuple(values.shape)), checksum(values, offset)))
        found = torch.stack([value for _, value in checksums]).tolist() if checksums else []
        return [(box, value) for (box, _), value in zip(checksums, found, strict=True)]

    def _placements(self) -> defaultdict[str, list[Placement]]:
        """Views of the parameters as they are now, so that none that vLLM has replaced is patched or checked."""
        tensors = dict((*self._model.named_parameters(), *self._model.named_buffers()))
        placements = defaultdict(list)
        for path, boxes in self._boxes.items():
            for box in boxes:
                placements[box.name].append(Placement(box.offset, box.view_of(tensors[path])))
        return placements

    def _staged(self, order: Order) -> dict[str, Tensor]:
        if not (order.reloads or order.copies):
            return {}
        memory = self._staging
        if memory is None:
            with open(order.staging_path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), 0)
            if order.is_lasting:
                self._staging = memory
                internals.pin(torch.frombuffer(memory, dtype=torch.uint8))
        return dict(read_staged(memory, order.staged))


def _share_of(whole: Tensor, rank: int, ranks: int) -> tuple[Index, Tensor]:
    """One rank's rows of a tensor, with their offset."""
    if not whole.ndim:
        return (), whole
    start = len(whole) * rank // ranks
    return (start, *[0] * (whole.ndim - 1)), whole[start : len(whole) * (rank + 1) // ranks]


class WorkerExtension:
    """The methods that vLLM adds to each worker for us."""

    _weights: WorkerWeights

    def peak_bytes(self: Any) -> int:
        return peak_bytes(self.device)

    def empty_cache(self) -> None:
        torch.accelerator.empty_cache()

    def prepare(self: Any) -> None:
        def reload(tensors: Iterator[tuple[str, Tensor]]) -> None:
            with internals.reload_workarounds(self):
                self.reload_weights(weights_iterator=internals.as_reloadable(self, tensors))

        self._weights = WorkerWeights(self.get_model(), reload)
        if self.device.type == "cpu":
            internals.allow_chunked_prefill_on_cpu(self)

    def trace_reload(self, files: dict[str, str], halved: list[str]) -> WorkerLayout:
        return self._weights.trace(files, set(halved))

    def carry_out(self: Any, letter: Letter, ranks: int) -> list[tuple[Box, int]]:
        with torch.no_grad():
            return self._weights.carry_out(open_letter(letter), self.device, self.rank, ranks)
