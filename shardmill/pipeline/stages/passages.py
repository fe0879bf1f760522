"""Cut long texts into passages that overlap by --stride tokens, and join the two texts of a pair."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardmill.common.text import MIB
from shardmill.format.arrays import Array, list_array, row_bytes
from shardmill.format.columns import TOKEN_TYPE_IDS
from shardmill.format.manifest import StoredColumn
from shardmill.format.receipt import Counts
from shardmill.options.shape import ShapeKind
from shardmill.pipeline.identify import is_for_validation
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.pipeline.stages.lengths import NO_LIMIT
from shardmill.records.batch import NEW_SPLIT, PAIR, Records
from shardmill.records.tokens import Tokens
from shardmill.tokenizer.resolve import TokenizerSpec

_BATCH_BYTES = MIB  # Passages may come to far more than their text, so they are passed on in batches of their own.


class _Passage(NamedTuple):
    record: int
    ids: Array
    type_ids: Array | None = None  # for a pair, which of the texts each token belongs to


class Passages(StreamingStage):
    """Each passage becomes a record of its own, with a copy of its text's kept columns."""

    def applies(self) -> bool:
        return self.recipe.encodes_text and (self.recipe.encode.stride is not None or self._is_pair)

    def adds(self) -> list[StoredColumn]:
        return [StoredColumn(TOKEN_TYPE_IDS, "list<int32>")] if self._is_pair else []

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        cut = self._cut_pairs if self._is_pair else self._cut_texts
        for records in batches:
            records = account.reject(records, self._without_room(records))
            account.replaced += len(records)
            records = self._without_texts(records)
            for passages in _in_batches(cut(records, context.ledger.tallies), records):
                account.added += len(passages)
                yield _as_records(passages, records)

    @property
    def _is_pair(self) -> bool:
        return self.recipe.shape.kind is ShapeKind.PAIR

    @property
    def _spec(self) -> TokenizerSpec:
        assert self.recipe.tokenizer
        return self.recipe.tokenizer

    @property
    def _room(self) -> int:
        """The tokens that a row has for its texts, beside its special tokens."""
        spec = self._spec
        special_tokens = spec.pair.special_tokens if spec.pair else len(spec.prefix) + len(spec.suffix)
        return (self.recipe.encode.max_length or NO_LIMIT) - special_tokens

    def _without_room(self, records: Records) -> dict[int, str]:
        """Return a reason for each pair whose second text must be cut, but can't be."""
        stride = self.recipe.encode.stride
        if stride is None or not self._is_pair:
            return {}
        assert records.tokens is not None
        room_for_second = self._room - records.tokens.lengths
        must_be_cut = records.others[PAIR].lengths > room_for_second
        rows = np.flatnonzero(must_be_cut & (room_for_second <= stride)).tolist()
        return dict.fromkeys(rows, "the first text leaves no room for passages of the second; raise --max-length")

    def _without_texts(self, records: Records) -> Records:
        """Let go of the texts, or each passage would get a copy. They were still needed only to choose the split."""
        has_split = self.recipe.read.validation_fraction > 0
        for_validation = is_for_validation(self.recipe, records) if has_split else None
        inputs = {name: values for name, values in records.inputs.items() if name == NEW_SPLIT}
        return replace(records, inputs=inputs, for_validation=for_validation)

    def _cut_texts(self, records: Records, tallies: Counts) -> Iterator[_Passage]:
        assert records.tokens is not None
        prefix, suffix = self._spec.prefix, self._spec.suffix
        room = self._room
        for record in range(len(records)):
            ids = records.tokens.document(record)
            text = ids[len(prefix) : len(ids) - len(suffix)]
            if len(text) > room:
                tallies.divided += 1
            for piece in _overlapping(text, size=room, overlap=self.recipe.encode.stride or 0):
                yield _Passage(record, np.concatenate([prefix, piece, suffix]))

    def _cut_pairs(self, records: Records, tallies: Counts) -> Iterator[_Passage]:
        """With --stride, each passage of the second text comes with all of the first. Otherwise both are truncated."""
        template = self._spec.pair
        assert template
        assert records.tokens is not None
        stride = self.recipe.encode.stride
        room = self._room
        for record in range(len(records)):
            first = records.tokens.document(record)
            second = records.others[PAIR].document(record)
            is_too_long = len(first) + len(second) > room
            if stride is None:
                if is_too_long:
                    tallies.truncated += 1
                first_length, second_length = _longest_first(len(first), len(second), room)
                yield _Passage(record, *template.join(first[:first_length], second[:second_length]))
            else:
                if is_too_long:
                    tallies.divided += 1
                for piece in _overlapping(second, size=room - len(first), overlap=stride):
                    yield _Passage(record, *template.join(first, piece))


def _overlapping(ids: Array, *, size: int, overlap: int) -> Iterator[Array]:
    if len(ids) <= size:
        yield ids
        return
    for start in range(0, len(ids) - overlap, size - overlap):
        yield ids[start : start + size]


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Return the lengths to cut two texts to. As in `tokenizers`, the longer one, or the second, gets an odd token."""
    shorter = min(first, second, room // 2)
    longer = room - shorter
    return (shorter, longer) if first <= second else (longer, shorter)


def _in_batches(passages: Iterator[_Passage], records: Records) -> Iterator[list[_Passage]]:
    kept_bytes = np.zeros(len(records), np.int64)
    for column in records.columns.values():
        kept_bytes += row_bytes(column)
    kept_bytes_by_record = kept_bytes.tolist()

    batch: list[_Passage] = []
    size = 0
    for passage in passages:
        batch.append(passage)
        size += 4 * len(passage.ids) + kept_bytes_by_record[passage.record]
        if size >= _BATCH_BYTES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _as_records(passages: list[_Passage], records: Records) -> Records:
    without_tokens = replace(records, tokens=None, others={})
    records = without_tokens[np.array([passage.record for passage in passages])]
    type_ids = [passage.type_ids for passage in passages if passage.type_ids is not None]
    if type_ids:
        flat = Tokens.of(type_ids)
        records = replace(records, columns=records.columns | {TOKEN_TYPE_IDS: list_array(flat.edges, flat.ids)})
    return replace(records, tokens=Tokens.of([passage.ids for passage in passages]))
