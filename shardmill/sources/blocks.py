"""Cut chunks of bytes into blocks of whole lines, passing over any line too long to hold."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import asdict

from shardmill.common.text import GIB, KIB, format_size
from shardmill.errors import SourceError
from shardmill.format.arrays import Array, running_total
from shardmill.format.receipt import Reject
from shardmill.records.batch import SHOWN_CONTENT, Origins, Records, Values
from shardmill.sources.content import Dialect, LineCount, SourceBytes
from shardmill.sources.rejects import MissingField, NotUtf8

NOT_UTF8 = "not valid UTF-8; if the file has a legacy encoding, pass it with --encoding (such as cp1252)"
_LONGEST_SKIP = GIB


@dataclass(frozen=True)
class Block:
    """Whole records, end to end, each with its line ending."""

    url: str
    unit: str
    data: bytes
    edges: Array
    positions: Array
    numbers: Array  # as in Origins

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def view(self) -> Array:
        return np.frombuffer(self.data, np.uint8)

    def items(self) -> list[bytes]:
        edges = self.edges.tolist()
        return [self.data[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007

    def where(self, mask: Array) -> "Block":
        if mask.all():
            return self
        sizes = np.diff(self.edges)
        data = self.view[np.repeat(mask, sizes)].tobytes()
        return Block(self.url, self.unit, data, running_total(sizes[mask]), self.positions[mask], self.numbers[mask])

    def without_empty_lines(self) -> "Block":
        first = self.view[self.edges[:-1]]
        return self.where(((first != 10) & (first != 13)) | (np.diff(self.edges) > 1 + (first == 13)))

    def reject(self, row: int, reason: str) -> Reject:
        start, end = int(self.edges[row]), int(self.edges[row + 1])
        content = self.data[start : min(end, start + SHOWN_CONTENT)]
        return raw_reject(self.url, f"{self.unit} {self.positions[row]}", reason, content, end - start)

    def reject_not_utf8(self, row: int) -> NotUtf8:
        return NotUtf8(**asdict(self.reject(row, NOT_UTF8)))

    def reject_missing_field(self, row: int, reason: str, column: str) -> MissingField:
        return MissingField(**asdict(self.reject(row, reason)), column=column)

    def within(self, limit: int) -> Iterator["Block | Reject"]:
        """The block in order, with a reject in place of each record over the limit."""
        sizes, start = np.diff(self.edges), 0
        for row in [*np.flatnonzero(sizes > limit).tolist(), len(self)]:
            if row > start:
                edges = self.edges[start : row + 1]
                data = self.data[edges[0] : edges[-1]]
                yield Block(
                    self.url, self.unit, data, edges - edges[0], self.positions[start:row], self.numbers[start:row]
                )
            if row < len(self):
                yield self.reject(row, too_large(int(sizes[row]), limit))
            start = row + 1

    def records(self, columns: dict[str, Values], rows: list[int] | None = None, surrogates: int = 0) -> Records:
        chosen = slice(None) if rows is None else rows
        sizes = np.diff(self.edges)[chosen]
        origins = Origins.in_file(self.url, self.unit, self.positions[chosen], sizes, self.numbers[chosen])
        return Records(origins, columns, surrogates=surrogates)


def raw_reject(url: str, place: str, reason: str, content: bytes, size: int | None = None) -> Reject:
    shown = content[:SHOWN_CONTENT].rstrip(b"\r\n").decode(errors="backslashreplace")
    return Reject(url, place, reason, len(content) if size is None else size, shown)


def too_large(size: int, limit: int) -> str:
    return f"{format_size(size)} is over --max-record-size {format_size(limit)}"


def check_skip(url: str, place: str, size: int, limit: int) -> None:
    """Give up on a record that never seems to end, as in a decompression bomb."""
    if size > max(_LONGEST_SKIP, 2 * limit):
        cause = f"has a record of over {format_size(size)} at {place}, far beyond --max-record-size. "
        remedy = "Check its --format and line endings."
        raise SourceError({url: cause + remedy})


def read_lines(content: SourceBytes, dialect: Dialect, start: int, end: int, limit: int) -> Iterator[Block | Reject]:
    """The lines that start in [start, end). Line numbers are known only from a file's start."""
    if start == 0 and end >= content.file.size:
        return cut_lines(content.text(dialect), content.url, "line", 1, limit, dialect.newline, content.lines)
    chunks = _to_line_end(content, start - 1 if start else dialect.bom, end, dialect.newline)
    if start == 0:
        return cut_lines(chunks, content.url, "line", 1, limit, dialect.newline, content.lines)
    return _after_first_line(content, chunks, start, end, limit, dialect.newline)


def _to_line_end(content: SourceBytes, start: int, end: int, newline: bytes) -> Iterator[bytes]:
    chunk = b""
    for chunk in content.chunks(start, end):
        yield chunk
    if not chunk.endswith(newline):
        for chunk in content.peek(max(start, end)):
            yield chunk[: chunk.find(newline) + 1 or None]
            if newline in chunk:
                break


def _after_first_line(
    content: SourceBytes, chunks: Iterator[bytes], start: int, end: int, limit: int, newline: bytes
) -> Iterator[Block | Reject]:
    at = start - 1
    for chunk in chunks:
        skipped = chunk.find(newline) + 1
        at += skipped or len(chunk)
        if at >= end:
            return
        if skipped:
            rest = (data for part in ([chunk[skipped:]], chunks) for data in part)
            yield from cut_lines(rest, content.url, "byte", at, limit, newline, content.lines)
            return


def accounted(
    chunks: Iterable[bytes], url: str, cut: Callable[[Iterator[bytes]], Iterator[Block | Reject]]
) -> Iterator[Block | Reject]:
    """What `cut` makes of the chunks. Every byte must come out again, in a block or a reject."""
    taken = given = 0

    def counted() -> Iterator[bytes]:
        nonlocal taken
        for chunk in chunks:
            taken += len(chunk)
            yield chunk

    source = counted()
    for item in cut(source):
        given += len(item.data) if isinstance(item, Block) else item.size
        yield item
    if any(source) or not taken <= given <= taken + 1:  # a last line is given its line end
        raise unread(url, given)


def unread(url: str, reached: int) -> SourceError:
    return SourceError({url: f"was not read to its end, but only for {reached:,} bytes. Check it, and its --format."})


def cut_lines(
    chunks: Iterable[bytes],
    url: str,
    unit: str,
    position: int,
    limit: int,
    newline: bytes = b"\n",
    lines: LineCount | None = None,
) -> Iterator[Block | Reject]:
    count = lines or LineCount()
    return accounted(chunks, url, lambda counted: _cut_lines(counted, url, unit, position, limit, newline, count))


def _cut_lines(
    chunks: Iterable[bytes], url: str, unit: str, position: int, limit: int, newline: bytes, lines: LineCount
) -> Iterator[Block | Reject]:
    held: list[bytes] = []  # the unfinished line; just its start once it is over the limit
    size = 0
    for chunk in _ending_in(chunks, newline):
        ends = _line_ends(chunk, newline)
        if size > limit and len(ends):
            size += int(ends[0])
            yield raw_reject(url, f"{unit} {position}", too_large(size, limit), held[0], size)
            position += size if unit == "byte" else 1
            lines.passed += 1
            chunk, ends, held, size = chunk[ends[0] :], ends[1:] - ends[0], [], 0
        if len(ends):
            edges = np.concatenate([[0], ends + size])
            steps = edges if unit == "byte" else np.arange(len(edges))
            data = b"".join([*held, memoryview(chunk)[: ends[-1]]])
            chunk, held, size = chunk[ends[-1] :], [], 0
            numbers = lines.passed + np.arange(1, len(edges))
            yield from Block(url, unit, data, edges, position + steps[:-1], numbers).within(limit)
            lines.passed += len(ends)
            position += int(steps[-1])
        held.append(chunk)
        if (size := size + len(chunk)) > limit:
            held = [b"".join(part[:SHOWN_CONTENT] for part in held)[:SHOWN_CONTENT]]
            check_skip(url, f"{unit} {position}", size, limit)


def _line_ends(chunk: bytes, newline: bytes) -> Array:
    """`find` is five times as fast as NumPy between line ends, so it goes on for as long as lines are long."""
    ends: list[int] = []
    at = 0
    while len(ends) < 16 + at // KIB:
        if not (at := chunk.find(newline, at) + 1):
            return np.array(ends, np.int64)
        ends.append(at)
    rest = np.flatnonzero(np.frombuffer(chunk, np.uint8, offset=at) == newline[0])
    return np.concatenate([ends, rest + (at + 1)])


def _ending_in(chunks: Iterable[bytes], newline: bytes) -> Iterator[bytes]:
    last = newline
    for chunk in chunks:
        if chunk:
            yield (last := chunk)
    if not last.endswith(newline):
        yield newline
