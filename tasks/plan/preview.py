"""What `shardmill preview` shows: the first rows, how the files are read, and what curation drops of a sample."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from shardmill.errors import SourceError
from shardmill.format.arrays import to_python
from shardmill.format.funnel import FunnelStage, add_funnels, with_transform
from shardmill.format.receipt import Counts, Reject
from shardmill.format.scores import ScoreSummary, sample_scores, summarize_scores
from shardmill.format.splits import is_training
from shardmill.options.score_rule import score_rules
from shardmill.pipeline.ledger import Ledger
from shardmill.pipeline.planning import funnel_stages, stages_of
from shardmill.pipeline.run import run_curation
from shardmill.records.batch import Records
from shardmill.sources.files import SourceFile, stem_and_suffix
from shardmill.sources.read import FileRange, read_range
from shardmill.tasks.plan.prepare import PreparedJob
from shardmill.tasks.plan.trial import BYTES_JUDGED, Enough, run_trial, sample_matcher
from shardmill.tokenizer.encoder import borrow_engines

_MOST_REJECTS = 10_000
_STRETCHES_JUDGED = 8
_SUFFIXES_DESCRIBED = 8
_FILES_DESCRIBED = 4  # with each suffix

Decode = Callable[[list[int]], str]


@dataclass(frozen=True, kw_only=True)
class Preview:
    """The first rows that a build would store."""

    rows: list[dict[str, Any]]  # A tokenized row also has its text, under "text".
    splits: list[str]  # of each row
    rejects: list[Reject]
    counts: Counts
    complete: bool  # whether all of the input was read
    decode: Decode | None


def preview(prepared: PreparedJob, most_rows: int) -> Preview:
    collector = _RowCollector(prepared, most_rows)
    ledger = Ledger(on_reject=collector.add_reject)
    training_first = sorted(prepared.listing.files, key=lambda file: not is_training(file.split))
    complete = run_trial(
        prepared,
        training_first,
        ledger,
        matcher=sample_matcher(prepared),
        write=collector.add_rows,
        token_limit=prepared.job.encode.max_tokens,
    )
    if ledger.warning:
        prepared.listing.warnings.append(ledger.warning)
    return Preview(
        rows=collector.rows,
        splits=collector.splits,
        rejects=collector.rejects,
        counts=ledger.counts(),
        complete=complete,
        decode=collector.decode,
    )


class _RowCollector:
    """Takes the rows and rejects of a trial, and ends the trial when it is offered more than it wants."""

    def __init__(self, prepared: PreparedJob, most_rows: int) -> None:
        self._recipe = prepared.recipe
        self._most_rows = most_rows
        self.rows: list[dict[str, Any]] = []
        self.splits: list[str] = []
        self.rejects: list[Reject] = []
        self.decode: Decode | None = None
        if spec := prepared.recipe.tokenizer:
            with borrow_engines(spec, partial(prepared.read_asset, spec.info.definition)) as engines:
                self.decode = engines.reference.decode

    def add_reject(self, reject: Reject) -> None:
        self._check_wanted()
        self.rejects.append(reject)

    def add_rows(self, batch: pa.RecordBatch, records: Records) -> None:
        self._check_wanted()
        wanted = batch[: self._most_rows - len(self.rows)]
        for number, values in enumerate(zip(*map(to_python, wanted.columns), strict=True)):
            row = dict(zip(batch.schema.names, values, strict=True))
            if self._recipe.encodes_text and self._recipe.shape.is_single_text and records.inputs:
                row["text"] = records.inputs[self._recipe.read.text_column][number].as_py()
            elif self.decode:  # The row has several texts, or only a passage of one.
                row["text"] = self.decode(row[self._recipe.id_columns[0]])
            self.rows.append(row)
            self.splits.append(records.split)

    def _check_wanted(self) -> None:
        if len(self.rows) >= self._most_rows or len(self.rejects) >= _MOST_REJECTS:
            raise Enough


class SampledCuration(NamedTuple):
    """What curation makes of a sample."""

    funnel: list[FunnelStage]
    scores: dict[str, ScoreSummary]


def sample_curation(prepared: PreparedJob) -> SampledCuration:
    """Curate the first records of a few stretches of the files. Duplicates are found only among those."""
    if not funnel_stages(stages_of(prepared.recipe)):
        return SampledCuration([], {})
    files = prepared.listing.files
    length = (len(files) + _STRETCHES_JUDGED - 1) // _STRETCHES_JUDGED
    stretches = [files[start : start + length] for start in range(0, len(files), length)]
    matcher = sample_matcher(prepared)
    ledgers = [Ledger(on_reject=lambda reject: None) for _ in stretches]
    for stretch, ledger in zip(stretches, ledgers, strict=True):
        run_trial(
            prepared, stretch, ledger, matcher=matcher, run=run_curation, bytes_judged=BYTES_JUDGED // len(stretches)
        )

    counts = sum((ledger.counts() for ledger in ledgers), Counts())
    funnel = add_funnels(list(ledger.funnel.values()) for ledger in ledgers)
    scores = {}
    for rule in score_rules(prepared.job.curate.score):
        samples = [sample_scores(ledger.scores.get(rule.name, [])) for ledger in ledgers]
        scores[rule.name] = summarize_scores(rule.model, samples)
    return SampledCuration(with_transform(funnel, counts.transform_in, counts.transform_out), scores)


def describe_reading(prepared: PreparedJob) -> list[str]:
    """Return the ways in which the first few files with each suffix are read."""
    files_by_suffix = defaultdict(list)
    for file in prepared.listing.files:
        _, suffix = stem_and_suffix(file.name)
        files_by_suffix[suffix].append(file)
    ways = []
    for files in islice(files_by_suffix.values(), _SUFFIXES_DESCRIBED):
        for file in files[:_FILES_DESCRIBED]:
            ways += _ways_of_reading(prepared, file)
    return list(dict.fromkeys(ways))


def _ways_of_reading(prepared: PreparedJob, file: SourceFile) -> list[str]:
    content = prepared.open(file)
    request = replace(prepared.recipe.request, sampling=True)
    try:
        with closing(read_range(content, FileRange.whole(file), request)) as items:
            next(items, None)
    except SourceError as error:
        return [f"{file.name} not at all: {error}"]
    return list(content.read_as)
