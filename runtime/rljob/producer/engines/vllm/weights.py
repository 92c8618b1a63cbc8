"""The producer's end of an update of vLLM's weights: what is patched, what is reloaded, and the proof of either."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from rljob.errors import WeightsLost
from rljob.models.loading import ModelFiles
from rljob.producer.engines.base import PATCH_FAILED, some_of
from rljob.producer.engines.vllm.worker import Box, Order, WorkerLayout
from rljob.weights.checksum import add_checksums
from rljob.weights.format import MAX_PATCH_BYTES, Index, SliceKey, TensorSlice
from rljob.weights.staging import Letter, Mailbox, StagingBuffer

log = logging.getLogger(__name__)


class VllmWeights:
    """The weights of vLLM's workers. `stage` a version while they generate, and `load` it while they pause."""

    def __init__(self, llm: Any, files: ModelFiles, ranks: int, may_patch: bool) -> None:
        self.llm = llm
        self.staging = StagingBuffer()
        self.patched: set[str] = set()  # the tensors that are written in place. The others are reloaded
        self.is_discarded = False  # the workers have lost their weights in a sleep
        self._files = files
        self._ranks = ranks
        self.may_patch = may_patch
        self._layouts: list[WorkerLayout] = []
        self._checksums: Mapping[str, int] = {}
        self._mailbox = Mailbox()
        self._letter: Letter | None = None
        self._patches: list[TensorSlice] = []  # those that the staging buffer lacks
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="staging")  # the one that writes that buffer
        self._catching_up: Future[None] = self._thread.submit(lambda: None)

    async def try_reloading(self, files: dict[str, str], trained: Collection[str]) -> set[str]:
        """Has the workers reload the model's files, and learns where each tensor goes. Returns what none has read.

        Where patching is allowed, they reload the trained tensors halved, and then take the true ones as they take an
        update. So if a patch misses anything that a reload reaches, the model is no longer what it was.
        """
        halved = list(trained) if self.may_patch else []
        self._layouts = await self.llm.collective_rpc("trace_reload", args=(files, halved))
        if self.may_patch:
            self.patched = patchable(self._layouts, files.keys())
            order = Order(self.staging.path, {})
            order.files = {name: file for name, file in files.items() if name not in self.patched}
            order.copied_files = {name: file for name, file in files.items() if name in self.patched}
            await self._carry_out(self._mailbox.post(order))
        return files.keys() - {name for layout in self._layouts for name in layout["read"]}

    def stop_patching(self) -> None:
        self.may_patch = False
        self.patched = set()

    async def stage(self, slices: Iterable[TensorSlice], checksums: Callable[[], Mapping[str, int]]) -> None:
        """Prepares a version as its slices come. `checksums` then gives those of its whole tensors, if any."""
        await asyncio.wrap_future(self._thread.submit(self._stage, slices, checksums))

    async def load(self) -> None:
        """Brings the workers to the version that was staged last. ValueError if even a reload does not."""
        letter = self._letter
        self._letter = None
        wrong = await self._carry_out(letter or await self._reload_all())
        if wrong and self.patched:
            log.warning(PATCH_FAILED, some_of(wrong))
            self.stop_patching()
            wrong = await self._carry_out(await self._reload_all())
        if wrong:
            raise ValueError(f"{some_of(wrong)} did not match the trainer's checksum after a reload")
        self.is_discarded = False
        self._catching_up = self._thread.submit(self.staging.write, self._take_patches())

    async def load_once(self, slices: Sequence[TensorSlice]) -> None:
        """Reloads snapshots that are no version, and keeps nothing of them on the host."""
        with closing(StagingBuffer()) as staging:
            await asyncio.to_thread(staging.write, slices)
            order = Order(staging.path, staging.tensors, is_lasting=False, reloads=list(staging.tensors))
            await self._carry_out(self._mailbox.post(order))

    def close(self) -> None:
        self._thread.shutdown()
        self.staging.close()
        self._mailbox.close()

    def _stage(self, slices: Iterable[TensorSlice], checksums: Callable[[], Mapping[str, int]]) -> None:
        self._catching_up.result()
        is_first = not self.staging.tensors
        copied: dict[SliceKey, Index] = {}
        try:
            self.staging.write(self._all_but_patches(slices, copied))
        except WeightsLost:  # the snapshot that comes next replaces all that was staged
            self._patches = []
            if is_first:
                self.staging.forget()
            raise
        self._checksums = checksums()
        if is_first:  # which shows the dtypes in which tensors are published
            dtypes = {name: dtype for name, (_, _, dtype) in self.staging.tensors.items()}
            self.patched = patchable(self._layouts, self.patched & held_as_published(self._layouts, dtypes))
        if not self.is_discarded:
            order = self._order(name for name in self.staging.tensors if name not in self.patched)
            order.patches = self._patches
            order.copies = [(*key, extent) for key, extent in copied.items() if key[0] in self.patched]
            self._letter = self._mailbox.post(order)

    def _all_but_patches(self, slices: Iterable[TensorSlice], copied: dict[SliceKey, Index]) -> Iterator[TensorSlice]:
        """What the staging buffer takes at once. It notes the extents of those boxes, which are copied whole.

        A box with a snapshot is one, with any deltas that follow. So are all, once the patches would be too many.
        """
        size = 0
        held: set[SliceKey] = set()
        for each in slices:
            at_once = [each]
            if each.gaps is not None and each.name in self.patched and each.key not in copied and not self.is_discarded:
                size += each.size
                if size <= MAX_PATCH_BYTES:
                    self._patches.append(each)
                    held.add(each.key)
                    continue
            if size > MAX_PATCH_BYTES or each.key in held:  # which comes after those patches
                at_once = [*self._take_patches(), each]
            copied.update({box.key: box.extent for box in at_once})
            yield from at_once

    async def _reload_all(self) -> Letter:
        """The order that needs nothing of what the workers hold."""
        await asyncio.wrap_future(self._catching_up)
        await asyncio.wrap_future(self._thread.submit(self.staging.write, self._take_patches()))
        order = self._order(self.staging.tensors)
        if self.is_discarded:
            # A tied tensor may be published under another name than it is stored by.
            published = self.staging.tensors.keys() | self._files.trained_keys() if self.staging.tensors else ()
            order.files = self._files.keys_besides(published) | self._files.extra_keys()
        return self._mailbox.post(order)

    def _order(self, reloads: Iterable[str]) -> Order:
        order = Order(self.staging.path, self.staging.tensors, reloads=list(reloads))
        order.checked_in_place = [name for name in self._checksums if name in self.patched]
        order.checked_on_arrival = [name for name in self._checksums if name not in self.patched]
        return order

    async def _carry_out(self, letter: Letter) -> list[str]:
        """Returns the tensors that then lack their checksums."""
        reports = await self.llm.collective_rpc("carry_out", args=(letter, self._ranks))
        return mismatched(self._checksums, (entry for report in reports for entry in report))

    def _take_patches(self) -> list[TensorSlice]:
        patches = self._patches
        self._patches = []
        return patches


def held_as_published(layouts: Sequence[WorkerLayout], dtypes: Mapping[str, str]) -> set[str]:
    """The tensors that no worker casts to another dtype."""
    cast = {name for layout in layouts for (name, _, _), dtype in layout["boxes"] if dtype != dtypes.get(name)}
    return dtypes.keys() - cast


def patchable(layouts: Sequence[WorkerLayout], among: Set[str]) -> set[str]:
    """Of these tensors, those that the workers hold whole between them, in plain boxes and in no other form."""
    boxes: defaultdict[str, set[tuple]] = defaultdict(set)
    for (name, offset, extent), _ in (entry for layout in layouts for entry in layout["boxes"]):
        boxes[name].add((tuple(offset), tuple(extent)))
    excluded = {name for layout in layouts for name in layout["derived_from"]}
    shapes = layouts[0]["shapes"]
    for name, shape in shapes.items():
        if name not in among or sum(math.prod(extent) for _, extent in boxes[name]) != math.prod(shape):
            excluded.add(name)
    # Reloading one of a layer's tensors would leave the others uninitialised.
    layers = [entry for layout in layouts for entry in layout["layers"]]
    excluded.update(name for names, is_plain in layers if not is_plain for name in names)
    while others := {name for names, _ in layers if not excluded.isdisjoint(names) for name in names} - excluded:
        excluded |= others
    return shapes.keys() - excluded


def mismatched(checksums: Mapping[str, int], found: Iterable[tuple[Box, int]]) -> list[str]:
    """The tensors whose boxes' checksums do not add up to theirs. A box that several workers hold counts once."""
    boxes: defaultdict[str, dict[tuple, int]] = defaultdict(dict)
    differing = set()
    for (name, offset, extent), value in found:
        if boxes[name].setdefault((*offset, *extent), value) != value:
            differing.add(name)
    return [name for name in checksums if name in differing or add_checksums(boxes[name].values()) != checksums[name]]
