"""Which of a job's files are on this machine, and the folder, named by their content, that each input goes to.

Changed files get another folder, so an upload never alters what a running job reads. Unchanged ones get the same, so a
job that is submitted again has the same spec, and resumes.
"""

import glob
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from rljob.errors import UserError
from rljob.plugin.kubectl import Body
from rljob.plugin.transfer import LocalFile
from rljob_api.manifest import LocalPath
from rljob_api.pods import CACHE_MOUNT, STORAGE_MOUNT

_HARBOR_TASK = "task.toml"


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
        files = [*_walk(path, frozenset(), keep_hidden=False)]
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
    if place.holds == "data" and not path.is_dir():
        field = place.section.get("imagesField", (spec.get("data") or {}).get("imagesField"))
        files += {image for file in files for image in _images_of(file, field)}
        start = Path(os.path.commonpath([start, *(file.parent for file in files)]))
    if place.holds == "run" and path.parent.name == "checkpoints":  # a fork reads the run's record too
        start = path.parents[2]
        files += [file for file in path.parents[1].iterdir() if file.is_file()]
    named = {file.relative_to(start).as_posix(): _described(file) for file in files}
    return Upload(place, named, path.relative_to(start).as_posix())


def _mount_paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("mountPath"), str):
        yield value["mountPath"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _mount_paths(item)


def _walk(folder: Path, above: frozenset[Path], keep_hidden: bool) -> Iterator[Path]:
    """Links are followed, as a hub's cache needs. Hidden files such as `.git` and `.env` stay, but for a task's own."""
    if folder.resolve() in above:
        return
    above |= {folder.resolve()}
    for path in sorted(folder.iterdir()):
        if path.name == "__pycache__" or (path.name.startswith(".") and not keep_hidden):
            continue
        if path.is_dir():
            yield from _walk(path, above, keep_hidden or (folder / _HARBOR_TASK).exists())
        elif path.is_file():
            yield path


def _images_of(file: Path, field: str | None) -> Iterator[Path]:
    """The images that a data file's rows name by relative paths."""
    from rljob.data.formats import Origin, read_file
    from rljob.data.images import as_image, images_column

    with file.open("rb", buffering=0) as raw:
        rows = (row for _, _, row in read_file(raw, Origin(str(file), str(file.parent)), None, (), []))
        first = next(rows, {})
        field = images_column(first) if field is None else field
        for row in chain([first], rows) if field else ():
            value = _cell(row, field or "")
            for each in filter(None, value if isinstance(value, list) else [value]):
                name = as_image(each, "") if isinstance(each, str | dict) else None
                if isinstance(name, str) and not os.path.isabs(name) and os.path.isfile(file.parent / name):
                    yield Path(os.path.normpath(file.parent / name))


def _cell(row: Any, field: str) -> Any:
    if field in row:
        return row[field]
    for key in field.split("."):
        row = row.get(key) if isinstance(row, dict) else None
    return row


@cache
def _described(path: Path) -> LocalFile:
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise UserError(f"The name of {str(path)!a} is not UTF-8, which a pod needs. Rename it.") from None
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return LocalFile(path, file.tell(), digest, bool(path.stat().st_mode & 0o100))
