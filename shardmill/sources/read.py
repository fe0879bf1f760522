"""Read a piece of a source file in whatever format it has."""

import msgspec

from shardmill.sources.arrow import read_arrow_file, read_arrow_stream
from shardmill.sources.blocks import read_lines, split_lines
from shardmill.sources.content import Content, drop
from shardmill.sources.csv import read_csv
from shardmill.sources.dialect import Dialect, sniff
from shardmill.sources.json_array import as_lines
from shardmill.sources.jsonl import parse_blocks
from shardmill.sources.listing import SourceFile
from shardmill.sources.parquet import read_parquet
from shardmill.sources.plain_text import read_text
from shardmill.sources.records import Batches, Request


class Piece(msgspec.Struct, frozen=True, gc=False):
    """The records of a file that start in [start, end)."""

    file: SourceFile
    start: int
    end: int
    needs_cuts: bool = False
    """Part of a CSV file: it can't be read until `find_cuts` has moved both offsets to record starts."""
    cuts: tuple[int, int] | None = None

    @classmethod
    def whole(cls, file: SourceFile) -> "Piece":
        return cls(file, 0, file.size)


def _read_jsonl(content: Content, dialect: Dialect, request: Request, start: int, end: int) -> Batches:
    return parse_blocks(read_lines(content, dialect, start, end, request.record_limit), request)


def _read_json(content: Content, dialect: Dialect, request: Request, start: int, end: int) -> Batches:
    chunks = drop(content.plain(content.chunks(), dialect.compression, dialect.encoding), dialect.bom)
    lines = split_lines(as_lines(chunks, content.url), content.url, "record", 1, request.record_limit)
    return parse_blocks(lines, request)


_READERS = {
    "jsonl": _read_jsonl,
    "json": _read_json,
    "csv": read_csv,
    "text": read_text,
    "parquet": read_parquet,
    "arrow": read_arrow_file,
    "arrow-stream": read_arrow_stream,
}


def read_piece(content: Content, piece: Piece, request: Request) -> Batches:
    assert piece.cuts or not piece.needs_cuts
    if piece.cuts and piece.cuts[0] == piece.cuts[1]:
        return
    dialect = sniff(content, request)
    if dialect.format != "empty":
        yield from _READERS[dialect.format](content, dialect, request, *(piece.cuts or (piece.start, piece.end)))
