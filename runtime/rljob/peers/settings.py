"""A peer's settings, the record of what an import could not carry over, and the manifest that comes of them."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rljob.core.recipe import check_recipe
from rljob.errors import UserError
from rljob_api import manifest_yaml
from rljob_api.job import RLJob
from rljob_api.manifest import validated
from rljob_api.schema import MAX_NAME_LENGTH

Fields = dict[str, Any]
"""A section of a manifest. A field that is None, or a section with no field, is left out in the end."""

# Their values are the user's own, in which a null or an empty mapping means something.
_VERBATIM = ("args", "configOverrides", "chatTemplateArgs", "filter", "tensorboard")


class Note(NamedTuple):
    """What the job does otherwise than the peer did."""

    subject: str  # a setting, or else a few words
    text: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.text}"


@dataclass(frozen=True)
class Imported:
    """A valid manifest, and all in which it departs from the peer's settings."""

    manifest: dict[str, Any]
    notes: list[Note]


@dataclass(frozen=True)
class Peer:
    """What is known of a peer's settings, by their dotted names."""

    name: str
    defaults: Mapping[str, Any]  # of those that are carried over, wherever the peer itself heeds them
    lacking: Mapping[str, tuple[Any, str]]  # those with no counterpart: the one value that we match, and what we do
    machinery: re.Pattern[str]  # those that change only how the peer works, and not what is learnt


class Settings:
    """What the user wrote, over the peer's defaults. Each accessor refuses a value of another type."""

    def __init__(self, peer: Peer, written: Mapping[str, Any]) -> None:
        self._peer = peer
        self._written = written
        self._settled: set[str] = set()
        self._notes: list[Note] = []

    def is_written(self, key: str) -> bool:
        return self._written.get(key) is not None

    def value(self, key: str) -> Any:
        value = self._written.get(key, self._peer.defaults[key])
        if isinstance(value, str) and (unresolved := re.search(r"\$\{[^}]*\}", value)):
            raise UserError(f"{key} uses {unresolved[0]}, which has no value here. Write the value itself.")
        return value

    def flag(self, key: str) -> bool:
        return bool(self._typed(key, (bool, int), "true or false"))

    def number(self, key: str) -> float:
        """The value, or 0 for null."""
        return self._typed(key, (int, float), "a number") or 0

    def count(self, key: str) -> int:
        """The value, or 0 for null and for a negative one, with which the peers turn a setting off."""
        return max(0, self._typed(key, (int,), "a whole number") or 0)

    def size(self, key: str) -> int:
        """The value, which must be 1 or more."""
        if not (size := self.count(key)):
            raise UserError(f"{key} is {json.dumps(self.value(key))}, but should be 1 or more.")
        return size

    def text(self, key: str) -> str:
        """The value, or an empty text for null."""
        value = self._typed(key, (str, int, float), "text")
        return "" if value is None else str(value)

    def items(self, key: str) -> list[Any]:
        """The value as a list, whether it is one, a single item or null."""
        value = self.value(key)
        return value if isinstance(value, list) else [] if value in (None, "") else [value]

    def section(self, prefix: str) -> dict[str, Any]:
        """All that is written below a name, as nested mappings. It counts as carried over."""
        tree: dict[str, Any] = {}
        for key, value in self._written.items():
            if key.startswith(f"{prefix}."):
                *parents, last = key.removeprefix(f"{prefix}.").split(".")
                branch = tree
                for parent in parents:
                    branch = branch.setdefault(parent, {})
                branch[last] = value
            if key.startswith(f"{prefix}.") or (key == prefix and value is None):
                self._settled.add(key)
        return tree

    def choice(self, key: str, counterparts: Mapping[str, Any], otherwise: str) -> Any:
        """What stands for the value here. A value with no counterpart is noted, and taken for `otherwise`."""
        if (value := self.text(key)) not in counterparts:
            self.note(key, f"{value} has no counterpart. The job trains as with {otherwise}.")
        return counterparts.get(value, counterparts[otherwise])

    def note(self, subject: str, text: str) -> None:
        self._settled.add(subject)
        self._notes.append(Note(subject, text))

    def imported(self, name: str, spec: Fields) -> Imported:
        """The manifest with this spec, checked as far as that needs no model and no data."""
        metadata = {"name": "-".join(re.findall("[a-z0-9]+", name.lower()))[:MAX_NAME_LENGTH].strip("-")}
        if not metadata["name"][:1].isalpha():
            metadata["name"] = f"{self._peer.name.lower()}-{metadata['name']}"[:MAX_NAME_LENGTH].strip("-")
        manifest = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": metadata, "spec": _pruned(spec)}
        check_recipe(validated(RLJob, manifest, f"The job for these {self._peer.name} settings").spec)
        return Imported(manifest, list(dict.fromkeys([*self._notes, *self._left_over()])))

    def _left_over(self) -> Iterator[Note]:
        """A note for each written setting that has no counterpart. It has no value, which may be a secret."""
        peer = self._peer
        for key, value in self._written.items():
            if key in self._settled or key in peer.defaults:
                continue
            if key in peer.lacking:
                matched, instead = peer.lacking[key]
                if value != matched and (value or matched):
                    yield Note(key, f"no counterpart. {instead}")
            elif not peer.machinery.fullmatch(key) and not (value is None and self._is_section(key)):
                yield Note(key, f"not a setting of {peer.name} that is known here. It is left out.")

    def _is_section(self, key: str) -> bool:
        return any(known.startswith(f"{key}.") for known in (*self._peer.defaults, *self._peer.lacking))

    def _typed(self, key: str, types: tuple[type, ...], expected: str) -> Any:
        value = self.value(key)
        if value is not None and type(value) not in types:
            raise UserError(f"{key} is {value!r:.60}, but should be {expected}.")
        return value


def truncated_sampling(settings: Settings, prefix: str = "") -> Fields:
    """Top-p and top-k, where they are on. Both peers name them alike."""
    top_p = settings.number(f"{prefix}top_p")
    return {"topP": top_p if 0 < top_p < 1 else None, "topK": settings.count(f"{prefix}top_k") or None}


def flattened(value: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of nested mappings, by their dotted names."""
    if not isinstance(value, dict):
        return {prefix: value}
    leaves: dict[str, Any] = {}
    for name, inner in value.items():
        leaves |= flattened(inner, f"{prefix}.{name}" if prefix else str(name))
    return leaves


def overlaid(settings: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """The settings with one more. A mapping is merged into what is there, and any other value replaces it."""
    for leaf, item in flattened(value, key).items():
        rivals = {name for name in settings if name.startswith(f"{leaf}.") or leaf.startswith(f"{name}.")}
        settings = {name: each for name, each in settings.items() if name not in rivals} | {leaf: item}
    return settings


def read_mapping(path: Path) -> dict[str, Any]:
    """The settings in a YAML or JSON file."""
    try:
        documents = manifest_yaml.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(documents) > 1 or (documents and not isinstance(documents[0], dict)):
        raise UserError(f"{path} should hold one mapping of settings.")
    return documents[0] if documents else {}


def local_path(path: str, may_be_on_hub: bool = False) -> str:
    """A path that leads to the same place from any manifest's folder. The peers' start at the current one."""
    expanded = os.path.expanduser(path)
    is_hub_id = may_be_on_hub and not os.path.exists(expanded) and not path.startswith(("/", "~", "."))
    return path if is_hub_id or "://" in path else os.path.abspath(expanded)


def _pruned(value: Any) -> Any:
    if isinstance(value, list):
        return [_pruned(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {name: item if name in _VERBATIM else _pruned(item) for name, item in value.items()}
    return {name: item for name, item in fields.items() if item is not None and (item != {} or name in _VERBATIM)}
