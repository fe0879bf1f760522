"""Find where the records of some CSV end, by the quoting rules of Python's `csv` module.

A quote opens a cell only at the cell's start. Where a quoted cell is closed wrongly, or never, just the record's first
line is taken for a bad record, and scanning goes on from the next line.
"""

import re
from dataclasses import dataclass, field

import numpy as np

from shardmill.format.arrays import Array
from shardmill.sources.blocks import CR, LF

_QUOTE = ord('"')
_REST_OF_QUOTED_CELL = re.compile(rb'[^"]*+(?:""[^"]*+)*+"')
_LINE_END = re.compile(rb"\r\n?|\n")

# Each of these leaves a scan in one state, and so can stand in for the start of a record.
_WITHIN_QUOTES = b'"'
_AFTER_A_QUOTE_THAT_MAY_CLOSE = b'""'
_AFTER_A_WRONGLY_CLOSED_CELL = b'""x'


@dataclass(frozen=True, kw_only=True)
class CsvSyntax:
    """The rules of one CSV file that decide where its records end."""

    delimiter: bytes
    quoted: bool  # Whether quotes have a meaning. With --no-quotes they are ordinary text.
    spaced: bool  # Whether spaces may come between a delimiter and an opening quote.


@dataclass
class Scan:
    """The whole records in some bytes that start at a record's start. An unfinished one may follow them."""

    ends: Array
    bad_rows: list[int] = field(default_factory=list)  # The records whose quoting is wrong.
    stand_in: bytes = b""  # A few bytes that leave a scan in the same state as the unfinished record does.


def scan_at_once(data: bytes, syntax: CsvSyntax) -> Scan | None:
    """Find all the records with NumPy, or return None if some quoted cell is closed wrongly.

    This is not for spaced files, and it gives no stand-in.
    """
    view = np.frombuffer(data, np.uint8)
    line_ends = _line_ends(view) if b"\r" in data else np.flatnonzero(view == LF)
    if not syntax.quoted or b'"' not in data:
        return Scan(line_ends + 1)

    # From here on, each array has one entry for each run of quotes.
    quotes = np.flatnonzero(view == _QUOTE)
    first_quotes = np.flatnonzero(np.diff(quotes, prepend=-2) > 1)
    run_starts = quotes[first_quotes]
    run_lengths = np.diff(first_quotes, append=len(quotes))
    ends_a_cell = np.zeros(256, np.bool_)  # It is looked up by a byte's value.
    ends_a_cell[[LF, CR, syntax.delimiter[0]]] = True
    at_cell_start = ends_a_cell[view[run_starts - 1]] | (run_starts == 0)

    # A run of an even number of quotes changes nothing. An odd one toggles the state at a cell's start,
    # and elsewhere leaves us outside: it either closes a cell or is plain text.
    is_odd = run_lengths % 2 == 1
    toggles = np.cumsum(is_odd & at_cell_start)
    toggles_when_last_outside = np.maximum.accumulate(np.where(is_odd & ~at_cell_start, toggles, 0))
    inside_after = (toggles - toggles_when_last_outside) % 2 == 1
    inside_before = np.concatenate([[False], inside_after])  # It has one more entry, for the end of the data.

    closes_a_cell = ~inside_after & (inside_before[:-1] | at_cell_start)
    after_closing = (run_starts + run_lengths)[closes_a_cell]
    if not ends_a_cell[view[after_closing[after_closing < len(view)]]].all():
        return None
    is_within_quotes = inside_before[np.searchsorted(run_starts, line_ends)]
    return Scan(line_ends[~is_within_quotes] + 1)


def _line_ends(view: Array) -> Array:
    """Return the offset of each LF, and of each CR that no LF follows."""
    found = np.flatnonzero((view == LF) | (view == CR))
    following = view[np.minimum(found + 1, len(view) - 1)]
    ends: Array = found[(view[found] == LF) | (following != LF)]
    return ends


def scan_each(data: bytes, syntax: CsvSyntax, *, is_final: bool) -> Scan:
    """Find the records one by one. That is slower, but it mends bad quoting and needs no memory for a huge record.

    `is_final` says that the file ends here, so that a quoted cell which is still open will never be closed.
    """
    line_end_or_opening_quote = _line_end_or_opening_quote(syntax)
    cell_ends = b"\r\n" + syntax.delimiter
    ends: list[int] = []
    bad_rows = []
    # Outside quotes, the last byte alone tells whether a cell is about to start.
    stand_in = b"x" + (data.rstrip(b" ") if syntax.spaced else data)[-1:]
    offset = 0
    while found := line_end_or_opening_quote.search(data, offset):
        offset = found.end()
        if not found[0].endswith(b'"'):
            ends.append(offset)
            continue

        cell = _REST_OF_QUOTED_CELL.match(data, offset)
        if not is_final and (cell is None or cell.end() == len(data)):
            stand_in = _WITHIN_QUOTES if cell is None else _AFTER_A_QUOTE_THAT_MAY_CLOSE
            break
        if cell and data[cell.end()] in cell_ends:
            offset = cell.end()
            continue

        record_start = ends[-1] if ends else 0
        first_line_end = _LINE_END.search(data, record_start)
        if first_line_end is None:
            stand_in = _AFTER_A_WRONGLY_CLOSED_CELL
            break
        offset = first_line_end.end()
        bad_rows.append(len(ends))
        ends.append(offset)
    return Scan(np.array(ends, np.int64), bad_rows, stand_in)


def _line_end_or_opening_quote(syntax: CsvSyntax) -> re.Pattern[bytes]:
    if not syntax.quoted:
        return _LINE_END
    within_a_cell = rb"[^\r\n" + re.escape(syntax.delimiter) + rb"]"
    if syntax.spaced:
        return re.compile(_LINE_END.pattern + rb'|(?<!%b) *"' % within_a_cell)
    return re.compile(_LINE_END.pattern + rb'|"(?<!%b")' % within_a_cell)
