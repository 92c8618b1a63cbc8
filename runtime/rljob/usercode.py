"""Makes the user's modules importable, and imports from them."""

import asyncio
import atexit
import contextlib
import difflib
import hashlib
import importlib
import importlib.machinery
import inspect
import json
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rljob.errors import UserError
from rljob.processes.lifetime import Watchdog

if TYPE_CHECKING:  # reward processes import this module, and start faster without pydantic
    from rljob_api.rewards import Code

_INLINE_ENV = "RLJOB_INLINE_CODE"
REFERENCE = re.compile(r"([^\W\d][\w.-]*):([^\W\d][\w.]*)")

folders: list[str] = []
"""Where the user's files are, in the order in which they are searched."""


def install(code: "Code", folder: str | None) -> None:
    """Makes `code.files`, and then the manifest's folder, importable here and in the processes started from here."""
    found = [_write_inline(code.files)] if code.files else []
    if folder and os.path.isdir(folder):
        found.append(os.path.abspath(folder))
    # PYTHONPATH comes before the standard library, where a user's `random.py` would break every child process.
    harmless = [path for path in found if not any(_rival(file.stem, path) for file in Path(path).glob("*.py"))]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, inherited + harmless)))
    search(found)


def search(paths: list[str]) -> None:
    """Imports from these folders too, after the installed packages."""
    folders[:] = paths
    for path in paths:
        if path not in sys.path:
            sys.path.append(path)
        sys.path_importer_cache[path] = importlib.machinery.FileFinder(
            path,
            (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES),
            (_LoaderWithoutCache, importlib.machinery.SOURCE_SUFFIXES),
        )


def load(reference: str, field: str) -> Any:
    """What `module:name` refers to. `field` is where the manifest says it."""
    parsed = REFERENCE.fullmatch(reference)
    if not parsed or parsed[1].endswith(".py"):
        raise UserError(f"{field} is {reference!r}, but should be module:name, as in rewards:score for rewards.py.")
    module_name, name = parsed.groups()
    top = module_name.partition(".")[0]
    for folder in folders:
        if os.path.isfile(f"{folder}/{top}.py") and (rival := _rival(top, folder)):
            raise UserError(f"{field} is {reference!r}, but `{top}` is an installed module ({rival}). Rename {top}.py.")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            found = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise UserError(
                f"{field} is {reference!r}, but there is no module `{module_name}`. "
                f"Put {module_name.replace('.', '/')}.py beside the manifest or in code.files."
            ) from None
        raise UserError(f"{field} is {reference!r}, but importing `{module_name}` failed: {describe(error)}") from None
    for part in name.split("."):
        if not hasattr(found, part):
            close = difflib.get_close_matches(part, dir(found), n=1)
            remedy = f"Did you mean {close[0]}?" if close else "Define it there."
            raise UserError(f"{field} is {reference!r}, but `{module_name}` has no `{name}`. {remedy}")
        found = getattr(found, part)
    return found


def with_environment(text: str, field: str) -> str:
    """Fills in each `${NAME}`, so that a secret need not stand in the manifest."""

    def value(variable: re.Match[str]) -> str:
        if variable[1] not in os.environ:
            raise UserError(f"{field} uses {variable[0]}, which is not set. Export it, or add it to spec.env.")
        return os.environ[variable[1]].strip()

    return re.sub(r"\$\{(\w+)\}", value, text)


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def followed_by(call: Callable[..., Any], finish: Callable[..., Any], awaits: bool) -> Callable[..., Any]:
    """A function that gives `finish` the result of `call`, and then its arguments. It is async if `awaits`."""

    async def call_async(*arguments: Any) -> Any:
        result = call(*arguments)
        return finish(await result if inspect.isawaitable(result) else result, *arguments)

    def call_sync(*arguments: Any) -> Any:
        result = call(*arguments)
        # A sync decorator hides that a function is async, until it returns a coroutine.
        return finish(asyncio.run(result) if inspect.iscoroutine(result) else result, *arguments)

    return call_async if awaits else call_sync


def describe(error: BaseException) -> str:
    """An error in one line, with the last place in the user's files that it went through."""
    if isinstance(error, UserError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if os.path.dirname(frame.filename) in folders]
    place = f" ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {str(error)[:1000]}".removesuffix(": ") + place


class _LoaderWithoutCache(importlib.machinery.SourceFileLoader):
    def set_data(self, *args: Any, **kwargs: Any) -> None:
        """Leaves no `__pycache__` beside the manifest."""


def _rival(module: str, folder: str) -> str | None:
    """The installed module that has the same name as one in the user's folder."""
    if module in sys.stdlib_module_names:
        return "Python's own"
    installed = [path for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages")]
    found = importlib.machinery.PathFinder.find_spec(module, [path for path in installed if path != folder])
    return found.origin if found else None


def _write_inline(files: dict[str, str]) -> str:
    """A folder with these files, which lasts as long as this process, or the ancestor that wrote the same ones."""
    prefix = f"rljob-code-{hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:16]}-"
    inherited = os.environ.get(_INLINE_ENV, "")
    if os.path.basename(inherited).startswith(prefix) and os.path.isdir(inherited):
        return inherited
    folder = os.environ[_INLINE_ENV] = tempfile.mkdtemp(prefix=prefix)
    atexit.register(Watchdog([folder]).close)
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return folder
