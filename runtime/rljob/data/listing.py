"""Chooses a split's files in a folder or a glob, by what their names say."""

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

import fsspec

from rljob.data import Row
from rljob.data.formats import Origin
from rljob.errors import UserError
from rljob.redaction import redact
from rljob.usercode import local_file_remedy
from rljob_api.manifest import COMPRESSIONS, TABLE_FORMATS

TRAIN = "train"

_HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_SPLITS = (TRAIN, *_HELD_OUT_SPLITS)
_TRAINING_WORDS = "train(ing)?(set|data)?"
_HELD_OUT_WORDS = f"({'|'.join(_HELD_OUT_SPLITS)}|testing|evaluation|h[eo]ld[_ -]?out)(set|data)?"
_DATA_FILE = re.compile(rf"\.({TABLE_FORMATS})(\.({COMPRESSIONS}))?$", re.IGNORECASE)
_DESCRIPTION = re.compile(r"dataset_(infos?|dict)\.json")  # as `datasets` and LLaMA-Factory write beside the rows
_BESIDE_SAVED_ROWS = re.compile(r"state\.json|cache-\w+\.arrow")  # in a folder of `save_to_disk`
_NAMES_SHOWN = 20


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
                local_hint = local_file_remedy("Relative paths start at the manifest.")
                hint = "Check the URL and the credentials." if is_url else local_hint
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
