"""Whether a file is a table, and then its delimiter and its header row.

The file's start is parsed with each likely delimiter, and the *reading* that looks most like a table wins.
Spreadsheets often have *titles* above the header, such as a caption or a date. Those are passed over.
"""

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
from shardmill.sources.detect.head import TextHead

NO_DELIMITER = "\x1f"  # A file with one column gets this, since a comma there is just text.

_MOST_TITLE_ROWS = 20
_MOST_TITLE_ROWS_OVER_ONE_COLUMN = 3
_SAMPLE_ROWS = 100
_MOST_WORDS_IN_A_LABEL = 3
_MOST_DIGITS_IN_A_NAME = 8
# These are shares of the rows that have as many cells as the header.
_SOME_AGREEMENT = 0.6
_GOOD_AGREEMENT = 0.9

_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?\s*', re.IGNORECASE)  # Excel takes its delimiter from such a first line.
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?\s*")
_NAME = re.compile(r"([^\W\d]|#)[\w.-]*(?<!\.)")  # One word that opens with no digit, and ends in no full stop.
_SENTENCE = re.compile(r"\S+( \S+){2,}[.!]\s*")  # Three words or more, and then "." or "!".


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    end: int  # The number of lines up to and including this row.

    @property
    def filled(self) -> int:
        """The number of its cells that aren't blank."""
        return len([cell for cell in self.cells if cell.strip()])


@dataclass(frozen=True, kw_only=True)
class _Reading:
    """The file's start as it would be with one delimiter."""

    delimiter: str
    titles: list[_Row]
    header: _Row
    below: list[_Row]
    has_wanted_name: bool  # Whether the header has a column that the job asks for.

    @property
    def width(self) -> int:
        return len(self.header.cells)

    @property
    def regular_rows(self) -> list[_Row]:
        """The rows below the header that have as many cells as it has."""
        return [row for row in self.below if len(row.cells) == self.width]

    @property
    def agreement(self) -> float:
        """The share of regular rows, with the header counted as one."""
        return (1 + len(self.regular_rows)) / (1 + len(self.below))

    def likeness_to_a_table(self) -> tuple[bool, bool, float, int]:
        """Return a key by which to compare readings, with what matters most first."""
        return self.has_wanted_name, self.width > 1, self.agreement, self.width

    def columns_of(self, pattern: re.Pattern[str]) -> list[int]:
        """Return the columns that have cells below the header, all of which match a pattern or are empty."""
        found = []
        for column, cells in enumerate(zip(*(row.cells for row in self.regular_rows), strict=True)):
            if any(cells) and all(pattern.fullmatch(cell) for cell in cells if cell):
                found.append(column)
        return found


class _Lines:
    """The whole lines of a file's head. A sep= line is taken note of, and then counts as blank."""

    def __init__(self, head: TextHead) -> None:
        self._newline = head.newline
        self._raw = head.data.splitlines(keepends=True)
        if not head.is_whole:
            self._raw = self._raw[:-1]
        self.texts = [line.decode(errors="replace") for line in self._raw]
        self.declared_delimiter = None
        if self.texts and (declared := _SEP_LINE.fullmatch(self.texts[0])):
            self.declared_delimiter = declared[1]
            self.texts[0] = "\n"

    def rows(self, delimiter: str, no_quotes: bool) -> list[_Row]:
        """Return the first rows that aren't blank."""
        reader = csv.reader(self.texts, delimiter=delimiter, quoting=csv.QUOTE_NONE if no_quotes else csv.QUOTE_MINIMAL)
        rows = []
        for cells in reader:
            row = _Row(cells, end=reader.line_num)
            if row.filled:
                rows.append(row)
            if len(rows) == _SAMPLE_ROWS:
                break
        return rows

    def header(self, names: list[str], delimiter: str, *, lines_above_records: int, spaced: bool = False) -> Header:
        """Return the `Header` with these names. `spaced` says that a space follows each delimiter."""
        above = b"".join(self._raw[:lines_above_records])
        return Header(
            names=tuple(names),
            delimiter=delimiter if len(names) > 1 else NO_DELIMITER,
            size=len(above),
            lines=above.count(self._newline),
            spaced=spaced,
        )


def find_header(head: TextHead, request: ReadRequest, *, is_said_to_be_csv: bool, prefers_tabs: bool) -> Header | None:
    """Return the header of a CSV file, or None if the file is not one or has no rows.

    A file that nothing says to be CSV is taken for it only if it is plainly a table.
    """
    lines = _Lines(head)
    known_delimiter = cell_delimiter(request.options) or lines.declared_delimiter
    if known_delimiter:
        delimiters = [known_delimiter]
    else:
        delimiters = ["\t", ",", ";", "|"] if prefers_tabs else [",", ";", "\t", "|"]
    rows_by_delimiter = {delimiter: lines.rows(delimiter, request.options.no_quotes) for delimiter in delimiters}
    if given_names := list(comma_separated(request.options.columns)):
        return _header_of_given_names(given_names, rows_by_delimiter, lines)

    readings = [
        _reading_of(rows, delimiter, request.header_hints) for delimiter, rows in rows_by_delimiter.items() if rows
    ]
    if not readings:
        return None
    best = max(readings, key=_Reading.likeness_to_a_table)
    if not (is_said_to_be_csv or known_delimiter or _is_table(head.url, best)):
        return None
    if request.values_only:  # Names don't matter then, and the header and any titles are read as records too.
        return _header_for_values(best if known_delimiter else _plainest_table(readings), lines)
    if not best.has_wanted_name and _header_is_a_record(best):
        first_line = inert(lines.texts[best.header.end - 1].strip(), 80)
        cause = f'seems to have no header row: it starts with "{first_line}".'
        remedy = f"Name its {plural(best.width, 'column')}, as in --columns id,text."
        raise ColumnError({head.url: f"{cause} {remedy} A first row that equals those names is taken for the header."})
    return _header_of_reading(best, lines)


def _plainest_table(readings: list[_Reading]) -> _Reading | None:
    """Return the reading to take where no name of a column is known, or None if each line is one text with commas."""

    def is_table(reading: _Reading) -> bool:
        cells = reading.header.cells
        has_names = all(_NAME.fullmatch(cell.strip()) for cell in cells if cell)
        is_prose = all(cell.startswith(" ") for cell in cells[1:])
        return reading.width > 1 and (has_names or (reading.agreement >= _SOME_AGREEMENT and not is_prose))

    tables = filter(is_table, readings)
    return max(tables, key=lambda table: (not table.titles, table.agreement, table.width), default=None)


def _header_for_values(table: _Reading | None, lines: _Lines) -> Header:
    lines_above_records = 1 if lines.declared_delimiter else 0
    if table is None:
        return lines.header(["0"], NO_DELIMITER, lines_above_records=lines_above_records)
    names = [str(column) for column in range(table.width)]
    spaced = _has_space_after_delimiters(table, lines)
    return lines.header(names, table.delimiter, lines_above_records=lines_above_records, spaced=spaced)


def _header_of_reading(reading: _Reading, lines: _Lines) -> Header:
    cells = reading.header.cells
    names = [cell if cell.strip() else f"column_{number}" for number, cell in enumerate(cells, 1)]
    spaced = _has_space_after_delimiters(reading, lines)
    if spaced:
        names = [name.strip() for name in names]
    return lines.header(names, reading.delimiter, lines_above_records=reading.header.end, spaced=spaced)


def _has_space_after_delimiters(reading: _Reading, lines: _Lines) -> bool:
    """Return whether the header is spaced like "id, text", and some line below it is too."""
    if reading.width < 2 or any(cell != " " + cell.strip() for cell in reading.header.cells[1:]):
        return False
    below = lines.texts[reading.header.end :][:_SAMPLE_ROWS]
    return any(f"{reading.delimiter} " in line for line in below)


def _header_of_given_names(names: list[str], rows_by_delimiter: dict[str, list[_Row]], lines: _Lines) -> Header:
    """Return the header that --columns gives. A first row that has those very names is passed over."""

    def rows_that_fit(delimiter: str) -> int:
        return len([row for row in rows_by_delimiter[delimiter] if len(row.cells) == len(names)])

    delimiter = max(rows_by_delimiter, key=rows_that_fit)
    rows = rows_by_delimiter[delimiter]
    if rows and [cell.strip().casefold() for cell in rows[0].cells] == [name.casefold() for name in names]:
        lines_above_records = rows[0].end
    elif lines.texts[:1] == ["\n"]:  # This may have been a sep= line.
        lines_above_records = 1
    else:
        lines_above_records = 0
    return lines.header(names, delimiter, lines_above_records=lines_above_records)


def _is_table(url: str, reading: _Reading) -> bool:
    """Return whether a file whose name doesn't say is a table, or ask the user if it may be.

    This is cautious, since prose has commas too, and the word "text" between them.
    """
    if reading.width < 2 or not reading.below or reading.agreement < _SOME_AGREEMENT:
        return False
    cells = reading.header.cells
    has_names = all(_NAME.fullmatch(cell.strip()) for cell in cells if cell)
    has_words_over_numbers = any(not _NUMBER.fullmatch(cells[column]) for column in reading.columns_of(_NUMBER))
    if not reading.has_wanted_name:
        is_wholly_regular = reading.agreement == 1 and len(reading.below) > 1 and not reading.titles
        return has_names and has_words_over_numbers and is_wholly_regular

    is_tight = not any(cell.startswith(" ") for cell in cells)  # Prose has a space after a comma.
    has_labels = all(len(cell.split()) <= _MOST_WORDS_IN_A_LABEL for cell in cells)
    is_regular = reading.agreement >= _GOOD_AGREEMENT
    if is_regular and has_words_over_numbers and has_labels:
        return True
    if is_regular and is_tight and (has_names or reading.delimiter == "\t"):
        return True
    if has_labels and (has_names or is_tight or is_regular):
        shown = inert(reading.delimiter.join(cells), 80)
        cause = f'may be prose, or a table with the header "{shown}".'
        raise ColumnError({url: f"{cause} Pass --format text or --format csv."})
    return False


def _header_is_a_record(reading: _Reading) -> bool:
    """Return whether the header has a number or a sentence where the rows below do, and so is just the first row."""
    cells = reading.header.cells
    # pandas leaves the cell over its index empty.
    if not cells[0] or _has_numbers_that_count_up(cells):
        return False
    numeric_columns = reading.columns_of(_NUMBER)
    if not all(_NUMBER.fullmatch(cells[column]) for column in numeric_columns):
        return False
    if numeric_columns and cells != ["0"]:  # "0" is what pandas calls a single column that has no name.
        return True
    return any(_SENTENCE.fullmatch(cells[column]) for column in reading.columns_of(_SENTENCE))


def _has_numbers_that_count_up(cells: list[str]) -> bool:
    """Return whether cells have names such as years, or the numbers that pandas gives to columns without names."""
    numbers = [int(cell) for cell in cells if cell.isascii() and cell.isdigit() and len(cell) <= _MOST_DIGITS_IN_A_NAME]
    return len(numbers) > 1 and all(second == first + 1 for first, second in pairwise(numbers))


def _reading_of(rows: list[_Row], delimiter: str, wanted_names: tuple[str, ...]) -> _Reading:
    by_name = _header_by_name(rows, wanted_names)
    index = _header_by_width(rows) if by_name is None else by_name
    return _Reading(
        delimiter=delimiter,
        titles=rows[:index],
        header=rows[index],
        below=rows[index + 1 :],
        has_wanted_name=by_name is not None,
    )


def _header_by_name(rows: list[_Row], wanted_names: tuple[str, ...]) -> int | None:
    """Return the index of the first row that has a wanted name, if that row can be the header."""
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if any(match_name(name, row.cells) for name in wanted_names):
            return index if _can_be_header(row, above=rows[:index]) else None
    return None


def _can_be_header(row: _Row, above: list[_Row]) -> bool:
    """Return whether only titles lie above a row. A record can hold the word "text" too."""
    width = len(row.cells)
    is_numbered_record = bool(above) and len(above[-1].cells) == width and _NUMBER.fullmatch(row.cells[0])
    if is_numbered_record:
        return False
    if width == 1 and len(above) > _MOST_TITLE_ROWS_OVER_ONE_COLUMN:
        return False
    return all(_is_title(title, width) for title in above)


def _header_by_width(rows: list[_Row]) -> int:
    """Return the index of the first row that has the commonest width and is no title, or 0 if that is unsafe."""
    widths = Counter(len(row.cells) for row in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    index = next((index for index, row in enumerate(rows[:_MOST_TITLE_ROWS]) if not _is_title(row, width)), 0)
    # Without a name to go by, only rows of one cell are safe to take for titles. That cell must be the first, since
    # pandas writes a header with only a second cell for an index and one column.
    are_titles = all(row.filled == 1 and row.cells[0].strip() for row in rows[:index])
    return index if are_titles else 0


def _is_title(row: _Row, width: int) -> bool:
    """Return whether a row above a table of this width may be a title."""
    if len(row.cells) != width:
        return True
    # A spreadsheet pads a title to the table's width with empty cells, and so a row of headings over groups
    # of columns. But pandas leaves only the first cells of a header empty, over its index.
    is_mostly_empty = row.filled <= max(width // 2, 1)
    is_filled_to_its_end = all(cell.strip() for cell in row.cells[width - row.filled :])
    return is_mostly_empty and not (is_filled_to_its_end and width > 1)
