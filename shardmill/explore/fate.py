"""Find out what became of the record with a given URL, id or line, in a version and in those upstream of it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardmill.explore import OnProgress, no_progress
from shardmill.explore.findings import Finding, Line, Named
from shardmill.explore.upstream import Upstreams
from shardmill.explore.version import Address, Version
from shardmill.explore.version_lookup import VersionLookup, unrecorded_kinds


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
        lookup = VersionLookup(version, self._on_progress)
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

        for finding in VersionLookup(version).at_line(_line_of(upstream, address)):
            if not upstream.manifest.pack or not finding.addresses:
                yield finding
            elif addresses := list(filter(may_be_it, finding.addresses)):  # The other documents share its line.
                yield replace(finding, addresses=addresses)


def _left_out(version: Version, upstream_finding: Finding) -> Finding:
    """Return the finding for a record that an upstream version has, and of which this one has no trace."""
    causes = " ".join(dict.fromkeys(unrecorded_kinds(version, version.shards)))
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
