"""Whether a file is a table, and then its delimiter and its header row, below any title."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from shardmill.common.text import inert, plural
from shardmill.errors import ColumnError
from shardmill.options import cell_delimiter, comma_separated
from shardmill.sources.columns import ReadRequest, match_name
from shardmill.sources.content import Header

NO_DELIMITER = "\x1f"  # for a file with one column, where a comma is just text
_TITLE_ROWS = 20
_SAMPLE_ROWS = 100
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?\s*")
_NAME = re.compile(r"([^\W\d]|#)[\w.-]*(?<!\.)")
_SENTENCE = re.compile(r"\S+( \S+){2,}[.!]\s*")


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    end: int  # the number of lines up to and including this row

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


@dataclass(frozen=True)
class _Reading:
    """The file as it would be with one delimiter."""

    delimiter: str
    header: _Row
    has_wanted_name: bool
    has_title: bool
    below: list[_Row]
    start: int  # the number of lines up to and including any title

    @property
    def width(self) -> int:
        return len(self.header.cells)

    @property
    def agreement(self) -> float:
        return (1 + sum(len(row.cells) == self.width for row in self.below)) / (1 + len(self.below))

    def columns_of(self, pattern: re.Pattern[str]) -> list[int]:
        """The columns in which every cell below the header is like that, or empty."""
        columns = zip(*(row.cells for row in self.below if len(row.cells) == self.width), strict=True)
        return [n for n, cells in enumerate(columns) if any(cells) and all(map(pattern.fullmatch, filter(None, cells)))]


def find_header(
    url: str, head: bytes, whole: bool, request: ReadRequest, *, tabs: bool, must: bool, newline: bytes
) -> Header | None:
    """Unless the file `must` be CSV, it is one only if it is plainly a table."""
    raw_lines = head.splitlines(keepends=True)[: None if whole else -1]
    lines = [line.decode(errors="replace") for line in raw_lines]
    delimiters = ["\t", ",", ";", "|"] if tabs else [",", ";", "\t", "|"]
    if lines and (declared := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', lines[0], re.IGNORECASE)):
        delimiters, lines[0], must = [declared[1]], "\n", True
    if given := cell_delimiter(request.options):
        delimiters, must = [given], True
    parsed = {delimiter: _parse(lines, delimiter, request.options.no_quotes) for delimiter in delimiters}
    if names := tuple(comma_separated(request.options.columns)):
        return _given_header(names, parsed, raw_lines, lines, newline)

    readings = [_read_with(delimiter, rows, request.header_hints) for delimiter, rows in parsed.items() if rows]
    best = max(readings, key=lambda r: (r.has_wanted_name, r.width > 1, r.agreement, r.width), default=None)
    if best is None or not (must or _is_table(url, best)):
        return None
    if request.values_only:
        above = b"".join(raw_lines[: best.start])
        names, delimiter = tuple(map(str, range(best.width))), best.delimiter if best.width > 1 else NO_DELIMITER
        return Header(names, delimiter, len(above), above.count(newline), spaced=False)
    if not best.has_wanted_name and _is_a_record(best):
        first = inert(lines[best.header.end - 1].strip(), 80)
        cause = (
            f'seems to have no header row: it starts with "{first}". Name its {plural(best.width, "column")}, as in '
        )
        raise ColumnError(
            {url: cause + "--columns id,text. A first row that equals those names is taken for the header."}
        )
    row, delimiter = best.header, best.delimiter
    above = b"".join(raw_lines[: row.end])
    spaced = best.width > 1 and all(cell == " " + cell.strip() for cell in row.cells[1:])
    spaced = spaced and any(f"{delimiter} " in line for line in lines[row.end :][:_SAMPLE_ROWS])
    names = tuple(cell if cell.strip() else f"column_{number}" for number, cell in enumerate(row.cells, 1))
    names = tuple(name.strip() for name in names) if spaced else names
    return Header(names, delimiter if best.width > 1 else NO_DELIMITER, len(above), above.count(newline), spaced)


def _given_header(
    names: tuple[str, ...], parsed: dict[str, list[_Row]], raw_lines: list[bytes], lines: list[str], newline: bytes
) -> Header:
    delimiter = max(parsed, key=lambda delimiter: sum(len(row.cells) == len(names) for row in parsed[delimiter]))
    rows = parsed[delimiter]
    is_there = bool(rows) and [cell.strip().casefold() for cell in rows[0].cells] == [name.casefold() for name in names]
    skipped = rows[0].end if is_there else int(bool(lines) and lines[0] == "\n")  # a sep= line is blanked
    above = b"".join(raw_lines[:skipped])
    return Header(names, delimiter if len(names) > 1 else NO_DELIMITER, len(above), above.count(newline), spaced=False)


def _is_table(url: str, reading: _Reading) -> bool:
    """For a file whose name doesn't say. Prose has commas too, and the word "text" between them."""
    if reading.width < 2 or not reading.below or reading.agreement < 0.6:
        return False
    cells = reading.header.cells
    has_names = all(_NAME.fullmatch(cell.strip()) for cell in cells if cell)
    has_numbers = any(not _NUMBER.fullmatch(cells[n]) for n in reading.columns_of(_NUMBER))
    if not reading.has_wanted_name:
        return has_names and has_numbers and reading.agreement == 1 and len(reading.below) > 1 and not reading.has_title
    is_tight = not any(cell.startswith(" ") for cell in cells)  # prose has a space after a comma
    is_labelled = all(len(cell.split()) <= 3 for cell in cells)
    looks_like_one = (has_numbers and is_labelled) or (is_tight and (has_names or reading.delimiter == "\t"))
    if looks_like_one and reading.agreement >= 0.9:
        return True
    if is_labelled and (has_names or is_tight or reading.agreement >= 0.9):
        shown = inert(reading.delimiter.join(cells), 80)
        raise ColumnError(
            {url: f'may be prose, or a table with the header "{shown}". Pass --format text or --format csv.'}
        )
    return False


def _is_a_record(reading: _Reading) -> bool:
    """Whether the header has a number or a sentence wherever the rows below do."""
    cells, numeric = reading.header.cells, reading.columns_of(_NUMBER)
    numbers = [int(cell) for cell in cells if cell.isascii() and cell.isdigit() and len(cell) < 9]
    counts_up = all(b == a + 1 for a, b in pairwise(numbers))
    # pandas numbers columns that have no names, and years make names too.
    if not cells[0] or (counts_up and len(numbers) > 1) or not all(_NUMBER.fullmatch(cells[n]) for n in numeric):
        return False
    return bool(numeric and cells != ["0"]) or any(_SENTENCE.fullmatch(cells[n]) for n in reading.columns_of(_SENTENCE))


def _read_with(delimiter: str, rows: list[_Row], hints: tuple[str, ...]) -> _Reading:
    named = _row_with_wanted_name(rows, hints)
    index = _first_full_row(rows) if named is None else named
    return _Reading(
        delimiter, rows[index], named is not None, index > 0, rows[index + 1 :], rows[index - 1].end if index else 0
    )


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
    # of columns. But pandas leaves only the first cells of a header empty, over its index.
    over_index = all(cell.strip() for cell in row.cells[len(row.cells) - row.filled :])
    return len(row.cells) != width or (row.filled <= max(width // 2, 1) and not (over_index and width > 1))


def _row_with_wanted_name(rows: list[_Row], hints: tuple[str, ...]) -> int | None:
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        if any(match_name(hint, row.cells) for hint in hints):
            # A record can hold the word "text" too. It's the header only if all above it are titles.
            titled = all(_is_title(above, len(row.cells)) for above in rows[:index])
            if index and len(rows[index - 1].cells) == len(row.cells) and _NUMBER.fullmatch(row.cells[0]):
                return None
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
