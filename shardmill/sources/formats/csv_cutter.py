"""Cut CSV into blocks of whole records, with the quoting rules of Python's `csv` module.

A quote opens a cell only at the cell's start. Where a quoted cell is closed wrongly, or never, just the
record's first line is rejected, and reading goes on from the next.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from shardmill.errors import SourceError
from shardmill.format.arrays import Array
from shardmill.format.receipt import Reject
from shardmill.records.batch import SHOWN_CONTENT
from shardmill.sources.blocks import Block, check_skip, raw_reject, too_large
from shardmill.sources.content import CHUNK, LineCount

BAD_QUOTE = "a quoted cell isn't closed properly; if quotes are ordinary text in this file, pass --no-quotes"
_REST_OF_CELL = re.compile(rb'[^"]*+(?:""[^"]*+)*+"')
_LINE_END = re.compile(rb"\r\n?|\n")


@dataclass
class _Scan:
    ends: Array
    bad: list[int] = field(default_factory=list)
    resume: bytes = b""  # a few bytes that leave a scanner in the state in which the unfinished record leaves it


def _scan_regular(data: bytes, delimiter: bytes, quoted: bool) -> _Scan | None:
    """All record ends at once, or None if some quoted cell is closed wrongly."""
    view = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero((view == 10) | (view == 13) if b"\r" in data else view == 10)
    ends = ends[(view[ends] == 10) | (view[np.minimum(ends + 1, len(view) - 1)] != 10)]
    if not quoted or b'"' not in data:
        return _Scan(ends + 1)
    quotes = np.flatnonzero(view == 34)
    firsts = np.flatnonzero(np.diff(quotes, prepend=-2) > 1)
    starts, lengths = quotes[firsts], np.diff(firsts, append=len(quotes))
    is_edge = np.zeros(256, np.bool_)
    is_edge[[10, 13, delimiter[0]]] = True
    at_cell_start = is_edge[view[starts - 1]] | (starts == 0)
    # A run of an even number of quotes changes nothing. An odd one toggles the state at a cell's start,
    # and elsewhere leaves us outside: it either closes a cell or is plain text.
    odd = lengths % 2 == 1
    toggles = np.cumsum(odd & at_cell_start)
    inside = (toggles - np.maximum.accumulate(np.where(odd & ~at_cell_start, toggles, 0))) % 2 == 1
    was_inside = np.concatenate([[False], inside])
    after_closing = (starts + lengths)[~inside & (was_inside[:-1] | at_cell_start)]
    if not is_edge[view[after_closing[after_closing < len(view)]]].all():
        return None
    return _Scan(ends[~was_inside[np.searchsorted(starts, ends)]] + 1)


def _scan_each(data: bytes, delimiter: bytes, quoted: bool, spaced: bool, final: bool) -> _Scan:
    """Record by record: slower, but it mends bad quoting and needs no memory for a huge record."""
    not_an_edge = rb"[^\r\n" + re.escape(delimiter) + rb"]"
    opening = rb'(?<!%b) *"' % not_an_edge if spaced else rb'"(?<!%b")' % not_an_edge
    special = re.compile(rb"\r\n?|\n|" + opening) if quoted else _LINE_END
    ends, bad, resume = [0], [], b"x" + (data.rstrip(b" ") if spaced else data)[-1:]
    at = 0
    while found := special.search(data, at):
        at = found.end()
        if not found[0].endswith(b'"'):
            ends.append(at)
            continue
        cell = _REST_OF_CELL.match(data, at)
        if not final and (cell is None or cell.end() == len(data)):
            resume = b'"' if cell is None else b'""'
            break
        if cell and data[cell.end()] in b"\r\n" + delimiter:
            at = cell.end()
        elif line := _LINE_END.search(data, ends[-1]):
            bad.append(len(ends) - 1)
            ends.append(at := line.end())
        else:
            resume = b'""x'
            break
    return _Scan(np.array(ends[1:], np.int64), bad, resume)


@dataclass
class CsvCutter:
    url: str
    delimiter: bytes
    quoted: bool
    spaced: bool
    limit: int
    unit: str
    position: int
    newline: bytes
    lines: LineCount

    def blocks(self, chunks: Iterable[bytes]) -> Iterator[Block | Reject]:
        held = b""
        skipped, skipped_lines, shown = (0, 0, b"")  # of an oversized record, whose bytes are let go as they pass
        for chunk, final in _with_end(chunks):
            data = held + chunk
            scan = self._scan(data, final)
            if skipped and len(scan.ends):
                if 0 in scan.bad:
                    raise self._runaway()
                size = skipped + int(scan.ends[0])
                yield raw_reject(self.url, self._place, too_large(size, self.limit), shown, size)
                lines = skipped_lines + data.count(self.newline, 0, scan.ends[0])
                self.position += size if self.unit == "byte" else lines
                self.lines.passed += lines
                data, skipped, skipped_lines = data[scan.ends[0] :], 0, 0
                scan = self._scan(data, final)
            held = data[scan.ends[-1] :] if len(scan.ends) else data
            if len(scan.ends):
                yield from self._emit(data[: scan.ends[-1]], scan)
            if skipped + len(held) > max(self.limit, CHUNK):
                resume = _scan_each(held, self.delimiter, self.quoted, self.spaced, final=False).resume
                shown = shown if skipped else held[:SHOWN_CONTENT]
                skipped_lines += held.count(self.newline)
                skipped, held = skipped + len(held) - len(resume), resume
                check_skip(self.url, self._place, skipped, self.limit)
        if skipped:
            raise self._runaway()

    def _runaway(self) -> SourceError:
        """The lines after a stray quote were let go as one oversized record, so they can't be read again."""
        cause = f"can't be read past {self._place}, where a quote opens a cell that isn't closed properly."
        return SourceError({self.url: f"{cause} Mend that, or pass --no-quotes if quotes are ordinary text here."})

    @property
    def _place(self) -> str:
        return f"{self.unit} {self.position}"

    def _scan(self, data: bytes, final: bool) -> _Scan:
        at_once = len(data) <= 3 * CHUNK and not final and not self.spaced
        scan = _scan_regular(data, self.delimiter, self.quoted) if at_once else None
        return scan or _scan_each(data, self.delimiter, self.quoted, self.spaced, final)

    def _emit(self, data: bytes, scan: _Scan) -> Iterator[Block | Reject]:
        edges = np.concatenate([[0], scan.ends])
        lines = np.searchsorted(np.flatnonzero(np.frombuffer(data, np.uint8) == self.newline[0]), edges)
        steps = lines if self.unit == "line" else edges
        block = Block(self.url, self.unit, data, edges, self.position + steps[:-1], self.lines.passed + 1 + lines[:-1])
        self.position += int(steps[-1])
        self.lines.passed += int(lines[-1])
        good = np.ones(len(block), np.bool_)
        good[scan.bad] = False
        yield from (block.reject(row, BAD_QUOTE) for row in scan.bad)
        yield from block.where(good).within(self.limit)


def _with_end(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    last = b"\n"
    for chunk in chunks:
        if chunk:
            yield (last := chunk), False
    yield b"" if last.endswith((b"\n", b"\r")) else b"\n", True
