"""Cut long texts into windows that overlap by --stride tokens, and join the two texts of a pair."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardmill.common.text import MIB
from shardmill.format.arrays import Array, from_numpy, list_array, row_bytes
from shardmill.format.columns import TOKEN_TYPE_IDS
from shardmill.format.manifest import StoredColumn
from shardmill.pipeline.stage import Account, Batches, Context, Stage
from shardmill.pipeline.stages.split import CONTENT_HASH, content_hashes
from shardmill.records.batch import PAIR, Records
from shardmill.records.tokens import Tokens

_Row = tuple[int, Array, Array | None]  # its record, ids and type ids


class Windows(Stage):
    def applies(self) -> bool:
        return self.recipe.encode.stride is not None or bool(self.recipe.encode.pair_column)

    def adds(self) -> list[StoredColumn]:
        return [StoredColumn(TOKEN_TYPE_IDS, "list<int32>")] if self.recipe.encode.pair_column else []

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        for records in batches:
            records = account.reject(records, self._without_room(records))
            account.replaced += len(records)
            # Each window would get a copy of the whole text, which is now needed only to choose its split.
            has_split = self.recipe.read.validation_fraction
            hashes = {CONTENT_HASH: from_numpy(content_hashes(self.recipe, records))} if has_split else {}
            records = replace(records, inputs=hashes)
            kept = sum(map(row_bytes, records.columns.values()), np.zeros(len(records), np.int64)).tolist()
            rows: list[_Row] = []
            size = 0
            for row in self._rows(records, context):
                rows.append(row)
                if (
                    size := size + 4 * len(row[1]) + kept[row[0]]
                ) >= MIB:  # windows may come to far more than their text
                    yield _as_records(records, rows, account)
                    rows, size = [], 0
            if rows:
                yield _as_records(records, rows, account)

    @property
    def _room(self) -> int:
        """For the texts of a row, beside its special tokens."""
        spec = self.recipe.tokenizer
        assert spec
        special = spec.pair.special_tokens if spec.pair else len(spec.prefix) + len(spec.suffix)
        return (self.recipe.encode.max_length or 2**31) - special

    def _without_room(self, records: Records) -> dict[int, str]:
        if (stride := self.recipe.encode.stride) is None or PAIR not in records.others:
            return {}
        assert records.tokens is not None
        left = self._room - records.tokens.lengths
        rows = np.flatnonzero((left <= stride) & (left < records.others[PAIR].lengths)).tolist()
        return dict.fromkeys(rows, "the first text leaves no room for windows of the second; raise --max-length")

    def _rows(self, records: Records, context: Context) -> Iterator[_Row]:
        spec, stride, room, tallies = (
            self.recipe.tokenizer,
            self.recipe.encode.stride,
            self._room,
            context.ledger.tallies,
        )
        assert spec
        assert records.tokens is not None
        for row in range(len(records)):
            first = records.tokens.document(row)
            if spec.pair is None:
                text = first[len(spec.prefix) : len(first) - len(spec.suffix)]
                tallies.divided += len(text) > room
                for window in _windows(text, room, stride or 0):
                    yield row, np.concatenate([spec.prefix, window, spec.suffix]), None
                continue
            second = records.others[PAIR].document(row)
            is_long = len(first) + len(second) > room
            if stride is None:
                tallies.truncated += is_long
                lengths = _longest_first(len(first), len(second), room)
                yield row, *spec.pair.join(first[: lengths[0]], second[: lengths[1]])
            else:
                tallies.divided += is_long
                for window in _windows(second, room - len(first), stride):
                    yield row, *spec.pair.join(first, window)


def _windows(ids: Array, size: int, stride: int) -> Iterator[Array]:
    for start in range(0, len(ids) - stride, size - stride) if len(ids) > size else [0]:
        yield ids[start : start + size]


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths to keep. As in `tokenizers`, the longer text, or else the second, gets an odd token."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def _as_records(records: Records, rows: list[_Row], account: Account) -> Records:
    numbers, ids, kinds = zip(*rows, strict=True)
    records = replace(records, tokens=None, others={})[np.array(numbers)]
    account.added += len(rows)
    if kinds[0] is not None:
        types = Tokens.of(kinds)
        records = replace(records, columns=records.columns | {TOKEN_TYPE_IDS: list_array(types.edges, types.ids)})
    return replace(records, tokens=Tokens.of(ids))
