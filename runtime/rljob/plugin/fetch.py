"""`kubectl rljob fetch`. An item is put together out of sight, and gets its name only once it is whole."""

import hashlib
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rljob.errors import UserError
from rljob.plugin.kubectl import Body, Kubectl
from rljob.plugin.transfer import Connection, StoredFile, amount, connected, is_safe
from rljob.redaction import public_url
from rljob_api.transfer import REPORT

log = logging.getLogger(__name__)

STATE = ".rljob-fetch"
"""In the output folder: which files were fetched, and the whole files of items that were cut short."""

_ONLY_IF_ASKED = ("checkpoints", "exports", "replaced", "attempts")
_RUN = "run.json"
_RECORDS = (_RUN, "profile.json")
# The folders that are of no use in part, each with the files that its writer adds last.
_LAST_FILES = {
    r"model|exports/step-\d+": ["config.json"],
    "adapter": ["adapter_config.json", "adapter_model.safetensors"],
    r"checkpoints/step-\d+": ["manifest.json"],
}
_WEIGHTS = ("model", "adapter", "exports", "checkpoints")

Files = dict[str, StoredFile]


def fetch_items(kubectl: Kubectl, job: Body, items: Sequence[str], output: Path) -> None:
    items = [REPORT if item == "report" else item.rstrip("/") for item in items]
    if unsafe := [item for item in items if not is_safe(item)]:
        raise UserError(f"{unsafe[0]!r} is no path inside a run folder. Name one such as model or exports/step-10.")
    if output.exists() and not output.is_dir():
        raise UserError(f"--output {output} is a file. Name a folder.")
    with connected(kubectl, job) as connection:
        Fetcher(connection, output).fetch(items)


class Fetcher:
    """Copies items of one run folder into one local folder. It replaces only files that are as it left them."""

    def __init__(self, connection: Connection, output: Path) -> None:
        self._connection = connection
        self._folder = connection.run_folder
        self._shown = public_url(self._folder)
        self._output = output
        self._run: dict[str, Any] = {}  # its run.json
        self._record = output / STATE / "files.json"
        # By the mark of each local file, the version of the stored one.
        self._fetched: dict[str, str] = json.loads(self._record.read_text()) if self._record.exists() else {}

    def fetch(self, items: Sequence[str]) -> None:
        files = _usable(self._connection.list(self._folder))
        if not files:
            raise UserError(
                f"{self._shown} holds nothing. A job makes its run folder once it has passed its preflight."
            )
        if _RUN in files:
            self._run = self._read_run(files[_RUN])
        names = {name.partition("/")[0] for name in files} | ({REPORT} if files.keys() & _RECORDS else set())
        # The report comes last, since a run that has only begun may not have one.
        items = items or sorted(names.difference(_ONLY_IF_ASKED), key=lambda name: (name == REPORT, name))
        for item in items:
            if not (item in names or _files_of(item, files)):
                raise UserError(f"{self._shown} has no {item}. {_remedy(item, names)}")
            if not self._is_up_to_date(item, _files_of(item, files)):
                self._replaced_marks(item)  # so that a refusal comes before any copy
        for item in items:
            self._fetch_item(item, _files_of(item, files))
            if item in ("model", "adapter") and not self._run.get("finished"):
                log.warning("The job has trained on since it wrote this %s. Fetch it again once it is complete.", item)

    def _read_run(self, file: StoredFile) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as scratch, suppress(ValueError):  # a damaged run may still have a model
            self._connection.download(self._folder, {_RUN: Path(scratch, _RUN)}, file.size)
            return json.loads(Path(scratch, _RUN).read_bytes())
        return {}

    def _mark(self, root: Path, path: Path) -> str:
        """Changes with a local file, and with the run. Another claim or cluster has run folders of the same names."""
        found = path.lstat()
        name = path.relative_to(root).as_posix()
        return _digest([self._shown, self._run.get("started"), name, found.st_size, found.st_mtime_ns])

    def _local_marks(self, item: str) -> dict[Path, str]:
        """Of all that would be lost with the item's local file or folder."""
        paths = [self._output / item, *sorted((self._output / item).rglob("*"))]
        return {path: self._mark(self._output, path) for path in paths if path.is_symlink() or path.is_file()}

    def _is_up_to_date(self, item: str, files: Files) -> bool:
        marks = self._local_marks(item)
        here = {path: self._fetched[mark] for path, mark in marks.items() if mark in self._fetched}
        return item != REPORT and here == {self._output / name: file.version for name, file in files.items()}

    def _replaced_marks(self, item: str) -> list[str]:
        """Of the files that fetching the item would replace. Raises UserError if one is the user's own."""
        marks = self._local_marks(item)
        if own := [path for path, mark in marks.items() if mark not in self._fetched]:
            raise UserError(
                f"Fetching {item} would remove {own[0]}, which has changed or did not come from this run. "
                "Move it, or give another --output."
            )
        return [*marks.values()]

    def _fetch_item(self, item: str, files: Files) -> None:
        target = self._output / item
        if self._is_up_to_date(item, files):
            log.info("%s is up to date", target)
            return
        version = _digest([self._shown, sorted(files.items())])
        drafts = self._output / STATE / _digest(item)
        for stale in drafts.glob("*"):
            if stale.name != version:
                shutil.rmtree(stale)
        draft = drafts / version
        if item == REPORT:
            self._connection.download_report(self._folder, draft / item)
            files = {item: StoredFile((draft / item).stat().st_size, "")}
        else:
            missing = {name: draft / name for name in files if not (draft / name).exists()}
            self._connection.download(self._folder, missing, sum(files[name].size for name in missing))
        if item.partition("/")[0] in _WEIGHTS:
            now = self._connection.list(self._folder)
            if any(now.get(name) != file for name, file in files.items()):
                raise OSError(f"The job changed {item} while it was copied. Fetch it again.")
        old = self._replaced_marks(item)
        new = {self._mark(draft, draft / name): file.version for name, file in files.items()}
        self._fetched |= new
        self._save_record()
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            target.rename(drafts / "old")
        (draft / item).replace(target)
        for mark in set(old).difference(new):
            del self._fetched[mark]
        self._save_record()
        shutil.rmtree(drafts)
        log.info("Fetched %s (%s)", target, amount([file.size for file in files.values()]))

    def _save_record(self) -> None:
        draft = self._record.with_suffix(".draft")
        draft.write_text(json.dumps(self._fetched))
        draft.replace(self._record)


def _usable(files: Files) -> Files:
    """Without the writers' hidden drafts, and without the models and checkpoints that are not whole yet."""
    usable = {}
    for name, file in files.items():
        folders = ((re.match(f"({pattern})/", name), last) for pattern, last in _LAST_FILES.items())
        is_whole = all(f"{folder[0]}{each}" in files for folder, last in folders if folder for each in last)
        if is_whole and "/." not in f"/{name}":
            usable[name] = file
    return usable


def _files_of(item: str, files: Files) -> Files:
    return {name: file for name, file in files.items() if f"{name}/".startswith(f"{item}/")}


def _remedy(item: str, names: set[str]) -> str:
    if item == "model":
        return (
            "It is written when the job finishes. Until then, fetch an `exports/step-N`, "
            "or `checkpoints` and `run.json` for `rljob export`."
        )
    return f"It has {', '.join(sorted(names))}."


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
