"""Say how a version was made: from which sources, with which options and models, and after which other datasets."""

from dataclasses import dataclass
from typing import Any

from shardmill.common.text import inert, listed
from shardmill.errors import ShardmillError
from shardmill.explore.job import flat_options, job_of, options_of
from shardmill.explore.upstream import Upstreams
from shardmill.explore.version import Version
from shardmill.format.lineage import Upstream
from shardmill.format.manifest import Manifest, content_digest, list_versions, read_manifest
from shardmill.options.score_rule import score_rules
from shardmill.storage import Location, hub

_SOURCES_SHOWN = 20
_HASH_SHOWN = 12


@dataclass(frozen=True)
class UpstreamNow:
    """An upstream version, and how its dataset stands today."""

    upstream: Upstream
    latest: int | None  # None if the dataset can't be read
    has_moved_on: bool | None  # whether its latest version has other content
    is_gone: bool = False  # whether the dataset is there, but without the version that was read

    def __str__(self) -> str:
        if self.latest is None:
            state = "can't be reached from here"
        elif self.is_gone:
            state = "has been removed, or replaced by other data"
        elif self.has_moved_on:
            state = f"has moved on to version {self.latest}"
        else:
            state = "is current"
        return f"{inert(self.upstream.url)}@{self.upstream.version}, which {state}"


def how_it_was_made(version: Version) -> list[tuple[str, str]]:
    """Return lines about the sources, the options and the models, each after its label."""
    job = job_of(version)
    lines = [("Source", line) for line in describe_sources(job)]
    if lineage := version.manifest.lineage:
        upstream_urls = {upstream.url for upstream in lineage.upstream}
        lines += [("Source", f"{url} was {what}") for url, what in lineage.layouts.items() if url not in upstream_urls]
    for repository, commit in job.get("source_options", {}).get(hub.COMMITS, {}).items():
        lines.append(("Source", f"hf://{repository} was at commit {commit}"))
    lines += [("Option", line) for line in describe_options(job)]
    lines += [("Used", f"{what}: {which}") for what, which in models_of(version.manifest).items()]
    return [(label, inert(line)) for label, line in lines]


def describe_sources(job: dict[str, Any]) -> list[str]:
    sources = list(job.get("sources", []))
    sources += [f"{source}, for {split}" for split, of_split in job.get("splits", {}).items() for source in of_split]
    if len(sources) > _SOURCES_SHOWN:
        return [*sources[:_SOURCES_SHOWN], f"and {len(sources) - _SOURCES_SHOWN:,} more"]
    return sources


def describe_options(job: dict[str, Any]) -> list[str]:
    return [f"{name}: {describe_value(value)}" for name, value in flat_options(job).items()]


def describe_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={'off' if item is None else describe_value(item)}" for name, item in value.items())
    if isinstance(value, list):
        return listed(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def models_of(manifest: Manifest) -> dict[str, str]:
    """Return what each model, function and list was, with a hash that changes if its content does."""
    recipe = manifest.recipe
    models = {}
    if manifest.tokenizer:
        models["tokenizer"] = _with_hash(manifest.tokenizer.name, manifest.tokenizer.hash)
    if extract := recipe.get("extract"):
        models["extractor"] = f"{extract['library']} {extract['version']}"
    if transform := recipe.get("transform"):
        models["transform"] = _with_hash(transform["function"], transform["sha256"])
    if tests := recipe.get("decontaminate"):
        models["test sets"] = _with_hash(listed(tests["names"]), tests["sha256"])
    names = {
        f"score {rule.name}": rule.model for rule in score_rules(flat_options(options_of(manifest)).get("score", []))
    }
    hashes: dict[str, int] = {}  # A model may be several files.
    for slot, sha256 in recipe.get("assets", {}).items():
        stage = next((name for name in names if slot.startswith(f"{name}.")), slot.partition(".")[0])
        hashes[stage] = hashes.get(stage, 0) ^ int(sha256, 16)
    return models | {
        stage: _with_hash(names.get(stage, "its files"), f"{value:064x}") for stage, value in hashes.items()
    }


def _with_hash(name: str, digest: str) -> str:
    return f"{name} ({digest[:_HASH_SHOWN]})"


def as_upstream(root: Location, manifest: Manifest) -> list[Upstream]:
    """Return what a lineage records of a source dataset: that version, and then those that it was made from."""
    job = manifest.lineage.job if manifest.lineage else options_of(manifest)
    direct = Upstream(root.url, manifest.version, content_digest(manifest), job, manifest.funnel, is_direct=True)
    further = manifest.lineage.upstream if manifest.lineage else []
    return [
        direct,
        *(Upstream(one.url, one.version, one.digest, one.job, one.funnel, is_direct=False) for one in further),
    ]


def upstream_of(version: Version) -> list[UpstreamNow]:
    """Return every upstream version, the nearest first. Each dataset is asked for its latest version."""
    if version.manifest.lineage:
        upstream = version.manifest.lineage.upstream
    else:
        found = [one for one in Upstreams().direct(version) if isinstance(one, Version)]
        upstream = [recorded for one in found for recorded in as_upstream(one.root, one.manifest)]
    return [_as_it_stands(one, version.root.options) for one in upstream]


def rebuilding_warnings(version: Version) -> list[str]:
    """Return a warning for each source dataset that would not give what it gave."""
    lost = [one for one in upstream_of(version) if one.upstream.is_direct and (one.is_gone or one.latest is None)]
    return [f"This job can't build the same rows, since it reads {one}." for one in lost]


def _as_it_stands(upstream: Upstream, options: dict[str, Any]) -> UpstreamNow:
    root = Location(upstream.url, options)
    try:
        numbers = list_versions(root)
        wanted = {*numbers[-1:], upstream.version}.intersection(numbers)
        digests = {number: content_digest(read_manifest(root, number)) for number in wanted}
    except ShardmillError:
        numbers = []
    if not numbers:
        return UpstreamNow(upstream, latest=None, has_moved_on=None)
    has_moved_on = digests[numbers[-1]] != upstream.digest
    return UpstreamNow(upstream, numbers[-1], has_moved_on, is_gone=digests.get(upstream.version) != upstream.digest)
