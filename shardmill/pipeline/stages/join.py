"""Join small batches, such as those of tiny files. Each later stage spends about 0.1 ms on a batch of any size."""

from itertools import chain

import pyarrow as pa

from shardmill.common.text import KIB
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.records.batch import Origins, Records, Values

_SMALL = 256 * KIB


class Join(StreamingStage):
    """The stage that makes one batch of many small ones, and keeps the records' order."""

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        if context.sampling or context.token_limit is not None:  # These read no further than they must.
            yield from batches
            return
        held: list[Records] = []
        held_size = 0
        for records in batches:
            size = _size(records)
            if held and (held_size + size > _SMALL or records.split != held[0].split):
                yield _joined(held)
                held, held_size = [], 0
            if size > _SMALL:
                yield records
            else:
                held.append(records)
                held_size += size
        if held:
            yield _joined(held)


def _size(records: Records) -> int:
    """Return about how many bytes a batch holds. What a transform made may be far larger than what it read."""
    columns = [*records.columns.values(), *records.inputs.values()]
    in_arrays: int = sum(values.get_total_buffer_size() for values in columns if not isinstance(values, list))
    return max(in_arrays, int(records.origins.sizes.sum()))


def _joined(batches: list[Records]) -> Records:
    first = batches[0]
    if len(batches) == 1:
        return first
    return Records(
        origins=Origins.join([batch.origins for batch in batches]),
        columns={name: _concatenated([batch.columns[name] for batch in batches]) for name in first.columns},
        inputs={name: _concatenated([batch.inputs[name] for batch in batches]) for name in first.inputs},
        split=first.split,
    )


def _concatenated(columns: list[Values]) -> Values:
    if isinstance(columns[0], list):
        return list(chain.from_iterable(columns))
    return pa.concat_arrays(columns)
