"""Blocks of whole records, which the readers of text formats cut from a file's chunks and then parse.

A record that is over --max-record-size is never held whole. It is passed over, and a reject takes its place.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal

import numpy as np
from msgspec.structs import asdict

from shardmill.common.text import GIB, format_size
from shardmill.errors import SourceError
from shardmill.format.arrays import Array, running_total
from shardmill.format.receipt import Reject
from shardmill.records.batch import SHOWN_CONTENT, OriginFile, Origins, Records, Values
from shardmill.sources.content import LineCount
from shardmill.sources.rejects import MissingField, NotUtf8

LF = ord("\n")
CR = ord("\r")
_LONGEST_SKIP = GIB
_NOT_UTF8 = "not valid UTF-8; if the file has a legacy encoding, pass it with --encoding (such as cp1252)"

PositionUnit = Literal["line", "byte", "record"]
"""What positions in a file count. A range that starts within a file knows no line numbers, so it counts bytes."""


@dataclass(frozen=True, kw_only=True)
class Block:
    """Some whole records, end to end, each with its line ending. A record's number in the block is its *row*."""

    url: str
    unit: PositionUnit
    data: bytes
    edges: Array  # Where each record starts in `data`, and then where the last one ends.
    positions: Array  # Where each record starts in the file.
    numbers: Array  # The line on which each record starts, within the range that is read.

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def view(self) -> Array:
        """The data as an array of bytes."""
        return np.frombuffer(self.data, np.uint8)

    def items(self) -> list[bytes]:
        """Return the bytes of each record."""
        return [self.data[start:end] for start, end in pairwise(self.edges.tolist())]

    def place(self, row: int) -> str:
        """Return a record's position as people read it, such as "line 7"."""
        return f"{self.unit} {self.positions[row]}"

    def where(self, mask: Array) -> "Block":
        """Return a block of the records for which the mask is true."""
        if mask.all():
            return self
        sizes = np.diff(self.edges)
        return replace(
            self,
            data=self.view[np.repeat(mask, sizes)].tobytes(),
            edges=running_total(sizes[mask]),
            positions=self.positions[mask],
            numbers=self.numbers[mask],
        )

    def without_empty_lines(self) -> "Block":
        first_bytes = self.view[self.edges[:-1]]
        sizes = np.diff(self.edges)
        is_only_lf = (first_bytes == LF) & (sizes == 1)
        is_only_cr_or_crlf = (first_bytes == CR) & (sizes <= 2)
        return self.where(~(is_only_lf | is_only_cr_or_crlf))

    def within(self, limit: int) -> Iterator["Block | Reject"]:
        """Yield the block in order, with a reject in place of each record that is over the limit."""
        sizes = np.diff(self.edges)
        start = 0
        for row in np.flatnonzero(sizes > limit).tolist():
            if start < row:
                yield self._slice(start, row)
            yield self.reject(row, too_large(int(sizes[row]), limit))
            start = row + 1
        if start < len(self):
            yield self._slice(start, len(self))

    def _slice(self, start: int, stop: int) -> "Block":
        edges = self.edges[start : stop + 1]
        return replace(
            self,
            data=self.data[edges[0] : edges[-1]],
            edges=edges - edges[0],
            positions=self.positions[start:stop],
            numbers=self.numbers[start:stop],
        )

    def records(self, columns: dict[str, Values], rows: list[int] | None = None, surrogates: int = 0) -> Records:
        """Return a batch of the `columns` that were parsed from these rows, or from all."""
        chosen = slice(None) if rows is None else rows
        origins = Origins.in_file(
            OriginFile(self.url, self.unit),
            positions=self.positions[chosen],
            sizes=np.diff(self.edges)[chosen],
            numbers=self.numbers[chosen],
        )
        return Records(origins, columns, surrogates=surrogates)

    def reject(self, row: int, reason: str) -> Reject:
        start = int(self.edges[row])
        size = int(self.edges[row + 1]) - start
        content = self.data[start : start + min(size, SHOWN_CONTENT)]
        reject = raw_reject(self.url, self.place(row), reason, content=content, size=size)
        if self.unit == "byte":
            reject.line_in_range = int(self.numbers[row])
        return reject

    def reject_not_utf8(self, row: int) -> NotUtf8:
        return NotUtf8(**asdict(self.reject(row, _NOT_UTF8)))

    def reject_missing_field(self, row: int, reason: str, column: str) -> MissingField:
        return MissingField(**asdict(self.reject(row, reason)), column=column)


Blocks = Iterator[Block | Reject]


@dataclass
class FilePosition:
    """Where in a file the next record starts. Whatever cuts the file into blocks moves it on."""

    url: str
    unit: PositionUnit
    value: int = 1  # Lines and records count from 1, and bytes from 0.
    lines: LineCount = field(default_factory=LineCount)

    def __str__(self) -> str:
        return f"{self.unit} {self.value}"

    def advance(self, *, size: int, lines: int) -> None:
        """Move past so many bytes, which make so many lines."""
        self.value += size if self.unit == "byte" else lines
        self.lines.passed += lines

    def block(self, data: bytes, *, edges: Array, lines_before: Array) -> Block:
        """Return a block of records that starts here. `lines_before` counts the lines of `data` before each record."""
        offsets = edges[:-1] if self.unit == "byte" else lines_before
        return Block(
            url=self.url,
            unit=self.unit,
            data=data,
            edges=edges,
            positions=self.value + offsets,
            numbers=self.lines.passed + 1 + lines_before,
        )

    def reject_too_large(self, start: bytes, size: int, limit: int) -> Reject:
        """Return a reject for the record that starts here, of which only the `start` was kept."""
        return raw_reject(self.url, str(self), too_large(size, limit), content=start, size=size)

    def check_skip(self, size: int, limit: int) -> None:
        """Give up on the record that starts here if it never seems to end, as in a decompression bomb."""
        if size > max(_LONGEST_SKIP, 2 * limit):
            cause = f"has a record of over {format_size(size)} at {self}, far beyond --max-record-size."
            raise SourceError({self.url: f"{cause} Check its --format and line endings."})


def raw_reject(url: str, place: str, reason: str, *, content: bytes, size: int) -> Reject:
    """Return a reject for a record that has not been parsed. `content` need only be its start."""
    shown = content[:SHOWN_CONTENT].rstrip(b"\r\n").decode(errors="backslashreplace")
    return Reject(file=url, position=place, reason=reason, size=size, content=shown)


def too_large(size: int, limit: int) -> str:
    """Return the reason for rejecting a record of this size."""
    return f"{format_size(size)} is over --max-record-size {format_size(limit)}"


def unread(url: str, reached: int) -> SourceError:
    """Return the error for a file whose reader stopped before its end."""
    return SourceError({url: f"was not read to its end, but only for {reached:,} bytes. Check it, and its --format."})


def cut_every_byte(chunks: Iterable[bytes], url: str, cut: Callable[[Iterator[bytes]], Blocks]) -> Blocks:
    """Yield what `cut` makes of the chunks, and fail unless every byte comes out again, in a block or a reject."""
    bytes_in = 0
    bytes_out = 0

    def counting() -> Iterator[bytes]:
        nonlocal bytes_in
        for chunk in chunks:
            bytes_in += len(chunk)
            yield chunk

    counted = counting()
    for item in cut(counted):
        bytes_out += len(item.data) if isinstance(item, Block) else item.size
        yield item
    has_chunks_left = any(counted)
    # One byte more may come out, since a last line is given its line end.
    if has_chunks_left or bytes_out not in (bytes_in, bytes_in + 1):
        raise unread(url, bytes_out)
