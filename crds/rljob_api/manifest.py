"""Reads a manifest from a file, applies `--set`, and says what is wrong with it."""

import difflib
import glob
import logging
import os
import re
import reprlib
import typing
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, to_jsonable_python

from rljob_api import manifest_yaml
from rljob_api.errors import UserError
from rljob_api.job import RLJob
from rljob_api.profile import RLProfile
from rljob_api.roles import MODEL_SECTIONS
from rljob_api.rollout import SetEvaluation

log = logging.getLogger(__name__)

Key = str | int
Manifest = RLJob | RLProfile
S = TypeVar("S", bound=BaseModel)

TABLE_FORMATS = "jsonl|ndjson|json|csv|tsv|parquet|arrow|feather"  # the extensions of data files, as patterns
COMPRESSIONS = "gz|bz2|xz|zst"

_DATA_SUFFIX = re.compile(rf"\.({TABLE_FORMATS}|{COMPRESSIONS}|txt|xlsx?)$", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PATH_PART = r"""\[\d+\]|\["[^"]+"\]|\['[^']+'\]|[^.\[\]]+"""
_MISTAKES_SHOWN = 8
_MAY_BE_SECRET = {"env", "headers", "url", "command"}  # fields whose values an error does not quote
_OTHER_SAMPLING = ("minp", "repetitionpenalty", "presencepenalty", "frequencypenalty")


def load_job(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> RLJob:
    job = load_manifest(path, overrides)
    if not isinstance(job, RLJob):
        raise UserError(f"{path} holds an RLProfile, but no RLJob. Run it with `rljob profile`.")
    return job


def load_manifest(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Manifest:
    """The validated job or profile, with local paths made absolute from the manifest's folder.

    A path in an override that leads nowhere from there starts at the current folder.
    """
    document = load_document(path, overrides)
    validate(document, str(path))
    make_paths_absolute(document["spec"], os.path.dirname(os.path.abspath(path)), _typed(overrides))
    return validate(document, str(path))


def load_document(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The file's job or profile as it was written, with the overrides applied. Other objects are ignored."""
    # A copy in which each use of a YAML alias is a value of its own, so that it can be changed alone.
    document = to_jsonable_python(_only_job(_objects(path), str(path)))
    document.pop("status", None)  # as in the output of `kubectl get -o yaml`
    for override in overrides:
        _apply(document, override)
    return document


def other_objects(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """What the file holds besides its job, such as a claim."""
    objects = _objects(path)
    job = _only_job(objects, str(path))
    return [to_jsonable_python(found) for found in objects if found is not job]


def validate(document: dict[str, Any], where: str) -> Manifest:
    if str(document.get("kind")).lower() == "rlprofile":
        return validated(RLProfile, document, where)
    return validated(RLJob, document, where)


def validated(root: type[S], document: dict[str, Any], where: str) -> S:
    """The document as a `root`, or a UserError that names each mistake."""
    try:
        return root.model_validate(_without_nulls(document, root))
    except ValidationError as error:
        errors = [each for each in error.errors() if each["type"] != "default_factory_not_called"]  # due to another
    # A misspelt field is also a missing one, and one message is enough.
    meant = {(*e["loc"][:-1], _closest_field(root, e["loc"])) for e in errors if e["type"] == "extra_forbidden"}
    mistakes = [_describe(root, e) for e in errors if not (e["type"] == "missing" and e["loc"] in meant)]
    if len(mistakes) == 1:
        raise UserError(f"{where}: {mistakes[0]}")
    raise UserError("\n  ".join([f"{where} has {len(mistakes)} mistakes:", *mistakes[:_MISTAKES_SHOWN]]))


def is_hub_id(path: str) -> bool:
    """Whether a source's path that is not on this machine names a dataset on the hub."""
    return bool(_HUB_ID.fullmatch(path)) and not _DATA_SUFFIX.search(path)


def _objects(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    try:
        with open(path, "rb") as file:
            text = file.read(manifest_yaml.MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the manifest {path}: {error.strerror}.") from None
    objects: list[Any] = []
    for document in manifest_yaml.parse(text, str(path)):
        is_list = isinstance(document, dict) and str(document.get("kind")).endswith("List")
        if is_list and isinstance(document.get("items"), list):
            objects += document["items"]
        else:
            objects.append(document)
    return [found for found in objects if isinstance(found, dict)]


def _only_job(objects: list[dict[str, Any]], where: str) -> dict[str, Any]:
    jobs = [found for found in objects if found.get("kind") in ("RLJob", "RLProfile")]
    if len(jobs) > 1:
        kinds = " and ".join(sorted({f"{job['kind']}s" for job in jobs}))
        raise UserError(f"{where} holds {len(jobs)} {kinds}. Put each in a file of its own.")
    if jobs:
        return jobs[0]
    if len(objects) == 1 and str(objects[0].get("kind", "RLJob")).lower() in ("rljob", "rlprofile"):
        return objects[0]  # validation says what it lacks
    kinds = ", ".join(str(found.get("kind")) for found in objects) or "no object"
    raise UserError(f"{where} holds {kinds}, but no RLJob. Start with `apiVersion: rljob.dev/v1alpha1`, `kind: RLJob`.")


def _apply(document: dict[str, Any], override: str) -> None:
    path, equals, text = override.partition("=")
    where = f"--set {path[:200]}"  # without the value, which may be a secret
    if not equals or not re.fullmatch(rf"(?>\.?(?:{_PATH_PART}))+", path.strip()):
        raise UserError(f"{where}: write FIELD=VALUE, as in training.steps=5 or data.train[0].limit=100.")
    keys = [part.strip("[]\"'") for part in re.findall(_PATH_PART, path.strip())]
    if keys[0] not in ("spec", "metadata", "apiVersion", "kind"):
        keys.insert(0, "spec")
    if len(keys) > manifest_yaml.MAX_DEPTH:
        raise UserError(f"{where}: a field is at most {manifest_yaml.MAX_DEPTH} levels deep.")
    value = next(iter(manifest_yaml.parse(text, where)), None) if text.strip() else ""
    document[keys[0]] = _with_value(document.get(keys[0]), keys, 1, value, where)


def _with_value(parent: Any, keys: list[str], depth: int, value: Any, where: str) -> Any:
    """`parent`, which is at `keys[:depth]`, with `value` put at `keys`. None stands for what is not there."""
    if depth == len(keys):
        return value
    key = keys[depth]
    name = ".".join(keys[:depth])
    if parent is None:
        if value is None:
            return None
        parent = [] if key.isdecimal() else {}
    if isinstance(parent, dict):
        child = _with_value(parent.get(key), keys, depth + 1, value, where)
        return {k: item for k, item in (parent | {key: child}).items() if k != key or item is not None}
    if not isinstance(parent, list):
        raise UserError(f"{where}: {name} is {_short(parent)}, which has no field `{key}`.")
    if not key.isdecimal() or int(key) > len(parent):
        raise UserError(f"{where}: {name} is a list of {len(parent)}. Give an index up to {len(parent)}, as {name}[0].")
    index = int(key)
    child = _with_value(parent[index] if index < len(parent) else None, keys, depth + 1, value, where)
    return [*parent[:index], *([] if child is None else [child]), *parent[index + 1 :]]


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in typing.get_args(annotation):
        yield from _sections(inner)


def _fields(section: type[BaseModel] | None) -> dict[Key, type[BaseModel] | None]:
    """Each field's name in a manifest, and the section that it holds, if it holds one."""
    fields = section.model_fields if section else {}
    return {field.alias or name: next(_sections(field.annotation), None) for name, field in fields.items()}


def _without_nulls(value: Any, section: type[BaseModel] | None) -> Any:
    """A copy without null fields. The API server takes those for fields left out, and so do we."""
    if section and isinstance(value, list):
        return [_without_nulls(item, section) for item in value]
    if not section or not isinstance(value, dict):
        return value
    fields = _fields(section)
    kept = {key: item for key, item in value.items() if item is not None or key not in fields}
    return {key: _without_nulls(item, fields.get(key)) for key, item in kept.items()}


def _fields_beside(section: type[BaseModel] | None, location: Sequence[Key]) -> list[str]:
    for key in location[:-1]:
        section = section if isinstance(key, int) else _fields(section).get(key)
    return [str(name) for name in _fields(section)]


def _closest_field(root: type[BaseModel], location: Sequence[Key]) -> str | None:
    names = {name.lower(): name for name in _fields_beside(root, location)}
    given = _plain(location[-1])
    # Short names are alike by chance, as topP and stop are, but a slip seldom changes the first letter.
    alike = [name for name in names if name[0] == given[:1]]
    close = difflib.get_close_matches(given, names, n=1, cutoff=0.8)
    close = close or difflib.get_close_matches(given, alike, n=1, cutoff=0.7)
    return names[close[0]] if close else None


def _plain(name: Key) -> str:
    return re.sub("[_-]", "", str(name)[:100]).lower()


def _homes(name: Key, section: type[BaseModel] | None, path: str) -> Iterator[str]:
    """Where else a field of this name exists."""
    for key, inner in _fields(section).items():
        if key == name:
            yield f"{path}.{key}"
        if inner is not SetEvaluation:  # which only repeats fields of `spec.evaluation`
            yield from _homes(name, inner, f"{path}.{key}")


def _describe(root: type[BaseModel], error: ErrorDetails) -> str:
    """One of pydantic's errors, as a sentence that names the field, the value and the remedy."""
    location = error["loc"]
    kind = error["type"]
    field = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:100]}" for key in location).lstrip(".")
    if kind == "extra_forbidden":
        if location == ("spec", "sweep"):
            return "spec.sweep is a field of an RLProfile. Write `kind: RLProfile`, or remove it."
        if _plain(location[-1]) in _OTHER_SAMPLING:
            return f"{field} is not a field: sampling takes no min-p and no penalty. Remove it."
        homes = _homes(location[-1], _fields(root).get("spec"), "spec")
        guess = _closest_field(root, location) or " or ".join(homes)
        if guess:
            return f"{field} is not a field. Did you mean {guess}?"
        return f"{field} is not a field. The fields here are {', '.join(_fields_beside(root, location))}."
    if kind == "missing":
        return f"{field} is missing. Add it."
    if kind == "value_error":
        return f"{field}: {error['ctx']['error']}"
    value = error["input"]
    rule = re.sub(r"^\w+ (?=should)", "it ", error["msg"])
    if kind == "model_type":
        rule = "it should be a mapping of fields"
    remedy = " Put it in quotes." if kind == "string_type" else ""
    if kind == "literal_error":
        close = difflib.get_close_matches(str(value)[:100].lower(), re.findall("'(.*?)'", error["msg"]), n=1)
        remedy = f" Did you mean {close[0]}?" if close else ""
    if _MAY_BE_SECRET.intersection(location) or "://" in repr(value):
        return f"{field} is invalid: {rule}.{remedy}"
    return f"{field} is {_short(value)}, but {rule}.{remedy}"


def _short(value: Any) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = 100
    shortener.maxlevel = 2
    return shortener.repr(value)


def _typed(overrides: Sequence[str]) -> set[str]:
    values = (manifest_yaml.parse(override.partition("=")[2], "--set") for override in overrides)
    return {text for value in values for text in texts_in(value)}


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def _start_of(path: str, folder: str) -> str:
    """Where a path from the command line starts: at the manifest's folder, unless more of it exists from here."""
    parts = os.path.normpath(path).split(os.sep)
    heads = [os.sep.join(parts[:end]) for end in range(1, len(parts) + 1)]
    there, here = (
        sum(os.path.exists(os.path.join(start, head)) or any(glob.iglob(head, root_dir=start)) for head in heads)
        for start in (folder, os.curdir)
    )
    meant = os.path.abspath(os.path.join(folder, path))
    if there == here == len(heads) and os.path.realpath(meant) != os.path.realpath(path):
        log.warning("--set: %s is both here and beside the manifest. Using %s.", path, meant)
    return os.getcwd() if here > there else folder


class LocalPath(NamedTuple):
    """A field of a spec that names neither a URL nor something on the hub."""

    section: dict[str, Any]
    key: str
    holds: Literal["model", "adapter", "run", "data", "axis", "output"]
    path: str  # its value, made absolute


def local_inputs(document: dict[str, Any], path: str | os.PathLike[str], overrides: Sequence[str]) -> list[LocalPath]:
    """The paths that a job reads. It was loaded from the file `path`, with these overrides."""
    found = _local_paths(document["spec"], os.path.dirname(os.path.abspath(path)), _typed(overrides))
    return [place for place in found if place.holds != "output"]


def make_paths_absolute(spec: dict[str, Any], folder: str, typed: Collection[str] = ()) -> None:
    """Makes a spec's local paths start at `folder`, in place. `typed` are the texts from the command line."""
    for place in _local_paths(spec, folder, typed):
        place.section[place.key] = place.path


def _local_paths(spec: dict[str, Any], folder: str, typed: Collection[str]) -> Iterator[LocalPath]:
    for section, key, holds in _path_fields(spec):
        value = section.get(key) if isinstance(section, dict) else None
        if not value or "://" in value:
            continue
        path = os.path.expanduser(value)
        may_be_on_hub = holds in ("model", "adapter", "data")
        if may_be_on_hub and is_hub_id(value) and not os.path.exists(os.path.join(folder, path)):
            continue
        start = _start_of(path, folder) if holds != "output" and value in typed and not os.path.isabs(path) else folder
        yield LocalPath(section, key, holds, os.path.normpath(os.path.join(start, path)))


def _path_fields(spec: dict[str, Any]) -> Iterator[tuple[Any, str, Any]]:
    """Each field that may hold a path: its section, if the spec has it, its key, and what it holds."""
    sweep = spec.get("sweep") or {}
    owners = (spec, *map(spec.get, MODEL_SECTIONS), *(spec.get("rewards") or []))
    models = [owner["model"] for owner in owners if owner and owner.get("model")]
    for model in filter(None, (*models, *(sweep.get("models") or []))):
        yield model, "name", "model"
        yield model.get("lora"), "path", "adapter"
    yield spec.get("checkpoint"), "resumeFrom", "run"
    yield (spec.get("tracking") or {}).get("tensorboard"), "path", "output"
    data = spec.get("data") or {}
    for source in (*(data.get("train") or []), *(data.get("eval") or [])):
        yield source, "path", "data"
    for dataset in sweep.get("datasets") or []:
        yield dataset.get("source"), "path", "data"
    for axis in sweep.get("files") or {}:
        yield sweep["files"], axis, "axis"
