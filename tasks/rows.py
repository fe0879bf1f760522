"""Turn a batch of records into rows: check types, skip blanks, encode, and choose each row's split."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardmill.config import has_loss_mask
from shardmill.encode.encoder import BASE_MEMORY, Encoder
from shardmill.encode.masked import MaskedEncoder
from shardmill.encode.packing import Packer, divide, token_columns
from shardmill.encode.tokens import Tokens
from shardmill.errors import SourceError
from shardmill.format.arrays import Array, offsets, row_bytes, running_total, to_numpy
from shardmill.format.receipt import Counts, Reject
from shardmill.sources.records import Records, as_list, match_name
from shardmill.sources.types import Field, conform
from shardmill.tasks.recipe import Recipe
from shardmill.text import MIB, format_size, size_flag

LENGTH_BINS = 32


@dataclass(frozen=True)
class Rows:
    split: str
    batch: pa.RecordBatch
    texts: pa.Array | None = None
    """What each row was encoded from, where that is one column's value."""


class RowMaker:
    """For one shard. It counts documents and what it skips; rejects are its caller's to count."""

    def __init__(self, recipe: Recipe, encoder: Encoder | None, split: str, memory: int, counts: Counts) -> None:
        self._recipe, self._encoder, self._split, self._memory = recipe, encoder, split, memory
        self._options, self._counts = recipe.encode, counts
        self._inputs = [wanted.name for wanted in recipe.inputs]
        # An input may be kept too, with another type, so it gets a name that no column can have.
        self._texts = {f"\0{w.name}": Field(w.name, w.type, strict=True) for w in recipe.inputs if w.type}
        self._packers: dict[str, Packer] = {}
        self._masked = None
        if encoder and recipe.encoding and has_loss_mask(recipe.encode):
            self._masked = MaskedEncoder(encoder, recipe.encoding, recipe.encode.parse_special_tokens)
        self.skipped = 0
        self.lengths = np.zeros(LENGTH_BINS, np.int64)

    def make(self, records: Records) -> Iterator[Rows | Reject]:
        records, rejects = self._typed(records)
        yield from rejects
        records, tokens = self._without_blanks(records), None
        if self._encoder and len(records):
            self._check_fits(records, self._encoder)
            records, tokens, rejects = self._encode(records, self._encoder)
            yield from rejects
        self._counts.documents += len(records)
        for split, rows in self._splits(records).items():
            if rows.any():
                yield from self._rows(split, records.where(rows), None if tokens is None else tokens.where(rows))

    def finish(self) -> Iterator[Rows]:
        for split, packer in self._packers.items():
            yield from (Rows(split, batch) for batch in packer.finish())

    def _typed(self, records: Records) -> tuple[Records, list[Reject]]:
        fields = self._texts | {field.name: field for field in self._recipe.kept}
        rejects: list[Reject] = []
        while True:
            typed = {key: conform(records.columns[field.name], field) for key, field in fields.items()}
            reasons = {row: why for _, found in reversed(typed.values()) for row, why in found.items()}
            if not reasons:
                break
            records, found_now = records.without(reasons)
            rejects += found_now
        columns = {key: array for key, (array, _) in typed.items()}
        if self._options.messages_column:
            absent = [None] * len(records)
            columns |= {f"\0{name}": as_list(records.columns.get(name, absent)) for name in self._inputs}
        return replace(records, columns=columns), rejects

    def _input(self, records: Records, number: int = 0) -> pa.Array:
        return records.columns[f"\0{self._inputs[number]}"]

    def _without_blanks(self, records: Records) -> Records:
        if not self._inputs or not len(records):
            return records
        if self._options.messages_column:
            filled = np.array([value not in (None, "", []) for value in self._input(records)])
        else:
            filled = np.logical_or.reduce([self._is_filled(records.columns[key]) for key in self._texts])
        self.skipped += len(records) - int(np.count_nonzero(filled))
        return records.where(filled)

    def _is_filled(self, texts: pa.Array) -> Array:
        filled: Array = (np.diff(offsets(texts)) > 0) & to_numpy(texts.is_valid())
        return filled if self._recipe.read.keep_blank else filled & ~to_numpy(pc.utf8_is_space(texts))

    def _check_fits(self, records: Records, encoder: Encoder) -> None:
        sizes = sum(row_bytes(records.columns[key]) for key in self._texts) if self._texts else records.sizes
        row = int(np.argmax(sizes))
        size = int(np.max(sizes))
        needed = BASE_MEMORY + size * encoder.memory_per_byte
        if size > MIB // 2 and needed > self._memory:
            raise SourceError(
                {
                    records.url: f"has a document of {format_size(size)} at {records.place(row)}, which needs "
                    f"about {format_size(needed)} to tokenize. Pass --worker-memory {size_flag(needed)}, or "
                    "reject such records with a lower --max-record-size."
                }
            )

    def _encode(self, records: Records, encoder: Encoder) -> tuple[Records, Tokens, list[Reject]]:
        options, encoding = self._options, self._recipe.encoding
        assert encoding is not None
        if self._masked:
            encode = self._masked.conversations if options.messages_column else self._masked.pairs
            tokens, reasons = encode(zip(*(as_list(self._input(records, n)) for n in (0, 1)), strict=True))
            records, rejects = records.without(reasons)
        else:
            tokens, rejects = (encoder.encode(self._input(records)).wrapped(encoding.prefix, encoding.suffix), [])

        overflow = options.pack_overflow
        if overflow == "auto":
            overflow = "reject" if has_loss_mask(options) else "split"
        most = min(options.max_length or 2**31, options.pack if options.pack and overflow == "truncate" else 2**31)
        closing = 0 if options.messages_column else len(encoding.suffix)
        truncated = tokens.lengths > most
        tokens = tokens.truncated(most, closing)
        reasons = {}
        if tokens.mask is not None:
            trained = np.diff(running_total(tokens.mask)[tokens.edges])
            for row in np.flatnonzero(truncated & (trained <= closing)).tolist():
                reasons[row] = f"cutting it to {most:,} tokens leaves nothing to train on"
        if options.pack and overflow == "reject":
            for row in np.flatnonzero(tokens.lengths > options.pack).tolist():
                reasons[row] = f"{tokens.lengths[row]:,} tokens don't fit --pack {options.pack}; see --pack-overflow"
        rejects += records.without(reasons)[1]
        good = tokens.lengths > 0  # a normalizer may leave nothing of a text
        self.skipped += len(good) - int(np.count_nonzero(good))
        good[list(reasons)] = False
        self._counts.truncated += int(np.count_nonzero(truncated & good))
        self.lengths += np.bincount(np.frexp(tokens.lengths[good])[1] - 1, minlength=LENGTH_BINS)
        return records.where(good), tokens.where(good), rejects

    def _splits(self, records: Records) -> dict[str, Array]:
        fraction = self._recipe.read.validation_fraction
        if not fraction or self._split != "train":
            return {self._split: np.ones(len(records), np.bool_)}
        if self._inputs:
            names = list(self._texts) or [f"\0{self._inputs[0]}"]
        else:
            text = match_name(self._recipe.read.text_column, records.columns)
            names = [text] if text else list(records.columns)
        values = zip(*(as_list(records.columns[name]) for name in names), strict=True)
        draws = np.fromiter((xxhash.xxh3_64_intdigest(_identify(row)) for row in values), np.uint64, len(records))
        held_out = draws < np.uint64(int(fraction * 2**64))
        return {"train": ~held_out, "validation": held_out}

    def _rows(self, split: str, records: Records, tokens: Tokens | None) -> Iterator[Rows]:
        if tokens is not None and (length := self._options.pack):
            self._counts.divided += int(np.count_nonzero(tokens.lengths > length))
            packer = self._packers.setdefault(split, Packer(length))
            yield from (Rows(split, batch) for batch in packer.add(divide(tokens, length)))
            return
        columns = {} if tokens is None else token_columns(tokens)
        columns |= {field.name: records.columns[field.name] for field in self._recipe.kept}
        yield Rows(split, pa.record_batch(columns), self._input(records) if len(self._texts) == 1 else None)


def _identify(values: tuple[object, ...]) -> bytes:
    if len(values) == 1 and isinstance(values[0], str):
        return values[0].encode()
    return json.dumps(values, sort_keys=True, default=str).encode()
