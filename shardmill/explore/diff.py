"""Compare two versions: their options, and the documents that were added, removed or changed.

A file that both have is skipped. Every other document is hashed twice: by its text or tokens, which is its *identity*,
and by all the columns that both versions have. `surplus.py` then finds the hashes that one side has more often.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from shardmill.common.threads import map_ahead
from shardmill.errors import UsageError
from shardmill.explore import OnProgress, no_progress
from shardmill.explore.job import flat_options, job_of
from shardmill.explore.lineage import describe_value, models_of
from shardmill.explore.surplus import NEW, OLD, SurplusFinder
from shardmill.explore.texts import Texts, documents_of
from shardmill.explore.upstream import Upstreams
from shardmill.explore.version import Address, Place, Version
from shardmill.format.arrays import Array, is_list, offsets, running_total, to_numpy, to_python
from shardmill.format.columns import DOC_LENGTHS
from shardmill.reader.io.groups import GroupReader

KINDS = ("added", "removed", "changed")
_SHOWN_TEXT = 300
_ITEMS_SHOWN = 5
_GROUPS_AHEAD = 2
_DOCUMENT_BITS = 24  # A document's address is its row, above so many bits for its number within the row.


class Change(NamedTuple):
    """An option, a source or a model that differs. None stands for the default, or for nothing."""

    name: str
    old: Any
    new: Any

    def described(self) -> tuple[str, str]:
        """Return the two values as people read them. Of two long lists, the items that both have are left out."""
        old, new = self.old, self.new
        if isinstance(old, list) and isinstance(new, list) and len(old) > _ITEMS_SHOWN:
            shared = set(old) & set(new)
            old, new = ([f"{len(shared):,} that both have", *(x for x in one if x not in shared)] for one in (old, new))
        return describe_value("not set" if old is None else old), describe_value("not set" if new is None else new)


class DocumentShown(NamedTuple):
    address: Address  # in the new version, unless it was removed
    origin: Place
    text: str
    changes: list[Change]  # if it was changed, the columns that differ

    def as_json(self) -> dict[str, Any]:
        fields = {**self.address._asdict(), "file": self.origin.file, "position": self.origin.position}
        changes = {change.name: {"old": change.old, "new": change.new} for change in self.changes}
        return fields | {"text": self.text} | ({"changes": changes} if changes else {})


@dataclass
class DocumentsDiff:
    """Each dictionary is by kind. A document that has moved to another split is both removed and added."""

    counts: Counter[str] = field(default_factory=Counter)
    by_split: dict[str, dict[str, int]] = field(default_factory=dict)
    examples: dict[str, list[DocumentShown]] = field(default_factory=lambda: {kind: [] for kind in KINDS})
    shared_files: int = 0


def changed_options(old: Version, new: Version) -> list[Change]:
    if not old.manifest.lineage or not new.manifest.lineage:
        # A version with no lineage knows its files, and only the options that went into its recipe.
        old, new = _without_lineage(old), _without_lineage(new)
    before, after = _settings(old), _settings(new)
    return [
        Change(name, before.get(name), after.get(name))
        for name in before | after
        if before.get(name) != after.get(name)
    ]


def _without_lineage(version: Version) -> Version:
    manifest = msgspec.structs.replace(version.manifest, lineage=None)
    return Version(version.root, manifest)


def _settings(version: Version) -> dict[str, Any]:
    job = job_of(version)
    settings = {"sources": job.get("sources"), "splits": job.get("splits")} | flat_options(job)
    if lineage := version.manifest.lineage:
        upstream_urls = {upstream.url for upstream in lineage.upstream}  # The sources have their versions.
        settings |= {url: what for url, what in lineage.layouts.items() if url not in upstream_urls}
    settings.pop("tokenizer", None)  # It is among the models, also if it came with a source dataset.
    return settings | {f"{name} used": model for name, model in models_of(version.manifest).items()}


def changed_documents(
    old: Version, new: Version, examples: int, on_progress: OnProgress = no_progress
) -> DocumentsDiff:
    sides = {OLD: _Side(old, new), NEW: _Side(new, old)}
    splits = list(dict.fromkeys([*new.manifest.splits, *old.manifest.splits]))
    total = sum(side.size(split) for side in sides.values() for split in splits)
    done = 0
    diff = DocumentsDiff(shared_files=sum(split.files for split in new.manifest.splits.values()) - sides[NEW].own_files)
    upstreams = Upstreams()
    for split in splits:
        with closing(SurplusFinder(examples, old.manifest.counts.documents + new.manifest.counts.documents)) as finder:
            for which, side in sides.items():
                for size, entries in side.hashed_groups(split):
                    finder.add(which, entries)
                    done += size
                    on_progress(done, total)
            surpluses = dict(zip(KINDS, finder.finish(), strict=True))
        diff.by_split[split] = {kind: surplus.documents for kind, surplus in surpluses.items()}
        diff.counts.update(diff.by_split[split])
        for kind, surplus in surpluses.items():
            for addresses in surplus.examples[: examples - len(diff.examples[kind])]:
                diff.examples[kind].append(_show(sides, split, addresses, upstreams))
    return diff


def _show(sides: dict[int, "_Side"], split: str, packed: dict[int, int], upstreams: Upstreams) -> DocumentShown:
    """Describe a document, given its address on each side that has it."""
    addresses = {which: Address(split, *divmod(number, 1 << _DOCUMENT_BITS)) for which, number in packed.items()}
    values = {which: sides[which].texts.document(address) for which, address in addresses.items()}
    changes = []
    if len(values) == 2:
        pairs = {name: (str(values[OLD][name]), str(values[NEW][name])) for name in sides[NEW].other_columns}
        changes = [Change(name, _cut(old), _cut(new)) for name, (old, new) in pairs.items() if old != new]
    shown = NEW if NEW in values else OLD
    side = sides[shown]
    origin = upstreams.trail(side.version, addresses[shown]).origin
    return DocumentShown(addresses[shown], origin, _cut(side.texts.of_document(values[shown])), changes)


def _cut(text: str) -> str:
    return text if len(text) <= _SHOWN_TEXT else f"{text[:_SHOWN_TEXT]}…"


class _Side:
    """Hashes the documents in those files of one version that the other lacks."""

    def __init__(self, version: Version, other: Version) -> None:
        self.version = version
        self.texts = Texts(version)
        self._columns = {column.name: column for column in version.manifest.schema}
        self._groups: dict[str, list[int]] = {}
        self.own_files = 0
        self._choose_groups(other)
        self._choose_columns(other)

    def size(self, split: str) -> int:
        return int(self.version.catalog(split).sizes[self._groups[split]].sum()) if self._groups.get(split) else 0

    def hashed_groups(self, split: str) -> Iterator[tuple[int, Array]]:
        """Yield each row group's size, and a row for each of its documents: its two hashes and its address."""
        if not self._groups.get(split):
            return
        catalog = self.version.catalog(split)
        hash_group = partial(self._hash_group, GroupReader(catalog), running_total(catalog.rows))
        groups = self._groups[split]
        yield from zip(catalog.sizes[groups].tolist(), map_ahead(hash_group, groups, _GROUPS_AHEAD), strict=True)

    def _choose_groups(self, other: Version) -> None:
        theirs = Counter((file.split, file.digest) for file in other.data_files.values())
        for file in self.version.data_files.values():
            theirs[file.split, file.digest] -= 1
            if theirs[file.split, file.digest] < 0:
                self.own_files += 1
                self._groups.setdefault(file.split, []).extend(file.groups)

    def _choose_columns(self, other: Version) -> None:
        """Choose the columns of a document's identity, and whether they must be decoded to be compared."""
        ours, theirs = self.texts, Texts(other)
        tokenizers = [
            one.manifest.tokenizer and one.manifest.tokenizer.vocabulary_hash for one in (self.version, other)
        ]
        have_same_ids = tokenizers[0] == tokenizers[1] and ours.id_columns == theirs.id_columns
        shared = {column.name for column in other.manifest.schema} & self._columns.keys() - {DOC_LENGTHS}
        if not have_same_ids:
            shared = {name for name in shared if name not in ours.id_columns and not name.endswith("loss_mask")}
        self._as_text = False
        if ours.stored_text_columns and ours.stored_text_columns == theirs.stored_text_columns:
            self._identity = ours.stored_text_columns
        elif have_same_ids and ours.id_columns:
            self._identity = ours.id_columns
        elif all(texts.id_columns or texts.stored_text_columns for texts in (ours, theirs)):
            self._identity = ours.stored_text_columns or ours.id_columns
            self._as_text = True
        elif shared:
            self._identity = sorted(shared)
        else:
            raise UsageError(
                f"{self.version} and {other} have no text and no column in common, so they can't be compared."
            )
        self.other_columns = sorted(shared - set(self._identity))

    def _hash_group(self, reader: GroupReader, first_rows: Array, group: int) -> Array:
        is_packed = bool(self.version.manifest.pack)
        names = [*self._identity, *self.other_columns, *([DOC_LENGTHS] if is_packed else [])]
        documents = documents_of(reader.read(group, names), is_packed=is_packed)
        hashes = [0] * len(documents.rows)
        for name in self._identity:
            values = documents.columns[name]
            if self._as_text:
                values = pa.array(
                    self.texts.of_column(self._columns[name], values, with_special=False), pa.large_string()
                )
            hashes = _hashed_on(hashes, values)
        identities = hashes
        for name in self.other_columns:
            hashes = _hashed_on(hashes, documents.columns[name])
        addresses = ((first_rows[group] + documents.rows) << _DOCUMENT_BITS) | documents.numbers
        return np.column_stack(
            [np.array(identities, np.uint64), np.array(hashes, np.uint64), addresses.astype(np.uint64)]
        )


def _hashed_on(hashes: list[int], values: pa.Array) -> list[int]:
    """Return each hash with one more value taken in."""
    return [xxhash.xxh3_64_intdigest(data, seed) for data, seed in zip(_as_bytes(values), hashes, strict=True)]


def _as_bytes(values: pa.Array) -> Iterator[Any]:
    is_flat_list = is_list(values.type) and pa.types.is_primitive(values.type.value_type)
    if is_flat_list and not values.null_count and not values.flatten().null_count:
        flat = to_numpy(values.flatten()).view(np.uint8).data
        item_size = len(flat) // max(len(values.flatten()), 1)
        edges = running_total(np.diff(offsets(values))) * item_size
        return (flat[start:end] for start, end in pairwise(edges.tolist()))
    return (_value_as_bytes(value) for value in to_python(values))


def _value_as_bytes(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    return value.encode() if isinstance(value, str) else b"\xff" + repr(value).encode()
