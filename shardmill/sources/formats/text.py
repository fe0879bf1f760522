"""Plain text, by line, paragraph or file. Only LF and CRLF end a line (or CR, in a file with no LF)."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from shardmill.format.arrays import running_total
from shardmill.format.receipt import Reject
from shardmill.records.batch import SHOWN_CONTENT
from shardmill.sources.blocks import Block, check_skip, raw_reject, read_lines, too_large
from shardmill.sources.columns import Parsed, ReadRequest, select_columns
from shardmill.sources.content import Dialect, SourceBytes


def read_text(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """Records with one column, named as --text-column says."""
    names = list(select_columns(content.url, request, [request.options.text_column]))
    unit, limit = request.options.text_unit, request.record_limit
    blocks: Iterator[Block | Reject]
    if unit == "file":
        blocks = _whole_file(content, dialect, limit)
    else:
        blocks = read_lines(content, dialect, start, end, limit)
        blocks = _paragraphs(blocks, content.url, limit) if unit == "paragraph" else blocks
    for block in blocks:
        if isinstance(block, Reject):
            yield block
        elif unit == "line" and (texts := _lines_at_once(block, dialect.newline)):
            yield block.records(dict.fromkeys(names, texts))
        else:
            yield from _decode_each(block, names, dialect.newline, keep_end=unit == "file")


def _lines_at_once(block: Block, newline: bytes) -> pa.Array | None:
    sizes = np.diff(block.edges) - 1
    data = block.data
    if newline == b"\n" and b"\r" in data:
        sizes -= (sizes > 0) & (block.view[block.edges[1:] - 2] == 13)
        data = data.replace(b"\r\n", b"")
    buffers = [None, pa.py_buffer(running_total(sizes).astype(np.int32)), pa.py_buffer(data.replace(newline, b""))]
    texts = pa.Array.from_buffers(pa.string(), len(block), buffers)
    try:
        texts.validate(full=True)
    except pa.ArrowInvalid:
        return None
    return texts


def _decode_each(block: Block, names: list[str], newline: bytes, keep_end: bool) -> Parsed:
    rows, texts = [], []
    for row, item in enumerate(block.items()):
        item = item.replace(b"\r\n" if newline == b"\n" else b"\r", b"\n")
        try:
            texts.append((item if keep_end else item.removesuffix(b"\n")).decode())
            rows.append(row)
        except UnicodeDecodeError:
            yield block.reject_not_utf8(row)
    if rows:
        yield block.records(dict.fromkeys(names, texts), rows)


class _Gathered:
    """One record that arrives in parts. Only its start is kept once it is over the limit."""

    def __init__(self, url: str, line: int, limit: int) -> None:
        self.url, self.line, self._limit = url, line, limit
        self.data, self.size = bytearray(), 0

    def add(self, part: bytes, size: int) -> None:
        self.size += size
        self.data += part
        if self.size > self._limit:
            del self.data[SHOWN_CONTENT:]
            check_skip(self.url, f"line {self.line}", self.size, self._limit)

    def reject(self) -> Reject | None:
        if self.size <= self._limit:
            return None
        return raw_reject(self.url, f"line {self.line}", too_large(self.size, self._limit), bytes(self.data), self.size)


def _as_blocks(records: list[_Gathered]) -> Iterator[Block | Reject]:
    good = []
    for record in records:
        if reject := record.reject():
            yield reject
        else:
            good.append(record)
    if good:
        edges = running_total(np.array([record.size for record in good]))
        lines = np.array([record.line for record in good])
        yield Block(good[0].url, "line", b"".join(record.data for record in good), edges, lines, lines)


def _whole_file(content: SourceBytes, dialect: Dialect, limit: int) -> Iterator[Block | Reject]:
    record = _Gathered(content.url, 1, limit)
    for chunk in content.text(dialect):
        record.add(chunk, len(chunk))
    return _as_blocks([record])


def _paragraphs(blocks: Iterable[Block | Reject], url: str, limit: int) -> Iterator[Block | Reject]:
    current: _Gathered | None = None
    number = 0
    for block in blocks:
        done = []
        if isinstance(block, Reject):
            lines = [(block.content.encode(), block.size)]
        else:
            lines = [(line, len(line)) for line in block.items()]
        for line, size in lines:
            number += 1
            if size > limit or not line.isspace():
                current = current or _Gathered(url, number, limit)
                current.add(line, size)
            elif current:
                done.append(current)
                current = None
        yield from _as_blocks(done)
    yield from _as_blocks([current] if current else [])
