"""Run the pipeline on a little of the input, writing nothing: for previews and estimates."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.encode.encoder import Encoder
from shardmill.format.layout import INPUT_IDS
from shardmill.format.receipt import Counts, Reject
from shardmill.format.writer import parquet_options
from shardmill.sources.read import Piece
from shardmill.tasks.pipeline import Pipeline, open_encoder
from shardmill.tasks.plan import Plan, Prepared
from shardmill.tasks.rows import Rows
from shardmill.text import MIB

_SHARDS_SAMPLED = 8
_BYTES_SAMPLED = 2 * MIB


@dataclass
class Preview:
    rows: list[dict[str, Any]]
    rejects: list[Reject]
    counts: Counts
    complete: bool
    """Whether all of the input was read."""
    decode: Callable[[list[int]], str] | None = None


@dataclass(frozen=True)
class Estimate:
    rows: int
    tokens: int
    size: int


def _encoder(prepared: Prepared) -> AbstractContextManager[Encoder | None]:
    # Loading gigatoken would take longer than it saves here, and the ids are the same.
    definition = prepared.tokenizer_files.get("tokenizer.json", b"")
    return open_encoder(prepared.recipe, lambda: definition, prepared.memory, fast=False)


def preview(prepared: Prepared, most: int) -> Preview:
    """The first rows: the output columns, and the text that each was encoded from."""
    result = Preview([], [], Counts(), complete=True)
    with _encoder(prepared) as encoder:
        result.decode = encoder.engines.reference.decode if encoder else None
        for split, files in groupby(prepared.listing.files, lambda file: file.split):
            pipeline = Pipeline(prepared.recipe, encoder, split, prepared.job.source_options, prepared.memory)
            with closing(pipeline.run(map(Piece.whole, files))) as items:
                for item in items:
                    if len(result.rows) >= most or len(result.rejects) >= 10_000:
                        result.complete = False
                        break
                    if isinstance(item, Reject):
                        result.rejects.append(item)
                    else:
                        result.rows += list(_with_text(item, most - len(result.rows), encoder))
            result.counts += pipeline.counts
            if not result.complete:
                break
    return result


def _with_text(rows: Rows, most: int, encoder: Encoder | None) -> Iterator[dict[str, Any]]:
    for number, row in enumerate(rows.batch[:most].to_pylist()):
        if rows.texts is not None:
            row["text"] = rows.texts[number].as_py()
        elif encoder:
            row["text"] = encoder.engines.reference.decode(row[INPUT_IDS])
        yield row


def estimate(plan: Plan) -> Estimate:
    """From the first records of a few files, spread over the input."""
    starts = [shard for shard in plan.shards if shard.pieces[0].start == 0 and shard.size]
    chosen = starts[:: -(-len(starts) // _SHARDS_SAMPLED) or 1]
    rows = tokens = size = covered = 0.0
    with _encoder(plan) as encoder:
        for shard in chosen:
            pipeline = Pipeline(plan.recipe, encoder, shard.split, plan.job.source_options, plan.memory)
            batches = []
            with closing(pipeline.run(Piece.whole(piece.file) for piece in shard.pieces)) as items:
                for item in items:
                    batches += [item.batch] if isinstance(item, Rows) else []
                    if pipeline.bytes_done >= _BYTES_SAMPLED or pipeline.counts.read_bytes >= 8 * _BYTES_SAMPLED:
                        break
            whole = sum(piece.file.size for piece in shard.pieces)
            scale = whole / max(pipeline.bytes_done, 1)
            rows, tokens = rows + pipeline.counts.rows * scale, tokens + pipeline.counts.tokens * scale
            size, covered = (size + _stored_size(batches, plan.recipe.parquet_encoding) * scale, covered + whole)
    scale = plan.source_bytes / max(covered, 1)
    return Estimate(round(rows * scale), round(tokens * scale), round(size * scale))


def _stored_size(batches: list[pa.RecordBatch], encoding: str) -> int:
    if not batches:
        return 0
    sink = pa.MockOutputStream()
    pq.write_table(pa.Table.from_batches(batches), sink, **parquet_options(batches[0].schema, encoding))
    return int(sink.size())
