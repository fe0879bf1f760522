"""The batches that a transform gets."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.common.text import MIB
from shardmill.format.arrays import running_total
from shardmill.records.batch import Origins, Records, Values, as_list
from shardmill.sources.columns import Parsed

BATCH_ROWS = 1000
BATCH_BYTES = 4 * MIB


def even_batches(batches: Parsed, most_rows: int | None) -> Parsed:
    """One file's records as Python lists, in batches that depend on the records alone."""
    waiting: list[Records] = []
    most_rows, rows, size = most_rows or BATCH_ROWS, 0, 0
    for item in batches:
        if not isinstance(item, Records):
            yield item
            continue
        total, start = running_total(item.origins.sizes), 0
        while start < len(item):
            full_at = int(np.searchsorted(total, total[start] + BATCH_BYTES - size))
            stop = min(full_at, start + most_rows - rows, len(item))
            waiting.append(replace(item[start:stop], surrogates=0 if start else item.surrogates))
            rows, size, start = rows + stop - start, size + int(total[stop] - total[start]), stop
            if rows >= most_rows or size >= BATCH_BYTES:
                yield _join(waiting)
                waiting, rows, size = [], 0, 0
    if waiting:
        yield _join(waiting)


def _join(parts: list[Records]) -> Records:
    names = dict.fromkeys(name for part in parts for name in part.columns)
    columns = {name: _join_column([part.columns.get(name, [None] * len(part)) for part in parts]) for name in names}
    return Records(
        Origins.join([part.origins for part in parts]), columns, surrogates=sum(part.surrogates for part in parts)
    )


def _join_column(parts: list[Values]) -> Values:
    """Nanoseconds, and times within other values, stay in Arrow, since they wouldn't survive the way back."""
    kinds = {str(getattr(part, "type", "")) for part in parts}
    if len(kinds) == 1 and re.search(r"\[ns|<.*: (time|date|duration|decimal)", kinds.pop()):
        return pa.concat_arrays(parts)
    return [value for part in parts for value in as_list(part)]
