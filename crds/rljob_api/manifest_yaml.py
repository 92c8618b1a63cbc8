"""YAML as kubectl reads it, within limits, and with no silent loss."""

import re
from typing import Any

import yaml

from rljob_api.errors import UserError

MAX_BYTES = 1536 * 1024  # what Kubernetes can store
MAX_DEPTH = 64
MAX_VALUES = 500_000  # with aliases written out

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader):  # type: ignore[misc]
    """PyYAML's safe loader, with kubectl's rules for the types of values."""


# PyYAML alone reads `1e-6` as text, `12:30` as 750 and `2024-01-02` as a date. kubectl does none of these.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, form) for tag, form in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_TAG + "int", re.compile(r"[-+]?(0[0-7]*|[1-9][0-9_]*|0x[0-9a-fA-F]+)$"), "-+0123456789")
_Loader.add_implicit_resolver(
    _TAG + "float",
    re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)$"),
    "-+.0123456789",
)


def parse(text: bytes | str, where: str) -> list[Any]:
    """The documents in `text` that are not empty."""
    if len(text) > MAX_BYTES:
        raise UserError(f"{where} is over {MAX_BYTES:,} bytes, the most that Kubernetes stores. Move rows to a file.")
    try:
        _check_size(text, where)
        loader = _Loader(text)
        documents = []
        while loader.check_node():
            node = loader.get_node()
            _prepare(node, where, in_rows=False, depth=0)
            documents.append(loader.construct_document(node))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{where}{line} is not valid YAML: {error.problem}. Indent with spaces; quote text that holds : # or {{."
        ) from None
    except yaml.YAMLError:
        raise UserError(f"{where} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (ValueError, KeyError) as error:
        raise UserError(f"{where} holds a value that cannot be read: {str(error)[:200]}") from None
    return [document for document in documents if document is not None]


def _check_size(text: bytes | str, where: str) -> None:
    """Refuses a text that is too deep or too large. It works on events, so that such a document is never built."""
    values = 0
    anchored: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            anchored[anchor] = values - before
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = len(event.value) // 16
            values += anchored[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            values += anchored.get(event.anchor, 0)
        if not isinstance(event, yaml.CollectionEndEvent):
            values += 1
        if len(unclosed) > MAX_DEPTH:
            raise _too_deep(where, event.start_mark)
        if values > MAX_VALUES:
            raise UserError(f"{where} holds over {MAX_VALUES:,} values, counting aliases in full. Move rows to a file.")


def _too_deep(where: str, mark: Any) -> UserError:
    return UserError(f"{where}, line {mark.line + 1} is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _prints_as_typed(cell: str) -> bool:
    if cell in ("true", "false", "True", "False"):  # as text, false would be true to the user's code
        return True
    try:
        return cell in (str(float(cell)), str(int(cell)) if cell.lstrip("-").isdecimal() else None)
    except ValueError:
        return False


def _prepare(node: yaml.Node, where: str, in_rows: bool, depth: int) -> None:
    """Refuses repeated keys, and marks as text what must not be retyped: keys, and cells such as `007` and `no`."""
    if depth > MAX_DEPTH:  # reached through aliases
        raise _too_deep(where, node.start_mark)
    if node.tag.removeprefix(_TAG) not in ("str", "int", "float", "bool", "null", "seq", "map"):
        raise UserError(f"{where}, line {node.start_mark.line + 1}: the tag {node.tag} is not allowed. Remove it.")
    if isinstance(node, yaml.ScalarNode):
        if in_rows and node.tag != _TAG + "null" and not _prints_as_typed(node.value):
            node.tag = _TAG + "str"
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _prepare(item, where, in_rows, depth + 1)
    else:
        lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{where}, line {line}: a key must be text. Quote text that starts with {{ or [.")
            if key.tag != _TAG + "merge":
                if key.value in lines:
                    raise UserError(
                        f"{where}: `{key.value}` is set twice, on lines {lines[key.value]} and {line}. Keep one."
                    )
                lines[key.value] = line
                key.tag = _TAG + "str"
            _prepare(value, where, in_rows or key.value == "rows", depth + 1)
