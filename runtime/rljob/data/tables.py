"""CSV and TSV, as people save them: with titles above the header, other separators and careless quotes."""

import csv
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterator
from typing import IO, NamedTuple

from rljob.data import MAX_ROW_SIZE, TOO_LARGE, Row, loosely
from rljob.errors import UserError

_SEPARATORS = ",\t;|"
_LINES_SEARCHED = 200  # for the header
_CHARACTERS_SEARCHED = 1024 * 1024
# What a comma in an unquoted number leaves at the end of one cell and in the next: `What is 1` and `000 / 8?`.
_BEFORE_THOUSANDS = re.compile(r" \W?\d{1,3}\Z")
_AFTER_THOUSANDS = re.compile(r"0\d\d[ ?]|\d{3}( .*)?\?")
_SENTENCE_ENDS = (".", "?", "!")


class _TableLayout(NamedTuple):
    """One way to read a text as a table."""

    fit: tuple[int, int]  # the job's columns in the header, and the table's width
    separator: str
    header_line: int  # from 0
    is_padded: bool  # a space follows each separator
    row_above: int | None  # a line above the header that could as well be a row


def read_table(file: IO[str], name: str, wanted: Collection[str], notices: list[str]) -> Iterator[tuple[int, Row]]:
    """The rows of a CSV or TSV file, with their lines. Every cell stays the text that it is."""
    csv.field_size_limit(MAX_ROW_SIZE)
    lines = iter(lambda: file.readline(MAX_ROW_SIZE + 2), "")
    top = []
    for line in lines:
        top.append(line)
        if len(top) == _LINES_SEARCHED or sum(map(len, top)) > _CHARACTERS_SEARCHED:
            break
    sought = {loosely(column) for column in wanted}
    layouts = list(filter(None, (_layout(top, separator, sought) for separator in _SEPARATORS)))
    if not layouts:
        return
    layout = max(layouts, key=lambda layout: layout.fit)
    if layout.row_above is not None:
        raise UserError(
            f"{name}, line {layout.row_above + 1} is as wide as the table, but stands above the header on line "
            f"{layout.header_line + 1}. Remove it if it is a title, or else move the header to the top."
        )
    above = [line.strip(f"{_SEPARATORS} \r\n") for line in top[: layout.header_line]]
    if titles := [line for line in above if line and not line.lower().startswith("sep=")]:
        notices.append(f"{name}: passed over what is above the header on line {len(above) + 1}: {titles!r:.200}.")
    yield from _Table(itertools.chain(top[layout.header_line :], lines), name, layout).rows()


class _Table:
    """The lines of a table, from its header on. A row that could be read in two ways is refused."""

    def __init__(self, lines: Iterator[str], name: str, layout: _TableLayout) -> None:
        self._lines = lines
        self._name = name
        self._layout = layout
        self._start = layout.header_line + 1  # the line on which the current row starts
        self._typed: list[str] = []  # its lines, as the file has them
        self._is_spaced = False  # the header has a space after a separator
        self._has_line_breaks = False  # in the cells of earlier rows

    def rows(self) -> Iterator[tuple[int, Row]]:
        records = self._records()
        header = self._header(next(records))
        self._is_spaced = f"{self._layout.separator} " in self._typed[0]
        folded = [column.casefold() for column in header]
        for cells in records:
            if not "".join(cells).strip():
                continue
            if len(self._typed) > 1:
                self._refuse_merged_rows(cells, len(header))
            if len(cells) != len(header):
                cells = self._fitted(cells, len(header))
            if len(header) > 2 and self._layout.separator == ",":
                self._refuse_stray_comma(cells)
            if [cell.strip(" \ufeff").casefold() for cell in cells] != folded:
                yield self._start, {column: cell for column, cell in zip(header, cells, strict=True) if column}

    def _records(self) -> Iterator[list[str]]:
        def remembered() -> Iterator[str]:
            for line in self._lines:
                self._typed.append(line)
                yield line

        layout = self._layout
        reader = csv.reader(remembered(), delimiter=layout.separator, skipinitialspace=layout.is_padded, strict=True)
        try:
            for cells in reader:
                yield cells
                self._start += len(self._typed)
                self._typed.clear()
        except csv.Error as error:
            unmatched = 'a cell\'s quotes do not match. Put " around the whole cell, and write "" inside it.'
            raise self._mistake(TOO_LARGE if "field limit" in str(error) else unmatched) from None

    def _header(self, cells: list[str]) -> list[str]:
        header = [cell.strip().strip("\ufeff\u200b") for cell in cells]
        while header and not header[-1]:  # so that a cell which spills past the last named column is noticed
            header.pop()
        if repeated := [column for column, count in Counter(header).items() if column and count > 1]:
            raise self._mistake(f"two columns are named {repeated[0]!r}. Rename one.")
        return header

    def _fitted(self, cells: list[str], width: int) -> list[str]:
        """Spreadsheets add empty cells to a row. Where rows may be short, a stray separator would go unseen."""
        counts = f"the row has {len(cells)} cells, but the header has {width}"
        separator = self._layout.separator
        if len(cells) < width:
            raise self._mistake(f"{counts}. Complete it, with a {separator!r} for each empty cell, or remove it.")
        if "".join(cells[width:]).strip():
            raise self._mistake(f"{counts}. Put quotes around cells that hold {separator!r}.")
        return cells[:width]

    def _refuse_merged_rows(self, cells: list[str], width: int) -> None:
        """In a file that was written without quoting, two stray quotes make one cell of all that is between them."""
        separator = self._layout.separator
        lines = [line for line in separator.join(cells).split("\n") if line.strip()]
        if separator == "\t":
            like_rows = all(line.lstrip("\t").count("\t") >= width - 1 for line in lines)
        else:
            like_rows = all(line.count(separator) == width - 1 for line in lines) and not self._is_prose(lines)
        if like_rows and width > 1 and len(lines) > 1:
            raise self._mistake(
                'a cell starts with " and runs on over lines that look like rows. If they are rows, put " around '
                'each such cell and write "" inside it. If it is one cell, save the file as JSON Lines.'
            )
        self._has_line_breaks = True

    def _is_prose(self, lines: list[str]) -> bool:
        """Whether a cell with line breaks was quoted on purpose. In prose, a space or a line break follows a comma."""
        separator = self._layout.separator
        if self._has_line_breaks or any('""' in line for line in self._typed):
            return True
        if not self._is_spaced and any(f"{separator} " in line for line in lines):
            return True
        return any(line.endswith(separator) for line in lines) and not lines[-1].endswith(separator)

    def _refuse_stray_comma(self, cells: list[str]) -> None:
        """With its last cell left off, a row that has one comma too many has the right width."""
        is_spaced = self._is_spaced or cells[-1].startswith(" ")
        for before, after in itertools.pairwise(cells):
            if after[:3].isdecimal() and _AFTER_THOUSANDS.match(after) and _BEFORE_THOUSANDS.search(before[-6:]):
                kind = "number"
                text = f"{before.rpartition(' ')[2]},{after[:3]}"
            elif after.startswith(" ") and not is_spaced and _is_one_sentence(before, after):
                kind = "sentence"
                text = f"{before[-30:]},{after[:30]}"
            else:
                continue
            if any(text in line for line in self._typed):
                raise self._mistake(f"{text} looks like one {kind}, but its comma parts two cells. Add quotes.")

    def _mistake(self, cause: str) -> UserError:
        return UserError(f"{self._name}, line {self._start}: {cause}")


def _is_one_sentence(before: str, after: str) -> bool:
    """Whether a sentence begins in one cell and ends in the next, as `If x = 2` and ` what is 3x?` do."""
    begins = before[:1].isupper() and not before.endswith(_SENTENCE_ENDS)
    return begins and after[1:2].islower() and after.endswith(_SENTENCE_ENDS)


def _layout(top: list[str], separator: str, sought: set[str]) -> _TableLayout | None:
    """The table that these lines would be with this separator."""
    reader = csv.reader((line[:_CHARACTERS_SEARCHED] for line in top), delimiter=separator)
    records = []
    line = 0
    for cells in reader:
        if "".join(cells).strip() and not cells[0].lower().startswith("sep="):
            records.append((line, cells))
        line = reader.line_num
    if not records:
        return None
    width = statistics.mode(len(cells) for _, cells in reversed(records))

    def fit(cells: list[str]) -> tuple[int, bool]:
        filled = [cell for cell in cells if cell.strip()]  # a title fills one cell
        return len(sought & {loosely(cell.strip(' "')) for cell in filled}), len(filled) >= min(2, width)

    line, header = max(records, key=lambda record: fit(record[1]))
    above = [record for record in records if record[0] < line and _same_shape(record[1], header)]
    row_above = None
    if above and fit(header)[0] > 1 and not fit(above[0][1])[0]:
        start, cells = above[-1]
        is_title = start < line - 1 or any(cell.startswith(" ") for cell in cells)  # set apart, or prose
        row_above = None if is_title else start
    elif len(above) > 1 or (above and len(header) > 1):  # a table with other names, in which a cell has one of ours
        line, header = above[0]
    below = [cells for start, cells in records if start >= line]
    is_padded = len(header) > 1 and all(cells[-1][:1] in " " for cells in below) and not header[0].startswith(" ")
    return _TableLayout((fit(header)[0], min(len(header), width)), separator, line, is_padded, row_above)


def _same_shape(cells: list[str], header: list[str]) -> bool:
    if len(cells) != len(header):
        return False
    filled, named = (sum(bool(cell.strip()) for cell in row) for row in (cells, header))
    return filled >= max(named - 1, min(2, len(header)))
