"""Find where the ranges of large CSV files really start.

A quoted cell may hold line ends, so a record's start can be found only by reading the file from its beginning. That is
put off until it is known that one of the file's shards must be built.
"""

from collections import defaultdict
from functools import partial

import msgspec

from shardmill.common.threads import map_ahead
from shardmill.errors import SourceError
from shardmill.sources.detect import detect
from shardmill.sources.files import SourceFile
from shardmill.sources.formats.csv import find_cuts
from shardmill.sources.read import FileRange
from shardmill.tasks.plan.prepare import PreparedJob
from shardmill.tasks.plan.shards import Shard

_FILES_AT_ONCE = 2


def with_csv_cuts(prepared: PreparedJob, shards: list[Shard]) -> list[Shard]:
    """Return the shards, ready to read."""
    uncut: dict[SourceFile, list[FileRange]] = defaultdict(list)
    for shard in shards:
        span = shard.ranges[0]  # A range of a file always has a shard to itself.
        if span.needs_cuts:
            uncut[span.file].append(span)

    ready: dict[FileRange, FileRange] = {}
    cut_by_file = map_ahead(partial(_cut, prepared), uncut.values(), _FILES_AT_ONCE)
    for spans, cut_spans in zip(uncut.values(), cut_by_file, strict=True):
        ready.update(zip(spans, cut_spans, strict=True))

    def with_ready_range(shard: Shard) -> Shard:
        span = shard.ranges[0]
        return msgspec.structs.replace(shard, ranges=(ready[span],)) if span.needs_cuts else shard

    return [with_ready_range(shard) for shard in shards]


def _cut(prepared: PreparedJob, spans: list[FileRange]) -> list[FileRange]:
    """Return some ranges of one file, with their cuts."""
    file = spans[0].file
    request = prepared.recipe.request
    content = prepared.open(file)
    offsets = sorted({offset for span in spans for offset in (span.start, span.end)})
    try:
        dialect = detect(content, request)
        if dialect.format != "csv":  # The format of a shard that was kept from an earlier version isn't known before.
            return [msgspec.structs.replace(span, needs_cuts=False) for span in spans]
        cuts = dict(zip(offsets, find_cuts(content, dialect, request, offsets), strict=True))
    except SourceError as error:  # Its shards report that, as those of any other corrupt file do.
        return [msgspec.structs.replace(span, failure=error.causes[file.url]) for span in spans]
    return [msgspec.structs.replace(span, cuts=(cuts[span.start], cuts[span.end])) for span in spans]
