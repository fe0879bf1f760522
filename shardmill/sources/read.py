"""Read a range of a source file in whatever format it has."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

import msgspec

from shardmill.errors import SourceError
from shardmill.format.receipt import Reject
from shardmill.records.batch import Records
from shardmill.sources.archives import open_members
from shardmill.sources.blocks import unread
from shardmill.sources.columns import ColumnRequest, Parsed, ReadRequest, match_name
from shardmill.sources.content import Dialect, SourceBytes
from shardmill.sources.declared_types import check_declared_types
from shardmill.sources.detect import describe, detect
from shardmill.sources.even_batches import even_batches
from shardmill.sources.file_paths import PATH, path_of, with_path
from shardmill.sources.files import ARCHIVES, SourceFile, partition_values, stem_and_suffix
from shardmill.sources.formats import FORMATS

Items = Generator[Records | Reject, None, None]
WantsSplit = Callable[[str], bool]


class FileRange(msgspec.Struct, frozen=True, gc=False):
    """The records of a file that start in [start, end)."""

    file: SourceFile
    start: int
    end: int
    needs_cuts: bool = False
    """Whether it is a range of a CSV file, which can't be read until both offsets are moved to records' starts."""
    cuts: tuple[int, int] | None = None
    """Those offsets, once `find_cuts` has found them."""
    failure: str | None = None
    """Why no cuts could be found."""

    @classmethod
    def whole(cls, file: SourceFile) -> "FileRange":
        return cls(file, 0, file.size)

    @property
    def size(self) -> int:
        return self.end - self.start


def can_cut(dialect: Dialect, request: ReadRequest) -> bool:
    """Return whether a file of this dialect can be read in ranges, by several workers."""
    if dialect.format not in FORMATS:
        return False
    if dialect.format == "text" and request.options.text_unit != "line":
        return False
    return FORMATS[dialect.format].in_ranges and not dialect.compression and dialect.charset == "utf-8"


def may_hold_wanted(file: SourceFile, wants_split: WantsSplit) -> bool:
    """Return whether a file is of a wanted split, or is an archive whose members may be."""
    if wants_split(file.split):
        return True
    # A member has its archive's `may_hold_splits`, which counts only if it is an archive too.
    return file.may_hold_splits and stem_and_suffix(file.name)[1] in ARCHIVES


def read_range(
    content: SourceBytes, span: FileRange, request: ReadRequest, wants_split: WantsSplit = lambda _: True
) -> Items:
    """Yield the range's records in batches, and a reject for each bad one. `content.read_as` then says how it was read.

    `wants_split` is asked again after each batch. Once it says no, the rest of that split is left unread.
    """
    if span.failure:
        raise SourceError({content.url: span.failure})
    assert span.cuts or not span.needs_cuts
    start, end = span.cuts or (span.start, span.end)
    if span.cuts and start == end:
        return
    request = request.for_file(content.file)
    dialect = detect(content, request)
    if dialect.format in ("zip", "tar"):
        yield from _read_members(content, dialect, request, wants_split)
    elif dialect.format == "passed over":
        content.read_as[f"{content.kind} not at all, since {dialect.reason}"] += 1
    elif dialect.format != "empty":
        content.describe(describe(dialect, request))
        items = _read_file(content, dialect, request, start, end)
        if request.options.transform:
            items = even_batches(items, request.options.transform_batch_size)
        split = content.file.split
        for item in items:
            yield replace(item, split=split, source_format=dialect.format) if isinstance(item, Records) else item
            if not wants_split(split):
                return


def _read_members(archive: SourceBytes, dialect: Dialect, request: ReadRequest, wants_split: WantsSplit) -> Items:
    for member, member_request in open_members(archive, dialect, request):
        if member is archive:
            archive.splits.add(archive.file.split)
            if wants_split(archive.file.split):
                yield from read_range(archive, FileRange.whole(archive.file), member_request, wants_split)
            return
        if not may_hold_wanted(member.file, wants_split):
            continue
        try:
            with closing(read_range(member, FileRange.whole(member.file), member_request, wants_split)) as items:
                for item in items:
                    archive.split_in_hand = member.split_in_hand
                    yield item
        finally:
            archive.splits |= member.splits
            archive.read_as += member.read_as
            archive.warning = archive.warning or member.warning
        if not may_hold_wanted(archive.file, wants_split):
            return


def _read_file(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    constants = dict(content.file.constants)
    path = path_of(content, dialect)
    if request.wanted is not None:
        constants = _wanted_constants(content, request.wanted)
        supplied = {*constants, PATH} if path else set(constants)
        wanted = [replace(column, need="none") if column.name in supplied else column for column in request.wanted]
        request = replace(request, wanted=tuple(wanted))
    source_format = FORMATS[dialect.format]
    for item in source_format.read(content, dialect, request, start, end):
        if content.file.settings and isinstance(item, Records):
            item = _as_its_card_says(item, content, dialect, request)
        if constants and isinstance(item, Records):
            item = _with_constants(item, constants)
        if path and isinstance(item, Records):
            item = with_path(item, path, dialect.format)
        yield item
    if content.reached < end and not (source_format.from_footer or source_format.skips_bytes):
        raise unread(content.url, content.reached)


def _as_its_card_says(records: Records, content: SourceBytes, dialect: Dialect, request: ReadRequest) -> Records:
    """Return the records with only the columns that their Hub dataset has. Raise if one is not as the card declares."""
    settings = content.file.settings
    assert settings
    if settings.columns and request.wanted is None:
        columns = {name: values for name, values in records.columns.items() if name in settings.columns}
        records = replace(records, columns=columns)
    check_declared_types(records, settings.declared_types, url=content.url, source_format=dialect.format)
    return records


def _wanted_constants(content: SourceBytes, wanted: tuple[ColumnRequest, ...]) -> dict[str, Any]:
    """Return the wanted columns that have one value for the whole file, such as a partition's.

    A column that is asked for by name may also come from a folder above the source.
    """
    known = partition_values(content.url) | dict(content.file.constants)
    constants = {}
    for column in wanted:
        name = match_name(column.name, known)
        if name is not None:
            constants[column.name] = known[name]
    return constants


def _with_constants(records: Records, constants: dict[str, Any]) -> Records:
    """Fill in each constant wherever the file has no value of its own."""
    columns = dict(records.columns)
    for name, constant in constants.items():
        values = columns.get(name, [None] * len(records))
        if isinstance(values, list):
            columns[name] = [constant if value is None else value for value in values]
    return replace(records, columns=columns)
