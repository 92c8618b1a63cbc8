"""Finds a source's rows: inline, in files here or behind a URL, in a folder of `save_to_disk`, or on the hub."""

import itertools
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import fsspec

from rljob import usercode
from rljob.data import is_blank
from rljob.data.formats import BATCH_ROWS, Origin, Placed, read_batches, read_file
from rljob.data.harbor import read_tasks, summary, task_folders
from rljob.data.listing import TRAIN, Listing, is_held_out, listed, says
from rljob.errors import UserError
from rljob.redaction import redact
from rljob.storage import filesystem_of
from rljob_api.data import Source
from rljob_api.manifest import is_hub_id

Rows = Callable[[], Iterator[Placed]]  # reads them from the top, each time that it is called

_PIECE = re.compile(r"([^\[\]]*)(\[(?:-?[\d_]+%?)?:(?:-?[\d_]+%?)?\](?:\(\w+\))?)?")
_MIXED_UNITS = re.compile(r"\[-?0*[1-9][\d_]*:.*%\]|%:-?[\d_]+\]")  # `datasets` would take both for percentages


class _Piece(NamedTuple):
    """One of the terms of a `split`, as in `train[:80%]+test`."""

    name: str | None
    bounds: str | None


def read_rows(source: Source, field: str, wanted: Collection[str], notices: list[str]) -> Iterator[Placed]:
    """The rows of the source's split, but for blank ones. `wanted` are the columns that the job uses."""
    reader = _SourceReader(source, field, wanted, notices)
    if source.path and is_hub_id(source.path) and not os.path.exists(source.path):
        yield from _filled(reader.from_hub(source.path))
        return
    pieces = _pieces(source.split, field)
    splits = reader.from_path(source.path, pieces) if source.path else reader.inline(pieces)
    for piece, rows in zip(pieces, splits, strict=True):
        start, stop = _range(piece, rows, field) if piece.bounds else (0, None)
        yield from itertools.islice(_filled(rows()), start, stop)


def _filled(rows: Iterator[Placed]) -> Iterator[Placed]:
    return (placed for placed in rows if not all(map(is_blank, placed[2].values())))


def _pieces(split: str | None, field: str) -> list[_Piece]:
    terms = [_PIECE.fullmatch(term.strip()) for term in (split or "").split("+")]
    pieces = [_Piece(term[1] or None, term[2]) for term in terms if term and (term[0] or not split)]
    if len(pieces) < len(terms) or any(_MIXED_UNITS.search(piece.bounds or "") for piece in pieces):
        raise UserError(
            f"{field}.split is {split!r}. Write a name, and any slice in rows or in whole percentages, "
            "as in train[:1000], train[80%:] or train[:10%]+train[20%:]."
        )
    return pieces


def _range(piece: _Piece, rows: Rows, field: str) -> tuple[int, int]:
    """The rows that a slice takes, which are the same as it would take from a dataset on the hub."""
    from datasets import ReadInstruction

    count = sum(1 for _ in _filled(rows()))
    try:
        (found,) = ReadInstruction.from_spec(f"rows{piece.bounds}").to_absolute({"rows": count})
    except ValueError as error:
        raise UserError(f"{field}.split has the slice {piece.bounds}: {_cause(error)}.") from None
    if found.from_ >= found.to:
        raise UserError(f"{field}.split has the slice {piece.bounds}, which takes none of {count:,} rows. Widen it.")
    return found.from_, found.to


@dataclass(frozen=True)
class _SourceReader:
    """Gives the rows of each piece of a source's `split`, before any slice."""

    source: Source
    field: str
    wanted: Collection[str]
    notices: list[str]

    @property
    def _is_training(self) -> bool:
        return self.field.startswith("data.train")

    def inline(self, pieces: list[_Piece]) -> list[Rows]:
        origin = Origin(f"{self.field}.rows", _manifest_folder())
        rows = [(origin, number, row) for number, row in enumerate(self.source.rows or [], 1)]
        return self._one_table(origin.name, pieces, lambda: iter(rows))

    def from_path(self, location: str, pieces: list[_Piece]) -> list[Rows]:
        is_url = "://" in location
        where = f"{self.field}.path is {redact(location)!r}"
        try:
            filesystem, path = self._open(location) if is_url else (fsspec.filesystem("file"), location)
            if filesystem.isfile(path):  # first, because a file's own name may hold brackets
                address = filesystem.unstrip_protocol(path).partition("?")[0] if is_url else os.path.abspath(path)
                origin = Origin(redact(address) if is_url else path, posixpath.dirname(address))
                return self._one_table(origin.name, pieces, partial(self._read, filesystem, {path: origin}))
            listing = Listing(filesystem, path, location, self.field)
            if listing.is_folder and (tasks := task_folders(listing.root, listing.names)):
                if self.source.subset:
                    raise UserError(f"{self.field}.subset does not choose among tasks. Name the subfolder in path.")
                self.notices.append(f"{self.field}: {listing.shown} gave {summary(listing, tasks)}")
                return self._one_table(redact(location), pieces, partial(read_tasks, filesystem, tasks, is_url))
            folder = f"{self.source.subset}/" if self.source.subset else ""
            for inner in (folder, ""):
                if listing.is_saved_dataset(inner):
                    return self._from_disk(f"{location.rstrip('/')}/{inner}".rstrip("/"), pieces)
        except UserError:
            raise
        except Exception as error:  # each store's client has errors of its own
            raise UserError(f"{where}, which cannot be reached: {_cause(error)}.") from None
        names = listing.data_files(self.source.subset)
        chosen = [listing.of_split(names, piece.name) for piece in pieces]
        self.notices.append(listing.summary([name for each in chosen for name in each]))
        return [
            self._of_one_split(partial(self._read, filesystem, listing.origins(own)), piece, own[0])
            for piece, own in zip(pieces, chosen, strict=True)
        ]

    def _open(self, url: str) -> tuple[fsspec.AbstractFileSystem, str]:
        try:
            return filesystem_of(url)
        except UserError as error:
            raise UserError(f"{self.field}.path: {error}") from None

    def from_hub(self, name: str) -> Iterator[Placed]:
        import datasets

        datasets.disable_progress_bars()
        try:
            loaded = datasets.load_dataset(name, self.source.subset, split=self.source.split)
        except Exception as error:  # the library passes on those of the hub, the network and every file format
            raise UserError(
                f"{self.field}.path: {name!r} is not a file, and loading it from the hub failed: {_cause(error)}. "
                "Check path, subset and split; a private dataset needs HF_TOKEN."
            ) from None
        if isinstance(loaded, dict):
            loaded = loaded[self._split_among(list(loaded), None, name)]
        return self._dataset_rows(loaded, Origin(name, _manifest_folder()))

    def _from_disk(self, location: str, pieces: list[_Piece]) -> list[Rows]:
        import datasets

        datasets.disable_progress_bars()
        loaded = datasets.load_from_disk(location)
        name = redact(location)
        if not isinstance(loaded, dict):
            return self._one_table(name, pieces, partial(self._dataset_rows, loaded, Origin(name, location)))
        self._check_subset(name, name)
        splits = [self._split_among(list(loaded), piece.name, name) for piece in pieces]
        others = listed(split for split in loaded if split not in splits)
        ignored = f" Passed over: {others}." if others else ""
        self.notices.append(f"{self.field}: the folder {name} gave the split {listed(splits)}.{ignored}")
        return [partial(self._dataset_rows, loaded[split], Origin(f"{name}/{split}", location)) for split in splits]

    def _split_among(self, splits: list[str], asked: str | None, name: str) -> str:
        usual = TRAIN if self._is_training else "test"
        split = asked or (splits[0] if len(splits) == 1 else usual)
        if split not in splits:
            raise UserError(f"{self.field}: {name!r} has the splits {listed(splits)}. Set {self.field}.split to one.")
        return split

    def _one_table(self, name: str, pieces: list[_Piece], rows: Rows) -> list[Rows]:
        """A table is one split. It is `train`, as `datasets` calls it, and also whatever its path says.

        For evaluation, a file that does not say `train` may stand in for a hub dataset's `test` or `validation`.
        """
        path = name if self.source.path else ""
        self._check_subset(path, name)
        near = "/".join(path.split("/")[-2:])
        file = posixpath.basename(path)
        stands_in = bool(path) and not self._is_training and not says(file, TRAIN) and len(pieces) == 1
        for piece in pieces:
            is_alike = is_held_out(piece.name or "") and (is_held_out(file) or stands_in)
            if piece.name not in (None, TRAIN) and not says(near, piece.name or "") and not is_alike:
                raise UserError(
                    f"{self.field}.split is {self.source.split!r}, but {name} is one table, with no split "
                    f"{piece.name!r}. To use all its rows, remove it (--set {self.field}.split=null). "
                    "For some of them, write a slice, as in train[80%:]."
                )
            if is_alike and not is_held_out(file):
                self.notices.append(f"{self.field}: {name} has no splits, so it is taken for the split {piece.name!r}.")
        return [self._of_one_split(rows, piece, file) for piece in pieces]

    def _check_subset(self, path: str, name: str) -> None:
        """A local copy may stand in for a hub dataset, as with `--set data.train[0].path=FILE`."""
        subset = self.source.subset
        if subset and not says("/".join(path.split("/")[-2:]), subset):
            self.notices.append(f"{self.field}: {name} has no subsets, so it is taken for the subset {subset!r}.")

    def _of_one_split(self, rows: Rows, piece: _Piece, file: str) -> Rows:
        """Where a split stands for a whole table, its own column `split` must not say otherwise."""
        if self._is_training:
            is_whole = piece.name == TRAIN and not says(file, TRAIN)
        else:
            is_whole = is_held_out(piece.name or "") and not is_held_out(file)

        def checked() -> Iterator[Placed]:
            for origin, number, row in rows():
                own = row.get("split")
                if isinstance(own, str) and (is_held_out(own) if self._is_training else says(own, TRAIN)):
                    raise UserError(
                        f"{origin} {number}: the row's `split` is {own!r}, but {self.field}.split is "
                        f"{self.source.split!r}, and does not choose by a column. Remove it, and use a transform."
                    )
                yield origin, number, row

        return checked if is_whole else rows

    def _read(self, filesystem: fsspec.AbstractFileSystem, origins: dict[str, Origin]) -> Iterator[Placed]:
        for path, origin in origins.items():
            try:
                with filesystem.open(path, "rb") as file:
                    yield from read_file(file, origin, self.source.encoding, self.wanted, self.notices)
            except UserError:
                raise
            except Exception as error:  # each store's client, decompressor and format has errors of its own
                is_damage = not isinstance(error, LookupError | PermissionError | ConnectionError)
                remedy = " Check that the file is whole." if is_damage else ""
                raise UserError(f"{self.field}: cannot read {origin.name}: {_cause(error)}.{remedy}") from None

    def _dataset_rows(self, dataset: Any, origin: Origin) -> Iterator[Placed]:
        return read_batches(dataset.with_format("arrow").iter(BATCH_ROWS), origin, self.wanted)


def _manifest_folder() -> str:
    return usercode.folders[-1] if usercode.folders else os.getcwd()


def _cause(error: BaseException) -> str:
    return redact(" ".join(str(error).split()))[:300].rstrip(".") or type(error).__name__
