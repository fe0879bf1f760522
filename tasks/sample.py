"""Run the pipeline on a little of the input, writing nothing: for previews and estimates."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.encode.encoder import Encoder
from shardmill.format.arrays import Array
from shardmill.format.layout import INPUT_IDS
from shardmill.format.receipt import Counts, Reject
from shardmill.format.writer import parquet_options
from shardmill.sources.read import Piece
from shardmill.tasks.pipeline import Pipeline, open_encoder
from shardmill.tasks.plan import Plan, Prepared
from shardmill.tasks.rows import Rows
from shardmill.tasks.shards import Shard
from shardmill.text import MIB

_SHARDS_SAMPLED = 8
_BYTES_SAMPLED = MIB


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
    with _encoder(plan) as encoder:
        totals = sum((_extrapolate(plan, shard, encoder) for shard in chosen), np.zeros(3))
    covered = sum(piece.file.size for shard in chosen for piece in shard.pieces)
    rows, tokens, size = (round(total * plan.source_bytes / max(covered, 1)) for total in totals)
    pack = plan.recipe.encode.pack
    return Estimate(-(-tokens // pack) if pack else rows, tokens, size)


def _extrapolate(plan: Plan, shard: Shard, encoder: Encoder | None) -> Array:
    """The rows, tokens and stored bytes of the whole of a shard's files."""
    # Packing would hold rows back for longer than the sample lasts.
    recipe = replace(plan.recipe, encode=plan.recipe.encode.model_copy(update={"pack": None}))
    pipeline = Pipeline(recipe, encoder, shard.split, plan.job.source_options, plan.memory)
    whole = sum(piece.file.size for piece in shard.pieces)
    batches: list[pa.RecordBatch] = []
    read = 0
    with closing(pipeline.run(Piece.whole(piece.file) for piece in shard.pieces)) as items:
        for item in items:
            # Only when more bytes are fetched are those before them sure to have given all their rows.
            if (pipeline.bytes_done > read >= _BYTES_SAMPLED) or pipeline.counts.read_bytes > 32 * _BYTES_SAMPLED:
                break
            read = pipeline.bytes_done
            batches += [item.batch] if isinstance(item, Rows) else []
        else:
            read = whole
    rows = sum(batch.num_rows for batch in batches)
    tokens = sum(len(batch[INPUT_IDS].flatten()) for batch in batches) if encoder else 0
    scale = whole / max(read, 1)
    return np.array([rows * scale, tokens * scale, _stored_size(batches, recipe.parquet_encoding) * scale])


def _stored_size(batches: list[pa.RecordBatch], encoding: str) -> int:
    if not batches:
        return 0
    sink = pa.MockOutputStream()
    pq.write_table(pa.Table.from_batches(batches), sink, **parquet_options(batches[0].schema, encoding))
    return int(sink.size())
