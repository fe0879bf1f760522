"""Cut a file, or a range of one, into blocks of whole lines. A line belongs to the range in which it starts."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

import numpy as np

from shardmill.common.text import KIB
from shardmill.format.arrays import Array
from shardmill.records.batch import SHOWN_CONTENT
from shardmill.sources.blocks import Blocks, FilePosition, cut_every_byte
from shardmill.sources.content import Dialect, SourceBytes

_LINES_ALWAYS_FOUND_ONE_BY_ONE = 16


def read_lines(content: SourceBytes, dialect: Dialect, start: int, end: int, limit: int) -> Blocks:
    """Yield the lines that start in [start, end), with a reject for each of more than `limit` bytes."""
    if start > 0:
        return _lines_from_within(content, dialect.newline, start, end, limit)
    if end >= content.file.size:
        chunks = content.text(dialect)
    else:
        chunks = _to_line_end(content, dialect.bom, end, dialect.newline)
    return cut_lines(chunks, FilePosition(content.url, "line", lines=content.lines), limit, dialect.newline)


def cut_lines(chunks: Iterable[bytes], position: FilePosition, limit: int, newline: bytes = b"\n") -> Blocks:
    """Yield the lines of chunks that start at `position`, with a reject for each of more than `limit` bytes."""
    return cut_every_byte(chunks, position.url, partial(_cut, position=position, limit=limit, newline=newline))


def _lines_from_within(content: SourceBytes, newline: bytes, start: int, end: int, limit: int) -> Blocks:
    """Yield the lines of a range that starts within the file. Its positions count bytes, for want of line numbers."""
    # The byte before the range tells whether a line starts at its first byte.
    offset = start - 1
    chunks = _to_line_end(content, offset, end, newline)
    for chunk in chunks:
        has_line_end = newline in chunk
        skipped = chunk.index(newline) + 1 if has_line_end else len(chunk)  # These bytes are an earlier range's line.
        offset += skipped
        if offset >= end:
            return
        if has_line_end:
            position = FilePosition(content.url, "byte", offset, content.lines)
            yield from cut_lines(chain([chunk[skipped:]], chunks), position, limit, newline)
            return


def _to_line_end(content: SourceBytes, start: int, end: int, newline: bytes) -> Iterator[bytes]:
    """Yield the chunks of a range, and then the rest of its last line."""
    chunk = b""
    for chunk in content.chunks(start, end):
        yield chunk
    if chunk.endswith(newline):
        return
    for chunk in content.peek(max(start, end)):
        if newline in chunk:
            yield chunk[: chunk.index(newline) + 1]
            return
        yield chunk


def _cut(chunks: Iterable[bytes], position: FilePosition, limit: int, newline: bytes) -> Blocks:
    held: list[bytes] = []  # The unfinished line. Once that is over the limit, only its start is kept.
    held_size = 0  # The size of that line so far, with what was not kept.
    for chunk in _ending_in(chunks, newline):
        ends = _line_ends(chunk, newline)

        if held_size > limit and len(ends):  # A line that is too long ends in this chunk.
            first_end = int(ends[0])
            size = held_size + first_end
            yield position.reject_too_large(held[0], size, limit)
            position.advance(size=size, lines=1)
            held = []
            held_size = 0
            chunk = chunk[first_end:]
            ends = ends[1:] - first_end

        if len(ends):
            data = b"".join([*held, memoryview(chunk)[: ends[-1]]])
            edges = np.concatenate([[0], ends + held_size])
            held = []
            held_size = 0
            chunk = chunk[ends[-1] :]
            yield from position.block(data, edges=edges, lines_before=np.arange(len(ends))).within(limit)
            position.advance(size=len(data), lines=len(ends))

        held.append(chunk)
        held_size += len(chunk)
        if held_size > limit:
            start = b"".join(piece[:SHOWN_CONTENT] for piece in held)
            held = [start[:SHOWN_CONTENT]]
            position.check_skip(held_size, limit)


def _line_ends(chunk: bytes, newline: bytes) -> Array:
    """Return the offset that follows each line end.

    `find` is five times as fast as NumPy between line ends, so it is used for as long as lines average a KiB or more.
    """
    ends: list[int] = []
    offset = 0
    while len(ends) < _LINES_ALWAYS_FOUND_ONE_BY_ONE + offset // KIB:
        offset = chunk.find(newline, offset) + 1
        if not offset:
            return np.array(ends, np.int64)
        ends.append(offset)
    rest = np.flatnonzero(np.frombuffer(chunk, np.uint8, offset=offset) == newline[0])
    return np.concatenate([ends, rest + (offset + 1)])


def _ending_in(chunks: Iterable[bytes], newline: bytes) -> Iterator[bytes]:
    """Yield the chunks that aren't empty, and then a line end if the last lacks one."""
    last = newline
    for last in filter(None, chunks):
        yield last
    if not last.endswith(newline):
        yield newline
