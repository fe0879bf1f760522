"""Read the first records of a job's sources, to check the columns that it names and to learn their types."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardmill.common.text import parse_size
from shardmill.errors import ColumnError, SourceError, TooLargeError, UsageError
from shardmill.format.receipt import Reject
from shardmill.options import Job
from shardmill.options.budget import Budget
from shardmill.pipeline.planning import held_memory
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.stages.extract import ExtractFirst
from shardmill.pipeline.stages.transform import transformed
from shardmill.records.batch import Batches, Records, Values
from shardmill.sources.columns import ColumnRequest, Parsed, match_name, no_column
from shardmill.sources.content import SourceBytes
from shardmill.sources.even_batches import BATCH_ROWS
from shardmill.sources.files import SourceFile, stem_and_suffix
from shardmill.sources.formats.listed_row import rows_without_files
from shardmill.sources.listing import Listing
from shardmill.sources.read import FileRange, read_range
from shardmill.sources.rejects import MissingField
from shardmill.tasks.plan.user_code import call_user_code

_SOURCES_SAMPLED = 8
_FILES_SAMPLED = 6  # of each source
_ROWS_SAMPLED = 1000  # of each file
_FILES_TRIED = 20  # before a source is taken to have no readable record
_ITEMS_TRIED = 2000  # batches and rejects, before the same is taken of a file
_TRANSFORM_ROWS_TRIED = 50_000  # A transform may drop most records.
_DEEPEST_FIELD = 8

Wanted = tuple[ColumnRequest, ...] | None
"""The columns to read, or None for all."""


class _Sample(NamedTuple):
    file: SourceFile
    records: Records


class Sampler:
    """Reads the starts of a few files, through the recipe's transform if it has one."""

    def __init__(self, job: Job, recipe: Recipe, listing: Listing) -> None:
        self._job = job
        self._recipe = recipe
        self._listing = listing
        self._budget = Budget(parse_size(job.run.worker_memory), held=held_memory(recipe))
        self._unreadable: dict[str, str] = {}  # the cause for each corrupt file

    def sample(self, wanted: Wanted, untyped: Collection[str] = ()) -> list[Records]:
        """Return the first records of each of the first sources.

        `untyped` names the wanted columns whose type is left to the data. If there are any, more files are read.
        """
        samples = []
        for files in self._listing.sources[:_SOURCES_SAMPLED]:
            samples += self._sample_source(files, wanted, needs_types=wanted is None or bool(untyped))
        if not samples and self._unreadable and wanted is None:
            raise SourceError(self._unreadable)
        if samples and wanted and not self._recipe.transform:
            # JSON has no header, so a misspelt column shows only as nothing but nulls.
            for column in wanted:
                must_be_seen = column.must_be_seen or column.name in untyped
                if must_be_seen and all(is_all_null(s.records.columns[column.name]) for s in samples):
                    self._require(samples[0].file, column)
        return [sample.records for sample in samples]

    def _sample_source(self, files: list[SourceFile], wanted: Wanted, *, needs_types: bool) -> list[_Sample]:
        files = [file for file in files if file.size or not file.seekable]  # Some servers tell no sizes.
        first = self._first_readable(files, wanted)
        if first is None:
            return []
        samples = [first]
        if needs_types:
            for file in _spread(files, count=1 if self._recipe.transform else _FILES_SAMPLED):
                with suppress(UsageError):  # It is for the build to refuse that file.
                    if file is not first.file and (other := self._first_readable([file], wanted)):
                        samples.append(other)
            if not self._recipe.transform:
                samples += self._sample_rows(files, wanted)
        return samples

    def _sample_rows(self, files: list[SourceFile], wanted: Wanted) -> list[_Sample]:
        """Return the first rows of media folders' metadata. Each of their files gives only one record."""
        listed = [file for file in files[:_ROWS_SAMPLED] if file.row]
        if not listed:
            return []
        request = replace(self._recipe.request, wanted=wanted, closed=False)
        batches = rows_without_files(listed, request)
        return [_Sample(listed[0], records) for records in batches if isinstance(records, Records)]

    def _first_readable(self, files: list[SourceFile], wanted: Wanted) -> _Sample | None:
        # A repository may start with any number of binary files.
        tried = files if files and files[0].in_repository else files[:_FILES_TRIED]
        for file in tried:
            try:
                if records := self._first_batch(file, wanted):
                    return _Sample(file, records)
            except (ColumnError, TooLargeError) as error:
                raise UsageError(str(error)) from None
            except SourceError as error:  # The build reports it, along with every other corrupt file.
                self._unreadable |= error.causes
        return None

    def _first_batch(self, file: SourceFile, wanted: Wanted) -> Records | None:
        missing_fields = set()
        for item in islice(self._read_and_transform(file, wanted), _ITEMS_TRIED):
            if isinstance(item, MissingField):
                missing_fields.add(item.column)
            elif not isinstance(item, Reject) and len(item):
                return item[np.arange(min(len(item), _ROWS_SAMPLED))]  # A slice would hold on to its whole batch.
        for column in wanted or ():
            if column.name in missing_fields:
                self._require(file, column)
        return None

    def _require(self, file: SourceFile, column: ColumnRequest) -> None:
        """Raise if the file's first records have no such column, and say which they do have."""
        records = next((item for item in self._read(file, wanted=None) if isinstance(item, Records)), None)
        columns = records[:_ROWS_SAMPLED].columns if records else {}
        names = list(dict.fromkeys(_dotted_names(columns, _DEEPEST_FIELD)))
        if match_name(column.name, names) is None:
            raise UsageError(f"{file.url} {no_column(column, names)}")

    def _read_and_transform(self, file: SourceFile, wanted: Wanted) -> Parsed:
        transform = self._recipe.transform
        if transform is None:
            yield from self._read(file, wanted)
            return
        batches: Batches = (item for item in self._read(file, wanted=None) if isinstance(item, Records))
        batches = self._extracted(batches)
        batch_size = self._job.read.transform_batch_size or BATCH_ROWS
        for records in islice(batches, _TRANSFORM_ROWS_TRIED // batch_size + 1):
            result = call_user_code(
                self._job.run, partial(transformed, transform, records, wanted or None), transform.title
            )
            if len(result):
                yield result

    def _extracted(self, batches: Batches) -> Batches:
        """Return the batches with the main text of any pages, as a transform gets them."""
        stage = ExtractFirst(self._recipe)
        return stage.sample(batches, self._budget) if stage.applies() else batches

    def _read(self, file: SourceFile, wanted: Wanted) -> Parsed:
        content = SourceBytes(file, self._job.source_options, self._budget)
        request = replace(self._recipe.request, wanted=wanted, closed=False, sampling=True)
        return read_range(content, FileRange.whole(file), request)


def _spread(files: list[SourceFile], count: int) -> list[SourceFile]:
    """Return `count` files at even steps from the first to the last, and the first file with each suffix."""
    at_even_steps = [files[number] for number in np.linspace(0, len(files) - 1, count).astype(int)]
    first_by_suffix = {stem_and_suffix(file.name)[1]: file for file in reversed(files)}
    return list(dict.fromkeys([*at_even_steps, *islice(first_by_suffix.values(), _FILES_SAMPLED)]))


def is_all_null(values: Values) -> bool:
    return isinstance(values, list) and all(value is None for value in values)


def _dotted_names(columns: dict[str, Any], depth: int) -> Iterator[str]:
    """Yield every column's name, and the dotted path of every field below it."""
    for name, values in columns.items():
        yield name
        if depth == 0 or not isinstance(values, list):
            continue
        for value in values:
            if isinstance(value, dict):
                yield from _dotted_names({f"{name}.{key}": [item] for key, item in value.items()}, depth - 1)
