"""An engine's end of a weight update: verifies a version's chunks, and gives the slices to apply."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from rljob.models.loading import ModelFiles, empty_model, named_tensors
from rljob.models.lora import LoraMerger, add_adapter, saved_adapter
from rljob.models.resolve import compute_dtype
from rljob.weights.checksum import add_checksums
from rljob.weights.format import Chunk, SliceKey, TensorSlice
from rljob.weights.placement import Placement
from rljob.weights.tensors import bits_of
from rljob_api.model import Model


class Receiver:
    """Verifies that an update is whole, undamaged and made for the weights that the engine holds."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], required: Iterable[str]) -> None:
        """Takes every tensor that the model has, and the names of those that each version must hold."""
        self.checksums: dict[str, int] = {}  # the trainer's, of the whole tensors that the last slices lead to
        self._shapes = shapes
        self._required = set(required)
        self._checksums: dict[SliceKey, int] = {}
        self._lengths: dict[SliceKey, int] = {}

    def initial_slices(self) -> list[TensorSlice]:
        """What makes version 0 out of the model's files."""
        return []

    def receive(self, version: int, chunks: Iterable[Chunk]) -> list[TensorSlice]:
        """The slices to apply, in order, without those that later ones overwrite. ValueError if anything is amiss."""
        chains: dict[SliceKey, list[TensorSlice]] = {}
        for each in self._verified(version, chunks):
            if each.gaps is None:
                chains[each.key] = []
            chains.setdefault(each.key, []).append(each)
        return [each for key in sorted(chains) for each in chains[key]]

    def stream(self, version: int, chunks: Iterable[Chunk]) -> Iterator[TensorSlice]:
        """The slices as their chunks come, of which it holds none. Only its end shows that the version is whole."""
        return self._verified(version, chunks)

    def _verified(self, version: int, chunks: Iterable[Chunk]) -> Iterator[TensorSlice]:
        reached: dict[SliceKey, int] = {}
        for chunk in chunks:
            for each in chunk.slices:
                if self._shapes.get(each.name) != each.shape:
                    raise ValueError(f"the model has no {each.name} of shape {each.shape}")
                if each.gaps is None:
                    self._lengths[each.key] = len(each.values)
                elif each.base != self._checksums.get(each.key):
                    raise ValueError(f"version {chunk.version} of {each.name} is a difference from other weights")
                if each.compute_digest() != each.digest:
                    raise ValueError(f"{each.name} does not match its checksum")
                self._checksums[each.key] = each.checksum
                reached[each.key] = chunk.version
                yield each
        keys = [key for key in reached if reached[key] == version]
        self._require_all(version, keys)
        parts = defaultdict(list)
        for name, offset in keys:
            parts[name].append(self._checksums[name, offset])
        self.checksums = {name: add_checksums(each) for name, each in parts.items()}

    def _require_all(self, version: int, keys: Iterable[SliceKey]) -> None:
        elements: Counter[str] = Counter()
        for name, offset in keys:
            elements[name] += self._lengths[name, offset]
        for name in sorted(self._required.union(name for name, _ in self._lengths)):
            if elements[name] != math.prod(self._shapes[name]):
                raise ValueError(f"version {version} lacks {name}")


class LoraReceiver(Receiver):
    """Receives versions of a LoRA adapter, to be served as it is or merged into the base model's tensors."""

    def __init__(self, model: Model, device: torch.device) -> None:
        assert model.lora
        self.lora = model.lora
        self._device = device
        dtype = compute_dtype(model, device.type)
        lm = empty_model(model, dtype)
        self.files = ModelFiles(model, lm)
        self._merger = LoraMerger(model, self.files, dtype)
        self._due = set(named_tensors(lm))  # an engine's first update must bring every tensor
        shapes = add_adapter(lm, model.lora)
        self.adapted = {name.replace(".lora_A.", ".") for name in shapes} & self._due  # the base model's weights
        self.adapter = {name: torch.zeros(shape, dtype=torch.float32) for name, shape in shapes.items()}
        if model.lora.path:
            self.adapter = {name: each.contiguous().clone() for name, each in saved_adapter(model).items()}
        super().__init__(shapes, shapes)

    def initial_slices(self) -> list[TensorSlice]:
        return self.merge(self.adapter) if self.lora.path else []

    def receive(self, version: int, chunks: Iterable[Chunk]) -> list[TensorSlice]:
        return self.merge(self.receive_adapter(version, chunks))

    def stream(self, version: int, chunks: Iterable[Chunk]) -> Iterator[TensorSlice]:
        yield from self.receive(version, chunks)

    def receive_adapter(self, version: int, chunks: Iterable[Chunk]) -> dict[str, Tensor]:
        for each in super().receive(version, chunks):
            Placement((0,) * len(each.shape), self.adapter[each.name]).write(each)
        self.checksums = {}  # the trainer has none of merged tensors
        return self.adapter

    def merge(self, adapter: Mapping[str, Tensor]) -> list[TensorSlice]:
        """Snapshots of the base model's tensors with an adapter added: of all at first, then of the adapted ones."""
        on_device = {name: values.to(self._device) for name, values in adapter.items()}
        slices = []
        for name, tensor in self._merger.merge(self._due, on_device):
            for key, stored in self.files.as_stored(name, tensor).items():
                shape = tuple(stored.shape)
                dtype = str(stored.dtype).removeprefix("torch.")
                bits = bits_of(stored.view(-1)).numpy()
                slices.append(TensorSlice(key, shape, dtype, (0,) * len(shape), shape, bits))
        self._due = self.adapted
        return slices


def make_receiver(model: Model, device: torch.device) -> Receiver:
    """The receiver for this model's versions. `device` is where an adapter is merged."""
    if model.lora:
        return LoraReceiver(model, device)
    # The names are those of these very files. One class of model has checkpoints with and without some prefixes.
    empty = empty_model(model, torch.float32)
    files = ModelFiles(model, empty)
    stored = {name: files.as_stored(name, tensor.to("meta")) for name, tensor in named_tensors(empty).items()}
    shapes = {key: tuple(tensor.shape) for tensors in stored.values() for key, tensor in tensors.items()}
    return Receiver(shapes, (key for name in files.parameters for key in stored[name]))
