"""Look at the first records: check the columns that a job names, and settle the kept ones' types."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from shardmill.config import Job
from shardmill.errors import ColumnError, SourceError, UsageError
from shardmill.format.layout import RESERVED
from shardmill.format.receipt import Reject
from shardmill.format.tensors import describe_tensor, stored_type
from shardmill.sources.content import Content
from shardmill.sources.even_batches import even_batches
from shardmill.sources.jsonl import NO_FIELD
from shardmill.sources.listing import Listing, SourceFile
from shardmill.sources.read import Piece, read_piece
from shardmill.sources.records import Batches, Records, Request, Wanted, match_name, no_column
from shardmill.sources.transform import Transform, pick_columns
from shardmill.sources.types import Field, infer_field, named_field
from shardmill.tasks.recipe import header_hints, input_columns
from shardmill.text import parse_size

_SOURCES_SAMPLED = 8
_FILES_TRIED = 20
_ROWS_SAMPLED = 1000
_ITEMS_TRIED = 2000
_TRANSFORM_BATCHES_TRIED = 50


def resolve_fields(job: Job, listing: Listing, transform: Transform | None) -> tuple[Field, ...]:
    declared = _declared_fields(job)
    inputs = input_columns(job.read, job.encode)
    keeps_all = job.encode.no_tokenize and not job.read.keep
    if transform and not keeps_all and all(declared.values()):
        samples = []  # no type depends on the transform, so it runs on the workers alone
    else:
        kept = (Wanted(name, "--tensor" if field and field.tensor else "--keep") for name, field in declared.items())
        wanted = tuple({column.name: column for column in (*kept, *inputs)}.values())
        samples = _Sampler(job, transform).sample(listing, None if keeps_all else wanted, declared)

    names = list(declared)
    if keeps_all:
        names = list(dict.fromkeys(name for records in samples for name in records.columns))
        if not names:
            raise UsageError("the first files hold no readable record to take the columns from. Check them.")
        for name in list(declared):
            if (found := match_name(name, names)) is None:
                raise UsageError(f"{samples[0].url} {no_column(Wanted(name, '--tensor'), names)}")
            names[names.index(found)] = name
    if not job.encode.no_tokenize and (taken := [name for name in names if name in RESERVED]):
        raise UsageError(f'"{taken[0]}" is a name of shardmill\'s own output. Rename the column with --transform.')
    return tuple(
        declared.get(name) or infer_field(name, [r.columns[name] for r in samples if name in r.columns])
        for name in names
    )


def _declared_fields(job: Job) -> dict[str, Field | None]:
    """The columns that --keep and --tensor name. None stands for a type that is left to the data."""
    declared: dict[str, Field | None] = {}
    for item in (item.strip() for items in job.read.keep for item in items.split(",")):
        name, _, type_name = item.partition(":")
        if name:
            declared[name] = named_field(name, type_name) if type_name else None
    for item in job.read.tensor:
        if not (parts := re.fullmatch(r"(.+):(\w+):(\d+(?:\s*[,x]\s*\d+)*)", item)):
            raise UsageError(f"--tensor {item} is not NAME:DTYPE:SHAPE. Write it like x:float32:128,128,2.")
        tensor = describe_tensor(parts[1], parts[2], [int(side) for side in re.split("[,x]", parts[3])])
        declared[parts[1]] = Field(parts[1], stored_type(tensor), tensor)
    return declared


class _Sampler:
    def __init__(self, job: Job, transform: Transform | None) -> None:
        self._job, self._transform = job, transform

    def sample(
        self, listing: Listing, wanted: tuple[Wanted, ...] | None, declared: dict[str, Field | None]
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
        self, files: list[SourceFile], wanted: tuple[Wanted, ...] | None
    ) -> tuple[SourceFile, Records] | None:
        for file in islice((file for file in files if file.size or not file.seekable), _FILES_TRIED):
            reasons = []
            try:
                for item in islice(self._transformed(file, wanted), _ITEMS_TRIED):
                    if isinstance(item, Reject):
                        reasons.append(item.reason)
                    elif len(item):
                        return file, item.slice(0, _ROWS_SAMPLED)
            except ColumnError as error:
                raise UsageError(str(error)) from None
            except SourceError:
                continue  # the build reports it, along with every other corrupt file
            for column in wanted or ():
                if any(reason.startswith(f'{NO_FIELD} "{column.name}"') for reason in reasons):
                    self._require(file, column)
        return None

    def _require(self, file: SourceFile, column: Wanted) -> None:
        records = next((item for item in self._read(file, None) if isinstance(item, Records)), None)
        names = list(dict.fromkeys(_paths(records.slice(0, _ROWS_SAMPLED).columns))) if records else []
        if match_name(column.name, names) is None:
            raise UsageError(f"{file.url} {no_column(column, names)}")

    def _transformed(self, file: SourceFile, wanted: tuple[Wanted, ...] | None) -> Batches:
        if self._transform is None:
            yield from self._read(file, wanted)
            return
        batches = (item for item in even_batches(self._read(file, None)) if isinstance(item, Records))
        for records in islice(batches, _TRANSFORM_BATCHES_TRIED):
            if len(records := self._transform.apply(records)):
                yield pick_columns(records, wanted) if wanted else records

    def _read(self, file: SourceFile, wanted: tuple[Wanted, ...] | None) -> Batches:
        job = self._job
        memory = parse_size(job.run.worker_memory)
        request = Request(job.read, wanted, memory, header_hints=header_hints(job.read, job.encode))
        return read_piece(Content(file, job.source_options, memory), Piece.whole(file), request)


def _all_null(values: Any) -> bool:
    return isinstance(values, list) and all(value is None for value in values)


def _paths(columns: dict[str, Any]) -> Iterator[str]:
    """Every column's name, and the dotted path of every field below it."""
    for name, values in columns.items():
        yield name
        for value in values if isinstance(values, list) else ():
            if isinstance(value, dict):
                yield from _paths({f"{name}.{key}": [item] for key, item in value.items()})
