"""Join small batches, such as those of tiny files. Each later stage spends about 0.1 ms on a batch of any size."""

from itertools import chain

import pyarrow as pa

from shardmill.common.text import KIB
from shardmill.pipeline.stage import Account, Batches, Context, Stage
from shardmill.records.batch import Origins, Records, Values

_SMALL = 256 * KIB


class Join(Stage):
    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        if context.sampling or context.token_limit is not None:  # these read no further than they must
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
    """What a transform made may be far larger than what it read."""
    columns = [*records.columns.values(), *records.inputs.values()]
    in_arrays: int = sum(values.get_total_buffer_size() for values in columns if not isinstance(values, list))
    return max(in_arrays, int(records.origins.sizes.sum()))


def _joined(parts: list[Records]) -> Records:
    first = parts[0]
    if len(parts) == 1:
        return first
    return Records(
        Origins.join([part.origins for part in parts]),
        columns={name: _concatenated([part.columns[name] for part in parts]) for name in first.columns},
        inputs={name: _concatenated([part.inputs[name] for part in parts]) for name in first.inputs},
        split=first.split,
    )


def _concatenated(parts: list[Values]) -> Values:
    return list(chain.from_iterable(parts)) if isinstance(parts[0], list) else pa.concat_arrays(parts)
