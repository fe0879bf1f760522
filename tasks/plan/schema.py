"""Settle which of the sources' columns are kept, and the type of each."""

import re
from dataclasses import replace

import pyarrow as pa

from shardmill.errors import UsageError
from shardmill.format.columns import LABELS, RESERVED
from shardmill.format.manifest import Manifest, StoredColumn
from shardmill.format.tensors import describe_tensor, stored_type
from shardmill.options import Job, comma_separated
from shardmill.pipeline.recipe import Recipe
from shardmill.records.batch import Records, Values, as_list
from shardmill.sources.columns import ColumnRequest, match_name, match_path, no_column
from shardmill.sources.listing import Listing
from shardmill.sources.types import TypedColumn, conform, infer_column, named_column
from shardmill.storage import Location
from shardmill.tasks.plan.datasets import stored_columns
from shardmill.tasks.plan.features import column_with_feature
from shardmill.tasks.plan.first_records import Sampler, is_all_null

_MOST_COLUMNS = 10_000
_TENSOR = re.compile(r"(?P<name>.+):(?P<dtype>\w+):(?P<shape>\d+(?:\s*[,x]\s*\d+)*)")
_CLASS_NUMBER = re.compile(r"0|-?[1-9]\d{0,8}")

Declared = dict[str, TypedColumn | None]
"""The columns that --keep and --tensor name. None stands for a type that is left to the data."""


def resolve_columns(
    job: Job, listing: Listing, recipe: Recipe, inherited: dict[str, TypedColumn], latest: Manifest | None
) -> tuple[TypedColumn, ...]:
    """Return the kept columns.

    A column's type is the one that the user gave, or else the one that the latest version has, or else the one that a
    source dataset has, which is in `inherited`, or else the one that the first records suggest.
    """
    declared = _declared_columns(job)
    samples = _take_samples(job, listing, recipe, declared)
    names = _all_names(samples, declared) if recipe.keeps_all else list(declared)
    _check_names(names, recipe, samples)
    columns = {
        name: declared.get(name) or inherited.get(name) or _infer(name, samples, recipe, listing) for name in names
    }

    if latest and not job.write.replace:
        published = {column.name: column for column in latest.schema}
        left_to_data = [name for name in names if not declared.get(name)]
        retyped = [name for name in left_to_data if name in published and _is_retyped(columns[name], published[name])]
        if retyped:
            stored = stored_columns(Location(job.output, job.output_options), latest)
            for name in retyped:
                _check_fits_published(stored[name], columns[name], samples)
                columns[name] = stored[name]
    # A source dataset has its JSON columns as text already.
    return tuple(replace(column, is_json_text=column.json and name in inherited) for name, column in columns.items())


def _is_retyped(column: TypedColumn, published: StoredColumn) -> bool:
    """Return whether a column has another type than the published one. Its feature always follows the sources."""
    return replace(column, feature=published.feature).describe() != published


def _declared_columns(job: Job) -> Declared:
    declared: Declared = {}
    for item in comma_separated(job.read.keep):
        name, _, type_name = item.partition(":")
        if name:
            declared[name] = named_column(name, type_name) if type_name else None
    for item in job.read.tensor:
        given = _TENSOR.fullmatch(item)
        if given is None:
            raise UsageError(f"--tensor {item} is not NAME:DTYPE:SHAPE. Write it like x:float32:128,128,2.")
        shape = [int(side) for side in re.split("[,x]", given["shape"])]
        tensor = describe_tensor(given["name"], given["dtype"], shape)
        declared[given["name"]] = TypedColumn(given["name"], stored_type(tensor), tensor, declared=True)
    return declared


def _take_samples(job: Job, listing: Listing, recipe: Recipe, declared: Declared) -> list[Records]:
    """Return the first records of the sources, to find the columns' names and types from."""
    sampler = Sampler(job, recipe, listing)
    if recipe.keeps_all:
        return sampler.sample(wanted=None)
    untyped = [name for name, column in declared.items() if column is None]
    if recipe.transform and not untyped:  # No type depends on it, so the transform runs on the workers alone.
        return []
    requests = {}
    for name, column in declared.items():
        requests[name] = ColumnRequest(name, "--tensor" if column and column.tensor else "--keep")
    requests.update((request.name, request) for request in recipe.inputs)
    return sampler.sample(tuple(requests.values()), untyped)


def _all_names(samples: list[Records], declared: Declared) -> list[str]:
    """Return every column of the samples. One that --tensor names is spelt as it is there."""
    names = list(dict.fromkeys(name for records in samples for name in records.columns))
    if not names:
        raise UsageError("the first files hold no readable record to take the columns from. Check them.")
    first_url = samples[0].origins.url(0)
    if len(names) > _MOST_COLUMNS:
        raise UsageError(
            f"{first_url} has {len(names):,} columns, and a dataset holds at most {_MOST_COLUMNS:,}. "
            "Choose some with --keep."
        )
    for name in declared:
        found = match_name(name, names)
        if found is None:
            raise UsageError(f"{first_url} {no_column(ColumnRequest(name, '--tensor'), names)}")
        names[names.index(found)] = name
    return names


def _check_names(names: list[str], recipe: Recipe, samples: list[Records]) -> None:
    if recipe.keeps_all:  # The samples were then read without asking for the stages' inputs.
        for column in recipe.inputs:
            if column.need != "none" and match_path(column.name, names) is None:
                raise UsageError(f"{samples[0].origins.url(0)} {no_column(column, names)}")
    if not recipe.encode.no_tokenize:
        for name in names:
            if name in RESERVED:
                raise UsageError(f'"{name}" is a name of shardmill\'s own output. Rename the column with --transform.')


def _infer(name: str, samples: list[Records], recipe: Recipe, listing: Listing) -> TypedColumn:
    having_it = [records for records in samples if name in records.columns]
    values = [records.columns[name] for records in having_it]
    if name in listing.column_types and not recipe.transform:
        # A table's older files lack a column that was added later, and their nulls say nothing of its type.
        values = [batch for batch in values if not is_all_null(batch)] or [pa.nulls(0, listing.column_types[name])]
    # A CSV file's cells are text, but a model takes its `labels` only as numbers.
    are_classes = name == LABELS and recipe.tokenizer and _are_integers_as_text(values)
    if are_classes:
        column = named_column(name, "int64")
    else:
        column = column_with_feature(name, having_it) or infer_column(name, values)
    return replace(column, source=having_it[0].origins.url(0) if having_it else "")


def _are_integers_as_text(columns: list[Values]) -> bool:
    values = [value for column in columns for value in as_list(column) if value not in (None, "")]
    return bool(values) and all(isinstance(value, str) and _CLASS_NUMBER.fullmatch(value) for value in values)


def _check_fits_published(published: TypedColumn, inferred: TypedColumn, samples: list[Records]) -> None:
    """Raise if the samples need another type than the published one. Readers rely on it, so no new file changes it."""
    name = published.name
    for records in samples:
        values = records.columns.get(name, [])
        _, misfits = conform(values, published)
        if not misfits:
            continue
        _, misfits_anyway = conform(values, inferred)
        if not misfits_anyway:  # Otherwise the inferred type wouldn't take all the values either.
            raise UsageError(
                f'"{name}" is {published.describe().type} in {published.source}, but the value in '
                f"{records.origins.url(0)}, {records.origins.place(min(misfits))}, doesn't fit that. Mend the file, or "
                f"change the column's type with --keep {name}:{inferred.describe().type} or --replace."
            )
