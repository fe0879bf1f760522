"""Find out what became of the record with a given URL, id or line, in a version and in those upstream of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from shardmill.common.text import listed
from shardmill.common.threads import map_ahead
from shardmill.errors import UsageError
from shardmill.explore import OnProgress, no_progress
from shardmill.explore.examples import DroppedFinder, Example
from shardmill.explore.reasons import reasons_of
from shardmill.explore.upstream import Upstreams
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
from shardmill.storage import Location

_SHARDS_AT_ONCE = 4
_ROWS_SHOWN = 5
_UNITS = ("line", "row", "record", "sample")


class Named(NamedTuple):
    """A question about the records that have a URL or an id."""

    kind: Literal["url", "id"]
    value: str

    def spellings(self) -> list[str]:
        """People leave out a URL's scheme, and its last slash."""
        value = self.value.strip()
        if self.kind == "id":
            return [value]
        urls = [value] if "://" in value else [value, f"https://{value}", f"http://{value}"]
        return [url.removesuffix("/") + end for url in urls for end in ("", "/")]


class Line(NamedTuple):
    """A question about the record at a line, a row or the like. `file` is a path, or the end of one."""

    file: str
    number: int

    @classmethod
    def parse(cls, text: str) -> "Line":
        file, _, number = text.strip().rpartition(":")
        if not file or not number.isdecimal():
            raise UsageError(f'"{text}" is no place in a file. Write it as FILE:NUMBER, such as crawl/a.jsonl:12.')
        return cls(file, int(number))

    def is_in(self, url: str) -> bool:
        return url == Location(self.file).url or f"/{url}".endswith("/" + self.file.removeprefix("./"))


@dataclass(frozen=True)
class Finding:
    """What one version did with one record."""

    version: Version
    place: Place
    outcome: Literal["kept", "dropped", "rejected", "not stored", "not found"]
    addresses: list[Address] = field(default_factory=list)  # if it was kept
    fate: Fate = KEPT
    explanation: str = ""
    example: Example | None = None  # if it was dropped, and is stored with its text

    @property
    def headline(self) -> str:
        if self.outcome == "dropped":
            return f"dropped by {self.fate.stage} as {self.fate.reason}"
        rows = dict.fromkeys(f"row {address.row} of {address.split}" for address in self.addresses)
        return f"kept as {listed(rows, _ROWS_SHOWN)}" if rows else self.outcome

    def as_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "dataset": self.version.root.url,
            "version": self.version.manifest.version,
            "file": self.place.file,
            "position": self.place.position,
            "outcome": self.outcome,
        }
        if self.addresses:
            fields["rows"] = [{"split": address.split, "row": address.row} for address in self.addresses]
        if self.fate != KEPT:
            fields |= self.fate._asdict()
        if self.explanation:
            fields["explanation"] = self.explanation
        return (self.example.as_json() if self.example else {}) | fields


class Inquiry:
    """One question. After `findings`, `gaps` says why a record may have been missed."""

    def __init__(self, question: Named | Line, on_progress: OnProgress = no_progress) -> None:
        self._question = question
        self._on_progress = on_progress
        self._upstreams = Upstreams()
        self.unreachable: list[str] = []  # a sentence for each upstream dataset that can't be read
        self.gaps: list[str] = []

    def findings(self, version: Version) -> list[Finding]:
        """Return what became of each such record, first in the upstream datasets and last in this one."""
        found: list[Finding] = []
        own: list[Finding] = []
        for upstream in self._upstreams.direct(version):
            if isinstance(upstream, str):
                self.unreachable.append(f"{upstream}, so it wasn't asked.")
                continue
            found += self.findings(upstream)
            for finding in [one for one in found if one.version is upstream and one.addresses]:
                followed = [one for row in finding.addresses for one in self._followed_down(version, upstream, row)]
                own += [replace(one, place=finding.place) for one in followed or [_left_out(version, finding)]]
        lookup = _Lookup(version, self._on_progress)
        asked = lookup.at_line(self._question) if isinstance(self._question, Line) else lookup.named(self._question)
        # A record that was followed down is found here too, if this version knows its URL or id.
        known = {address for one in own for address in one.addresses}
        for finding in asked:
            if not known.intersection(finding.addresses):
                own.append(replace(finding, place=self._upstreams.raw_place(version, finding.place)))
        self.gaps += dict.fromkeys(lookup.gaps)
        return found + _joined(own)

    def _followed_down(self, version: Version, upstream: Version, address: Address) -> Iterator[Finding]:
        """Yield what a version did with one document of an upstream version."""

        def may_be_it(own: Address) -> bool:
            steps = self._upstreams.trail(version, own).steps
            return len(steps) == 1 or steps[1].address == address

        for finding in _Lookup(version).at_line(_line_of(upstream, address)):
            if not upstream.manifest.pack or not finding.addresses:
                yield finding
            elif addresses := list(filter(may_be_it, finding.addresses)):  # The other documents share its line.
                yield replace(finding, addresses=addresses)


def _left_out(version: Version, upstream_finding: Finding) -> Finding:
    """Return the finding for a record that an upstream version has, and of which this one has no trace."""
    causes = " ".join(dict.fromkeys(_unrecorded(version, version.shards)))
    explanation = causes or f"{version} didn't read that part of {upstream_finding.version}."
    return Finding(version, upstream_finding.place, "not found", explanation=explanation)


def _joined(findings: list[Finding]) -> list[Finding]:
    """Return one finding for all the rows that one record was cut into."""
    joined: dict[tuple[Any, ...], Finding] = {}
    for finding in findings:
        first = joined.setdefault((finding.place, finding.outcome, finding.fate), finding)
        first.addresses.extend([address for address in finding.addresses if address not in first.addresses])
    return list(joined.values())


def _line_of(version: Version, address: Address) -> Line:
    """Return the place at which a downstream dataset has read a row."""
    for path, file in version.data_files.items():
        if file.split == address.split and address.row in file.rows:
            return Line(f"{version.root.url}/{path}", file.rows.index(address.row) + 1)
    raise AssertionError("every row is in a file")


class _Lookup:
    """Looks in one version alone."""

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
        matches = map_ahead(
            lambda shard: self._fates_with(shard, f"{question.kind}_hash", hashes), version.shards, _SHARDS_AT_ONCE
        )
        done = 0
        for shard, rows in zip(version.shards, matches, strict=True):
            yield from (self._finding(shard, row) for row in rows)
            done += sum(source.end - source.start for source in shard.receipt.sources)
            self._on_progress(done, version.manifest.source_bytes)
        self.gaps += _unrecorded(version, version.shards)

    def at_line(self, line: Line) -> list[Finding]:
        shards = [shard for shard in self._version.shards if _may_have_read(shard, line)]
        findings = [
            finding
            for shard in shards
            for finding in self._near_line(shard, line)
            if finding.place.number == line.number and line.is_in(finding.place.file)
        ]
        if not findings:
            self.gaps += _unrecorded(self._version, shards)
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


def _unrecorded(version: Version, shards: list[StoredShard]) -> Iterator[str]:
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
