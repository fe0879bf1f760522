"""The arrays of a stream's batches, and how samples are put together into one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.common.text import listed
from shardmill.errors import DatasetError, UsageError
from shardmill.format.arrays import Array, compact, is_list, is_numeric, offsets, to_numpy
from shardmill.format.columns import (
    ATTENTION_MASK,
    DOC_LENGTHS,
    INPUT_IDS,
    LABELS,
    LOSS_MASK,
    POSITION_IDS,
    SAMPLE_MASK,
)
from shardmill.format.token_parquet import TokenColumn
from shardmill.reader.catalog import Catalog
from shardmill.reader.groups import GroupReader
from shardmill.reader.samples import Group, Samples

IGNORED_LABEL = -100
_VALUES_AT_ONCE, _MOST_AT_ONCE = 3 << 17, 16


@dataclass(frozen=True)
class ArraySpec:
    """One array of a batch."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]  # Of one sample. None is the length of the batch's longest list.
    binary: bool = False


def _numpy_type(kind: pa.DataType) -> np.dtype[Any]:
    if pa.types.is_timestamp(kind):
        return np.dtype(f"datetime64[{kind.unit}]")
    return np.dtype(kind.to_pandas_dtype() if is_numeric(kind) else object)


def _stored_spec(catalog: Catalog, name: str, kind: pa.DataType) -> ArraySpec:
    if name in catalog.tensors and name != INPUT_IDS:
        return ArraySpec(np.dtype(catalog.tensors[name].dtype), catalog.tensors[name].shape)
    if is_list(kind) and _numpy_type(kind.value_type).kind in "biuf":
        return ArraySpec(_numpy_type(kind.value_type), (None,))
    return ArraySpec(_numpy_type(kind), (), binary=pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


class Collator:
    """Which arrays a batch has, and which stored columns they come from."""

    def __init__(
        self, catalogs: list[Catalog], columns: Sequence[str] | None, seq_len: int | None, drop_last: bool
    ) -> None:
        first = catalogs[0]
        self._pads = {name: IGNORED_LABEL if name == LABELS else first.pad_id for name in (INPUT_IDS, *first.other_ids)}
        self._fills = not drop_last
        _check_kinds(catalogs, seq_len)
        self._length = first.pack or seq_len
        self.sequences = seq_len is not None and not first.pack
        if first.pack and seq_len not in (None, first.pack):
            raise UsageError(f"{first.root} is packed to {first.pack} tokens. Leave out seq_len={seq_len}.")
        stored = _common_specs(catalogs)
        self._tokens = INPUT_IDS in stored and stored[INPUT_IDS].shape == (None,)
        if self.sequences and not self._tokens:
            raise UsageError(f"{first.root} has no input_ids to cut into sequences. Leave out seq_len.")
        if self._length:  # a column with one value for each document has no place among joined documents
            stored = {name: stored[name] for name in (INPUT_IDS, LOSS_MASK) if name in stored}
        derived = {}
        if self._tokens:
            derived = dict.fromkeys((ATTENTION_MASK, LABELS, POSITION_IDS), ArraySpec(np.dtype(np.int32), (None,)))
            if any(LOSS_MASK in catalog.columns for catalog in catalogs):
                derived[LOSS_MASK] = ArraySpec(np.dtype(np.bool_), (None,))
        self._sides = [name.removesuffix(INPUT_IDS) for name in first.other_ids if name != LABELS]
        for side in self._sides:
            derived |= dict.fromkeys((side + ATTENTION_MASK, side + LABELS), ArraySpec(np.dtype(np.int32), (None,)))
        available = derived | stored
        names = [columns] if isinstance(columns, str) else list(columns or self._default(first, available, stored))
        if unknown := [name for name in names if name not in available and name != SAMPLE_MASK]:
            how = " as sequences" if self._length else ""
            raise UsageError(f'{first.root} can\'t give "{unknown[0]}"{how}. It can give: {listed(available)}.')
        self.specs = {name: available[name] for name in names if name != SAMPLE_MASK}
        if self._length:
            self.specs = {name: ArraySpec(spec.dtype, (self._length,)) for name, spec in self.specs.items()}
        self._derived = [name for name in self.specs if name not in stored and name != LOSS_MASK]
        self._copied = {name: spec for name, spec in self.specs.items() if name not in self._derived}
        self._sides = [side for side in self._sides if any(name.startswith(side) for name in self._derived)]
        for side in self._sides:
            self._copied |= {side + name: available[side + name] for name in (INPUT_IDS, LOSS_MASK)}
        self._derived = self._derived if self._tokens else []
        if self._derived or self.sequences or LOSS_MASK in derived.keys() & self.specs.keys():
            self._copied.setdefault(INPUT_IDS, available[INPUT_IDS])
        if LABELS in self._derived and LOSS_MASK in available:
            self._copied.setdefault(LOSS_MASK, available[LOSS_MASK])
        self._needs_documents = LABELS in self._derived or POSITION_IDS in self._derived
        if self._fills or SAMPLE_MASK in names:
            self.specs[SAMPLE_MASK] = ArraySpec(np.dtype(np.bool_), ())

    def _default(self, catalog: Catalog, available: dict[str, ArraySpec], stored: dict[str, ArraySpec]) -> list[str]:
        if catalog.pack:
            return [INPUT_IDS, LABELS, POSITION_IDS]
        names = [*stored, *([LOSS_MASK] if LOSS_MASK in available else [])]
        padded = self._tokens and (self._fills or not self.sequences)
        return list(dict.fromkeys([*names, *(side + ATTENTION_MASK for side in ([""] if padded else self._sides))]))

    def batches_at_once(self, batch_size: int) -> int:
        """Small batches of one shape are collated together, since each NumPy call hands the GIL to a decoder."""
        shapes = [spec.shape for spec in self.specs.values()]
        if any(None in spec.shape or spec.dtype.kind == "O" for spec in self.specs.values()):
            return 1
        values = batch_size * sum(math.prod(side or 0 for side in shape) for shape in shapes)
        return min(max(_VALUES_AT_ONCE // max(values, 1), 1), _MOST_AT_ONCE)

    def columns_to_read(self, catalog: Catalog) -> list[str]:
        lengths = [DOC_LENGTHS] if catalog.pack and self._needs_documents else []
        return [name for name in self._copied if name in catalog.columns] + lengths

    def decode(self, catalog: Catalog, group: int, arrays: Mapping[str, pa.Array | TokenColumn]) -> Group:
        values, edges, documents = {}, {}, None
        for name, spec in self._copied.items():
            if name not in arrays:
                continue
            array = arrays[name]
            if isinstance(array, TokenColumn):
                values[name] = array.values
                if self._needs_documents or not self.sequences:
                    edges[name] = array.edges()
                continue
            if name in catalog.tensors and name != INPUT_IDS:
                values[name] = catalog.stack(group, name, array)
                continue
            if spec.shape:
                edges[name] = offsets(array) - offsets(array)[0]
                array = array.values[offsets(array)[0] : offsets(array)[-1]]
            if array.null_count and spec.dtype.kind in "biu":
                raise DatasetError(
                    f'{catalog.locate(group)[0].location} has nulls in "{name}", which a {spec.dtype} '
                    "array can't hold. Leave it out with columns=, or fill them in a --transform."
                )
            values[name] = _to_hold(array, spec)
        if LOSS_MASK in self._copied and LOSS_MASK not in values:  # plain text, mixed with chat data
            values[LOSS_MASK] = np.ones(len(values[INPUT_IDS]), np.bool_)
            if not self.sequences:
                edges[LOSS_MASK] = edges[INPUT_IDS]
        if self.sequences and len(values[INPUT_IDS]) != catalog.tokens[group]:
            raise DatasetError(
                f"{catalog.locate(group)[0].location} has empty or null input_ids that its footer "
                "doesn't count. Write it again with statistics, or without those rows."
            )
        if DOC_LENGTHS in arrays and catalog.pack:
            column = arrays[DOC_LENGTHS]
            lengths = column.values.astype(np.int32) if isinstance(column, TokenColumn) else to_numpy(column.flatten())
            documents = np.cumsum(lengths) - lengths
        elif self._needs_documents:
            documents = edges[INPUT_IDS][:-1]
        return Group(values, edges, () if documents is None else documents.data)

    def collate(self, samples: Samples, dtypes: Mapping[str, np.dtype[Any]]) -> dict[str, Array]:
        """`dtypes` holds the type of any array that isn't to have that of its spec."""
        batch, token_spans = {}, samples
        for name, spec in self._copied.items():
            if not spec.shape or (spec.shape != (None,) and not self._length):
                batch[name] = samples.stacked(name, spec.dtype, tuple(side or 0 for side in spec.shape))
                continue
            spans = samples if self.sequences else samples.values_of(name)
            token_spans = spans if name == INPUT_IDS else token_spans
            batch[name] = spans.padded(name, spec.dtype, self._length, self._pads.get(name, 0))
        if self._derived:
            batch |= self._derive(batch, token_spans, dtypes)
        for side in self._sides:
            ids, lengths = batch[side + INPUT_IDS], np.array(samples.values_of(side + INPUT_IDS).lengths())
            batch[side + ATTENTION_MASK] = np.arange(ids.shape[1]) < lengths[:, None]
            batch[side + LABELS] = np.where(batch[side + LOSS_MASK], ids.astype(np.int32), IGNORED_LABEL)
        if SAMPLE_MASK in self.specs:
            batch[SAMPLE_MASK] = np.array(samples.counts) > 0
        return {name: batch[name].astype(dtypes.get(name, s.dtype), copy=False) for name, s in self.specs.items()}

    def _derive(self, batch: dict[str, Array], samples: Samples, dtypes: Mapping[str, Any]) -> dict[str, Array]:
        """Copies are made as bytes, which keeps the GIL. Getting it back from a decoder takes longer than they do."""
        ids, lengths, derived = batch[INPUT_IDS], samples.lengths(), {}
        width, is_padded = ids.shape[1], min(lengths) < ids.shape[1]
        real: Any = np.arange(width) < np.array(lengths)[:, None] if is_padded else np.True_
        if ATTENTION_MASK in self._derived:
            derived[ATTENTION_MASK] = real if is_padded else np.ones(ids.shape, np.bool_)
        starts = samples.document_starts(width) if self._needs_documents else []
        if POSITION_IDS in self._derived:
            counting = _counting(width.bit_length(), dtypes.get(POSITION_IDS, np.int32))
            runs = bytearray().join([counting[: stop - start] for start, stop in pairwise([*starts, ids.size])])
            derived[POSITION_IDS] = np.frombuffer(runs, counting.format).reshape(ids.shape)
        if LABELS in self._derived:
            ids = derived[INPUT_IDS] = ids.astype(dtypes.get(INPUT_IDS, self._copied[INPUT_IDS].dtype), copy=False)
            wide = ids.astype(dtypes.get(LABELS, np.int32), copy=False)
            labels = derived[LABELS] = np.frombuffer(bytearray(wide.data), wide.dtype).reshape(ids.shape)
            labels.put(starts, IGNORED_LABEL)
            if is_padded or LOSS_MASK in batch:
                np.putmask(labels, ~real | (batch.get(LOSS_MASK, True) == 0), IGNORED_LABEL)
        return derived


@lru_cache(8)
def _counting(bits: int, kind: Any) -> memoryview:
    return np.arange(1 << bits, dtype=kind).data


def _check_kinds(catalogs: list[Catalog], seq_len: int | None) -> None:
    """Otherwise a dataset's own labels would give way to those of a language model."""

    def own(catalog: Catalog) -> list[str]:
        has_labels = catalog.manifest and catalog.manifest.tokenizer and LABELS in catalog.columns and not seq_len
        return catalog.other_ids or [f"a kept column {LABELS}"] * bool(has_labels)

    for catalog in catalogs:
        if catalog.other_ids and seq_len:
            raise UsageError(f"{catalog.root} has two sequences in a row, which can't be joined. Leave out seq_len.")
        if own(catalog) != own(catalogs[0]):
            having, other = (catalog, catalogs[0]) if own(catalog) else (catalogs[0], catalog)
            raise UsageError(
                f"{having.root} has {listed(own(having))}, and {other.root} hasn't. Mix datasets of one kind."
            )


def _common_specs(catalogs: list[Catalog]) -> dict[str, ArraySpec]:
    """The stored columns that every dataset has, with one type."""
    first, *others = (
        {field.name: _stored_spec(catalog, field.name, field.type) for field in GroupReader(catalog).schema()}
        for catalog in catalogs
    )
    common = {name: spec for name, spec in first.items() if all(other.get(name) == spec for other in others)}
    if not common:
        raise UsageError("the datasets of this Mix have no column of one name and type in common.")
    return common


def _to_hold(array: pa.Array, spec: ArraySpec) -> Array | pa.Array:
    if spec.dtype.kind == "O":
        # As Python objects, texts would take up to four times their size. The copy has no spare capacity.
        return pa.concat_arrays([array])
    if spec.dtype.kind not in "biuf" or array.null_count:
        return np.asarray(array.to_numpy(zero_copy_only=False))
    return compact(to_numpy(array))  # the copy lets Arrow use its own buffer again, while that is in cache
