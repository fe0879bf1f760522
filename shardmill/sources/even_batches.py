"""The batches that a transform gets."""

import numpy as np

from shardmill.format.arrays import running_total
from shardmill.sources.records import Batches, Records, as_list
from shardmill.text import MIB

BATCH_ROWS = 1000
BATCH_BYTES = 4 * MIB


def even_batches(batches: Batches) -> Batches:
    """One file's records as Python lists, in batches that depend on the records alone."""
    waiting: list[Records] = []
    rows = size = 0
    for item in batches:
        if not isinstance(item, Records):
            yield item
            continue
        total, start = running_total(item.sizes), 0
        while start < len(item):
            full_at = int(np.searchsorted(total, total[start] + BATCH_BYTES - size))
            stop = min(full_at, start + BATCH_ROWS - rows, len(item))
            waiting.append(item.slice(start, stop))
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
    positions, sizes = (np.concatenate([getattr(part, field) for part in parts]) for field in ("positions", "sizes"))
    return Records(parts[0].url, parts[0].unit, positions, sizes, columns)
