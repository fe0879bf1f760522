"""Keep a wrong flag or an unmounted disk from quietly becoming the version that everyone trains on."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from shardmill.common.text import format_size
from shardmill.errors import DatasetError, UsageError
from shardmill.format.index import read_index
from shardmill.format.manifest import Manifest
from shardmill.pipeline.planning import describe
from shardmill.storage import Location
from shardmill.tasks.plan.prepare import PreparedJob

_REMEDY = "If that is meant, pass --replace; earlier versions stay readable."


def guard_latest(prepared: PreparedJob, output: Location, latest: Manifest) -> None:
    """Raise if the job has another tokenizer than the latest version, or has lost over half of its source bytes."""
    if latest.recipe.get("tokenizer") != describe(prepared.recipe).get("tokenizer"):
        earlier = latest.tokenizer.name if latest.tokenizer else "no tokenizer"
        raise UsageError(f"{output} was built with {earlier}, and this job's tokenizer differs. {_REMEDY}")
    sizes_now = {file.url: file.size for file in prepared.listing.files}
    try:
        kept = _bytes_kept(_source_sizes(output, latest), sizes_now)
    except DatasetError:
        if not prepared.job.write.repair:
            raise
        kept = sum(sizes_now.values())  # The index is damaged, so only the totals can be compared.
    if kept < latest.source_bytes / 2:
        raise UsageError(
            f"these sources keep only {format_size(kept)} of the {format_size(latest.source_bytes)} behind "
            f"version {latest.version} of {output}. Check that nothing is missing. {_REMEDY}"
        )


def _source_sizes(output: Location, manifest: Manifest) -> Iterator[tuple[str, int]]:
    """Yield the URL and size of each source file of a version."""
    for batch in read_index(output, manifest, columns=["sources"]):
        ranges = batch["sources"].flatten()
        urls, sizes, starts = (ranges.field(name).to_pylist() for name in ("url", "size", "start"))
        for url, size, start in zip(urls, sizes, starts, strict=True):
            if start == 0:
                yield url, size


def _bytes_kept(before: Iterator[tuple[str, int]], now: Mapping[str, int]) -> int:
    """Return how many of the earlier source bytes are still there.

    A file that is gone may have been moved, and may have grown since. So each new file stands in for one of its name.
    """
    kept = 0
    new = dict(now)
    gone_by_name = defaultdict(list)
    for url, size in before:
        if url in new:
            kept += min(size, new.pop(url))
        else:
            gone_by_name[_name_of(url)].append(size)

    new_by_name = defaultdict(list)
    for url, size in new.items():
        if _name_of(url) in gone_by_name:
            new_by_name[_name_of(url)].append(size)
    for name, new_sizes in new_by_name.items():
        largest_first = zip(sorted(gone_by_name[name], reverse=True), sorted(new_sizes, reverse=True), strict=False)
        kept += sum(min(gone_size, new_size) for gone_size, new_size in largest_first)
    return kept


def _name_of(url: str) -> str:
    return url.rpartition("/")[2]
