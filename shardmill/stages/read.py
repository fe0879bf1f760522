"""Read a shard's ranges of source files."""

from dataclasses import replace

import numpy as np

from shardmill.errors import SourceError
from shardmill.format.arrays import running_total
from shardmill.format.receipt import Counts, Reject
from shardmill.records import Origins, Records, as_list
from shardmill.sources.columns import Parsed
from shardmill.sources.content import SourceBytes
from shardmill.sources.read import FileRange, read_range
from shardmill.stages.stage import Account, Batches, Context, Stage
from shardmill.text import MIB
from shardmill.threads import map_ahead

BATCH_ROWS = 1000
BATCH_BYTES = 4 * MIB


class Read(Stage):
    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        """Past a corrupt file the others are only read, so that one run names them all."""

        def open_file(span: FileRange) -> tuple[FileRange, SourceBytes]:
            return span, SourceBytes(span.file, context.source_options, context.budget, bulk=context.bulk).load_head()

        causes: dict[str, str] = {}
        ledger, request = context.ledger, self.recipe.request
        for span, content in map_ahead(open_file, context.ranges, 8):
            before = ledger.source_bytes
            items = _counted(read_range(content, span, request), account, ledger.tallies)
            try:
                for item in even_batches(items) if self.recipe.transform else items:
                    ledger.source_bytes = before + min(content.consumed, span.end - span.start)
                    if isinstance(item, Reject):
                        account.enter_reject(item)
                    elif not causes:
                        yield replace(item, split=span.file.split)
                    context.on_progress()
            except SourceError as error:
                causes |= error.causes
            ledger.source_bytes = before + span.end - span.start
        if causes:
            raise SourceError(causes)


def _counted(items: Parsed, account: Account, tallies: Counts) -> Parsed:
    for item in items:
        if isinstance(item, Reject):
            account.added += 1
            tallies.read_bytes += item.size
        else:
            account.added += len(item)
            tallies.read_bytes += int(item.origins.sizes.sum())
            tallies.surrogates += item.surrogates
        yield item


def even_batches(batches: Parsed) -> Parsed:
    """For a transform: one file's records as Python lists, in batches that depend on the records alone."""
    waiting: list[Records] = []
    rows = size = 0
    for item in batches:
        if not isinstance(item, Records):
            yield item
            continue
        total, start = running_total(item.origins.sizes), 0
        while start < len(item):
            full_at = int(np.searchsorted(total, total[start] + BATCH_BYTES - size))
            stop = min(full_at, start + BATCH_ROWS - rows, len(item))
            waiting.append(item[start:stop])
            rows, size, start = rows + stop - start, size + int(total[stop] - total[start]), stop
            if rows >= BATCH_ROWS or size >= BATCH_BYTES:
                yield _join(waiting)
                waiting, rows, size = [], 0, 0
    if waiting:
        yield _join(waiting)


def _join(parts: list[Records]) -> Records:
    names = dict.fromkeys(name for part in parts for name in part.columns)
    columns = {
        name: [value for part in parts for value in as_list(part.columns.get(name, [None] * len(part)))]
        for name in names
    }
    return Records(Origins.join([part.origins for part in parts]), columns)
