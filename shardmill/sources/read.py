"""Read a range of a source file in whatever format it has."""

import msgspec

from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import Dialect, SourceBytes
from shardmill.sources.detect import detect
from shardmill.sources.formats import FORMATS
from shardmill.sources.listing import SourceFile


class FileRange(msgspec.Struct, frozen=True, gc=False):
    """The records of a file that start in [start, end)."""

    file: SourceFile
    start: int
    end: int
    needs_cuts: bool = False
    """Part of a CSV file: it can't be read until `find_cuts` has moved both offsets to record starts."""
    cuts: tuple[int, int] | None = None

    @classmethod
    def whole(cls, file: SourceFile) -> "FileRange":
        return cls(file, 0, file.size)


def can_cut(dialect: Dialect, request: ReadRequest) -> bool:
    if dialect.format == "empty" or (dialect.format == "text" and request.options.text_unit != "line"):
        return False
    return FORMATS[dialect.format].in_ranges and not dialect.compression and dialect.charset == "utf-8"


def read_range(content: SourceBytes, span: FileRange, request: ReadRequest) -> Parsed:
    assert span.cuts or not span.needs_cuts
    if span.cuts and span.cuts[0] == span.cuts[1]:
        return
    dialect = detect(content, request)
    if dialect.format != "empty":
        yield from FORMATS[dialect.format].read(content, dialect, request, *(span.cuts or (span.start, span.end)))
