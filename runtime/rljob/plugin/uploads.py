"""Which of a job's files are on this machine, and the folder, named by their content, that each input goes to.

Changed files get another folder, so an upload never alters what a running job reads. Unchanged ones get the same, so a
job that is submitted again has the same spec, and resumes.
"""

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import fsspec

from rljob.data.formats import Origin, read_file
from rljob.data.harbor import CONFIG_FILE
from rljob.data.images import images_column
from rljob.data.listing import TRAIN, Listing, says
from rljob.data.prompts import look_up
from rljob.errors import UserError
from rljob.plugin.kubectl import Body
from rljob.plugin.transfer import LocalFile
from rljob_api.manifest import LocalPath, texts_in
from rljob_api.pods import CACHE_MOUNT, STORAGE_MOUNT

_ROWS_SEARCHED = 1000  # for a first image, where the job names no column of them


@dataclass(frozen=True)
class Upload:
    """One input of a job, with all its files."""

    place: LocalPath
    files: dict[str, LocalFile]  # by their paths in the upload's folder
    inner_path: str  # the field's value, from that folder

    @property
    def folder_name(self) -> str:
        content = sorted((name, file.digest, file.is_executable) for name, file in self.files.items())
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


def upload_of(place: LocalPath, spec: Body) -> Upload | None:
    """None if the path is one that the pods are to find for themselves. Raises UserError if nobody could."""
    written = place.section[place.key]
    path = Path(place.path)
    if os.path.isabs(written) and any(map(path.is_relative_to, (STORAGE_MOUNT, CACHE_MOUNT, *_mount_paths(spec)))):
        return None
    if path.is_dir():
        files = [*_walk(path, frozenset(), is_data=place.holds == "data", in_task=False)]
        start = path.parent
    elif path.is_file():
        files = [path]
        start = path.parent
    else:
        # The folders that exist are taken as they are spelt, and their names may tell a split.
        root = next(parent for parent in path.parents if parent.is_dir())
        matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
        files = [root / name for name in matches if (root / name).is_file()]
        start = root.parent
    if not files:
        if os.path.isabs(written) and not path.exists():
            return None  # in the image, perhaps
        raise UserError(
            f"The job names {written}, but there is no file at {path}. Relative paths start at the manifest."
        )
    if place.holds in ("model", "adapter") and spec["storage"].get("uri"):
        raise UserError(
            f"The {place.holds} {written} is on this machine, and pods cannot load one from storage.uri. "
            "Put it on the hub, or give the job a storage.persistentVolumeClaim."
        )
    images: dict[Path, Path] = {}
    if place.holds == "data":
        tables = _tables_in(path, files) if path.is_dir() else [*files]
        files += tables  # a broken link among them is refused, as the job would refuse it
        settings = (spec.get("data") or {}) | {key: value for key, value in place.section.items() if value is not None}
        # The path by which a row reaches its image may pass through a link, where the upload has a plain folder.
        images = {Path(os.path.normpath(image)): image for table in tables for image in _images_of(table, settings)}
        if _tells_split(start.name, place.section):
            start = start.parent
        start = Path(os.path.commonpath([start, *(image.parent for image in images)]))
    if place.holds == "run" and path.parent.name == "checkpoints":  # a fork reads the run's record too
        start = path.parents[2]
        files += [file for file in path.parents[1].iterdir() if file.is_file()]
    sources = images | {file: file for file in files}
    named = {name.relative_to(start).as_posix(): _described(file) for name, file in sources.items()}
    return Upload(place, named, path.relative_to(start).as_posix())


def _mount_paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("mountPath"), str):
        yield value["mountPath"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _mount_paths(item)


def _walk(folder: Path, above: frozenset[Path], is_data: bool, in_task: bool) -> Iterator[Path]:
    """Hidden files such as `.git` and `.env` stay behind, but for a task's own.

    Links are followed, as a hub's cache needs. But a job looks for no rows in a linked folder, and would in its copy.
    """
    if folder.resolve() in above:
        return
    above |= {folder.resolve()}
    leads_into_task = in_task or (folder / CONFIG_FILE).exists()
    for path in sorted(folder.iterdir()):
        if path.name == "__pycache__" or (path.name.startswith(".") and not in_task):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and (leads_into_task or not (is_data and path.is_symlink())):
            yield from _walk(path, above, is_data, leads_into_task)


def _tables_in(folder: Path, files: list[Path]) -> list[Path]:
    """The files of a folder that a job may read rows from."""
    if all(file.name != CONFIG_FILE for file in files):
        with suppress(UserError):  # the preflight says what the folder lacks
            listing = Listing(fsspec.filesystem("file"), str(folder), str(folder), "data")
            return [folder / name for name in listing.data_files(None)]
    return []


def _tells_split(folder: str, source: Body) -> bool:
    """Whether a folder's name is what lets the job find the source's split or subset in it."""
    words = {*re.split(r"\[.*?\]|[+\s]", source.get("split") or ""), source.get("subset") or ""} - {"", TRAIN}
    return any(says(folder, word) for word in words)


def _images_of(table: Path, settings: Body) -> set[Path]:
    """The images that a file's rows name by relative paths: in the job's column for them, or else by their suffix."""
    field = settings.get("imagesField")
    wanted = [settings.get("promptField") or "prompt", *filter(None, [field])]
    images: set[Path] = set()
    # The preflight reports a file that cannot be read, and only if the job uses it.
    with suppress(Exception), table.open("rb", buffering=0) as raw:
        rows = read_file(raw, Origin(str(table), str(table.parent)), settings.get("encoding"), wanted, [])
        for number, (_, _, row) in enumerate(rows):
            if number == _ROWS_SEARCHED and not (field or images):
                break
            names = [text for text in texts_in(row) if images_column({"image": text})]
            names += texts_in(look_up(row, field)) if field else ()
            paths = (os.path.join(table.parent, name) for name in names if not os.path.isabs(name))
            images.update(map(Path, filter(os.path.isfile, paths)))
    return images


@cache
def _described(path: Path) -> LocalFile:
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise UserError(f"The name of {str(path)!a} is not UTF-8, which a pod needs. Rename it.") from None
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return LocalFile(path, file.tell(), digest, bool(path.stat().st_mode & 0o100))
    except (FileNotFoundError, PermissionError) as error:
        cause = "it is a link to nothing" if path.is_symlink() and not path.exists() else error.strerror
        raise UserError(f"Cannot upload {path}: {cause}. Mend it, or move it away.") from None
