"""Hydra's command line and config files, as far as verl's users write them."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rljob.errors import UserError
from rljob.peers.settings import flattened, overlaid, read_mapping

_OVERRIDE = re.compile(r"(?P<sign>\+\+|\+|~)?(?P<key>[A-Za-z_][\w.@/-]*)(?:=(?P<value>.*))?", re.DOTALL)
_FOLDER_FLAGS = ("--config-path", "-cp", "--config-dir", "-cd")
_NAME_FLAGS = ("--config-name", "-cn")
_TOKEN = re.compile(
    r"""\s*(?:(?P<mark>[\[\]{},])|"(?P<double>(?:\\.|[^"\\])*)"|'(?P<single>(?:\\.|[^'\\])*)'"""
    r"""|(?P<bare>(?:\$\{[^}]*\}|\\.|[^\[\]{},'"])+))\s*""",
    re.DOTALL,
)
_KEY = re.compile(r"\s*([\w.-]+)\s*:")
_INTERPOLATION = re.compile(r"\$\{(?:(?P<resolver>oc\.env|oc\.select):)?(?P<key>[\w.]+)(?:,(?P<default>[^{}]*))?\}")
_WORDS = {"null": None, "true": True, "false": False}
_MOST_DEPTH = 32


def compose(arguments: Sequence[str], built_in: Sequence[str]) -> dict[str, Any]:
    """The settings that a command line writes, its config file's included, by their dotted names.

    `built_in` are the names of the program's own configs, which need no file: their settings are its defaults.
    """
    folders = []
    name = built_in[0]
    overrides = []
    words = (word for word in arguments if word.strip())
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in _FOLDER_FLAGS:
            folders.append(Path(value if equals else next(words, "")).expanduser())
        elif flag in _NAME_FLAGS:
            name = value if equals else next(words, "")
        else:
            overrides.append(word)
    settings = _config(name, "", folders, built_in, depth=0)
    for override in overrides:
        parsed = _OVERRIDE.fullmatch(override.strip())
        if not parsed or (parsed["value"] is None and parsed["sign"] != "~"):
            raise UserError(
                f"{override.partition('=')[0][:100]!r} is not an override. Give what follows verl.trainer.main_ppo: "
                "KEY=VALUE, +KEY=VALUE, ~KEY, --config-path or --config-name."
            )
        given = None if parsed["sign"] == "~" else parse_value(parsed["value"], parsed["key"])
        settings = overlaid(settings, parsed["key"], given)
    return settings


def parse_value(text: str, key: str) -> Any:
    """An override's value: a number, null, a boolean, text that may be quoted, or a list or mapping of these."""
    try:
        value, end = _value_at(text, 0) if text.strip() else ("", len(text))
        if end < len(text):
            raise ValueError
    except (ValueError, RecursionError):
        raise UserError(
            f"{key} has a value that Hydra would not take for one run. Close its brackets and quotes, write a list as "
            "[a,b], and quote text that holds a comma or a bracket."
        ) from None
    return value


def resolved(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with each `${name}`, `${oc.select:…}` and `${oc.env:…}` filled in. Any other is left as it is."""
    known = {**defaults, **settings}

    def look_up(found: re.Match[str], owner: str, depth: int) -> Any:
        key = found["key"]
        if found["resolver"] == "oc.env" and key in os.environ:
            return os.environ[key]
        if key.startswith("."):  # relative to the mapping that holds it
            key = owner.rsplit(".", len(key) - len(key.lstrip(".")))[0] + "." + key.lstrip(".")
        if found["resolver"] != "oc.env" and key in known and depth < _MOST_DEPTH:
            return fill(known[key], key, depth + 1)
        return found[0] if found["default"] is None else parse_value(found["default"], owner)

    def fill(value: Any, owner: str, depth: int) -> Any:
        if isinstance(value, list):
            return [fill(item, owner, depth) for item in value]
        if not isinstance(value, str):
            return value
        if whole := _INTERPOLATION.fullmatch(value):
            return look_up(whole, owner, depth)
        return _INTERPOLATION.sub(lambda found: str(look_up(found, owner, depth)), value)

    return {key: fill(value, key, 0) for key, value in settings.items()}


def _config(name: str, package: str, folders: list[Path], built_in: Sequence[str], depth: int) -> dict[str, Any]:
    """A config file's settings, merged with those of its `defaults` list, and placed below `package`."""
    stem = name.removesuffix(".yaml")
    path = next((path for folder in folders if (path := folder / f"{stem}.yaml").is_file()), None)
    if not path and stem in built_in:
        return {}
    if not path or depth > _MOST_DEPTH:
        problem = (
            "includes itself" if path else "is not found. Give its folder with --config-path, from the current one"
        )
        raise UserError(f"The config {stem}.yaml {problem}.")
    own = read_mapping(path)
    entries = own.pop("defaults", None) or []
    own.pop("hydra", None)
    if not isinstance(entries, list) or not all(map(_is_defaults_entry, entries)):
        raise UserError(f"{path}: defaults should list configs, each as NAME or as GROUP: NAME.")
    settings: dict[str, Any] = {}
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        if entry == "_self_":
            part = flattened(own, package)
        elif isinstance(entry, str):
            other, _, place = entry.partition("@")
            part = _config(other, _below(package, place), [path.parent, *folders], built_in, depth + 1)
        else:  # such as `actor@actor_rollout_ref.actor: dp_actor`
            ((group, option),) = entry.items()
            folder, _, place = group.split()[-1].partition("@")
            inner = _below(package, place or folder.strip("/").replace("/", "."))
            homes = [home / folder.lstrip("/") for home in (path.parent, *folders)]
            part = _config(str(option), inner, homes, (), depth + 1) if option else {}
        for key, value in part.items():
            settings = overlaid(settings, key, value)
    return settings


def _is_defaults_entry(entry: Any) -> bool:
    return isinstance(entry, str) or (isinstance(entry, dict) and len(entry) == 1)


def _below(package: str, place: str) -> str:
    return ".".join(name for name in (package, place) if name not in ("", "_here_"))


def _value_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends. Raises ValueError."""
    token = _token_at(text, start)
    if token["bare"] is not None:
        return _primitive(token["bare"].strip()), token.end()
    if token["mark"] is None:
        return re.sub(r"""\\(['"])""", r"\1", token["double"] or token["single"] or ""), token.end()
    closing = {"[": "]", "{": "}"}.get(token["mark"])
    if not closing:
        raise ValueError
    items: list[Any] = []
    position = token.end()
    while not text.startswith(closing, position):
        if items:
            if (token := _token_at(text, position))["mark"] != ",":
                raise ValueError
            position = token.end()
        key = _KEY.match(text, position) if closing == "}" else None
        if closing == "}" and not key:
            raise ValueError
        item, position = _value_at(text, key.end() if key else position)
        items.append((key[1], item) if key else item)
    return dict(items) if closing == "}" else items, _token_at(text, position).end()


def _token_at(text: str, start: int) -> re.Match[str]:
    if not (token := _TOKEN.match(text, start)):
        raise ValueError
    return token


def _primitive(word: str) -> Any:
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    if re.fullmatch(r"[-+]?(?!0\d)[\d_.]+([eE][-+]?\d+)?", word):
        for number in (int, float):
            with suppress(ValueError):
                return number(word)
    return re.sub(r"\\([\\()\[\]{}:=, ])", r"\1", word)
