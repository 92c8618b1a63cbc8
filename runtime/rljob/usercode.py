"""The user's modules: makes them importable, imports from them, and finds those that a manifest must carry."""

import ast
import asyncio
import atexit
import difflib
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import json
import os
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rljob.errors import UserError
from rljob.processes.lifetime import Watchdog

if TYPE_CHECKING:  # reward processes import this module, and start faster without pydantic
    from rljob_api.job import Spec
    from rljob_api.rewards import Code

_INLINE_ENV = "RLJOB_INLINE_CODE"
REFERENCE = re.compile(r"([^\W\d][\w.-]*):([^\W\d][\w.]*)")

folders: list[str] = []
"""Where the user's files are, in the order in which they are searched."""

_NOT_THE_USERS = {"rljob", "rljob_api", *sys.stdlib_module_names}
_LARGEST_COMMAND_FILE = 2**18  # bytes. A larger one is data, for which a manifest has no room.
_INSTALLED = {"site-packages", "dist-packages"}
# Not searched for `module:name`, since pods' settings hold such words too, as in the image `trainer:latest`.
_POD_FIELDS = {"env", "env_from", "image", "pod_template", "node_pools", "driver", "head", "producers", "consumers"}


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
        rival = os.path.isfile(f"{folder}/{top}.py") and _rival(top, folder)
        if rival:
            raise UserError(f"{field} is {reference!r}, but `{top}` is an installed module ({rival}). Rename {top}.py.")
    try:
        with redirect_stdout(sys.stderr):
            found = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            remedy = local_file_remedy(f"Put {module_name.replace('.', '/')}.py beside the manifest or in code.files.")
            raise UserError(f"{field} is {reference!r}, but there is no module `{module_name}`. {remedy}") from None
        raise UserError(f"{field} is {reference!r}, but importing `{module_name}` failed: {describe(error)}") from None
    for part in name.split("."):
        if not hasattr(found, part):
            close = difflib.get_close_matches(part, dir(found), n=1)
            remedy = f"Did you mean {close[0]}?" if close else "Define it there."
            raise UserError(f"{field} is {reference!r}, but `{module_name}` has no `{name}`. {remedy}")
        found = getattr(found, part)
    return found


def local_file_remedy(usual: str) -> str:
    """What to do about a file that is not found. In a pod it was most likely left behind by `kubectl apply`."""
    from rljob_api.driver import MANAGED_ENV

    if not os.environ.get(MANAGED_ENV):
        return usual
    return "Pods cannot see your own files. Send the job with `kubectl rljob submit JOB.yaml`, which takes them along."


def located(command: list[str]) -> list[str]:
    """The command with whole paths. `python` is our own, and a script is looked for among the user's modules."""
    searched = [*folders, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]

    def find(word: str) -> str:
        paths = (os.path.join(folder, word) for folder in searched if "." in word or "/" in word)
        return next((path for path in paths if os.path.isfile(path)), word)

    program = sys.executable if command[0] in ("python", "python3") else shutil.which(find(command[0]))
    if not program:
        raise UserError(f"there is no program {command[0]!r}. Install it, or give its whole path.")
    return [program, *map(find, command[1:])]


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
    """Loads a source file, and leaves no `__pycache__` beside the manifest."""

    def set_data(self, *args: Any, **kwargs: Any) -> None:
        pass


def _rival(module: str, folder: str) -> str | None:
    """The installed module that has the same name as one in the user's folder."""
    if module in sys.stdlib_module_names:
        return "Python's own"
    installed = [path for path in sys.path if os.path.basename(path) in _INSTALLED]
    found = importlib.machinery.PathFinder.find_spec(module, [path for path in installed if path != folder])
    return found.origin if found else None


def _write_inline(files: dict[str, str]) -> str:
    """A folder with these files, which lasts as long as this process, or the ancestor that wrote the same ones."""
    prefix = f"rljob-code-{hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:16]}-"
    inherited = os.environ.get(_INLINE_ENV, "")
    if os.path.basename(inherited).startswith(prefix) and os.path.isdir(inherited):
        return inherited
    folder = tempfile.mkdtemp(prefix=prefix)
    os.environ[_INLINE_ENV] = folder
    atexit.register(Watchdog([folder]).close)
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        if text.startswith("#!"):
            path.chmod(0o755)
    return folder


def local_modules(spec: "Spec", folder: str) -> dict[str, str]:
    """The files in `folder` that the job refers to and the modules that they import, but for those in `code.files`."""
    texts = _command_files(spec, folder) | module_texts(_named_modules(spec), spec.code.files, [Path(folder)])
    return {name: text for name, text in texts.items() if name not in spec.code.files}


def module_texts(
    modules: Iterable[str], files: Mapping[str, str], folders: Sequence[Path], skipped: Collection[str] = ()
) -> dict[str, str]:
    """These modules and all that they import, from `files` or `folders`, but for the `skipped` packages."""
    texts = {}
    for name, source in sorted(_reached(modules, _encoded(files), folders, skipped).items()):
        try:
            ast.parse(source, name)
            texts[name] = importlib.util.decode_source(source)
        except (SyntaxError, ValueError) as error:
            raise UserError(f"{name} is not valid Python: {error}") from None
    return texts


def user_sources(spec: "Spec", folder: str | None, imported: Iterable[str] = ()) -> dict[str, bytes]:
    """The source of all the job's own code, by file name: inline, beside the manifest, in a ConfigMap or on the path.

    `imported` are modules that were loaded with the job's code, which finds those that no import statement names.
    Of an installed package, only the modules that the job itself names count.
    """
    named = _named_modules(spec)
    homes = [Path(folder).absolute()] if folder else []
    installed: dict[str, bytes] = {}
    for module in named:
        for home in _homes_of(module.partition(".")[0]):
            if home.name in _INSTALLED:
                installed |= {name: (home / name).read_bytes() for name in _files_of(module) if (home / name).is_file()}
            elif home not in homes:
                homes.append(home)
    sources = installed | _encoded(_command_files(spec, folder) if folder else {})
    sources |= _reached(named, _encoded(spec.code.files), homes)
    for module in imported:
        file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
        is_own = module.partition(".")[0] not in _NOT_THE_USERS and not _INSTALLED.intersection(file.parts)
        names = [file.relative_to(home).as_posix() for home in homes if file.is_relative_to(home)]
        if is_own and names and file.suffix == ".py":
            sources.setdefault(names[0], file.read_bytes())
    return dict(sorted((sources | _encoded(spec.code.files)).items()))


def _reached(
    modules: Iterable[str], inline: Mapping[str, bytes], folders: Sequence[Path], skipped: Collection[str] = ()
) -> dict[str, bytes]:
    """These modules and all that they import, as far as they are inline or in these folders."""
    wanted = list(modules)
    sources: dict[str, bytes] = {}
    while wanted:
        for name in _files_of(wanted.pop()):
            path = next((folder / name for folder in folders if (folder / name).is_file()), None)
            if name in sources or name.partition("/")[0] in ("rljob", *skipped) or not (name in inline or path):
                continue
            sources[name] = path.read_bytes() if path and name not in inline else inline[name]
            with suppress(SyntaxError, ValueError):
                wanted += _imports(ast.parse(sources[name], name), package=name.split("/")[:-1])
    return sources


def _command_files(spec: "Spec", folder: str) -> dict[str, str]:
    """The scripts and settings in `folder` that programs' commands name. An installed program is not among them."""
    programs = [agent.program for agent in spec.data.agents(spec.agent).values() if agent.program]
    texts = {}
    for word in (word for program in programs for word in program.command or ()):
        name = word.removeprefix("./")
        path = Path(folder, name)
        is_plain = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", name) and ("." in word or "/" in word)
        if is_plain and os.path.isfile(path) and not (path.parent.parent / "pyvenv.cfg").exists():
            with suppress(UnicodeDecodeError):
                if path.stat().st_size <= _LARGEST_COMMAND_FILE:
                    texts[name] = path.read_bytes().decode()
    return texts


def _encoded(files: Mapping[str, str]) -> dict[str, bytes]:
    return {name: text.encode() for name, text in files.items()}


def _files_of(module: str) -> list[str]:
    """Where a module and its packages may be."""
    parts = module.split(".")
    stems = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
    return [stem + ending for stem in stems for ending in (".py", "/__init__.py")]


def _homes_of(module: str) -> list[Path]:
    """The folders from which a top-level module is imported. Only a namespace package has several."""
    found = None if module in _NOT_THE_USERS else importlib.util.find_spec(module)
    if found is None:
        return []
    return [Path(place).parent for place in found.submodule_search_locations or [found.origin or ""] if place]


def _named_modules(spec: "Spec") -> list[str]:
    return list(_referenced_modules(spec.model_dump(exclude=_POD_FIELDS | {"code"})))


def _referenced_modules(value: Any) -> Iterator[str]:
    """The module of each `module:name`, `script.py` or `-m module` in a value, whatever its field."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key != "rows"]
    if isinstance(value, list):
        for flag, word in pairwise(value):
            if flag == "-m" and re.fullmatch(r"\w+(\.\w+)*", str(word)):
                yield f"{word}.__main__"  # which reaches the module too, if it is no package
        for item in value:
            yield from _referenced_modules(item)
    elif isinstance(value, str) and (parsed := REFERENCE.fullmatch(value)):
        yield parsed[1]
    elif isinstance(value, str) and (parsed := re.fullmatch(r"(?:\./)?(\w[\w/-]*)\.py", value)):
        yield parsed[1].replace("/", ".")


def _imports(tree: ast.AST, package: list[str]) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)
