"""Drop the documents whose host or URL is in the lists that --block-urls names."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from shardmill.common.text import inert, parse_size
from shardmill.curate.url_lists import entries_in, hash_entries, listed_entry, look_up
from shardmill.errors import SourceError, UsageError
from shardmill.format.arrays import Array
from shardmill.format.dropped import Evidence
from shardmill.format.receipt import Reject
from shardmill.options import ReadOptions
from shardmill.options.budget import Budget
from shardmill.pipeline.assets import NewAsset, Planning
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.drop_log import Case
from shardmill.pipeline.stage import Context
from shardmill.records.batch import Records, as_list
from shardmill.sources.columns import ColumnRequest, ReadRequest
from shardmill.sources.content import SourceBytes
from shardmill.sources.listing import every_file
from shardmill.sources.read import FileRange, read_range

_HASHES = "hashes"
_NO_LIST = re.compile(r"/(\w*usage|\w*expressions?|[^/]*\.pdf)$")  # UT1 has these beside its lists.


class BlockUrls(CurationStage):
    """The reason for a drop is whether the lists have the document's host, or its URL."""

    flag = "--block-urls"
    reasons = ("blocked_host", "blocked_url")
    advice = "Check that the lists hold no entry such as com, which covers every host below it."
    reads_texts = False

    @property
    def name(self) -> str:
        return "block-urls"

    def applies(self) -> bool:
        return bool(self.recipe.curate.block_urls)

    def needs(self) -> list[ColumnRequest]:
        return [ColumnRequest(self.recipe.curate.url_column, "--url-column", must_be_seen=True)]

    def make_assets(self, planning: Planning) -> dict[str, NewAsset]:
        hashes = np.concatenate([_read_lists(source, planning) for source in self.recipe.curate.block_urls])
        hashes.sort()
        content = hashes[np.append(True, hashes[1:] != hashes[:-1])].tobytes()
        return {_HASHES: NewAsset(content, memory=2 * len(content))}  # A worker copies it as it fetches it.

    def judge(self, batch: Batch, context: Context) -> Judgement:
        return Judgement(look_up(self._urls(batch.records), self._listed(context)))

    def meaning(self, reason: str) -> str:
        what = "host, or a domain above that," if reason == self.reasons[0] else "URL, or the start of it,"
        return f"Its {what} is in a list of --block-urls."

    def explain(self, case: Case, context: Context) -> Evidence:
        url = case.inputs[self.recipe.curate.url_column]
        entry = listed_entry(url, self._listed(context))
        return Evidence(f"the lists have {entry}", value=entry)

    def _listed(self, context: Context) -> Array:
        return self.load_asset(_HASHES, partial(np.frombuffer, dtype="<u8"), context)

    def _urls(self, records: Records) -> list[str]:
        """Return each record's URL, or "" if it has none."""
        name = self.recipe.curate.url_column
        urls = as_list(records.inputs[name])
        for row, url in enumerate(urls):
            if not isinstance(url, str | None):
                cause = f'has no text in "{name}" at {records.origins.place(row)}. Pass another --url-column.'
                raise SourceError({records.origins.url(row): cause})
        return [url or "" for url in urls]


def _read_lists(source: str, planning: Planning) -> Array:
    """Return the hashes of the entries in a file, a folder, a glob or an archive."""
    try:
        batches = [hash_entries(_entries_of(lines)) for lines in _read_lines(source, planning)]
    except (SourceError, UsageError) as error:
        raise UsageError(f"--block-urls {source}: {error}") from None
    hashes = np.concatenate([np.zeros(0, np.uint64), *batches])
    if not len(hashes):
        raise UsageError(f"--block-urls {source}: it lists no host and no URL. Check the path.")
    planning.listing.notes.append(f"Hosts and URLs to block, from {source}: {len(hashes):,}")
    return hashes


def _read_lines(source: str, planning: Planning) -> Iterator[Records]:
    options = planning.job.source_options
    budget = Budget(parse_size(planning.job.run.worker_memory))
    request = ReadRequest(ReadOptions(format="text"), wanted=None)
    for file in every_file(source, options):
        if _NO_LIST.search(file.url):
            continue
        for item in read_range(SourceBytes(file, options, budget), FileRange.whole(file), request):
            if _NO_LIST.search(item.file if isinstance(item, Reject) else item.origins.url(0)):
                continue
            if isinstance(item, Reject):
                raise UsageError(f"{item.position} of {inert(item.file)} is no line of text. Save the list as UTF-8.")
            if item.source_format != "text":
                raise UsageError(f"{inert(item.origins.url(0))} is a table. Save the list with one entry on each line.")
            yield item


def _entries_of(lines: Records) -> Iterator[str]:
    for row, line in enumerate(as_list(lines.columns["text"])):
        try:
            yield from entries_in(line)
        except ValueError:
            raise UsageError(
                f"{lines.origins.place(row)} of {inert(lines.origins.url(row))} is no host or URL: "
                f'"{inert(line, 80)}". A list has one on each line. Mend the line, or put # before it.'
            ) from None
