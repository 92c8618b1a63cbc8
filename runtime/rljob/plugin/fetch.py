"""`kubectl rljob fetch`. An item is put together out of sight, and gets its name only once it is whole."""

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from rljob.errors import UserError
from rljob.plugin.kubectl import Body, Kubectl
from rljob.plugin.transfer import Connection, StoredFile, amount, connected, is_safe
from rljob.redaction import public_url
from rljob_api.transfer import REPORT

log = logging.getLogger(__name__)

STATE = ".rljob-fetch"
"""In the output folder: which items were fetched from where, and the whole files of those that were cut short."""

_ONLY_IF_ASKED = ("checkpoints", "exports", "replaced", "attempts")
_RECORDS = ("run.json", "profile.json")
# The folders that are of no use in part, each with the file that its writer adds last.
_LAST_FILES = {r"model|exports/step-\d+": "config.json", r"checkpoints/step-\d+": "manifest.json"}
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
    """Copies items of one run folder into one local folder. It replaces only what it has put there itself."""

    def __init__(self, connection: Connection, output: Path) -> None:
        self._connection = connection
        self._folder = connection.run_folder
        self._shown = public_url(self._folder)
        self._output = output
        self._record = output / STATE / "items.json"
        self._fetched: dict[str, list[str]] = json.loads(self._record.read_text()) if self._record.exists() else {}

    def fetch(self, items: Sequence[str]) -> None:
        files = _usable(self._connection.list(self._folder))
        if not files:
            raise UserError(
                f"{self._shown} holds nothing. A job makes its run folder once it has passed its preflight."
            )
        names = {name.partition("/")[0] for name in files} | ({REPORT} if files.keys() & _RECORDS else set())
        # The report comes last, since a run that has only begun may not have one.
        items = items or sorted(names.difference(_ONLY_IF_ASKED), key=lambda name: (name == REPORT, name))
        for item in items:
            if not (item in names or _files_of(item, files)):
                raise UserError(f"{self._shown} has no {item}. {_remedy(item, names)}")
            self._check_ours(item)
        for item in items:
            self._fetch_item(item, _files_of(item, files))

    def _check_ours(self, item: str) -> None:
        target = self._output / item
        ours = {self._output / name for name, (folder, _) in self._fetched.items() if folder == self._shown}
        inside = target.rglob("*") if target.is_dir() else [target] if target.exists() else []
        if any(ours.isdisjoint((path, *path.parents)) for path in inside if not path.is_dir()):
            raise UserError(f"{target} exists, and was not fetched from this run. Remove it, or give another --output.")

    def _fetch_item(self, item: str, files: Files) -> None:
        target = self._output / item
        version = _digest([self._shown, sorted(files.items())])
        is_here = all((self._output / name).is_file() for name in files)
        if item != REPORT and is_here and self._fetched.get(item) == [self._shown, version]:
            log.info("%s is up to date", target)
            return
        drafts = self._output / STATE / _digest(item)
        for stale in drafts.glob("*"):
            if stale.name != version:
                shutil.rmtree(stale)
        draft = drafts / version
        if item == REPORT:
            self._connection.download_report(self._folder, draft / item)
            sizes = [(draft / item).stat().st_size]
        else:
            missing = {name: draft / name for name in files if not (draft / name).exists()}
            self._connection.download(self._folder, missing, sum(files[name].size for name in missing))
            sizes = [file.size for file in files.values()]
        if item.partition("/")[0] in _WEIGHTS:
            now = self._connection.list(self._folder)
            if any(now.get(name) != file for name, file in files.items()):
                raise OSError(f"The job changed {item} while it was copied. Fetch it again.")
        self._fetched[item] = [self._shown, ""]
        self._save_record()
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            target.rename(drafts / "old")
        (draft / item).replace(target)
        self._fetched[item] = [self._shown, version]
        self._save_record()
        shutil.rmtree(drafts)
        log.info("Fetched %s (%s)", target, amount(sizes))

    def _save_record(self) -> None:
        draft = self._record.with_suffix(".draft")
        draft.write_text(json.dumps(self._fetched))
        draft.replace(self._record)


def _usable(files: Files) -> Files:
    """Without the writers' hidden drafts, and without the models and checkpoints that are not whole yet."""
    usable = {}
    for name, file in files.items():
        folders = ((re.match(f"({pattern})/", name), last) for pattern, last in _LAST_FILES.items())
        is_whole = all(f"{folder[0]}{last}" in files for folder, last in folders if folder)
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
