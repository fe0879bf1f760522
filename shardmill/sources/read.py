"""Read a range of a source file in whatever format it has."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import msgspec

from shardmill.errors import SourceError
from shardmill.format.receipt import Reject
from shardmill.records.batch import Records
from shardmill.sources.archives import open_members
from shardmill.sources.blocks import unread
from shardmill.sources.columns import Parsed, ReadRequest, match_name
from shardmill.sources.content import Dialect, SourceBytes
from shardmill.sources.detect import describe, detect
from shardmill.sources.even_batches import even_batches
from shardmill.sources.files import SourceFile, partition_values
from shardmill.sources.formats import FORMATS


class FileRange(msgspec.Struct, frozen=True, gc=False):
    """The records of a file that start in [start, end)."""

    file: SourceFile
    start: int
    end: int
    needs_cuts: bool = False
    """Part of a CSV file: it can't be read until `find_cuts` has moved both offsets to record starts."""
    cuts: tuple[int, int] | None = None
    failure: str | None = None  # why no cuts could be found

    @classmethod
    def whole(cls, file: SourceFile) -> "FileRange":
        return cls(file, 0, file.size)


def can_cut(dialect: Dialect, request: ReadRequest) -> bool:
    if dialect.format not in FORMATS or (dialect.format == "text" and request.options.text_unit != "line"):
        return False
    return FORMATS[dialect.format].in_ranges and not dialect.compression and dialect.charset == "utf-8"


def read_range(content: SourceBytes, span: FileRange, request: ReadRequest) -> Generator[Records | Reject, None, None]:
    """Afterwards, `content.read_as` says how it was read."""
    if span.failure:
        raise SourceError({content.url: span.failure})
    assert span.cuts or not span.needs_cuts
    start, end = span.cuts or (span.start, span.end)
    dialect = Dialect("empty") if span.cuts and start == end else detect(content, request)
    if dialect.format in ("zip", "tar"):
        for member, member_request in open_members(content, dialect, request):
            try:
                yield from read_range(member, FileRange.whole(member.file), member_request)
            finally:
                content.read_as += member.read_as
                content.warning = content.warning or member.warning
    elif dialect.format != "empty":
        content.describe(describe(dialect, request))
        items = _read_file(content, dialect, request, start, end)
        options = request.options
        items = even_batches(items, options.transform_batch_size) if options.transform else items
        yield from (replace(i, split=content.file.split) if isinstance(i, Records) else i for i in items)


def _read_file(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    constants, wanted = dict(content.file.constants), request.wanted
    if wanted is not None:  # one that is asked for may also be of a folder above the source
        known = partition_values(content.url) | constants
        constants = {c.name: known[name] for c in wanted if known and (name := match_name(c.name, known)) is not None}
        request = replace(request, wanted=tuple(replace(c, need="none") if c.name in constants else c for c in wanted))
    found = FORMATS[dialect.format]
    for item in found.read(content, dialect, request, start, end):
        yield _with_constants(item, constants) if constants and isinstance(item, Records) else item
    if content.reached < end and not found.from_footer:
        raise unread(content.url, content.reached)


def _with_constants(records: Records, constants: dict[str, Any]) -> Records:
    """A file's own values come first."""
    columns = dict(records.columns)
    for name, constant in constants.items():
        if isinstance(values := columns.get(name, [None] * len(records)), list):
            columns[name] = [constant if value is None else value for value in values]
    return replace(records, columns=columns)
