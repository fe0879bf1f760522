"""Look at the first records: check the columns that a job names, and settle the kept ones' types."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from shardmill.common.text import parse_size
from shardmill.errors import ColumnError, SourceError, TooLargeError, UsageError
from shardmill.format.columns import LABELS, RESERVED
from shardmill.format.manifest import Manifest
from shardmill.format.receipt import Reject
from shardmill.format.tensors import describe_tensor, stored_type
from shardmill.options import Job, comma_separated
from shardmill.options.budget import Budget
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.run import held_memory
from shardmill.pipeline.stages.transform import apply, pick_columns
from shardmill.records.batch import Records, Values, as_list
from shardmill.sources.columns import ColumnRequest, Parsed, match_name, match_path, no_column
from shardmill.sources.content import SourceBytes
from shardmill.sources.even_batches import BATCH_ROWS
from shardmill.sources.files import SourceFile, stem_and_suffix
from shardmill.sources.formats.jsonl import NO_FIELD
from shardmill.sources.listing import Listing
from shardmill.sources.read import FileRange, read_range
from shardmill.sources.types import TypedColumn, conform, infer_column, named_column
from shardmill.storage import Location
from shardmill.tasks.plan.datasets import stored_columns

_SOURCES_SAMPLED = 8
_FILES_SAMPLED = 6
_FILES_TRIED = 20
_ROWS_SAMPLED = 1000
_ITEMS_TRIED = 2000
_TRANSFORM_ROWS_TRIED = 50_000
_MOST_COLUMNS = 10_000


def resolve_columns(
    job: Job, listing: Listing, recipe: Recipe, inherited: dict[str, TypedColumn], latest: Manifest | None
) -> tuple[TypedColumn, ...]:
    """A column's type is the one that the user gave, or else the one that was published, or else the data's."""
    declared, transform, keeps_all = _declared_columns(job), recipe.transform, recipe.keeps_all
    samples: list[Records] = []
    if keeps_all or not transform or not all(declared.values()):  # or else the transform runs on the workers alone
        kept = (
            ColumnRequest(name, "--tensor" if column and column.tensor else "--keep")
            for name, column in declared.items()
        )
        wanted = tuple({column.name: column for column in (*kept, *recipe.inputs)}.values())
        samples = _Sampler(job, recipe).sample(listing, None if keeps_all else wanted, declared)

    names = _all_names(samples, declared) if keeps_all else list(declared)
    for wanted_column in recipe.inputs if keeps_all else ():
        if wanted_column.need != "none" and match_path(wanted_column.name, names) is None:
            raise UsageError(f"{samples[0].origins.url(0)} {no_column(wanted_column, names)}")
    if not job.encode.no_tokenize and (taken := [name for name in names if name in RESERVED]):
        raise UsageError(f'"{taken[0]}" is a name of shardmill\'s own output. Rename the column with --transform.')
    columns = {}
    for name in names:
        having = [records for records in samples if name in records.columns]
        column = infer_column(name, [records.columns[name] for records in having])
        if name == LABELS and recipe.tokenizer and _are_classes([records.columns[name] for records in having]):
            column = named_column(name, "int64")
        columns[name] = (
            declared.get(name)
            or inherited.get(name)
            or replace(column, source=having[0].origins.url(0) if having else "")
        )
    published = {column.name: column for column in latest.schema} if latest and not job.write.replace else {}
    retyped = [n for n, c in columns.items() if n in published and not declared.get(n) and c.describe() != published[n]]
    if latest and retyped:
        stored = stored_columns(Location(job.output, job.output_options), latest)
        columns |= {name: _as_published(stored[name], columns[name], samples) for name in retyped}
    return tuple(replace(c, is_json_text=c.json and name in inherited) for name, c in columns.items())


def first_records(job: Job, listing: Listing) -> list[Records]:
    """Of each of the first sources, before any transform."""
    return _Sampler(job, Recipe(job.read, job.encode, job.write.parquet_encoding, None)).sample(listing, None, {})


def _are_classes(columns: list[Values]) -> bool:
    """A CSV's cells are text, but a model takes its `labels` only as numbers."""
    values = [value for column in columns for value in as_list(column) if value not in (None, "")]
    return bool(values) and all(isinstance(one, str) and re.fullmatch(r"0|-?[1-9]\d{0,8}", one) for one in values)


def _all_names(samples: list[Records], declared: dict[str, TypedColumn | None]) -> list[str]:
    names = list(dict.fromkeys(name for records in samples for name in records.columns))
    if not names:
        raise UsageError("the first files hold no readable record to take the columns from. Check them.")
    if len(names) > _MOST_COLUMNS:
        raise UsageError(
            f"{samples[0].origins.url(0)} has {len(names):,} columns, and a dataset holds at most {_MOST_COLUMNS:,}. "
            "Choose some with --keep."
        )
    for name in declared:
        if (found := match_name(name, names)) is None:
            raise UsageError(f"{samples[0].origins.url(0)} {no_column(ColumnRequest(name, '--tensor'), names)}")
        names[names.index(found)] = name
    return names


def _as_published(column: TypedColumn, inferred: TypedColumn, samples: list[Records]) -> TypedColumn:
    """Readers of a dataset rely on its types, so a new file never changes one."""
    for records in samples:
        _, reasons = conform(records.columns.get(column.name, []), column)
        if reasons and not conform(records.columns[column.name], inferred)[1]:
            raise UsageError(
                f'"{column.name}" is {column.describe().type} in {column.source}, but the value in '
                f"{records.origins.url(0)}, {records.origins.place(min(reasons))}, doesn't fit that. Mend the file, or "
                f"change the column's type with --keep {column.name}:{inferred.describe().type} or --replace."
            )
    return column


def _declared_columns(job: Job) -> dict[str, TypedColumn | None]:
    """The columns that --keep and --tensor name. None stands for a type that is left to the data."""
    declared: dict[str, TypedColumn | None] = {}
    for item in comma_separated(job.read.keep):
        name, _, type_name = item.partition(":")
        if name:
            declared[name] = named_column(name, type_name) if type_name else None
    for item in job.read.tensor:
        if not (parts := re.fullmatch(r"(.+):(\w+):(\d+(?:\s*[,x]\s*\d+)*)", item)):
            raise UsageError(f"--tensor {item} is not NAME:DTYPE:SHAPE. Write it like x:float32:128,128,2.")
        tensor = describe_tensor(parts[1], parts[2], [int(side) for side in re.split("[,x]", parts[3])])
        declared[parts[1]] = TypedColumn(parts[1], stored_type(tensor), tensor, declared=True)
    return declared


class _Sampler:
    def __init__(self, job: Job, recipe: Recipe) -> None:
        self._job, self._recipe, self._transform = job, recipe, recipe.transform
        self._failures: dict[str, str] = {}

    def sample(
        self, listing: Listing, wanted: tuple[ColumnRequest, ...] | None, declared: dict[str, TypedColumn | None]
    ) -> list[Records]:
        """The first records of each of the first sources, and of some more files if a type depends on them."""
        samples = []
        for files in listing.sources[:_SOURCES_SAMPLED]:
            files = [file for file in files if file.size or not file.seekable]
            first = self._first_readable(files, wanted)
            samples += [first] if first else []
            for file in (
                _spread(files, 1 if self._transform else _FILES_SAMPLED)
                if first and (wanted is None or not all(declared.values()))
                else ()
            ):
                with suppress(UsageError):  # it is for the build to refuse that file
                    other = self._first_readable([file], wanted) if first and file is not first[0] else None
                    samples += [other] if other else []
        if not samples and self._failures and wanted is None:
            raise SourceError(self._failures)
        if not samples or self._transform:
            return [records for _, records in samples]
        for column in wanted or ():
            # JSON has no header, so a misspelt column shows only as nothing but nulls.
            untyped = column.name in declared and not declared[column.name]
            if untyped and all(_all_null(records.columns[column.name]) for _, records in samples):
                self._require(samples[0][0], column)
        return [records for _, records in samples]

    def _first_readable(
        self, files: list[SourceFile], wanted: tuple[ColumnRequest, ...] | None
    ) -> tuple[SourceFile, Records] | None:
        for file in files[:_FILES_TRIED]:
            reasons = []
            try:
                for item in islice(self._transformed(file, wanted), _ITEMS_TRIED):
                    if isinstance(item, Reject):
                        reasons.append(item.reason)
                    elif len(item):
                        return file, item[
                            np.arange(min(len(item), _ROWS_SAMPLED))
                        ]  # a slice would hold on to its batch
            except (ColumnError, TooLargeError) as error:
                raise UsageError(str(error)) from None
            except SourceError as error:
                self._failures |= error.causes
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
        batches = (item for item in self._read(file, None) if isinstance(item, Records))
        for records in islice(
            batches, _TRANSFORM_ROWS_TRIED // (self._job.read.transform_batch_size or BATCH_ROWS) + 1
        ):
            if len(records := apply(self._transform, records)):
                yield pick_columns(records, wanted) if wanted else records

    def _read(self, file: SourceFile, wanted: tuple[ColumnRequest, ...] | None) -> Parsed:
        content = SourceBytes(
            file, self._job.source_options, Budget(parse_size(self._job.run.worker_memory), held_memory(self._recipe))
        )
        return read_range(
            content, FileRange.whole(file), replace(self._recipe.request, wanted=wanted, closed=False, sampling=True)
        )


def _spread(files: list[SourceFile], count: int) -> list[SourceFile]:
    """One file of each kind, and some more from the first to the last."""
    kinds = {stem_and_suffix(file.name)[1]: file for file in reversed(files)}
    numbers = np.linspace(0, len(files) - 1, count).astype(int)
    return list(dict.fromkeys([*(files[number] for number in numbers), *list(kinds.values())[:_FILES_SAMPLED]]))


def _all_null(values: Any) -> bool:
    return isinstance(values, list) and all(value is None for value in values)


def _paths(columns: dict[str, Any], depth: int = 8) -> Iterator[str]:
    """Every column's name, and the dotted path of every field below it."""
    for name, values in columns.items():
        yield name
        for value in values if isinstance(values, list) else ():
            if depth and isinstance(value, dict):
                yield from _paths({f"{name}.{key}": [item] for key, item in value.items()}, depth - 1)
