"""Tells runs from sweeps, and names them."""

import json
from collections.abc import Sequence

from rljob.core.formats import check_version
from rljob.driver.run_folder import RunFolder
from rljob.errors import UserError
from rljob.report.run import Run, read_run
from rljob.report.sweep import Sweep, read_sweep
from rljob.storage import Folder

RUN, SWEEP = "run.json", "profile.json"
MAX_RUNS = 10  # that colours can tell apart


def read_folders(locations: Sequence[str]) -> tuple[list[Run], list[Sweep]]:
    folders = list({folder.url: folder for folder in map(Folder, locations)}.values())
    try:
        records = [_record_of(folder) for folder in folders]
        if (count := records.count(RUN)) > MAX_RUNS:
            raise UserError(f"A report compares up to {MAX_RUNS} runs, and these are {count}. Name fewer.")
        found = list(zip(names_of([folder.url for folder in folders]), folders, records, strict=True))
        runs = [read_run(name, RunFolder(folder.url)) for name, folder, record in found if record == RUN]
        return runs, [_sweep(name, folder) for name, folder, record in found if record == SWEEP]
    except PermissionError as error:
        raise UserError(f"A folder cannot be read: {error}. Check your access to it.") from error


def names_of(urls: Sequence[str]) -> list[str]:
    """The shortest endings that tell the folders apart."""
    paths = [url.split("/") for url in urls]

    def name(path: list[str]) -> str:
        others = [other for other in paths if other != path]
        length = next(size for size in range(1, len(path) + 2) if all(o[-size:] != path[-size:] for o in others))
        return "/".join(path[-length:])

    return [name(path) for path in paths]


def _record_of(folder: Folder) -> str:
    for record in (RUN, SWEEP):
        if folder.has(record):
            return record
    if not (names := folder.names()):
        raise UserError(f"{folder} is no folder, or is empty. Name a folder that `rljob run` or `rljob profile` wrote.")
    inner = next((name for name in names[:20] if (folder / name).has(RUN) or (folder / name).has(SWEEP)), None)
    remedy = f"Did you mean {folder / inner}?" if inner else "Name a folder that `rljob run` or `rljob profile` wrote."
    raise UserError(f"{folder} has no {RUN} or {SWEEP}. {remedy}")


def _sweep(name: str, folder: Folder) -> Sweep:
    try:
        check_version(record := json.loads(folder.read(SWEEP)), folder)
        return read_sweep(name, folder, record)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is no sweep that this rljob can read ({error!r}). Run the sweep again.") from error
