"""Look at the first records: check the columns that a job names, and settle the kept ones' types."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from shardmill.budget import Budget
from shardmill.config import Job
from shardmill.errors import ColumnError, SourceError, UsageError
from shardmill.format.layout import RESERVED
from shardmill.format.receipt import Reject
from shardmill.format.tensors import describe_tensor, stored_type
from shardmill.recipe import Recipe
from shardmill.records import Records
from shardmill.sources.columns import ColumnRequest, Parsed, match_name, no_column
from shardmill.sources.content import SourceBytes
from shardmill.sources.formats.jsonl import NO_FIELD
from shardmill.sources.listing import Listing, SourceFile
from shardmill.sources.read import FileRange, read_range
from shardmill.sources.types import TypedColumn, infer_column, named_column
from shardmill.stages.read import even_batches
from shardmill.stages.transform import apply, pick_columns
from shardmill.text import parse_size

_SOURCES_SAMPLED = 8
_FILES_TRIED = 20
_ROWS_SAMPLED = 1000
_ITEMS_TRIED = 2000
_TRANSFORM_BATCHES_TRIED = 50


def resolve_columns(job: Job, listing: Listing, recipe: Recipe) -> tuple[TypedColumn, ...]:
    declared, transform, keeps_all = _declared_columns(job), recipe.transform, recipe.keeps_all
    if transform and not keeps_all and all(declared.values()):
        samples = []  # no type depends on the transform, so it runs on the workers alone
    else:
        kept = (
            ColumnRequest(name, "--tensor" if column and column.tensor else "--keep")
            for name, column in declared.items()
        )
        wanted = tuple({column.name: column for column in (*kept, *recipe.inputs)}.values())
        samples = _Sampler(job, recipe).sample(listing, None if keeps_all else wanted, declared)

    names = list(declared)
    if keeps_all:
        names = list(dict.fromkeys(name for records in samples for name in records.columns))
        if not names:
            raise UsageError("the first files hold no readable record to take the columns from. Check them.")
        for name in list(declared):
            if (found := match_name(name, names)) is None:
                raise UsageError(f"{samples[0].origins.url(0)} {no_column(ColumnRequest(name, '--tensor'), names)}")
            names[names.index(found)] = name
    if not job.encode.no_tokenize and (taken := [name for name in names if name in RESERVED]):
        raise UsageError(f'"{taken[0]}" is a name of shardmill\'s own output. Rename the column with --transform.')
    return tuple(
        declared.get(name) or infer_column(name, [r.columns[name] for r in samples if name in r.columns])
        for name in names
    )


def _declared_columns(job: Job) -> dict[str, TypedColumn | None]:
    """The columns that --keep and --tensor name. None stands for a type that is left to the data."""
    declared: dict[str, TypedColumn | None] = {}
    for item in (item.strip() for items in job.read.keep for item in items.split(",")):
        name, _, type_name = item.partition(":")
        if name:
            declared[name] = named_column(name, type_name) if type_name else None
    for item in job.read.tensor:
        if not (parts := re.fullmatch(r"(.+):(\w+):(\d+(?:\s*[,x]\s*\d+)*)", item)):
            raise UsageError(f"--tensor {item} is not NAME:DTYPE:SHAPE. Write it like x:float32:128,128,2.")
        tensor = describe_tensor(parts[1], parts[2], [int(side) for side in re.split("[,x]", parts[3])])
        declared[parts[1]] = TypedColumn(parts[1], stored_type(tensor), tensor)
    return declared


class _Sampler:
    def __init__(self, job: Job, recipe: Recipe) -> None:
        self._job, self._recipe, self._transform = job, recipe, recipe.transform

    def sample(
        self, listing: Listing, wanted: tuple[ColumnRequest, ...] | None, declared: dict[str, TypedColumn | None]
    ) -> list[Records]:
        """The first records of each of the first sources."""
        found = (self._first_readable(files, wanted) for files in listing.sources[:_SOURCES_SAMPLED])
        samples = [sample for sample in found if sample]
        for column in wanted or () if samples and not self._transform else ():
            # JSON has no header, so a misspelt column shows only as nothing but nulls.
            untyped = column.name in declared and not declared[column.name]
            if untyped and all(_all_null(records.columns[column.name]) for _, records in samples):
                self._require(samples[0][0], column)
        return [records for _, records in samples]

    def _first_readable(
        self, files: list[SourceFile], wanted: tuple[ColumnRequest, ...] | None
    ) -> tuple[SourceFile, Records] | None:
        for file in islice((file for file in files if file.size or not file.seekable), _FILES_TRIED):
            reasons = []
            try:
                for item in islice(self._transformed(file, wanted), _ITEMS_TRIED):
                    if isinstance(item, Reject):
                        reasons.append(item.reason)
                    elif len(item):
                        return file, item[:_ROWS_SAMPLED]
            except ColumnError as error:
                raise UsageError(str(error)) from None
            except SourceError:
                continue  # the build reports it, along with every other corrupt file
            for column in wanted or ():
                if any(reason.startswith(f'{NO_FIELD} "{column.name}"') for reason in reasons):
                    self._require(file, column)
        return None

    def _require(self, file: SourceFile, column: ColumnRequest) -> None:
        records = next((item for item in self._read(file, None) if isinstance(item, Records)), None)
        names = list(dict.fromkeys(_paths(records[:_ROWS_SAMPLED].columns))) if records else []
        if match_name(column.name, names) is None:
            raise UsageError(f"{file.url} {no_column(column, names)}")

    def _transformed(self, file: SourceFile, wanted: tuple[ColumnRequest, ...] | None) -> Parsed:
        if self._transform is None:
            yield from self._read(file, wanted)
            return
        batches = (item for item in even_batches(self._read(file, None)) if isinstance(item, Records))
        for records in islice(batches, _TRANSFORM_BATCHES_TRIED):
            if len(records := apply(self._transform, records)):
                yield pick_columns(records, wanted) if wanted else records

    def _read(self, file: SourceFile, wanted: tuple[ColumnRequest, ...] | None) -> Parsed:
        content = SourceBytes(file, self._job.source_options, Budget(parse_size(self._job.run.worker_memory)))
        return read_range(content, FileRange.whole(file), replace(self._recipe.request, wanted=wanted, closed=False))


def _all_null(values: Any) -> bool:
    return isinstance(values, list) and all(value is None for value in values)


def _paths(columns: dict[str, Any]) -> Iterator[str]:
    """Every column's name, and the dotted path of every field below it."""
    for name, values in columns.items():
        yield name
        for value in values if isinstance(values, list) else ():
            if isinstance(value, dict):
                yield from _paths({f"{name}.{key}": [item] for key, item in value.items()})
