"""Find where the ranges of large CSV files really start.

A quoted cell may hold line ends, so a record's start can be found only by reading the file from its beginning. That is
put off until it is known that one of the file's shards must be built, and is then a step for the workers.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from shardmill.errors import SourceError
from shardmill.options.budget import Budget
from shardmill.sources.columns import ReadRequest
from shardmill.sources.content import SourceBytes
from shardmill.sources.detect import detect
from shardmill.sources.files import SourceFile
from shardmill.sources.formats.csv import find_cuts
from shardmill.sources.read import FileRange
from shardmill.tasks.plan.prepare import PreparedJob
from shardmill.tasks.plan.shards import Shard
from shardmill.tasks.run.executor import Executor, Requirements
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Stats, Step, run_step
from shardmill.tasks.run.task import OnProgress, Outcome, Work


def with_csv_cuts(
    prepared: PreparedJob, shards: list[Shard], requirements: Requirements, executor: Executor, reporter: Reporter
) -> list[Shard]:
    """Return the shards, ready to read."""
    spans_by_file: dict[SourceFile, list[FileRange]] = defaultdict(list)
    for shard in shards:
        span = shard.ranges[0]  # A range of a file always has a shard to itself.
        if span.needs_cuts:
            spans_by_file[span.file].append(span)
    if not spans_by_file:
        return shards

    files = [_UncutFile(str(number), spans) for number, spans in enumerate(spans_by_file.values())]
    step = _FindCuts(prepared, files, requirements, reporter)
    run_step(step, executor, Stats())
    ready: dict[FileRange, FileRange] = {}
    for file in files:
        ready.update(zip(file.spans, step.receipts[file.key], strict=True))

    def with_ready_range(shard: Shard) -> Shard:
        span = shard.ranges[0]
        return msgspec.structs.replace(shard, ranges=(ready[span],)) if span.needs_cuts else shard

    return [with_ready_range(shard) for shard in shards]


@dataclass(frozen=True)
class _UncutFile:
    """The ranges of one file that are to be built."""

    key: str
    spans: list[FileRange]

    @property
    def label(self) -> str:
        return f"the cuts of {self.spans[0].file.name}"

    @property
    def size(self) -> int:
        return self.spans[0].file.size


class _FindCuts(Step[_UncutFile, list[FileRange]]):
    """The step that finds each file's cuts. It stores no receipts, since the cuts go into the shards."""

    name = "find-cuts"
    progress_name = "CSV bytes searched for cuts"

    def __init__(
        self, prepared: PreparedJob, files: list[_UncutFile], requirements: Requirements, reporter: Reporter
    ) -> None:
        super().__init__(files, requirements, reporter)
        self._prepared = prepared

    def work(self, unit: _UncutFile) -> Work:
        return partial(_cut_on_worker, unit.spans, self._prepared.recipe.request, self._prepared.job.source_options)


def _cut_on_worker(
    spans: list[FileRange], request: ReadRequest, source_options: dict[str, Any], budget: Budget, _: OnProgress
) -> Outcome[list[FileRange]]:
    content = SourceBytes(spans[0].file, source_options, budget)
    return Outcome(_cut(content, spans, request))


def _cut(content: SourceBytes, spans: list[FileRange], request: ReadRequest) -> list[FileRange]:
    """Return some ranges of one file, with their cuts."""
    offsets = sorted({offset for span in spans for offset in (span.start, span.end)})
    try:
        dialect = detect(content, request)
        if dialect.format != "csv":  # The format of a shard that was kept from an earlier version isn't known before.
            return [msgspec.structs.replace(span, needs_cuts=False) for span in spans]
        cuts = dict(zip(offsets, find_cuts(content, dialect, request, offsets), strict=True))
    except SourceError as error:  # Its shards report that, as those of any other corrupt file do.
        return [msgspec.structs.replace(span, failure=error.causes[content.url]) for span in spans]
    return [msgspec.structs.replace(span, cuts=(cuts[span.start], cuts[span.end])) for span in spans]
