"""Turn a row group's columns into the form in which a stream holds them, so that samples are quick to copy out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardmill.errors import DatasetError
from shardmill.format.arrays import Array, compact, offsets, running_total, to_numpy
from shardmill.format.columns import ATTENTION_MASK, INPUT_IDS, LABELS, LOSS_MASK, POSITION_IDS
from shardmill.format.token_parquet import TokenColumn
from shardmill.reader.batch.plan import BatchPlan
from shardmill.reader.batch.specs import LIST_SHAPE, ArraySpec, is_stacked
from shardmill.reader.batch.targets import IGNORED_LABEL
from shardmill.reader.io.catalog import Catalog

_MASK = ArraySpec(np.dtype(np.bool_), LIST_SHAPE)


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
    if LOSS_MASK in plan.copied:
        columns += plan.mask_columns[catalog]
    if plan.needs_documents:
        columns += _columns_that_divide(plan, catalog)
    return list(dict.fromkeys(columns))


def _columns_that_divide(plan: BatchPlan, catalog: Catalog) -> list[str]:
    """Return the stored columns that say where documents start within a row."""
    names = []
    if lengths_column := plan.document_lengths[catalog]:
        names.append(lengths_column)
    if catalog in plan.with_positions:
        names.append(POSITION_IDS)
    if plan.cuts_sequences and ATTENTION_MASK in plan.mask_columns[catalog]:
        names.append(ATTENTION_MASK)
    return names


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
        elif is_stacked(catalog, name, array.type):
            values[name] = catalog.stack(group, name, array)
        else:
            if spec.shape:
                array, edges[name] = _flatten(array)
            _check_no_nulls(catalog, group, name, array, spec)
            values[name] = _compact_copy(array, spec)

    for name in _beside_the_ids(plan, catalog):
        _check_beside_ids(catalog, group, name, arrays)
    if LOSS_MASK in plan.copied and INPUT_IDS in plan.copied:
        _join_masks(catalog, group, plan.mask_columns[catalog], arrays, values)
        if not plan.cuts_sequences:
            edges.setdefault(LOSS_MASK, edges[INPUT_IDS])
    if ATTENTION_MASK in plan.copied and ATTENTION_MASK not in values:  # Others in the Mix store one.
        values[ATTENTION_MASK] = np.ones(len(values[INPUT_IDS]), np.int8)
        if not plan.cuts_sequences:
            edges[ATTENTION_MASK] = edges[INPUT_IDS]
    if plan.cuts_sequences and len(values[INPUT_IDS]) != catalog.tokens[group]:
        raise DatasetError(
            f"{catalog.location_of(group)} has empty or null input_ids that its footer "
            "doesn't count. Write it again with statistics, or without those rows."
        )

    if not plan.needs_documents:
        return DecodedGroup(values, edges, documents=())
    documents = edges[INPUT_IDS][:-1]
    for name in _columns_that_divide(plan, catalog):
        if name in (POSITION_IDS, ATTENTION_MASK):
            _check_beside_ids(catalog, group, name, arrays)
            documents = np.union1d(documents, _starts_shown_by(catalog, group, name, arrays[name]))
            continue
        documents = _packed_document_starts(arrays[name])
        if not catalog.pack:
            _check_documents_fill_rows(catalog, group, name, arrays)
    return DecodedGroup(values, edges, documents=documents.data)


def _starts_shown_by(catalog: Catalog, group: int, name: str, lists: pa.Array) -> Array:
    """Return where position_ids restart, or where each row's tokens start after the padding in an attention mask."""
    flat, edges = _flatten(lists)
    _check_no_nulls(catalog, group, name, flat, _MASK)
    if name == POSITION_IDS:
        return np.flatnonzero(to_numpy(flat) == 0)
    real = np.append(np.flatnonzero(to_numpy(flat)), len(flat))
    first_real = real[real.searchsorted(edges[:-1])]
    starts: Array = first_real[first_real < edges[1:]]
    return starts


def _beside_the_ids(plan: BatchPlan, catalog: Catalog) -> list[str]:
    """Return the columns that must have one value for each token."""
    names = []
    if LOSS_MASK in plan.copied:
        names += plan.mask_columns[catalog]
    if plan.cuts_sequences:
        names += [name for name in plan.copied if name in catalog.columns and name != INPUT_IDS]
    elif plan.masks_stored_labels:
        names.append(LABELS)
    # A build has seen to the length of its own loss mask.
    return [name for name in names if name != LOSS_MASK or not catalog.tokenizer]


def _check_beside_ids(catalog: Catalog, group: int, name: str, arrays: Mapping[str, pa.Array]) -> None:
    if np.array_equal(np.diff(offsets(arrays[name])), np.diff(offsets(arrays[INPUT_IDS]))):
        return
    remedy = "Mend or remove the column."
    if name == LABELS:
        remedy += " The targets of a sequence-to-sequence model can be read only as rows, and with no loss mask."
    raise DatasetError(
        f'{catalog.location_of(group)} has a row whose "{name}" and input_ids differ in length, so it is unknown '
        f"which tokens to train on. {remedy}"
    )


def _join_masks(
    catalog: Catalog, group: int, names: list[str], arrays: Mapping[str, pa.Array], values: dict[str, Array]
) -> None:
    """Make the loss mask in `values` false wherever one of the named columns leaves a token out."""
    ids = values[INPUT_IDS]
    if LOSS_MASK not in values:  # Of plain text in a Mix with chat data, all tokens count.
        values[LOSS_MASK] = np.ones(len(ids), np.bool_)
    for name in names:
        if name == LOSS_MASK:
            continue
        flat, _ = _flatten(arrays[name])
        _check_no_nulls(catalog, group, name, flat, _MASK)
        stored = to_numpy(flat)
        is_left_out = stored == (IGNORED_LABEL if name == LABELS else 0)
        if name == LABELS and not np.all(is_left_out | (stored == ids)):
            raise DatasetError(
                f"the {LABELS} of {catalog.location_of(group)} are not its input_ids, and the other datasets lack "
                f"{LABELS} or have them in another type. Mix datasets of one kind."
            )
        values[LOSS_MASK] = np.where(is_left_out, False, values[LOSS_MASK])


def _check_documents_fill_rows(catalog: Catalog, group: int, name: str, arrays: Mapping[str, pa.Array]) -> None:
    lengths, first_documents = _flatten(arrays[name])
    _, row_edges = _flatten(arrays[INPUT_IDS])
    if not np.array_equal(running_total(to_numpy(lengths))[first_documents], row_edges):
        raise DatasetError(
            f'{catalog.location_of(group)} has a row whose "{name}" don\'t add up to the length of its input_ids, '
            "so it is unknown where its documents end. Mend or remove the column."
        )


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
