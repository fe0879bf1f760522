"""Which arrays a stream's batches have, and which stored columns they come from.

An array is either *copied* from a stored column or *derived* from the token ids, as "attention_mask", "labels" and
"position_ids" are. A preference dataset has two *sides* in each row. Their columns begin with "chosen_" and
"rejected_", and each side gets its own attention mask and labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.columns import (
    ATTENTION_MASK,
    CHOSEN,
    INPUT_IDS,
    LABEL_COLUMNS,
    LABELS,
    LENGTHS,
    LOSS_MASK,
    LOSS_MASKS,
    POSITION_IDS,
    REJECTED,
    SAMPLE_MASK,
    TOKEN_TYPE_IDS,
)
from shardmill.reader.batch.specs import LIST_SHAPE, ArraySpec, Specs, stored_specs
from shardmill.reader.batch.targets import (
    IGNORED_LABEL,
    check_kinds,
    columns_that_mask,
    document_lengths_column,
    has_stored_positions,
    has_token_labels,
    refuse_replacing_classes,
)
from shardmill.reader.io.catalog import Catalog

_INTEGER_LIST = ArraySpec(np.dtype(np.int32), LIST_SHAPE)
_BOOLEAN_LIST = ArraySpec(np.dtype(np.bool_), LIST_SHAPE)
_INTEGER = ArraySpec(np.dtype(np.int32), ())
_BOOLEAN = ArraySpec(np.dtype(np.bool_), ())

_BESIDE_THE_IDS = (INPUT_IDS, ATTENTION_MASK, POSITION_IDS, TOKEN_TYPE_IDS, *LOSS_MASKS)


@dataclass(frozen=True, kw_only=True)
class BatchPlan:
    """What to read for a stream's batches, and what to make of it. `plan_batches` works one out."""

    specs: Specs  # The arrays that a batch has, in order.
    copied: Specs  # The stored columns that are delivered, or that a derived array needs.
    derived: list[str]  # The arrays to work out from input_ids.
    sides: list[str]  # The prefixes of the sides whose attention mask or labels are wanted.
    measured: list[str]  # The lists whose lengths are delivered too.
    length: int | None  # The tokens in every sample, if documents are packed or cut into sequences.
    cuts_sequences: bool  # Whether a sample is a run of tokens. Otherwise it is a row.
    pads: dict[str, int]  # What pads each column of ids or labels. Other lists are padded with 0.
    masks_stored_labels: bool  # Whether stored labels run beside the ids, and are masked as derived ones are.
    mask_columns: dict[Catalog, list[str]]  # The columns that make each dataset's loss mask.
    document_lengths: dict[Catalog, str | None]  # The column that divides a dataset's rows into documents, if any.
    with_positions: set[Catalog]  # The datasets whose rows are divided where their position_ids restart.

    @property
    def needs_documents(self) -> bool:
        """Whether a batch depends on where the documents within a sample start."""
        return LABELS in self.derived or POSITION_IDS in self.derived or self.masks_stored_labels


def plan_batches(
    catalogs: list[Catalog], columns: Sequence[str] | None, *, seq_len: int | None, drop_last: bool
) -> BatchPlan:
    """Return the plan for batches with these `columns`, or the default ones. Refuse what the datasets can't give."""
    check_can_give_samples(catalogs, seq_len)
    offer = _Offer(catalogs, seq_len)

    asked = [columns] if isinstance(columns, str) else list(columns or offer.default_names(drop_last))
    specs = {name: offer.spec_of(name) for name in offer.with_lengths(asked) if name != SAMPLE_MASK}
    measured = [offer.lists_by_lengths[name] for name in specs if name in offer.lists_by_lengths]
    # A dataset that lacks a mask of the others in a Mix is given one as it is decoded.
    filled_in = [LOSS_MASK, ATTENTION_MASK] if offer.has_attention_mask else [LOSS_MASK]
    not_stored = [name for name in specs if name not in (*offer.stored, *offer.lists_by_lengths, *filled_in)]
    derived = not_stored if offer.has_tokens else []
    sides = [side for side in offer.sides if any(name.startswith(side) for name in not_stored)]
    if LABELS in derived and not offer.length:
        refuse_replacing_classes(offer.specs_by_catalog)
    masks_stored_labels = LABELS in specs and offer.has_labels_to_mask

    copied = {name: spec for name, spec in specs.items() if name in offer.stored or name in filled_in}
    needed = [*measured, *(side + name for side in sides for name in (INPUT_IDS, LOSS_MASK))]
    fills_attention_mask = ATTENTION_MASK in copied and ATTENTION_MASK not in offer.stored
    fills_a_mask = fills_attention_mask or (offer.has_loss_mask and LOSS_MASK in specs)
    if derived or masks_stored_labels or offer.cuts_sequences or fills_a_mask:
        needed.append(INPUT_IDS)
    for name in needed:
        copied.setdefault(name, offer.available[name])
    if (LABELS in derived or masks_stored_labels) and any(offer.mask_columns.values()):
        copied.setdefault(LOSS_MASK, offer.stored.get(LOSS_MASK, _BOOLEAN_LIST))

    if SAMPLE_MASK in asked or not drop_last:
        specs[SAMPLE_MASK] = _BOOLEAN
    return BatchPlan(
        specs=specs,
        copied=copied,
        derived=derived,
        sides=sides,
        measured=measured,
        length=offer.length,
        cuts_sequences=offer.cuts_sequences,
        pads=offer.pads(),
        masks_stored_labels=masks_stored_labels,
        mask_columns=offer.mask_columns,
        document_lengths=offer.document_lengths,
        with_positions=offer.with_positions,
    )


def check_can_give_samples(catalogs: list[Catalog], seq_len: int | None) -> None:
    """Raise if these datasets don't go together, or can't be cut into sequences of that length. This reads nothing."""
    first = catalogs[0]
    check_kinds(catalogs, seq_len)
    if first.pack and seq_len not in (None, first.pack):
        raise UsageError(f"{first.root} is packed to {first.pack} tokens. Leave out seq_len={seq_len}.")
    for catalog in catalogs:
        if not seq_len or catalog.tokens.any():
            continue
        if catalog.manifest and INPUT_IDS in catalog.columns:
            raise UsageError(
                f"{catalog.root} was built with --no-tokenize, so its index doesn't count its input_ids. To cut them "
                "into sequences, pass Dataset.from_parquet(dataset.files)."
            )
        raise UsageError(f"{catalog.root} has no input_ids to cut into sequences. Leave out seq_len.")


class _Offer:
    """The arrays that some datasets can give together: those that are `stored`, and all that are `available`."""

    def __init__(self, catalogs: list[Catalog], seq_len: int | None) -> None:
        first = catalogs[0]
        self._first = first
        self.length = first.pack or seq_len
        self.cuts_sequences = seq_len is not None and not first.pack
        self.sides = [name.removesuffix(INPUT_IDS) for name in first.other_ids if name != LABELS]

        self.specs_by_catalog = {catalog: stored_specs(catalog) for catalog in catalogs}
        self.stored = _common_specs(list(self.specs_by_catalog.values()))
        self.has_tokens = INPUT_IDS in self.stored and self.stored[INPUT_IDS].is_list
        if self.cuts_sequences and not self.has_tokens:
            raise UsageError("the datasets of this Mix have their input_ids in different types. Build them alike.")
        if self.length:
            self.stored = _with_a_value_for_each_token(self.stored)

        self.mask_columns = {}
        self.document_lengths = {}
        for catalog, specs in self.specs_by_catalog.items():
            names = columns_that_mask(specs, labels_are_copied=LABELS in self.stored)
            self.mask_columns[catalog] = names if self.has_tokens else []
            self.document_lengths[catalog] = document_lengths_column(catalog, specs)
        self._loss_masks = {name for names in self.mask_columns.values() for name in names} - {ATTENTION_MASK}
        self.has_loss_mask = bool(self._loss_masks)
        self.has_attention_mask = any(ATTENTION_MASK in names for names in self.mask_columns.values())
        self.with_positions = {one for one, specs in self.specs_by_catalog.items() if has_stored_positions(one, specs)}

        lists = [] if self.length else [name for name, spec in self.stored.items() if spec.is_list]
        self.lists_by_lengths = {name + LENGTHS: name for name in lists if name + LENGTHS not in self.stored}
        self.available = self._derivable() | self.stored

    @property
    def has_labels_to_mask(self) -> bool:
        """Whether stored labels must follow a loss mask, or the edges of documents that are joined."""
        is_joined = self.cuts_sequences or any(self.document_lengths.values())
        return self.has_tokens and has_token_labels(self.stored) and (is_joined or self.has_loss_mask)

    def spec_of(self, name: str) -> ArraySpec:
        if name in self.lists_by_lengths:
            return _INTEGER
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
        if not self._loss_masks.issubset(names):
            names.append(LOSS_MASK)
        if LABELS in self._loss_masks:
            names.append(LABELS)
        is_always_full = self.cuts_sequences and drop_last
        if self.has_attention_mask or (self.has_tokens and not is_always_full):
            names.append(ATTENTION_MASK)
        else:
            names.extend(side + ATTENTION_MASK for side in self.sides)
        return list(dict.fromkeys(names))

    def with_lengths(self, names: list[str]) -> list[str]:
        """Return the names, and after each list whose padding can't be told from its data, the name of its lengths."""
        shows_padding = {name for name, pad in self.pads().items() if pad == IGNORED_LABEL}
        if self.has_tokens:
            shows_padding.update(_BESIDE_THE_IDS)
        shows_padding.update(side + name for side in self.sides for name in _BESIDE_THE_IDS)
        completed = []
        for name in names:
            completed.append(name)
            if name + LENGTHS in self.lists_by_lengths and name not in shows_padding:
                completed.append(name + LENGTHS)
        return completed

    def pads(self) -> dict[str, int]:
        pads = dict.fromkeys((INPUT_IDS, CHOSEN + INPUT_IDS, REJECTED + INPUT_IDS), self._first.pad_id)
        for name in LABEL_COLUMNS:
            if name in self.stored and self.stored[name].is_integer_list:
                pads[name] = IGNORED_LABEL
        return pads

    def _derivable(self) -> Specs:
        specs = {}
        if self.has_tokens:
            specs = dict.fromkeys((ATTENTION_MASK, LABELS, POSITION_IDS), _INTEGER_LIST)
        if self.has_loss_mask:
            specs[LOSS_MASK] = _BOOLEAN_LIST
        for side in self.sides:
            specs[side + ATTENTION_MASK] = _INTEGER_LIST
            specs[side + LABELS] = _INTEGER_LIST
        return specs


def _common_specs(each_datasets: list[Specs]) -> Specs:
    """Return the stored columns that every dataset has, with one type."""
    first, *others = each_datasets
    common = {name: spec for name, spec in first.items() if all(other.get(name) == spec for other in others)}
    if not common:
        raise UsageError("the datasets of this Mix have no column of one name and type in common.")
    return common


def _with_a_value_for_each_token(specs: Specs) -> Specs:
    """Leave out the columns with one value for each document, which have no place among documents that are joined."""
    names = [INPUT_IDS, *columns_that_mask(specs, labels_are_copied=False)]
    return {name: spec for name, spec in specs.items() if name in names}
