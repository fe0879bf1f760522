"""Read a shard's ranges of source files."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import partial

from shardmill.common.threads import map_ahead
from shardmill.errors import SourceError
from shardmill.format.receipt import Reject
from shardmill.format.splits import is_training
from shardmill.pipeline.ledger import Ledger
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.records.batch import Records
from shardmill.sources.columns import ReadRequest
from shardmill.sources.content import SourceBytes
from shardmill.sources.read import FileRange, may_hold_wanted, read_range

_FILES_OPENED_AHEAD = 8


class Read(StreamingStage):
    """The first stage. Its records come from `context.ranges`, so the `batches` that it is given are empty."""

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        """Yield the records of every range.

        After a corrupt file, the others are read but not passed on. One run then names all the files to mend.
        """
        ledger = context.ledger
        request = replace(self.recipe.request, sampling=context.sampling)
        causes: dict[str, str] = {}
        for span, content in map_ahead(partial(_open, context), context.ranges, _FILES_OPENED_AHEAD):
            bytes_before = ledger.source_bytes
            try:
                with closing(_read(span, content, request, account, context)) as batches_of_range:
                    for records in batches_of_range:
                        if not causes:
                            _count_as_read(records, account, ledger)
                            yield records
            except SourceError as error:
                causes |= error.causes
            finally:
                ledger.warning = ledger.warning or content.warning
                ledger.member_splits |= content.splits
                if span.start == 0:  # A file that is read in ranges counts once.
                    ledger.read_as += content.read_as
            ledger.source_bytes = bytes_before + span.size
            ledger.lines = content.lines.passed
        if causes:
            raise SourceError(causes)


def _read(
    span: FileRange, content: SourceBytes, request: ReadRequest, account: Account, context: Context
) -> Generator[Records, None, None]:
    """Yield the records of one range, enter its rejects in the account, and report its progress."""
    ledger = context.ledger
    wants_split = partial(_wants_split, context)
    if not may_hold_wanted(span.file, wants_split):
        return
    bytes_before = ledger.source_bytes
    with closing(read_range(content, span, request, wants_split)) as items:
        for item in items:
            ledger.source_bytes = bytes_before + min(content.consumed, span.size)
            ledger.watcher.note_read(item, content.split_in_hand)
            if isinstance(item, Reject):
                account.added += 1
                ledger.tallies.read_bytes += item.size
                account.enter_reject(item)
            else:
                yield item
            context.on_progress()


def _count_as_read(records: Records, account: Account, ledger: Ledger) -> None:
    account.added += len(records)
    ledger.tallies.read_bytes += int(records.origins.sizes.sum())
    ledger.tallies.surrogates += records.surrogates
    if not is_training(records.split):
        ledger.has_held_out = True


def _open(context: Context, span: FileRange) -> tuple[FileRange, SourceBytes]:
    # Reading in bulk takes larger blocks where memory allows. How much is read past a limit must not depend on that.
    bulk = not context.sampling and context.token_limit is None
    return span, SourceBytes(span.file, context.source_options, context.budget, bulk=bulk).load_head()


def _wants_split(context: Context, split: str) -> bool:
    """Return whether a split's records are still of use. Training ones are not, once --max-tokens is reached."""
    if context.matcher:  # Deduplication knows a document by its number, so none may be passed over.
        return True
    return not (context.ledger.is_cut_short and is_training(split))
