"""The funnel by source, by file or by host. That is where it shows that a rule has wiped out one of them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa

from shardmill.common.text import common_length
from shardmill.errors import UsageError
from shardmill.explore import OnProgress, no_progress
from shardmill.explore.examples import drop_counts
from shardmill.explore.version import StoredShard, Version
from shardmill.format.fates import KEPT, Fate, read_fates
from shardmill.format.hosts import HOSTS_OF_A_SHARD, HostCounts, read_hosts
from shardmill.format.paths import dataset_of_file
from shardmill.options.declare import flag_of
from shardmill.storage.patterns import compile_glob, is_glob

Grouping = Literal["source", "file", "host"]

_UNRECORDED = "(several files, not told apart)"
_MOST_HOSTS_HELD = 200_000
_LEAST_TO_STAND_OUT = 5  # documents


@dataclass
class Group:
    """What became of the documents of one source, file or host."""

    name: str
    fates: Counter[Fate] = field(default_factory=Counter)

    @property
    def documents(self) -> int:
        return self.fates.total()

    @property
    def kept(self) -> int:
        return self.fates[KEPT]

    @property
    def kept_share(self) -> float:
        return self.kept / max(self.documents, 1)

    @property
    def losses(self) -> list[tuple[Fate, int]]:
        """Each reason with its documents, the commonest first."""
        return [(fate, count) for fate, count in self.fates.most_common() if fate != KEPT and count]

    def as_json(self) -> dict[str, Any]:
        dropped = [{"stage": fate.stage, "reason": fate.reason, "documents": count} for fate, count in self.losses]
        return {"name": self.name, "documents": self.documents, "kept": self.kept, "dropped": dropped}


@dataclass(frozen=True)
class Breakdown:
    groups: list[Group]  # the largest first
    caveat: str = ""

    def notable(self, most: int) -> list[Group]:
        """Return all groups if they are few. Otherwise return the largest, and then those that lost the most."""
        if len(self.groups) <= most:
            return self.groups
        largest = self.groups[: most // 2]
        rest = sorted(self.groups[most // 2 :], key=lambda one: (one.documents < _LEAST_TO_STAND_OUT, one.kept_share))
        return largest + rest[: most - len(largest)]


def break_down(version: Version, by: Grouping, on_progress: OnProgress = no_progress) -> Breakdown:
    if by == "host":
        return _by_host(version, on_progress)
    name_of = _source_namer(version) if by == "source" else str
    totals: dict[str, Counter[Fate]] = defaultdict(Counter)
    for counts in version.map_shards(lambda shard: list(_count_shard(version, shard, name_of)), on_progress):
        for name, fate, count in counts:
            totals[name][fate] += count
    flags = [flag_of(name) for name in ("sample", "max_tokens") if name in version.manifest.recipe]
    caveat = f"The records that {' and '.join(flags)} left out are not counted." if flags else ""
    return Breakdown([group for group in _largest_first(totals) if group.documents], caveat)


def has_hosts(version: Version) -> bool:
    return any(shard.receipt.hosts for shard in version.shards)


def _largest_first(totals: dict[str, Counter[Fate]]) -> list[Group]:
    return sorted((Group(name, fates) for name, fates in totals.items()), key=lambda one: (-one.documents, one.name))


def _count_shard(
    version: Version, shard: StoredShard, name_of: Callable[[str], str]
) -> Iterator[tuple[str, Fate, int]]:
    receipt = shard.receipt
    names = [name_of(source.url) for source in receipt.sources]
    is_one_group = len(set(names)) == 1
    whole = names[0] if is_one_group else _UNRECORDED
    has_passages = "stride" in version.manifest.recipe
    if receipt.origins is None or (is_one_group and not has_passages):
        yield whole, KEPT, receipt.counts.documents
    else:
        is_cut = has_passages or receipt.counts.divided > 0
        by_source = version.origins(receipt.origins).documents_by_source(joins_pieces=is_cut)
        yield from ((names[source], KEPT, count) for source, count in by_source.items())
    unattributed = drop_counts(receipt)
    if receipt.fates and not is_one_group:
        for batch in read_fates(version.root, receipt.fates):
            table = pa.Table.from_batches([batch]).group_by(["source", "stage", "reason"], use_threads=False)
            for row in table.aggregate([([], "count_all")]).to_pylist():
                if (fate := Fate(row["stage"], row["reason"])) != KEPT:
                    unattributed[fate] -= row["count_all"]
                    yield names[row["source"]], fate, row["count_all"]
    yield from ((whole, fate, count) for fate, count in unattributed.items() if count > 0)


def _source_namer(version: Version) -> Callable[[str], str]:
    """Return a function that gives a file's source. If the job has only one, it gives the file or folder at its top."""
    job = version.manifest.lineage.job if version.manifest.lineage else {}
    sources = [*job.get("sources", []), *(source for of_split in job.get("splits", {}).values() for source in of_split)]
    literal = set(sources) if len(sources) > 1 else set()
    globs = {source: compile_glob(source) for source in literal if is_glob(source)}
    urls = [source.url for shard in version.shards for source in shard.receipt.sources]
    plain = [url for url in urls if not dataset_of_file(url)] or [""]
    top = min(plain)[: common_length(min(plain), max(plain))].rpartition("/")[0] + "/"

    def name_of(url: str) -> str:
        if dataset := dataset_of_file(url):
            return dataset
        above = url
        while above and above not in literal:
            above = above.rpartition("/")[0]
        named = above or next((source for source, glob in globs.items() if glob.match(url)), None)
        return named or (top + url.removeprefix(top).partition("/")[0] if url.startswith(top) else url)

    return name_of


def _by_host(version: Version, on_progress: OnProgress) -> Breakdown:
    if not has_hosts(version):
        raise UsageError(
            f"{version} has no counts by host. A build stores them if it curates, and its records have a column url. "
            "For another column, build with --url-column."
        )

    def read(shard: StoredShard) -> HostCounts:
        return read_hosts(version.root, shard.receipt.hosts) if shard.receipt.hosts else HostCounts([], True)

    totals: dict[str, Counter[Fate]] = defaultdict(Counter)
    is_complete = True
    for counts in version.map_shards(read, on_progress):
        is_complete &= counts.is_complete
        for of_fate in counts.fates:
            fate = Fate(of_fate.stage, of_fate.reason)
            for host, count in of_fate.documents.items():
                totals[host][fate] += count
        if len(totals) > _MOST_HOSTS_HELD:
            is_complete = False
            totals = defaultdict(Counter, {one.name: one.fates for one in _largest_first(totals)[: len(totals) // 2]})
    caveats = []
    if not is_complete:
        caveats.append(
            f"Each shard counts only its {HOSTS_OF_A_SHARD:,} commonest hosts, so rare ones are counted low."
        )
    if any(shard.receipt.funnel and not shard.receipt.hosts for shard in version.shards):
        caveats.append("Some shards have no URLs, or are from a release that counted no hosts.")
    return Breakdown(_largest_first(totals), " ".join(caveats))
