"""Read a shard's ranges of source files."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

from shardmill.common.threads import map_ahead
from shardmill.errors import SourceError
from shardmill.format.receipt import Reject
from shardmill.pipeline.stage import Account, Batches, Context, Stage
from shardmill.sources.content import SourceBytes
from shardmill.sources.read import FileRange, read_range


class Read(Stage):
    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        """Past a corrupt file the others are only read, so that one run names them all."""

        def open_file(span: FileRange) -> tuple[FileRange, SourceBytes]:
            return span, SourceBytes(span.file, context.source_options, context.budget, bulk=bulk).load_head()

        # What is read past a limit, and so its rejects, must not depend on the memory.
        bulk = not context.sampling and context.token_limit is None
        causes: dict[str, str] = {}
        ledger, request = context.ledger, replace(self.recipe.request, sampling=context.sampling)
        for span, content in map_ahead(open_file, context.ranges, 8):
            before = ledger.source_bytes
            try:
                with closing(read_range(content, span, request)) as items:
                    for item in items:
                        ledger.source_bytes = before + min(content.consumed, span.end - span.start)
                        if isinstance(item, Reject):
                            account.added += 1
                            ledger.tallies.read_bytes += item.size
                            account.enter_reject(item)
                        elif not causes:
                            account.added += len(item)
                            ledger.tallies.read_bytes += int(item.origins.sizes.sum())
                            ledger.tallies.surrogates += item.surrogates
                            yield item
                        context.on_progress()
            except SourceError as error:
                causes |= error.causes
            finally:
                ledger.warning = ledger.warning or content.warning
                ledger.read_as += content.read_as if span.start == 0 else Counter()
            ledger.source_bytes, ledger.lines = before + span.end - span.start, content.lines.passed
        if causes:
            raise SourceError(causes)
