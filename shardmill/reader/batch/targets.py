"""What the stored columns of a stream's datasets say about which tokens are trained on.

shardmill's own builds say it with `loss_mask` and `doc_lengths`. Data that another tool has tokenized may say it with
`labels`, with TRL's masks and `seq_lengths`, with `position_ids` that restart, or with an `attention_mask` over padding
that is stored.
"""

from collections.abc import Mapping
from typing import NamedTuple

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.columns import ATTENTION_MASK, DOC_LENGTHS, LABELS, LOSS_MASKS, POSITION_IDS
from shardmill.reader.batch.specs import Specs
from shardmill.reader.io.catalog import Catalog

IGNORED_LABEL = -100  # A loss leaves out the positions that have this label.

_DOCUMENT_LENGTHS = (DOC_LENGTHS, "seq_lengths")


def loss_masks_in(specs: Specs) -> list[str]:
    return [name for name in LOSS_MASKS if name in specs and specs[name].is_list]


def has_token_labels(specs: Specs) -> bool:
    """Return whether a dataset stores a list of ids or tags as its labels, and not a class or scores."""
    return LABELS in specs and specs[LABELS].is_integer_list


def columns_that_mask(specs: Specs, *, labels_are_copied: bool) -> list[str]:
    """Return the columns of one dataset that together make its loss mask.

    Its labels are among them if the batches get labels from input_ids, as when it is mixed with plain text.
    """
    names = loss_masks_in(specs)
    if ATTENTION_MASK in specs and specs[ATTENTION_MASK].is_list:
        names.append(ATTENTION_MASK)
    if has_token_labels(specs) and not labels_are_copied:
        names.append(LABELS)
    return names


def document_lengths_column(catalog: Catalog, specs: Specs) -> str | None:
    """Return the column that lists the lengths of each row's documents, or None if a row is one document."""
    if catalog.tokenizer and not catalog.pack:  # Any such column is a kept one, which knows nothing of our ids.
        return None
    return next((name for name in _DOCUMENT_LENGTHS if name in specs and specs[name].is_integer_list), None)


def has_stored_positions(catalog: Catalog, specs: Specs) -> bool:
    """Return whether a dataset stores position_ids, and nothing else that says where its rows' documents start."""
    if catalog.tokenizer or document_lengths_column(catalog, specs):
        return False
    return POSITION_IDS in specs and specs[POSITION_IDS].is_integer_list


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


def check_kinds(catalogs: list[Catalog], seq_len: int | None) -> None:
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


def refuse_replacing_classes(specs_by_catalog: Mapping[Catalog, Specs]) -> None:
    """Raise if a dataset's classes or scores would give way to labels that are derived from its rows' input_ids."""
    for catalog, specs in specs_by_catalog.items():
        if LABELS in specs and not has_token_labels(specs):
            raise UsageError(
                f"{catalog.root} stores {LABELS} that the other datasets lack, or have in another type. "
                "Mix datasets of one kind."
            )
