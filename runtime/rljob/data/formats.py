"""Reads one file: Parquet, Arrow, JSON or JSON Lines here, and CSV in `tables`. Readers stream.

Extensions are often wrong, so a file's content tells its compression, format and encoding.
"""

import codecs
import io
import itertools
import json
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import IO, TYPE_CHECKING, Any

import chardet
import numpy as np
from xopen import xopen

from rljob.data import MAX_ROW_SIZE, TOO_LARGE, Row, loosely
from rljob.data.tables import read_table
from rljob.errors import UserError

if TYPE_CHECKING:
    import pyarrow

BATCH_ROWS = 1024

# chardet's confidence, below which its guesses are often wrong. Windows-1252 is the likeliest to begin with.
_LEAST_CONFIDENCE = 0.05
_LEAST_CONFIDENCE_OF = {"cp1252": 0.01}

_BLOCK = 1024 * 1024
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # joining files leaves byte-order marks in the middle
_NOT_TEXT = (
    "holds NUL characters, as binary files and archives do. "
    "Unpack it, or save it as Parquet or Arrow, or as JSON or CSV in UTF-8."
)


@dataclass(frozen=True)
class Origin:
    """Where rows come from. As text, it is what stands before a row's number, as in `train.csv, line`."""

    name: str  # with no credentials
    folder: str  # where the relative paths in a row start
    unit: str = "row"
    partition: Row = field(default_factory=dict)  # the columns that are in its folders' names, as in `level=3/`
    is_held_out: bool = False  # by its name
    has_float32: bool = False

    def __str__(self) -> str:
        return f"{self.name}, {self.unit}"


Placed = tuple[Origin, int, Row]  # a row, and its line or its number from 1


class _NamelessFile(io.BufferedReader):
    """A file whose name `xopen` cannot see, since it would trust the extension over the content."""

    name = ""


def read_file(
    raw: io.RawIOBase, origin: Origin, encoding: str | None, wanted: Collection[str], notices: list[str]
) -> Iterator[Placed]:
    """A file's rows, whatever its format. `wanted` are the columns that the job uses, as dotted paths."""
    file = xopen(_NamelessFile(raw), "rb", threads=0)
    magic = file.read(6)
    file.seek(0)
    if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return read_batches(_arrow_batches(file, magic), origin, wanted)
    if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{origin.name} is a workbook or an archive. Save the sheet as CSV, or unpack it.")
    return _read_text(file, replace(origin, unit="line"), encoding, wanted, notices)


def read_batches(batches: Iterable["pyarrow.RecordBatch"], origin: Origin, wanted: Collection[str]) -> Iterator[Placed]:
    """The rows of Arrow's batches. In the columns that the job uses, values are as they were before Arrow held them."""
    numbers = itertools.count(1)
    leaves = [path for path in wanted if not any(other.startswith(f"{path}.") for other in wanted)]
    # Each as its keys, and as one name that holds dots.
    paths = [[loosely(key) for key in keys] for path in leaves for keys in (path.split("."), [path])]
    for batch in batches:
        if repeated := [name for name, count in Counter(batch.schema.names).items() if count > 1]:
            raise UserError(f"{origin.name}: two columns are named {repeated[0]!r}. Rename one.")
        origin = replace(origin, has_float32=any(_holds(column.type, "float") for column in batch.schema))
        altered = [
            (column.name, column.type, _paths_under(column.name, paths))
            for column in batch.schema
            if _holds(column.type, "float", "binary", "large_binary", "binary_view", "map", "extension")
            and _paths_under(column.name, paths)
        ]
        for row in batch.to_pylist():
            for name, kind, inner in altered:
                row[name] = _restored(row[name], kind, inner)
            yield origin, next(numbers), row


def shortest_float32(value: float) -> float:
    """1234.56 for the 1234.56005859375 that single precision makes of it. Any other number stays."""
    if abs(value) > float(np.finfo(np.float32).max) or float(np.float32(value)) != value:
        return value
    return float(str(np.float32(value)))


def as_text(value: bytes) -> str | bytes:
    """Bytes that are UTF-8 text, as text. Every format of images has a NUL."""
    try:
        return value if b"\0" in value else value.decode()
    except UnicodeDecodeError:
        return value


def _arrow_batches(file: IO[bytes], magic: bytes) -> Iterable["pyarrow.RecordBatch"]:
    import pyarrow.ipc
    import pyarrow.parquet

    if magic.startswith(b"PAR1"):
        return pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=BATCH_ROWS)
    if magic == b"ARROW1":  # which Feather is too
        reader = pyarrow.ipc.open_file(file)
        whole = map(reader.get_batch, range(reader.num_record_batches))
    else:
        whole = pyarrow.ipc.open_stream(file)
    return (batch.slice(start, BATCH_ROWS) for batch in whole for start in range(0, len(batch), BATCH_ROWS))


def _paths_under(name: str, paths: list[list[str]]) -> list[list[str]]:
    """What remains of the paths inside a column. An empty path stands for all that is in it."""
    return [path[1:] for path in paths if not path or path[0] == loosely(name)]


def _holds(kind: "pyarrow.DataType", *names: str) -> bool:
    """Whether a type, or one inside it, has one of these names. Arrow's `float` is single precision."""
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return str(kind).partition("<")[0] in names or any(_holds(each, *names) for each in inner)


def _restored(value: Any, kind: "pyarrow.DataType", paths: list[list[str]]) -> Any:
    from pyarrow import types

    if value is None or not paths:
        return value
    if getattr(kind, "extension_name", None) == "arrow.json":  # in which `datasets` keeps values of mixed types
        return json.loads(value)
    if types.is_float32(kind):
        return shortest_float32(value)
    if isinstance(value, bytes):
        return as_text(value)
    if types.is_map(kind):
        return {key: _restored(item, kind.item_type, _paths_under(str(key), paths)) for key, item in value}
    if types.is_struct(kind):
        return {each.name: _restored(value[each.name], each.type, _paths_under(each.name, paths)) for each in kind}
    if isinstance(value, list) and kind.num_fields:
        return [_restored(item, kind.value_type, [path[1:] for path in paths]) for item in value]
    return value


def _read_text(
    file: IO[bytes], origin: Origin, named: str | None, wanted: Collection[str], notices: list[str]
) -> Iterator[Placed]:
    name = origin.name
    encoding = codecs.lookup(named or _detected_encoding(file)).name
    if not named and not encoding.startswith("utf-"):
        notices.append(f"{name} is not UTF-8, and was read as {encoding}. If that is wrong, set `encoding`.")
    file.seek(0)
    text = io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding)
    try:
        opening = text.read(4096).lstrip()
        text.seek(0)
        if "\0" in opening:
            raise UserError(f"{name} {_NOT_TEXT}")
        rows = read_json(text, name, wanted) if _is_json(opening, name) else read_table(text, name, wanted, notices)
        for line, row in rows:
            yield origin, line, row
    except UnicodeDecodeError:
        file.seek(0)
        lenient = io.TextIOWrapper(file, encoding, errors="replace")
        lines = enumerate(iter(lambda: lenient.readline(MAX_ROW_SIZE), ""), 1)
        line, content = next((each for each in lines if "\ufffd" in each[1]), (1, ""))
        if "\0" in content:
            raise UserError(f"{name} {_NOT_TEXT}") from None
        raise UserError(
            f"{name}, line {line} is not {encoding} text, and its encoding cannot be told for sure. Save the file as "
            "UTF-8, or set the source's `encoding`, such as cp1252 for Western Windows."
        ) from None


def _detected_encoding(file: IO[bytes]) -> str:
    """chardet's guess from the top of the file. In doubt it is UTF-8, so that a byte which is not gets refused."""
    guess = chardet.detect(
        file.read(MAX_ROW_SIZE + 1),
        max_bytes=MAX_ROW_SIZE,
        encoding_era=chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_MAC,
        exclude_encodings=["iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext"],  # whose escapes any text may quote
        compat_names=False,
    )
    encoding = guess["encoding"] or "ascii"
    is_sure = guess["confidence"] >= _LEAST_CONFIDENCE_OF.get(encoding, _LEAST_CONFIDENCE)
    return encoding if is_sure and encoding != "ascii" else "utf-8"


def _is_json(opening: str, name: str) -> bool:
    """Whether a text opens as JSON. With JSON's extension a faint likeness will do, so that a fault is reported."""
    if re.search(r"\.(nd)?jsonl?$", name, re.IGNORECASE):
        return bool(re.search(r'^[ \t\ufeff]*[{\[]|\A"[^"\n]*"$', opening, re.MULTILINE)) or not opening
    return bool(re.match(r'\{\s*["}]|\[\s*[]{]', opening))


def read_json(file: IO[str], name: str, wanted: Collection[str]) -> Iterator[tuple[int, Row]]:
    """Objects one after another, in a list, or in the only list of one outer object."""
    values = _json_values(file, name)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and isinstance(first[0][1], dict):
        line, only = first[0]
        first = [(line, row) for row in _rows_in(only, name, wanted)]
    for line, value in itertools.chain(first, values):
        if not isinstance(value, dict):
            raise UserError(f"{name}, line {line}: a row should be a JSON object, but this is {value!r:.60}.")
        yield line, value


def _rows_in(only: Row, name: str, wanted: Collection[str]) -> list[Row]:
    """The rows in a file's only object: those of its only list, or else the object itself."""
    is_used = not {*map(loosely, only)}.isdisjoint(map(loosely, wanted))
    is_reached_into = any(path.partition(".")[0] in only for path in wanted if "." in path)
    if only and not is_reached_into and _is_whole_table(only, is_used):
        raise UserError(
            f"{name} is one JSON object that holds a whole table, as pandas' to_json() writes by default. "
            'Save an object for each row, with to_json(orient="records", lines=True).'
        )
    lists = [item for item in only.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if is_used or len(lists) != 1:
        return [only]
    is_dialogue = "role" in lists[0][0] or {"from", "value"} <= lists[0][0].keys()
    return [only] if is_dialogue else lists[0]


def _is_whole_table(value: Row, is_used: bool) -> bool:
    """Whether an object holds columns, or rows by their index. As one row, it would put them all in one prompt."""
    parts = list(value.values())
    if all(isinstance(part, dict) and part and part.keys() == parts[0].keys() for part in parts):
        return len(parts) > 1 or all(key.isdecimal() for key in parts[0])
    if all(isinstance(part, list) and len(part) == len(parts[0]) and len(part) > 1 for part in parts):
        return is_used and not any(isinstance(part[0], dict) for part in parts)
    return value.keys() - {"index"} == {"columns", "data"}


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError(f"the key {statistics.mode(key for key, _ in pairs)!r} appears twice")
    return row


def _json_values(file: IO[str], name: str) -> Iterator[tuple[int, Any]]:
    decode = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode
    text = ""
    start = 0
    line = 1
    in_list = False
    while True:
        end = _BETWEEN_VALUES.match(text, start).end()  # type: ignore[union-attr]
        line += text.count("\n", start, end)
        start = end
        if start == len(text):
            text = file.read(_BLOCK)
            start = 0
            if not text:
                break
        elif text[start] == ("]" if in_list else "["):
            in_list = not in_list
            start += 1
        else:
            try:
                value, end = decode(text, start)
            except json.JSONDecodeError as error:
                # No JSON token holds a line break, so an error before one is not due to the block's end.
                pending = len(text) - start
                more = "" if "\n" in text[error.pos :] else file.read(max(_BLOCK, pending))
                if more:
                    if pending > MAX_ROW_SIZE:
                        raise UserError(f"{name}, line {line}: {TOO_LARGE}") from None
                    text = text[start:] + more
                    start = 0
                    continue
                cause = f"{error.msg.removesuffix(' at')} at line {line + text.count(chr(10), start, error.pos)}"
                raise UserError(f"{name}, line {line}: not valid JSON ({cause}). Fix or remove the row.") from None
            except (ValueError, RecursionError) as error:
                cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
                raise UserError(f"{name}, line {line}: {cause}. Fix or remove the row.") from None
            yield line, value
            line += text.count("\n", start, end)
            start = end
    if in_list:
        raise UserError(f"{name}, line {line}: the file ends inside a list. It seems to be cut off.")
