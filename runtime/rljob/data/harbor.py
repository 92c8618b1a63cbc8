"""Reads folders in Harbor's task format, a row for each. `containers/harbor.py` says what the rows then mean."""

import json
import posixpath
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator

import fsspec

from rljob.containers.harbor import FOLDER_COLUMN, TASK_COLUMN
from rljob.data.formats import Origin, Placed
from rljob.data.listing import Listing, listed
from rljob.errors import UserError
from rljob.redaction import redact

CONFIG_FILE = "task.toml"

# Comments at the top, by which a benchmark's text is recognised in training data. No agent is shown them.
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t\r]*\n)*(?:[ \t\r]*\n)*", re.IGNORECASE)
_ENTRYPOINT = re.compile(r"^[ \t]*ENTRYPOINT[ \t]+(.*)", re.IGNORECASE | re.MULTILINE)
_CONTINUATION = re.compile(r"\\[ \t\r]*\n")
_TELLING_FILE = re.compile(r"instruction\.md|(environment|tests|solution)/[^/]+")


def task_folders(root: str, names: list[str]) -> dict[str, list[str]]:
    """The tasks at or under `root`, each with the paths from there of its files. `names` are all files under `root`."""
    configs = {posixpath.dirname(name) for name in names if posixpath.basename(name) == CONFIG_FILE}
    tasks: dict[str, list[str]] = defaultdict(list)
    for name in names if configs else ():
        parts = name.split("/")
        for depth in range(len(parts)):
            if "/".join(parts[:depth]) in configs:  # the outermost, since a task's files may hold a task
                tasks["/".join([root, *parts[:depth]])].append("/".join(parts[depth:]))
                break
    return dict(sorted(tasks.items()))


def summary(listing: Listing, tasks: dict[str, list[str]]) -> str:
    inside = {f"{folder}/{file}" for folder, files in tasks.items() for file in files}
    others = listed(name for name in listing.names if f"{listing.root}/{name}" not in inside)
    return f"{len(tasks):,} of Harbor's tasks." + (f" Passed over: {others}." if others else "")


def read_tasks(filesystem: fsspec.AbstractFileSystem, tasks: dict[str, list[str]], is_url: bool) -> Iterator[Placed]:
    for number, (folder, files) in enumerate(tasks.items(), 1):
        location = filesystem.unstrip_protocol(folder) if is_url else folder
        name = posixpath.basename(folder)
        try:
            texts = {
                file: filesystem.cat_file(f"{folder}/{file}").decode("utf-8-sig")
                for file in (CONFIG_FILE, "instruction.md", "environment/Dockerfile")
                if file in files
            }
            config = json.loads(json.dumps(tomllib.loads(texts[CONFIG_FILE]), default=str))  # TOML has dates
        except (OSError, ValueError) as error:
            raise UserError(f"{redact(location)} cannot be read as a Harbor task: {error}. Mend it.") from None
        telling = {file for file in files if _TELLING_FILE.fullmatch(file)}
        telling |= {"environment/" for file in files if file.startswith("environment/")}
        hidden = (f"{inner}/.harborignore" for inner in ("tests", "solution"))  # which no listing shows
        telling |= {file for file in hidden if filesystem.exists(f"{folder}/{file}")}
        instructions = _CONTINUATION.sub("", texts.get("environment/Dockerfile", ""))
        task = {
            "name": name,
            "config": config,
            "files": sorted(telling),
            "entrypoint": "".join(_ENTRYPOINT.findall(instructions)[-1:]),
        }
        # A task of several steps has no instruction of its own. It is refused later, unless a transform leaves it out.
        prompt = _CANARY.sub("", texts.get("instruction.md", name))
        # The folder is a partition's column, so that the data's fingerprint stays the same when it moves.
        origin = Origin(redact(location), location, unit="task", partition={FOLDER_COLUMN: location})
        yield origin, number, {"prompt": prompt, "task": name, TASK_COLUMN: task}
