"""Finds a source's rows: inline, in files here or behind a URL, in a folder of `save_to_disk`, or on the hub."""

import glob
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import fsspec

from rljob import usercode
from rljob.data import Row, is_blank
from rljob.data.formats import BATCH_ROWS, Origin, Placed, read_batches, read_file
from rljob.errors import UserError
from rljob.redaction import redact
from rljob_api.data import Source
from rljob_api.manifest import COMPRESSIONS, TABLE_FORMATS, is_hub_id

Rows = Callable[[], Iterator[Placed]]  # reads them from the top, each time that it is called

_PIECE = re.compile(r"([^\[\]]*)(\[(?:-?[\d_]+%?)?:(?:-?[\d_]+%?)?\](?:\(\w+\))?)?")
_MIXED_UNITS = re.compile(r"\[-?0*[1-9][\d_]*:.*%\]|%:-?[\d_]+\]")  # `datasets` would take both for percentages

TRAIN = "train"

_HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_SPLITS = (TRAIN, *_HELD_OUT_SPLITS)
_TRAINING_WORDS = "train(ing)?(set|data)?"
_HELD_OUT_WORDS = f"({'|'.join(_HELD_OUT_SPLITS)}|testing|evaluation|h[eo]ld[_ -]?out)(set|data)?"
_DATA_FILE = re.compile(rf"\.({TABLE_FORMATS})(\.({COMPRESSIONS}))?$", re.IGNORECASE)
_DESCRIPTION = re.compile(r"dataset_(infos?|dict)\.json")  # as `datasets` and LLaMA-Factory write beside the rows
_BESIDE_SAVED_ROWS = re.compile(r"state\.json|cache-\w+\.arrow")  # in a folder of `save_to_disk`
_NAMES_SHOWN = 20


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
            filesystem, path = fsspec.url_to_fs(location) if is_url else (fsspec.filesystem("file"), location)
            if filesystem.isfile(path):  # first, because a file's own name may hold brackets
                address = filesystem.unstrip_protocol(path).partition("?")[0] if is_url else os.path.abspath(path)
                origin = Origin(redact(address) if is_url else path, posixpath.dirname(address))
                return self._one_table(origin.name, pieces, partial(self._read, filesystem, {path: origin}))
            listing = Listing(filesystem, path, location, self.field)
            folder = f"{self.source.subset}/" if self.source.subset else ""
            for inner in (folder, ""):
                if listing.is_saved_dataset(inner):
                    return self._from_disk(f"{location.rstrip('/')}/{inner}".rstrip("/"), pieces)
        except UserError:
            raise
        except ImportError as error:
            raise UserError(f"{where}: {_cause(error)}. S3 needs rljob's s3 extra.") from None
        except Exception as error:  # each store's client has errors of its own
            raise UserError(f"{where}, which cannot be reached: {_cause(error)}.") from None
        names = listing.data_files(self.source.subset)
        chosen = [listing.of_split(names, piece.name) for piece in pieces]
        self.notices.append(listing.summary([name for each in chosen for name in each]))
        return [
            self._of_one_split(partial(self._read, filesystem, listing.origins(own)), piece, own[0])
            for piece, own in zip(pieces, chosen, strict=True)
        ]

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


def says(name: str, word: str) -> bool:
    """Whether a file's or a folder's name has this word in it, as `train-00.parquet` has `train`."""
    return _has(name, re.escape(word))


def is_held_out(name: str) -> bool:
    """Whether a name says that its rows are not for training."""
    return _has(name, _HELD_OUT_WORDS) and not _has(name, _TRAINING_WORDS)


def _has(name: str, pattern: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({pattern})(?![a-z])", name, re.IGNORECASE))


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


class Listing:
    """All the files of a folder or a glob. `root` is the folder above them, and `names` are their paths from there."""

    def __init__(self, filesystem: fsspec.AbstractFileSystem, path: str, location: str, field: str) -> None:
        is_url = "://" in location
        self.field = field
        self.is_folder = filesystem.isdir(path)
        self.shown = f"the folder {redact(location)}" if self.is_folder else redact(location)
        if self.is_folder:
            self.root = filesystem.info(path)["name"].rstrip("/")
            found = sorted(file.removeprefix(self.root) for file in filesystem.find(self.root))
            self.names = [name.lstrip("/") for name in found if "/." not in name]
        else:
            self.root, found = _matches(filesystem, path, is_url)
            self.names = sorted(name for name in found if filesystem.isfile(f"{self.root}/{name}"))
            if not self.names:
                hint = "Check the URL and the credentials." if is_url else "Relative paths start at the manifest."
                raise UserError(f"{field}.path: there is no file {self.shown}. {hint}")
        self._address = filesystem.unstrip_protocol(self.root) if is_url else self.root  # as a row's paths need it

    def is_saved_dataset(self, folder: str) -> bool:
        inside = {name.removeprefix(folder) for name in self.names if name.startswith(folder)}
        return self.is_folder and ("dataset_dict.json" in inside or {"state.json", "dataset_info.json"} <= inside)

    def data_files(self, subset: str | None) -> list[str]:
        """The files that hold the subset's rows. All that a glob matches is taken for data."""
        names = self.names
        if self.is_folder:
            present = set(names)
            names = [name for name in names if _DATA_FILE.search(name) and not _is_bookkeeping(name, present)]
        if not names:
            others = f", only {listed(self.names)}" if self.names else ""
            raise UserError(
                f"{self.field}.path: {self.shown} has no JSON, CSV, TSV, Parquet or Arrow file{others}. Name a file."
            )
        if not subset:
            return names
        if inside := [name for name in names if name.startswith(f"{subset}/")]:
            return inside
        if f"/{subset}/" in f"{self.root}/":
            return names
        folders = listed(dict.fromkeys(name.partition("/")[0] for name in names if "/" in name))
        remedy = f"Its subfolders are {folders}. Name one, or remove it" if folders else "Remove it"
        raise UserError(f"{self.field}.subset is {subset!r}, but {self.shown} has no such subfolder. {remedy}.")

    def of_split(self, names: list[str], split: str | None) -> list[str]:
        """The files of one split. Where no name tells a split, they all are `train`."""
        named = [word for word in _SPLITS if any(says(name, word) for name in names)]
        if not split:
            if self.is_folder and len(named) > 1:
                raise UserError(
                    f"{self.field}.path: {self.shown} holds several splits, in {listed(names)}. "
                    f"Set {self.field}.split, or name a file."
                )
            return self._without_copies(names)
        if chosen := [name for name in names if self._is_of_split(name, split)]:
            return self._without_copies(chosen)
        if not named and (split == TRAIN or says(posixpath.basename(self.root), split)):
            return self._without_copies(names)
        raise UserError(
            f"{self.field}.split is {split!r}, but {self.shown} has no file with that word in its name, only "
            f"{listed(names)}. Name a file, or another split."
        )

    def origins(self, names: list[str]) -> dict[str, Origin]:
        """Each file's origin, by its path."""
        has_training = any(_has(name, _TRAINING_WORDS) for name in names)
        return {
            f"{self.root}/{name}": Origin(
                redact(f"{self._address}/{name}"),
                posixpath.dirname(f"{self._address}/{name}"),
                partition=partition,
                is_held_out=has_training and is_held_out(name),
            )
            for name, partition in zip(names, _partitions(names), strict=True)
        }

    def summary(self, chosen: Sequence[str]) -> str:
        names = list(dict.fromkeys(chosen))
        others = sorted(set(self.names).difference(names), key=lambda name: (not _DATA_FILE.search(name), name))
        ignored = f" Passed over: {listed(others)}." if others else ""
        count = f"{len(names):,} file{'s' * (len(names) != 1)}"
        return f"{self.field}: {self.shown} gave {count}: {listed(names)}.{ignored}"

    def _is_of_split(self, name: str, split: str) -> bool:
        """The innermost name that tells a split decides, so `train_test_split/test.jsonl` is `test` alone."""
        telling = [part for part in name.split("/") if any(says(part, word) for word in (split, *_SPLITS))]
        if "/" in split:
            return says(name, split)
        if not telling or not says(telling[-1], split):
            return False
        if split in _SPLITS:
            others = _HELD_OUT_SPLITS if split == TRAIN else (TRAIN,)
            doubtful = [part for part in telling[:-1] if not says(part, split)] + telling[-1:]
            if other := next((word for word in others if any(says(part, word) for part in doubtful)), None):
                raise UserError(
                    f"{self.field}.split is {split!r}, but {name} in {self.shown} could be of {other!r} too. "
                    "Name the files in `path`, and remove `split`."
                )
        return True

    def _without_copies(self, names: list[str]) -> list[str]:
        """Refuses `train.jsonl` beside `train.jsonl.gz`, and in a folder also beside `train.parquet`."""
        seen: dict[str, str] = {}
        for name in names:
            stem = _DATA_FILE.sub("" if self.is_folder else r".\1", name)
            if (first := seen.setdefault(stem, name)) != name:
                raise UserError(
                    f"{self.field}.path: {self.shown} gives both {first} and {name}, which look like the same rows "
                    "twice. Name one, or use a glob for one format."
                )
        return names


def _matches(filesystem: fsspec.AbstractFileSystem, pattern: str, is_url: bool) -> tuple[str, list[str]]:
    """The folder at which a glob starts, and the paths from there that it matches."""
    if is_url:
        root = posixpath.dirname(re.split(r"[*?\[]", pattern)[0])
        return root, [path.removeprefix(f"{root}/") for path in filesystem.glob(pattern)]
    root = os.path.dirname(os.path.abspath(pattern))
    while not os.path.isdir(root):  # the folders that exist are taken as they are spelt, brackets and all
        root = os.path.dirname(root)
    return root, glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)


def _is_bookkeeping(name: str, names: set[str]) -> bool:
    folder, file = posixpath.split(name)
    is_saved = posixpath.join(folder, "dataset_info.json") in names
    return bool(_DESCRIPTION.fullmatch(file) or (is_saved and _BESIDE_SAVED_ROWS.fullmatch(file)))


def _partitions(names: list[str]) -> list[Row]:
    """Hive's columns, from folders such as `level=3`. A column is of integers if all its values print back as such."""
    partitions: list[Row] = []
    for name in names:
        pairs = (part.partition("=") for part in name.split("/")[:-1])
        partitions.append({unquote(key): unquote(value) for key, equals, value in pairs if key and equals})
    cells = [(partition, key, value) for partition in partitions for key, value in partition.items()]
    null = "__HIVE_DEFAULT_PARTITION__"
    texts = {key for _, key, value in cells if value != null and not re.fullmatch(r"0|-?[1-9][0-9]{0,18}", value)}
    for partition, key, value in cells:
        if value == null:
            partition[key] = None
        elif key not in texts:
            partition[key] = int(value)
    return partitions
