"""Run the stages on a little of the input, writing nothing: for previews and estimates."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.text import MIB
from shardmill.dedup.matchers import Matcher, SampleMatcher
from shardmill.errors import SourceError
from shardmill.format.arrays import Array, to_python
from shardmill.format.funnel import FunnelStage, add_funnels
from shardmill.format.receipt import Counts, Reject
from shardmill.format.writer import parquet_options
from shardmill.pipeline.ledger import Ledger
from shardmill.pipeline.run import run_stages, with_columns
from shardmill.pipeline.stage import Context
from shardmill.records.batch import Records
from shardmill.sources.files import SourceFile, stem_and_suffix
from shardmill.sources.read import FileRange, read_range
from shardmill.tasks.plan.planner import Plan, PreparedJob
from shardmill.tasks.plan.shards import Shard
from shardmill.tokenizer.encoder import borrow_engines

_SHARDS_SAMPLED = 8
_FILES_DESCRIBED = 4
_BYTES_SAMPLED = MIB
_BYTES_JUDGED, _SMALL_RECORD = 16 * MIB, 512


class _Enough(Exception):
    """The sample is large enough."""


def _run(
    prepared: PreparedJob,
    files: Iterable[SourceFile],
    ledger: Ledger,
    write: Callable[[pa.RecordBatch, Records], None],
    matcher: Matcher | None = None,
    on_progress: Callable[[], None] = lambda: None,
    *,
    only_curation: bool = False,
) -> bool:
    """Whether all of the files were read."""
    context = Context(
        ranges=map(FileRange.whole, files),
        source_options=prepared.job.source_options,
        budget=prepared.budget,
        ledger=ledger,
        read_tokenizer=lambda: prepared.tokenizer_files["tokenizer.json"],
        read_eval_index=lambda: prepared.eval_runs,
        matcher=matcher,
        write=write,
        on_progress=on_progress,
        sampling=True,
        only_curation=only_curation,
    )
    try:
        run_stages(prepared.recipe, context)
    except _Enough:
        return False
    return True


@dataclass
class Preview:
    rows: list[dict[str, Any]]
    splits: list[str]  # of each row
    rejects: list[Reject]
    counts: Counts
    complete: bool  # whether all of the input was read
    decode: Callable[[list[int]], str] | None


def preview(prepared: PreparedJob, most: int) -> Preview:
    """The first rows: the output columns, and the text that each was encoded from."""
    rows: list[dict[str, Any]] = []
    splits: list[str] = []
    rejects: list[Reject] = []
    decode, texts = None, [column.name for column in prepared.recipe.text_columns if column.type]
    if spec := prepared.recipe.tokenizer:
        with borrow_engines(spec, lambda: prepared.tokenizer_files["tokenizer.json"]) as engines:
            decode = engines.reference.decode

    def check_wanted() -> None:
        if len(rows) >= most or len(rejects) >= 10_000:
            raise _Enough

    def reject(item: Reject) -> None:
        check_wanted()
        rejects.append(item)

    def write(batch: pa.RecordBatch, records: Records) -> None:
        check_wanted()
        columns = [to_python(column) for column in batch[: most - len(rows)].columns]
        for number, values in enumerate(zip(*columns, strict=True)):
            row = dict(zip(batch.schema.names, values, strict=True))
            if len(texts) == 1 and records.inputs and prepared.recipe.encode.stride is None:
                row["text"] = records.inputs[texts[0]][number].as_py()
            elif decode:
                row["text"] = decode(row[prepared.recipe.id_columns[0]])
            rows.append(row)
            splits.append(records.split)

    ledger = Ledger(reject)
    files = sorted(prepared.listing.files, key=lambda file: file.split != "train")
    complete = _run(
        prepared, files, ledger, write, _matcher(prepared), partial(_stop_if_curated, ledger, _BYTES_JUDGED)
    )
    prepared.listing.warnings += [ledger.warning] if ledger.warning else []
    return Preview(rows, splits, rejects, ledger.counts(), complete, decode)


def sample_funnel(prepared: PreparedJob) -> list[FunnelStage]:
    """Of the first records of up to eight stretches of the files. Duplicates are found only among these."""
    files, matcher = prepared.listing.files, _matcher(prepared)
    step = -(-len(files) // _SHARDS_SAMPLED)
    stretches = [files[start : start + step] for start in range(0, len(files), step)]
    funnels = []
    for stretch in stretches:
        ledger = Ledger(lambda _: None)
        stop = partial(_stop_if_curated, ledger, _BYTES_JUDGED // len(stretches))
        _run(prepared, stretch, ledger, lambda *_: None, matcher, stop, only_curation=True)
        funnels.append(list(ledger.funnel.values()))
    return add_funnels(funnels)


def _matcher(prepared: PreparedJob) -> Matcher | None:
    dedup = prepared.job.curate.dedup
    return None if dedup == "none" else SampleMatcher(near=dedup == "near")


def _stop_if_curated(ledger: Ledger, size: int) -> None:
    """Where every document is dropped, no row would ever come to end the sample."""
    if ledger.funnel and (ledger.tallies.read_bytes >= size or ledger.accounts["read"].added >= size // _SMALL_RECORD):
        raise _Enough


def describe_reading(prepared: PreparedJob) -> list[str]:
    """How the first few files of each kind are read."""
    kinds = defaultdict(list)
    for file in prepared.listing.files:
        kinds[stem_and_suffix(file.name)[1]].append(file)

    def look(file: SourceFile) -> list[str]:
        content = prepared.open(file)
        try:
            with closing(
                read_range(content, FileRange.whole(file), replace(prepared.recipe.request, sampling=True))
            ) as items:
                next(items, None)
        except SourceError as error:
            return [f"{file.name} not at all: {error}"]
        return list(content.read_as)

    files = [file for files in list(kinds.values())[:_SHARDS_SAMPLED] for file in files[:_FILES_DESCRIBED]]
    return list(dict.fromkeys(how for file in files for how in look(file)))


@dataclass(frozen=True)
class Estimate:
    rows: int
    tokens: int
    size: int


def estimate(plan: Plan) -> Estimate:
    """From the first records of a few files, spread over the input."""
    starts = [shard for shard in plan.shards if shard.ranges[0].start == 0 and shard.size]
    chosen = starts[:: -(-len(starts) // _SHARDS_SAMPLED) or 1]
    # Packing would hold rows back for longer than the sample lasts.
    unpacked = with_columns(replace(plan.recipe, encode=plan.recipe.encode.model_copy(update={"pack": None})))
    totals = sum((_extrapolate(replace(plan, recipe=unpacked), shard) for shard in chosen), np.zeros(3))
    covered = sum(span.file.size for shard in chosen for span in shard.ranges)
    rows, tokens, size = (round(total * plan.source_bytes / max(covered, 1)) for total in totals)
    if (limit := plan.recipe.encode.max_tokens) and tokens > limit:
        rows, tokens, size = (round(total * limit / tokens) for total in (rows, tokens, size))
    pack = plan.recipe.encode.pack
    return Estimate(-(-tokens // pack) if pack else rows, tokens, size)


def _extrapolate(plan: Plan, shard: Shard) -> Array:
    """The rows, tokens and stored bytes of the whole of a shard's files."""
    batches: list[pa.RecordBatch] = []
    read = held = 0

    def check_wanted(_: object = None) -> None:
        nonlocal read
        # Only when more bytes are fetched are those before them sure to have given all their rows.
        if ledger.source_bytes > read >= _BYTES_SAMPLED or ledger.tallies.read_bytes > 32 * _BYTES_SAMPLED:
            raise _Enough
        read = ledger.source_bytes

    def write(batch: pa.RecordBatch, _: Records) -> None:
        nonlocal read, held
        check_wanted()
        batches.append(batch)
        if (held := held + batch.nbytes) > 64 * _BYTES_SAMPLED:  # a transform's output may be vast
            read = min(read, ledger.tallies.read_bytes)
            raise _Enough

    ledger, files = Ledger(check_wanted), [span.file for span in shard.ranges]
    is_whole = _run(plan, files, ledger, write, _matcher(plan), partial(_stop_if_curated, ledger, _BYTES_JUDGED))
    scale = 1.0 if is_whole else sum(file.size for file in files) / max(read, 1)
    if not batches:
        return np.zeros(3)
    table, stored = pa.Table.from_batches(batches), pa.MockOutputStream()
    pq.write_table(table, stored, **parquet_options(table.schema, plan.recipe.parquet_encoding))
    tokens = sum(len(batch[name].flatten()) for batch in batches for name in plan.recipe.id_columns)
    return np.array([total * scale for total in (table.num_rows, tokens, stored.size())])
