"""Read plain text, by line, by paragraph or by file. Only LF and CRLF end a line, or CR in a file with no LF."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from shardmill.format.arrays import running_total
from shardmill.format.receipt import Reject
from shardmill.records.batch import SHOWN_CONTENT
from shardmill.sources.blocks import CR, Block, Blocks, FilePosition
from shardmill.sources.columns import Parsed, ReadRequest, select_columns
from shardmill.sources.content import Dialect, SourceBytes
from shardmill.sources.formats.line_cutter import read_lines


def read_text(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """Yield the records that start in [start, end). They have one column, which --text-column names."""
    # These are the names under which the one column is wanted. Each gets the same texts.
    names = list(select_columns(content.url, request, [request.options.text_column]))
    text_unit = request.options.text_unit
    limit = request.record_limit
    if text_unit == "file":
        blocks = _whole_file(content, dialect, limit)
    elif text_unit == "paragraph":
        blocks = _paragraphs(read_lines(content, dialect, start, end, limit), content.url, limit)
    else:
        blocks = read_lines(content, dialect, start, end, limit)

    for block in blocks:
        if isinstance(block, Reject):
            yield block
        elif text_unit == "line" and (texts := _lines_at_once(block, dialect.newline)):
            yield block.records(dict.fromkeys(names, texts))
        else:
            yield from _decode_each(block, names, dialect.newline, keep_last_line_end=text_unit == "file")


def _lines_at_once(block: Block, newline: bytes) -> pa.Array | None:
    """Return a block's lines without their line ends, or None if any is not valid UTF-8."""
    sizes = np.diff(block.edges) - 1
    data = block.data
    if newline == b"\n" and b"\r" in data:
        ends_in_crlf = (sizes > 0) & (block.view[block.edges[1:] - 2] == CR)
        sizes[ends_in_crlf] -= 1
        data = data.replace(b"\r\n", b"")
    offsets = pa.py_buffer(running_total(sizes).astype(np.int32))
    characters = pa.py_buffer(data.replace(newline, b""))
    texts = pa.Array.from_buffers(pa.string(), len(block), [None, offsets, characters])
    try:
        texts.validate(full=True)
    except pa.ArrowInvalid:
        return None
    return texts


def _decode_each(block: Block, names: list[str], newline: bytes, keep_last_line_end: bool) -> Parsed:
    """Decode a block's records one by one, with LF for each line end, and reject those that are not UTF-8."""
    other_line_end = b"\r\n" if newline == b"\n" else b"\r"
    rows = []
    texts = []
    for row, item in enumerate(block.items()):
        text = item.replace(other_line_end, b"\n")
        if not keep_last_line_end:
            text = text.removesuffix(b"\n")
        try:
            texts.append(text.decode())
            rows.append(row)
        except UnicodeDecodeError:
            yield block.reject_not_utf8(row)
    if rows:
        yield block.records(dict.fromkeys(names, texts), rows)


class _GrowingRecord:
    """A paragraph or a file, which arrives in pieces. Only its start is kept once it is over the limit."""

    def __init__(self, url: str, first_line: int, limit: int) -> None:
        self.first_line = first_line
        self.data = bytearray()
        self.size = 0
        self._url = url
        self._limit = limit

    def add(self, piece: bytes, size: int) -> None:
        """Add a piece of this size. `piece` may be only its start, if the size is over the limit."""
        self.size += size
        self.data += piece
        if self.size > self._limit:
            del self.data[SHOWN_CONTENT:]
            self._position().check_skip(self.size, self._limit)

    def reject_if_too_large(self) -> Reject | None:
        if self.size <= self._limit:
            return None
        return self._position().reject_too_large(bytes(self.data), self.size, self._limit)

    def _position(self) -> FilePosition:
        return FilePosition(self._url, "line", self.first_line)


def _whole_file(content: SourceBytes, dialect: Dialect, limit: int) -> Blocks:
    record = _GrowingRecord(content.url, first_line=1, limit=limit)
    for chunk in content.text(dialect):
        record.add(chunk, len(chunk))
    return _as_blocks([record], content.url)


def _paragraphs(lines: Iterable[Block | Reject], url: str, limit: int) -> Blocks:
    """Join the lines of a whole file into paragraphs, which blank lines separate."""
    paragraph = None
    line_number = 0
    for item in lines:
        finished = []
        for line, size in _lines_with_sizes(item):
            line_number += 1
            if size > limit or not line.isspace():
                paragraph = paragraph or _GrowingRecord(url, line_number, limit)
                paragraph.add(line, size)
            elif paragraph:
                finished.append(paragraph)
                paragraph = None
        yield from _as_blocks(finished, url)
    if paragraph:
        yield from _as_blocks([paragraph], url)


def _lines_with_sizes(item: Block | Reject) -> list[tuple[bytes, int]]:
    """Return each line and its size. A line that was rejected for its size counts too, with the start that was kept."""
    if isinstance(item, Reject):
        return [(item.content.encode(), item.size)]
    return [(line, len(line)) for line in item.items()]


def _as_blocks(records: list[_GrowingRecord], url: str) -> Blocks:
    good = []
    for record in records:
        if reject := record.reject_if_too_large():
            yield reject
        else:
            good.append(record)
    if good:
        first_lines = np.array([record.first_line for record in good])
        yield Block(
            url=url,
            unit="line",
            data=b"".join(record.data for record in good),
            edges=running_total(np.array([record.size for record in good])),
            positions=first_lines,
            numbers=first_lines,
        )
