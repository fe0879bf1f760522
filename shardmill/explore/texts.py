"""Turn stored rows back into documents and text."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.chat.cells import strings_in
from shardmill.curate.documents import read_documents
from shardmill.explore.version import Address, Version
from shardmill.format.arrays import Array, list_array, offsets, running_total, to_numpy, to_python
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.format.index import read_checked
from shardmill.format.manifest import StoredColumn, id_columns
from shardmill.format.tokenizer import load_tokenizer
from shardmill.options import EncodeOptions
from shardmill.options.shape import ColumnRole, RecordShape, shape_of
from shardmill.sources.columns import match_name

_MOST_TOKENS_TOGETHER = 16  # A text may itself have the sign for a broken character, any number of times.


class GroupDocuments(NamedTuple):
    """The documents of a row group. Each array has an item for each document."""

    rows: Array  # within the group
    numbers: Array  # within the row
    columns: dict[str, pa.Array]


def documents_of(arrays: dict[str, pa.Array], *, is_packed: bool) -> GroupDocuments:
    """Return a row group's documents. Packed rows are taken apart, so their `arrays` must have `doc_lengths`."""
    count = len(next(iter(arrays.values())))
    if not is_packed:
        return GroupDocuments(np.arange(count), np.zeros(count, np.int64), arrays)
    in_each_row = np.diff(offsets(arrays[DOC_LENGTHS]))
    rows = np.repeat(np.arange(count), in_each_row)
    edges = running_total(to_numpy(arrays[DOC_LENGTHS].flatten()))
    columns = {
        name: list_array(edges, to_numpy(lists.flatten())) for name, lists in arrays.items() if name != DOC_LENGTHS
    }
    return GroupDocuments(rows, np.arange(len(rows)) - running_total(in_each_row)[rows], columns)


def documents_in_row(row: dict[str, Any], *, is_packed: bool) -> list[dict[str, Any]]:
    """Return the values of each document of one row."""
    if not is_packed:
        return [row]
    spans = pairwise(accumulate(row[DOC_LENGTHS], initial=0))
    return [{name: row[name][start:end] for name in (INPUT_IDS, LOSS_MASK) if name in row} for start, end in spans]


class Texts:
    """Gives the text of a version's documents, whether it is stored as text or as tokens."""

    def __init__(self, version: Version) -> None:
        self._version = version
        self._manifest = manifest = version.manifest
        self.id_columns = id_columns(manifest.schema) if manifest.tokenizer else []

    @cached_property
    def tokenizer(self) -> Any:
        assert self._manifest.tokenizer
        return load_tokenizer(read_checked(self._version.root, self._manifest.tokenizer.definition))

    @cached_property
    def shape(self) -> RecordShape:
        recipe = self._manifest.recipe
        options = {name: value for name, value in recipe.items() if name in EncodeOptions.model_fields}
        return shape_of(EncodeOptions.model_construct(**options), recipe.get("text_column", "text"))

    @property
    def stored_text_columns(self) -> list[str]:
        """The columns that hold the records' own texts, as they were read."""
        stored = [column.name for column in self._manifest.schema if column.name not in self.id_columns]
        return [found for name in self.shape.texts.values() if (found := match_name(name, stored))]

    def decode(self, ids: Sequence[int], *, with_special: bool = True) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=not with_special))

    def of_column(self, column: StoredColumn, values: pa.Array, *, with_special: bool = True) -> list[str]:
        """Return one text for each value. That of a nested value is all of its strings, each on a line."""
        if column.name in self.id_columns:
            ids = to_numpy(values.flatten())
            edges = running_total(np.diff(offsets(values))).tolist()
            return [self.decode(ids[start:end].tolist(), with_special=with_special) for start, end in pairwise(edges)]
        items = to_python(values)
        if column.type == "json":
            items = [item and json.loads(item) for item in items]
        return [item if isinstance(item, str) else "\n".join(strings_in(item, keys=False)) for item in items]

    def document(self, address: Address) -> dict[str, Any]:
        row = self._version.row(address.split, address.row)
        return documents_in_row(row, is_packed=bool(self._manifest.pack))[address.document]

    def of_document(self, values: dict[str, Any]) -> str:
        """Return a document's text as curation saw it, as far as that is stored, or else all of its values."""
        if self.id_columns and not self.stored_text_columns:
            return self.decode(values[self.id_columns[0]], with_special=False)
        columns = {}
        for role, name in self.shape.columns.items():
            if stored_name := match_name(name, values):
                columns[role] = [values[stored_name]]
        if set(columns) == {ColumnRole.TEXT}:
            return str(columns[ColumnRole.TEXT][0])
        documents, _ = read_documents(columns, is_chat=self.shape.is_chat)
        text = documents.bodies[0].as_py() if len(documents) else ""
        return text or str(values)

    def pieces(self, ids: Sequence[int]) -> Iterator[tuple[str, slice]]:
        """Yield the text of each token, with its place among the ids. Tokens that share a character come together."""
        context = start = 0
        for end in range(1, len(ids) + 1):
            # Whether a token starts with a space may depend on the one before it.
            before = self.decode(ids[context:start])
            text = self.decode(ids[context:end])
            if text.endswith("\ufffd") and end < len(ids) and end - start < _MOST_TOKENS_TOGETHER:
                continue
            yield text[len(before) :], slice(start, end)
            context, start = start, end
