"""Which arrays a stream's batches have, and which stored columns they come from.

An array is either *copied* from a stored column or *derived* from the token ids, as "attention_mask", "labels" and
"position_ids" are. A preference dataset has two *sides* in each row. Their columns begin with "chosen_" and
"rejected_", and each side gets its own attention mask and labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.arrays import is_list, is_numeric
from shardmill.format.columns import ATTENTION_MASK, INPUT_IDS, LABELS, LOSS_MASK, POSITION_IDS, SAMPLE_MASK
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.io.groups import GroupReader

IGNORED_LABEL = -100  # A loss leaves out the positions that have this label.

LIST_SHAPE = (None,)


@dataclass(frozen=True)
class ArraySpec:
    """The type and shape of one array of a batch."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]  # The shape of one sample. None stands for the length of the batch's longest list.
    binary: bool = False  # Whether the objects in the array are bytes.

    @property
    def holds_objects(self) -> bool:
        return self.dtype.kind == "O"


_INTEGER_LIST = ArraySpec(np.dtype(np.int32), LIST_SHAPE)
_BOOLEAN_LIST = ArraySpec(np.dtype(np.bool_), LIST_SHAPE)
_BOOLEAN = ArraySpec(np.dtype(np.bool_), ())


@dataclass(frozen=True, kw_only=True)
class BatchPlan:
    """What to read for a stream's batches, and what to make of it. `plan_batches` works one out."""

    specs: dict[str, ArraySpec]  # The arrays that a batch has, in order.
    copied: dict[str, ArraySpec]  # The stored columns that are delivered, or that a derived array needs.
    derived: list[str]  # The arrays to work out from input_ids.
    sides: list[str]  # The prefixes of the sides whose attention mask or labels are wanted.
    length: int | None  # The tokens in every sample, if documents are packed or cut into sequences.
    cuts_sequences: bool  # Whether a sample is a run of tokens. Otherwise it is a row.
    pads: dict[str, int]  # What pads each column of ids. Other lists are padded with 0.

    @property
    def needs_documents(self) -> bool:
        """Whether a batch depends on where the documents within a sample start."""
        return LABELS in self.derived or POSITION_IDS in self.derived


def plan_batches(
    catalogs: list[Catalog], columns: Sequence[str] | None, *, seq_len: int | None, drop_last: bool
) -> BatchPlan:
    """Return the plan for batches with these `columns`, or the default ones. Refuse what the datasets can't give."""
    first = catalogs[0]
    _check_kinds(catalogs, seq_len)
    if first.pack and seq_len not in (None, first.pack):
        raise UsageError(f"{first.root} is packed to {first.pack} tokens. Leave out seq_len={seq_len}.")
    offer = _Offer(catalogs, seq_len)

    names = [columns] if isinstance(columns, str) else list(columns or offer.default_names(drop_last))
    specs = {name: offer.spec_of(name) for name in names if name != SAMPLE_MASK}
    # A dataset that lacks the loss mask of the others in a Mix is given one as it is decoded.
    not_stored = [name for name in specs if name not in offer.stored and name != LOSS_MASK]
    derived = not_stored if offer.has_tokens else []
    sides = [side for side in offer.sides if any(name.startswith(side) for name in not_stored)]

    copied = {name: spec for name, spec in specs.items() if name not in not_stored}
    for side in sides:
        for name in (side + INPUT_IDS, side + LOSS_MASK):
            copied[name] = offer.available[name]
    if derived or offer.cuts_sequences or (offer.has_loss_mask and LOSS_MASK in specs):
        copied.setdefault(INPUT_IDS, offer.available[INPUT_IDS])
    if LABELS in derived and offer.has_loss_mask:
        copied.setdefault(LOSS_MASK, offer.available[LOSS_MASK])

    if SAMPLE_MASK in names or not drop_last:
        specs[SAMPLE_MASK] = _BOOLEAN
    pads = {name: IGNORED_LABEL if name == LABELS else first.pad_id for name in (INPUT_IDS, *first.other_ids)}
    return BatchPlan(
        specs=specs,
        copied=copied,
        derived=derived,
        sides=sides,
        length=offer.length,
        cuts_sequences=offer.cuts_sequences,
        pads=pads,
    )


class _Offer:
    """The arrays that some datasets can give together: those that are `stored`, and all that are `available`."""

    def __init__(self, catalogs: list[Catalog], seq_len: int | None) -> None:
        first = catalogs[0]
        self._first = first
        self.length = first.pack or seq_len
        self.cuts_sequences = seq_len is not None and not first.pack
        self.sides = [name.removesuffix(INPUT_IDS) for name in first.other_ids if name != LABELS]

        self.stored = _common_specs(catalogs)
        self.has_tokens = INPUT_IDS in self.stored and self.stored[INPUT_IDS].shape == LIST_SHAPE
        self.has_loss_mask = self.has_tokens and any(LOSS_MASK in catalog.columns for catalog in catalogs)
        if self.cuts_sequences and not self.has_tokens:
            raise UsageError(f"{first.root} has no input_ids to cut into sequences. Leave out seq_len.")
        if self.length:
            # A column with one value for each document has no place among documents that are joined.
            self.stored = {name: self.stored[name] for name in (INPUT_IDS, LOSS_MASK) if name in self.stored}
        self.available = self._derivable() | self.stored

    def spec_of(self, name: str) -> ArraySpec:
        if name not in self.available:
            manner = " as sequences" if self.length else ""
            raise UsageError(f'{self._first.root} can\'t give "{name}"{manner}. It can give: {listed(self.available)}.')
        spec = self.available[name]
        return ArraySpec(spec.dtype, (self.length,)) if self.length else spec

    def default_names(self, drop_last: bool) -> list[str]:
        """Return the arrays of a stream that names none: the stored ones, and a mask for any padding."""
        if self._first.pack:
            return [INPUT_IDS, LABELS, POSITION_IDS]
        names = list(self.stored)
        if self.has_loss_mask:
            names.append(LOSS_MASK)
        is_always_full = self.cuts_sequences and drop_last
        if self.has_tokens and not is_always_full:
            names.append(ATTENTION_MASK)
        else:
            names.extend(side + ATTENTION_MASK for side in self.sides)
        return list(dict.fromkeys(names))

    def _derivable(self) -> dict[str, ArraySpec]:
        specs = {}
        if self.has_tokens:
            specs = dict.fromkeys((ATTENTION_MASK, LABELS, POSITION_IDS), _INTEGER_LIST)
        if self.has_loss_mask:
            specs[LOSS_MASK] = _BOOLEAN_LIST
        for side in self.sides:
            specs[side + ATTENTION_MASK] = _INTEGER_LIST
            specs[side + LABELS] = _INTEGER_LIST
        return specs


class _Targets(NamedTuple):
    """What a dataset has to train on, other than the next token of its input_ids."""

    id_columns: list[str]
    keeps_labels: bool

    def __bool__(self) -> bool:
        return bool(self.id_columns) or self.keeps_labels

    def __str__(self) -> str:
        return f"a kept column {LABELS}" if self.keeps_labels else listed(self.id_columns)


def _targets(catalog: Catalog, seq_len: int | None) -> _Targets:
    if catalog.other_ids:
        return _Targets(id_columns=catalog.other_ids, keeps_labels=False)
    keeps_labels = catalog.tokenizer is not None and LABELS in catalog.columns and not seq_len
    return _Targets(id_columns=[], keeps_labels=keeps_labels)


def _check_kinds(catalogs: list[Catalog], seq_len: int | None) -> None:
    """Refuse a Mix of datasets with different targets, and `seq_len` for a dataset with two sequences in a row.

    In such a Mix, one dataset's stored labels would be replaced by labels derived from its input_ids.
    """
    first = catalogs[0]
    for catalog in catalogs:
        if catalog.other_ids and seq_len:
            raise UsageError(f"{catalog.root} has two sequences in a row, which can't be joined. Leave out seq_len.")
        if _targets(catalog, seq_len) != _targets(first, seq_len):
            having, lacking = (catalog, first) if _targets(catalog, seq_len) else (first, catalog)
            raise UsageError(
                f"{having.root} has {_targets(having, seq_len)}, and {lacking.root} hasn't. Mix datasets of one kind."
            )


def _common_specs(catalogs: list[Catalog]) -> dict[str, ArraySpec]:
    """Return the stored columns that every dataset has, with one type."""
    first, *others = map(_stored_specs, catalogs)
    common = {name: spec for name, spec in first.items() if all(other.get(name) == spec for other in others)}
    if not common:
        raise UsageError("the datasets of this Mix have no column of one name and type in common.")
    return common


def _stored_specs(catalog: Catalog) -> dict[str, ArraySpec]:
    return {field.name: _stored_spec(catalog, field.name, field.type) for field in GroupReader(catalog).schema()}


def _stored_spec(catalog: Catalog, name: str, kind: pa.DataType) -> ArraySpec:
    if name in catalog.tensors and name != INPUT_IDS:
        tensor = catalog.tensors[name]
        return ArraySpec(np.dtype(tensor.dtype), tensor.shape)
    if is_list(kind) and is_numeric(kind.value_type):
        return ArraySpec(_numpy_type(kind.value_type), LIST_SHAPE)
    is_binary = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    return ArraySpec(_numpy_type(kind), (), binary=is_binary)


def _numpy_type(kind: pa.DataType) -> np.dtype[Any]:
    if pa.types.is_timestamp(kind):
        return np.dtype(f"datetime64[{kind.unit}]")
    return np.dtype(kind.to_pandas_dtype() if is_numeric(kind) else object)
