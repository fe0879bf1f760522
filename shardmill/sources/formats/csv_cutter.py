"""Cut the chunks of a CSV file into blocks of whole records. A record may have several lines, within quotes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.errors import SourceError
from shardmill.records.batch import SHOWN_CONTENT
from shardmill.sources.blocks import Blocks, FilePosition
from shardmill.sources.content import CHUNK
from shardmill.sources.formats.csv_scan import CsvSyntax, Scan, scan_at_once, scan_each

_BAD_QUOTE = "a quoted cell isn't closed properly; if quotes are ordinary text in this file, pass --no-quotes"
_MOST_SCANNED_AT_ONCE = 3 * CHUNK


@dataclass
class _Skipped:
    """What has been let go of a record that is too large to hold."""

    start: bytes  # This is kept for its reject.
    size: int = 0
    lines: int = 0


class CsvCutter:
    """The cutter of one range of a CSV file, which starts at a record's start, at `position`.

    `blocks` gives a reject in place of each record that is over `limit` bytes or has wrong quoting.
    """

    def __init__(self, syntax: CsvSyntax, position: FilePosition, *, newline: bytes, limit: int) -> None:
        self._syntax = syntax
        self._position = position
        self._newline = newline
        self._limit = limit

    def blocks(self, chunks: Iterable[bytes]) -> Blocks:
        # This is the unfinished record. If it grows too large, it is swapped for a *stand-in*: a few bytes that leave
        # the scan in the same state, such as within quotes.
        held = b""
        skipped = None
        for chunk, is_final in _with_end(chunks):
            data = held + chunk
            scan = self._scan(data, is_final)

            if skipped and len(scan.ends):  # The record that is too large ends in this chunk.
                if 0 in scan.bad_rows:
                    raise self._runaway_quote()
                first_end = int(scan.ends[0])
                skipped.size += first_end
                skipped.lines += data.count(self._newline, 0, first_end)
                yield self._position.reject_too_large(skipped.start, skipped.size, self._limit)
                self._position.advance(size=skipped.size, lines=skipped.lines)
                skipped = None
                data = data[first_end:]
                scan = self._scan(data, is_final)

            if len(scan.ends):
                held = data[scan.ends[-1] :]
                yield from self._whole_records(data[: scan.ends[-1]], scan)
            else:
                held = data

            unfinished_size = len(held) + (skipped.size if skipped else 0)
            if unfinished_size > max(self._limit, CHUNK):
                skipped = skipped or _Skipped(start=held[:SHOWN_CONTENT])
                held = self._skip(held, skipped)
        if skipped:
            raise self._runaway_quote()

    def _scan(self, data: bytes, is_final: bool) -> Scan:
        """Find where the records end: all at once with NumPy where that can be done, or else one by one."""
        may_scan_at_once = len(data) <= _MOST_SCANNED_AT_ONCE and not is_final and not self._syntax.spaced
        scan = scan_at_once(data, self._syntax) if may_scan_at_once else None
        return scan or scan_each(data, self._syntax, is_final=is_final)

    def _whole_records(self, data: bytes, scan: Scan) -> Blocks:
        edges = np.concatenate([[0], scan.ends])
        line_ends = np.flatnonzero(np.frombuffer(data, np.uint8) == self._newline[0])
        block = self._position.block(data, edges=edges, lines_before=np.searchsorted(line_ends, edges[:-1]))
        self._position.advance(size=len(data), lines=len(line_ends))
        for row in scan.bad_rows:
            yield block.reject(row, _BAD_QUOTE)
        is_good = np.ones(len(block), np.bool_)
        is_good[scan.bad_rows] = False
        yield from block.where(is_good).within(self._limit)

    def _skip(self, held: bytes, skipped: _Skipped) -> bytes:
        """Count the held part of a record as skipped, and return a few bytes to hold in its place."""
        stand_in = scan_each(held, self._syntax, is_final=False).stand_in
        # The stand-in will be counted later, as if it were part of the file.
        skipped.size += len(held) - len(stand_in)
        skipped.lines += held.count(self._newline)
        self._position.check_skip(skipped.size, self._limit)
        return stand_in

    def _runaway_quote(self) -> SourceError:
        """Return the error for lines after a stray quote that were skipped as one record, and can't be read again."""
        cause = f"can't be read past {self._position}, where a quote opens a cell that isn't closed properly."
        remedy = "Mend that, or pass --no-quotes if quotes are ordinary text here."
        return SourceError({self._position.url: f"{cause} {remedy}"})


def _with_end(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Yield each chunk, with whether it is the last. A last one is added, which has any line end that was missing."""
    chunk = b"\n"
    for chunk in filter(None, chunks):
        yield chunk, False
    missing_line_end = b"" if chunk.endswith((b"\n", b"\r")) else b"\n"
    yield missing_line_end, True
