"""Find a CSV file's delimiter and header row, below any title."""

import csv
import re
from collections import Counter
from dataclasses import dataclass

from shardmill.config import cell_delimiter
from shardmill.sources.records import Request, match_name

NO_DELIMITER = "\x1f"
"""For a file with one column, where a comma is just text."""
_TITLE_ROWS = 20
_SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    delimiter: str
    size: int
    """The bytes before the first record."""
    lines: int
    spaced: bool
    """Whether a space follows each delimiter, as in "id, text", and so is no part of the cell."""


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    end: int
    """The number of lines up to and including this row."""

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(head: bytes, whole: bool, request: Request, *, tabs: bool, must: bool, newline: bytes) -> Header | None:
    """Unless the file `must` be CSV, only a table whose header has a wanted column counts as one."""
    raw_lines = head.splitlines(keepends=True)[: None if whole else -1]
    lines = [line.decode(errors="replace") for line in raw_lines]
    delimiters = ["\t", ",", ";", "|"] if tabs else [",", ";", "\t", "|"]
    if lines and (declared := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', lines[0], re.IGNORECASE)):
        delimiters, lines[0], must = [declared[1]], "\n", True
    if given := cell_delimiter(request.options):
        delimiters, must = [given], True

    best: tuple[tuple[bool, bool, float, int], _Row, str] | None = None
    for delimiter in delimiters:
        rows = _parse(lines, delimiter, request.options.no_quotes)
        if not rows:
            continue
        named = _row_with_wanted_name(rows, request.header_hints)
        index = _first_full_row(rows) if named is None else named
        width = len(rows[index].cells)
        agreement = sum(len(row.cells) == width for row in rows[index:]) / len(rows[index:])
        score = (named is not None, width > 1, agreement, width)
        if best is None or score > best[0]:
            best = (score, rows[index], delimiter)
    if best is None:
        return None
    (has_name, has_columns, agreement, _), row, delimiter = best
    if not must and not (has_name and has_columns and agreement >= 0.9):
        return None
    names = tuple(cell if cell.strip() else f"column_{number}" for number, cell in enumerate(row.cells, 1))
    above = b"".join(raw_lines[: row.end])
    spaced = has_columns and all(cell == " " + cell.strip() for cell in row.cells[1:])
    spaced = spaced and any(f"{delimiter} " in line for line in lines[row.end :][:_SAMPLE_ROWS])
    names = tuple(name.strip() for name in names) if spaced else names
    return Header(names, delimiter if has_columns else NO_DELIMITER, len(above), above.count(newline), spaced)


def _parse(lines: list[str], delimiter: str, no_quotes: bool) -> list[_Row]:
    reader = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE if no_quotes else csv.QUOTE_MINIMAL)
    rows = []
    for cells in reader:
        if (row := _Row(cells, reader.line_num)).filled:
            rows.append(row)
        if len(rows) == _SAMPLE_ROWS:
            break
    return rows


def _is_title(row: _Row, width: int) -> bool:
    # A spreadsheet pads a title to the table's width with empty cells, and so a row of headings over groups
    # of columns.
    return len(row.cells) != width or row.filled <= max(width // 2, 1)


def _row_with_wanted_name(rows: list[_Row], hints: tuple[str, ...]) -> int | None:
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        if any(match_name(hint, row.cells) for hint in hints):
            # A record can hold the word "text" too. It's the header only if all above it are titles.
            titled = all(_is_title(above, len(row.cells)) for above in rows[:index])
            return index if titled and (len(row.cells) > 1 or index <= 3) else None
    return None


def _first_full_row(rows: list[_Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    index = next((i for i, row in enumerate(rows[:_TITLE_ROWS]) if not _is_title(row, width)), 0)
    # Without a name to go by, only rows of one cell are safe to take for titles. The exception is the
    # header that pandas writes for an index and one column.
    titles = all(row.filled == 1 and row.cells[0].strip() for row in rows[:index])
    return index if titles else 0
