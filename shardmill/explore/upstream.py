"""Follow a document back through the datasets that it has been in, to the raw file."""

from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.explore.texts import Texts, documents_in_row
from shardmill.explore.version import Address, Place, Version
from shardmill.format.columns import INPUT_IDS
from shardmill.format.manifest import list_versions, read_manifest
from shardmill.format.paths import dataset_of_file
from shardmill.storage import Location


class Step(NamedTuple):
    """A dataset that a document has been in, and where that dataset read it."""

    version: Version
    address: Address
    place: Place


class Trail(NamedTuple):
    """The steps of a document's way, from the dataset that was asked back towards the raw file."""

    steps: list[Step]
    problem: str = ""  # why it ends before the raw file

    @property
    def origin(self) -> Place:
        return self.steps[-1].place

    def as_json(self) -> dict[str, Any]:
        through = [
            {
                "dataset": version.root.url,
                "version": version.manifest.version,
                "split": address.split,
                "row": address.row,
            }
            for version, address, _ in self.steps[1:]
        ]
        fields = {"files": self.origin.files, "place": self.origin.position, "through": through}
        return fields | {"problem": self.problem} if self.problem else fields


class Upstreams:
    """Opens each upstream version once, with the storage options of the dataset that names it."""

    def __init__(self) -> None:
        self._opened: dict[str, list[Version]] = {}  # by the dataset's URL
        self._problems: dict[str, str] = {}  # by the same

    def trail(self, version: Version, address: Address) -> Trail:
        steps = []
        while True:
            place = version.place_of(address)
            steps.append(Step(version, address, place))
            url = place.files[0]
            if dataset_of_file(url) is None:
                return Trail(steps)
            upstream = self.holder_of(url, version)
            if isinstance(upstream, str):
                return Trail(steps, upstream)
            upstream_address = _address_in(upstream, steps[-1])
            if upstream_address is None:
                return Trail(steps, f"which document of {upstream} it was is not recorded")
            version, address = upstream, upstream_address

    def raw_place(self, version: Version, place: Place) -> Place:
        """Return where a record that a version has read was first read, as far as that can be followed."""
        url = place.files[0]
        upstream = self.holder_of(url, version) if dataset_of_file(url) else None
        if not isinstance(upstream, Version) or place.number is None:
            return place
        address = _row_at(upstream, place)
        if upstream.manifest.pack:  # The place doesn't say which of the row's documents it was.
            return Place((str(upstream),), f"row {address.row} of {address.split}")
        return self.trail(upstream, address).origin

    def direct(self, version: Version) -> list[Version | str]:
        """Return each version that is a source of this one, or why it can't be opened."""
        urls = (source.url for shard in version.shards for source in shard.receipt.sources)
        return list(dict.fromkeys(self.holder_of(url, version) for url in urls if dataset_of_file(url)))

    def holder_of(self, url: str, downstream: Version) -> Version | str:
        """Return the version that has a data file, or why none can be found."""
        root_url = dataset_of_file(url)
        assert root_url
        path = url.removeprefix(f"{root_url}/")
        opened = self._opened.setdefault(root_url, [])
        for version in opened:
            if path in version.data_files:
                return version
        if root_url not in self._problems:
            try:
                if version_found := _search(Location(root_url, downstream.root.options), path, downstream):
                    opened.append(version_found)
                    return version_found
                is_there = list_versions(Location(root_url, downstream.root.options))
                problem = "no longer has the version that was read" if is_there else "can't be reached from here"
                self._problems[root_url] = f"{root_url} {problem}"
            except ShardmillError as error:
                self._problems[root_url] = f"{root_url} can't be read: {error}"
        return self._problems[root_url]


def _search(root: Location, path: str, downstream: Version) -> Version | None:
    """Try the version that the lineage names, and then all others, which may have the same file."""
    lineage = downstream.manifest.lineage
    named = [one.version for one in lineage.upstream if one.url == root.url] if lineage else []
    for number in sorted(list_versions(root), key=lambda number: (number not in named, -number)):
        version = Version(root, read_manifest(root, number))
        if path in version.data_files:
            return version
    return None


def _row_at(version: Version, place: Place) -> Address:
    """Return the row that stands at a place in one of a version's own files."""
    assert place.number
    file = version.data_files[place.files[0].removeprefix(f"{version.root.url}/")]
    return Address(file.split, file.rows[place.number - 1])


def _address_in(upstream: Version, step: Step) -> Address | None:
    if step.place.number is None:
        return None
    split, row, _ = _row_at(upstream, step.place)
    if not upstream.manifest.pack:
        return Address(split, row)
    # An origin names only the packed row, so the tokens must tell which of its documents it was.
    ids = Texts(step.version).document(step.address).get(INPUT_IDS, [])
    documents = documents_in_row(upstream.row(split, row), is_packed=True)
    candidates = [np.array(document[INPUT_IDS], "<i4").tobytes() for document in documents]
    whole = np.array(ids, "<i4").tobytes()
    if whole in candidates:
        return Address(split, row, candidates.index(whole))
    start = np.array(ids[:-1], "<i4").tobytes()  # It has been cut, and may have got a new end token.
    holders = [number for number, candidate in enumerate(candidates) if start in candidate]
    return Address(split, row, holders[0]) if len(holders) == 1 else None
