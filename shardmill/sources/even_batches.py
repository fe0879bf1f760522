"""Regroup a file's records into the batches that a transform gets.

Where those end depends on the records alone, and never on how the file was fetched or on the worker's memory.
"""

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

# This finds, in the name of an Arrow type, what wouldn't survive the way to Python and back: nanoseconds, and times or
# decimals within other values.
_LOST_IN_PYTHON = re.compile(r"\[ns|<.*: (time|date|duration|decimal)")


def even_batches(batches: Parsed, most_rows: int | None) -> Parsed:
    """Yield one file's records with Python lists as columns. A batch ends at `most_rows`, or once it has 4 MiB."""
    most_rows = most_rows or BATCH_ROWS
    waiting: list[Records] = []
    waiting_rows = 0
    waiting_bytes = 0
    for item in batches:
        if not isinstance(item, Records):
            yield item
            continue
        bytes_before = running_total(item.origins.sizes)
        start = 0
        while start < len(item):
            stop_for_bytes = int(np.searchsorted(bytes_before, bytes_before[start] + BATCH_BYTES - waiting_bytes))
            stop_for_rows = start + most_rows - waiting_rows
            stop = min(stop_for_bytes, stop_for_rows, len(item))
            # The batch's count of lone surrogates that were replaced goes with its first slice, to be counted once.
            waiting.append(replace(item[start:stop], surrogates=item.surrogates if start == 0 else 0))
            waiting_rows += stop - start
            waiting_bytes += int(bytes_before[stop] - bytes_before[start])
            start = stop
            if waiting_rows >= most_rows or waiting_bytes >= BATCH_BYTES:
                yield _join(waiting)
                waiting = []
                waiting_rows = 0
                waiting_bytes = 0
    if waiting:
        yield _join(waiting)


def _join(batches: list[Records]) -> Records:
    columns = {}
    for name in dict.fromkeys(name for batch in batches for name in batch.columns):
        pieces = [batch.columns.get(name, [None] * len(batch)) for batch in batches]
        columns[name] = pa.concat_arrays(pieces) if _must_stay_in_arrow(pieces) else _join_as_list(pieces)
    origins = Origins.join([batch.origins for batch in batches])
    return Records(origins, columns, surrogates=sum(batch.surrogates for batch in batches))


def _must_stay_in_arrow(pieces: list[Values]) -> bool:
    if any(isinstance(piece, list) for piece in pieces):
        return False
    type_names = {str(piece.type) for piece in pieces}
    return len(type_names) == 1 and bool(_LOST_IN_PYTHON.search(type_names.pop()))


def _join_as_list(pieces: list[Values]) -> Values:
    return [value for piece in pieces for value in as_list(piece)]
