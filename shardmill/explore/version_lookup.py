"""Look one record up in one version, by its URL, its id or its line."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from shardmill.common.threads import map_ahead
from shardmill.explore import OnProgress, no_progress
from shardmill.explore.examples import DroppedFinder
from shardmill.explore.findings import Finding, Line, Named
from shardmill.explore.reasons import reasons_of
from shardmill.explore.version import Address, Place, StoredShard, Version
from shardmill.format.arrays import Array, from_numpy, running_total, to_numpy, to_python
from shardmill.format.dropped import read_examples
from shardmill.format.fates import KEPT, Fate, read_fates, short_hashes
from shardmill.format.funnel import EXTRACT
from shardmill.format.origins import within_of
from shardmill.format.receipt import Receipt
from shardmill.pipeline.lookup import ID_COLUMN
from shardmill.reader.io.groups import GroupReader
from shardmill.sources.columns import match_name
from shardmill.sources.files import ARCHIVES, stem_and_suffix

_UNITS = ("line", "row", "record", "sample")


class VersionLookup:
    """Answers questions from one version alone. After one, `gaps` says why a record may have been missed."""

    def __init__(self, version: Version, on_progress: OnProgress = no_progress) -> None:
        self._version = version
        self._on_progress = on_progress
        self._meanings = {reason.fate: reason.meaning for reason in reasons_of(version.manifest)}
        self.gaps: list[str] = []

    def named(self, question: Named) -> Iterator[Finding]:
        version = self._version
        hashes = short_hashes(question.spellings())
        hashes = hashes[hashes != 0]
        if not all(_lists_kept_records(shard.receipt) for shard in version.shards):
            yield from self._in_kept_column(question)
        matching_rows = partial(self._fates_with, column=f"{question.kind}_hash", values=hashes)
        for shard, rows in zip(version.shards, version.map_shards(matching_rows, self._on_progress), strict=True):
            yield from (self._finding(shard, row) for row in rows)
        self.gaps += unrecorded_kinds(version, version.shards)

    def at_line(self, line: Line) -> list[Finding]:
        shards = [shard for shard in self._version.shards if _may_have_read(shard, line)]
        findings = [
            finding
            for shard in shards
            for finding in self._near_line(shard, line)
            if finding.place.number == line.number and line.is_in(finding.place.file)
        ]
        if not findings:
            self.gaps += unrecorded_kinds(self._version, shards)
        if not shards:
            self.gaps.append(f"{self._version} has read no file whose path ends in {line.file}.")
        return findings

    def _near_line(self, shard: StoredShard, line: Line) -> Iterator[Finding]:
        """Yield the shard's records that may be at this line, in any of its files."""
        receipt = shard.receipt
        numbers = np.unique([line.number, line.number - (shard.lines_before or 0)])
        for row in self._fates_with(shard, "number", numbers):
            if row["stage"] and line.is_in(shard.place(within_of(row), row["number"]).file):
                yield self._finding(shard, row)
        for number in numbers.tolist() if receipt.origins else ():
            assert receipt.origins
            for within in dict.fromkeys(
                one.within for one in self._version.origins(receipt.origins).with_number(number)
            ):
                if line.is_in(shard.place(within, number).file):
                    addresses = self._version.addresses_of(shard, within, number)
                    yield Finding(self._version, shard.place(within, number), "kept", addresses)
        if receipt.dropped and not receipt.fates:  # An earlier release stored only examples.
            for dropped in read_examples(self._version.root, receipt.dropped):
                unit, _, number = dropped.position.rpartition(" ")
                if unit in _UNITS:
                    place = Place((dropped.file,), dropped.position, int(number))
                    yield self._dropped(shard, place, Fate(dropped.stage, dropped.reason))
        for reject in self._version.rejects(shard):
            if reject.position.rpartition(" ")[0] in _UNITS:
                place = Place((reject.file,), reject.position, reject.number)
                yield Finding(self._version, place, "rejected", explanation=reject.reason)

    def _fates_with(self, shard: StoredShard, column: str, values: Array) -> list[dict[str, Any]]:
        batches = read_fates(self._version.root, shard.receipt.fates) if shard.receipt.fates else ()
        found = (batch.filter(from_numpy(np.isin(to_numpy(batch[column]), values))) for batch in batches)
        return [row for batch in found for row in batch.to_pylist()]

    def _finding(self, shard: StoredShard, row: dict[str, Any]) -> Finding:
        version = self._version
        fate = Fate(row["stage"], row["reason"])
        place = shard.place(within_of(row), row["number"])
        if fate != KEPT:
            return self._dropped(shard, place, fate)
        if place.number is None:
            return Finding(version, place, "kept", explanation="A transform made it, so its row is not recorded.")
        if addresses := version.addresses_of(shard, within_of(row), row["number"]):
            return Finding(version, place, "kept", addresses)
        explanation = "It came through curation, and was then rejected, had no tokens, or lay past --max-tokens."
        return Finding(version, place, "not stored", explanation=explanation)

    def _dropped(self, shard: StoredShard, place: Place, fate: Fate) -> Finding:
        example = None if place.number is None else DroppedFinder(self._version).stored_at(shard, place)
        explanation = self._meanings.get(fate, "")
        return Finding(self._version, place, "dropped", fate=fate, explanation=explanation, example=example)

    def _in_kept_column(self, question: Named) -> Iterator[Finding]:
        """Look through the data itself, for the shards that have recorded no URLs or ids."""
        version = self._version
        wanted = version.manifest.recipe.get("url_column", "url") if question.kind == "url" else ID_COLUMN
        column = match_name(wanted, [column.name for column in version.manifest.schema])
        if column is None:
            self.gaps.append(
                f'{version} may not have recorded the column "{wanted}": a build does if it curates, or keeps it.'
            )
            return
        spellings = set(question.spellings())
        for split in version.manifest.splits:
            catalog = version.catalog(split)
            reader = GroupReader(catalog)
            first_rows = running_total(catalog.rows).tolist()
            bytes_before = running_total(catalog.sizes).tolist()
            groups = map_ahead(partial(reader.read, columns=[column]), range(len(catalog.rows)))
            for group, arrays in enumerate(groups):
                for row, value in enumerate(to_python(arrays[column]), first_rows[group]):
                    if value is not None and str(value).strip() in spellings:
                        yield Finding(version, version.place_of(Address(split, row)), "kept", [Address(split, row)])
                self._on_progress(bytes_before[group + 1], bytes_before[-1])


def unrecorded_kinds(version: Version, shards: list[StoredShard]) -> Iterator[str]:
    """Yield a sentence for each kind of record that these shards have left out with no note of each."""
    recipe = version.manifest.recipe
    for receipt in (shard.receipt for shard in shards):
        has_losses = any(row.dropped for row in receipt.funnel)
        has_new_records = receipt.counts.transform_in != receipt.counts.transform_out
        kinds = {
            "is from a release that recorded only a few of its drops": has_losses and not receipt.fates,
            "is from a release that recorded no origins": receipt.files and not receipt.origins,
            "has a transform, whose results can't always be matched to what it was given": has_new_records,
            "skipped blank records, which it doesn't list": receipt.counts.all_skipped,
            "rejected records, which inspect --rejects lists": receipt.rejects,
            "doesn't list what --sample left out": "sample" in recipe,
            "doesn't list what --max-tokens left out": "max_tokens" in recipe,
        }
        yield from (f"{version} {kind}." for kind, applies in kinds.items() if applies)


def _may_have_read(shard: StoredShard, line: Line) -> bool:
    urls = [source.url for source in shard.receipt.sources]
    return any(line.is_in(url) or stem_and_suffix(url)[1] in ARCHIVES for url in urls)


def _lists_kept_records(receipt: Receipt) -> bool:
    """Return whether a shard's fates have the records that it kept, which takes a stage after any transform."""
    later_stages = [row for row in receipt.funnel if row.stage != EXTRACT or not receipt.counts.transform_in]
    return bool(receipt.fates and later_stages)
