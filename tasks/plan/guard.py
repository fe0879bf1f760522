"""Keep a wrong flag or an unmounted disk from quietly becoming the version that everyone trains on."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from shardmill.common.text import format_size
from shardmill.errors import DatasetError, UsageError
from shardmill.format.index import read_index
from shardmill.format.manifest import Manifest
from shardmill.pipeline.planning import describe
from shardmill.storage import Location
from shardmill.tasks.plan.prepare import PreparedJob

_REMEDY = "If that is meant, pass --replace; earlier versions stay readable."


def guard_tokenizer(prepared: PreparedJob, output: Location, latest: Manifest) -> None:
    """Raise if the job has another tokenizer than the latest version."""
    if latest.recipe.get("tokenizer") != describe(prepared.recipe).get("tokenizer"):
        earlier = latest.tokenizer.name if latest.tokenizer else "no tokenizer"
        raise UsageError(f"{output} was built with {earlier}, and this job's tokenizer differs. {_REMEDY}")


def guard_sources(prepared: PreparedJob, output: Location, latest: Manifest) -> None:
    """Raise if the job has lost over half of the latest version's source bytes."""
    sizes_now = {file.url: file.size for file in prepared.listing.files}
    try:
        kept = _bytes_kept(_source_sizes(output, latest), sizes_now, list(prepared.listing.layouts))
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


def _bytes_kept(before: Iterator[tuple[str, int]], now: Mapping[str, int], layout_roots: list[str]) -> int:
    """Return how many of the earlier source bytes are still there. `before` and `now` give sizes by URL.

    A file that is gone may have been moved, and may have grown since. So each new file stands in for one of its name.
    A dataset or a table replaces its files under new names, so within its folder any new file stands in for any other.
    """
    kept = 0
    new = dict(now)
    gone = {}
    for url, size in before:
        if url in now:  # A media folder's file comes once for each row that names it.
            kept += min(size, now[url])
            new.pop(url, None)
        else:
            gone[url] = size

    for gone_url, new_url in _namesakes(gone, new):
        kept += min(gone.pop(gone_url), new.pop(new_url))
    roots = set(layout_roots)
    replaced_by_root = _sizes_by_root(gone, roots) & _sizes_by_root(new, roots)  # This has the lesser of each two.
    return kept + replaced_by_root.total()


def _namesakes(gone: Mapping[str, int], new: Mapping[str, int]) -> list[tuple[str, str]]:
    """Pair each file that is gone with a new one of its name, the largest with the largest."""
    gone_by_name = defaultdict(list)
    for url in sorted(gone, key=gone.__getitem__):
        gone_by_name[_name_of(url)].append(url)
    pairs = []
    for url in sorted(new, key=new.__getitem__, reverse=True):
        if candidates := gone_by_name.get(_name_of(url)):
            pairs.append((candidates.pop(), url))
    return pairs


def _sizes_by_root(sizes: Mapping[str, int], roots: set[str]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for url, size in sizes.items():
        folder = url
        while folder and folder not in roots:
            folder = folder.rpartition("/")[0]
        if folder:
            totals[folder] += size
    return totals


def _name_of(url: str) -> str:
    return url.rpartition("/")[2]
