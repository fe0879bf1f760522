"""Turn a row group's columns into the form in which a stream holds them, so that samples are quick to copy out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardmill.errors import DatasetError
from shardmill.format.arrays import Array, compact, offsets, to_numpy
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.format.token_parquet import TokenColumn
from shardmill.reader.batch.plan import ArraySpec, BatchPlan
from shardmill.reader.io.catalog import Catalog


@dataclass(frozen=True, slots=True)
class DecodedGroup:
    """One row group, as a stream holds it in memory.

    Attributes:
        values: For a list of numbers, all its values end to end. For any other column, one value for each row.
            Values that are to become Python objects stay in an Arrow array.
        edges: Where each row starts in a list column's values, and then where the last one ends.
        documents: Where each document starts in the ids. It is a memoryview, which is quick to search.
    """

    values: dict[str, Array | pa.Array]
    edges: dict[str, Array]
    documents: Sequence[int]


def columns_to_read(plan: BatchPlan, catalog: Catalog) -> list[str]:
    """Return the stored columns that `decode_group` needs of one dataset."""
    columns = [name for name in plan.copied if name in catalog.columns]
    if catalog.pack and plan.needs_documents:
        columns.append(DOC_LENGTHS)
    return columns


def decode_group(
    plan: BatchPlan, catalog: Catalog, group: int, arrays: Mapping[str, pa.Array | TokenColumn]
) -> DecodedGroup:
    """Return a row group as it is to be held, given the `arrays` of its `columns_to_read`."""
    values = {}
    edges = {}
    for name, spec in plan.copied.items():
        if name not in arrays:
            continue
        array = arrays[name]
        if isinstance(array, TokenColumn):
            values[name] = array.values
            if plan.needs_documents or not plan.cuts_sequences:
                edges[name] = array.edges()
        elif name in catalog.tensors and name != INPUT_IDS:
            values[name] = catalog.stack(group, name, array)
        else:
            if spec.shape:
                array, edges[name] = _flatten(array)
            _check_no_nulls(catalog, group, name, array, spec)
            values[name] = _compact_copy(array, spec)

    if LOSS_MASK in plan.copied and LOSS_MASK not in values:
        # This is plain text in a Mix with chat data, and all its tokens count.
        values[LOSS_MASK] = np.ones(len(values[INPUT_IDS]), np.bool_)
        if not plan.cuts_sequences:
            edges[LOSS_MASK] = edges[INPUT_IDS]
    if plan.cuts_sequences and len(values[INPUT_IDS]) != catalog.tokens[group]:
        raise DatasetError(
            f"{catalog.location_of(group)} has empty or null input_ids that its footer "
            "doesn't count. Write it again with statistics, or without those rows."
        )

    if not plan.needs_documents:
        return DecodedGroup(values, edges, documents=())
    documents = _packed_document_starts(arrays[DOC_LENGTHS]) if catalog.pack else edges[INPUT_IDS][:-1]
    return DecodedGroup(values, edges, documents=documents.data)


def _flatten(lists: pa.Array) -> tuple[pa.Array, Array]:
    """Return the values of some lists end to end, and the edges of the lists among them."""
    edges = offsets(lists)
    return lists.values[edges[0] : edges[-1]], edges - edges[0]


def _check_no_nulls(catalog: Catalog, group: int, name: str, array: pa.Array, spec: ArraySpec) -> None:
    is_boolean_or_integer = spec.dtype.kind in "biu"
    if array.null_count and is_boolean_or_integer:
        raise DatasetError(
            f'{catalog.location_of(group)} has nulls in "{name}", which a {spec.dtype} '
            "array can't hold. Leave it out with columns=, or fill them in a --transform."
        )


def _compact_copy(array: pa.Array, spec: ArraySpec) -> Array | pa.Array:
    if spec.holds_objects:
        # As Python objects, texts would take up to four times their size. The copy has no spare capacity.
        return pa.concat_arrays([array])
    is_number = spec.dtype.kind in "biuf"
    if not is_number or array.null_count:
        return np.asarray(array.to_numpy(zero_copy_only=False))
    # The copy lets Arrow use its own buffer again, while that is in the cache.
    return compact(to_numpy(array))


def _packed_document_starts(doc_lengths: pa.Array | TokenColumn) -> Array:
    if isinstance(doc_lengths, TokenColumn):
        lengths = doc_lengths.values.astype(np.int32)
    else:
        lengths = to_numpy(doc_lengths.flatten())
    starts: Array = np.cumsum(lengths) - lengths
    return starts
