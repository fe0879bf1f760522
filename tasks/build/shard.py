"""Build one shard: stream its rows to the output under a fresh attempt id, then commit its receipt."""

import itertools
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from shardmill.common.text import MIB
from shardmill.common.threads import map_ahead
from shardmill.dedup.matchers import Matcher, Replayer, Scanner
from shardmill.errors import ShardmillError, SourceError, TransientError
from shardmill.format import paths
from shardmill.format.index import read_checked
from shardmill.format.receipt import Receipt, Reject
from shardmill.format.rejects import is_hopeless, too_many_rejects
from shardmill.options.budget import Budget
from shardmill.pipeline.ledger import Ledger
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.run import run_stages
from shardmill.pipeline.stage import Context
from shardmill.sources.files import SourceFile
from shardmill.storage import Location, hub
from shardmill.tasks.build.attempt import AttemptFiles, remove_files
from shardmill.tasks.build.receipts import REVISION, commit_receipt, whole_receipt
from shardmill.tasks.plan.reuse import digest_sources
from shardmill.tasks.plan.shards import Shard
from shardmill.tasks.run.executor import OnProgress, Outcome
from shardmill.tasks.verify import check_file
from shardmill.tokenizer.encoder import EnginesDiffer

_HOPELESS_AFTER = 50_000  # rejects


@dataclass(frozen=True)
class BuildShard:
    shard: Shard
    recipe: Recipe
    root: Location
    source_options: dict[str, Any]
    repair: bool = False
    max_rejected: float = 1.0  # for giving up early

    def __call__(self, budget: Budget, on_progress: OnProgress) -> Outcome[Receipt]:
        root, shard = self.root, self.shard
        is_sound = (lambda file: check_file(root, file) is None) if self.repair else None
        existing = whole_receipt(root, shard.key, is_sound)
        if existing and existing.revision >= REVISION:
            return Outcome(existing, existing.counts.tokens, reused=True)
        if self.repair and not existing:
            (root / paths.receipt_path(shard.key)).delete()
        try:
            outcome = self._attempt(budget, on_progress, fast=True)
        except EnginesDiffer as difference:
            outcome = self._attempt(budget, on_progress, fast=False)
            outcome.warnings.append(f"Slow path: {shard.label} was redone with tokenizers, since {difference}.")
        if existing:
            return self._replace_older(existing, outcome)
        # From here on a failure leaves the files alone: the receipt may have got through, and be in use.
        ours, outcome.receipt = outcome.receipt, commit_receipt(root, outcome.receipt)
        if outcome.receipt.attempt != ours.attempt:
            remove_files(root, ours.stored)
        return outcome

    def _replace_older(self, older: Receipt, outcome: Outcome[Receipt]) -> Outcome[Receipt]:
        """If no fix touched this shard, its files stay, so that an upgrade alone publishes no version."""
        ours = outcome.receipt
        old, new = (
            [receipt.counts, receipt.scan, *(file.digest for file in receipt.files)] for receipt in (older, ours)
        )
        if old == new:
            outcome.receipt = msgspec.structs.replace(
                older, revision=REVISION, read_as=ours.read_as, source_digest=ours.source_digest
            )
            outcome.reused = True
            remove_files(self.root, ours.stored)
        (self.root / paths.receipt_path(ours.key)).write(msgspec.json.encode(outcome.receipt))
        return outcome

    def _attempt(self, budget: Budget, on_progress: OnProgress, *, fast: bool) -> Outcome[Receipt]:
        files, spec = AttemptFiles(self.root, self.shard, self.recipe), self.recipe.tokenizer
        examples: list[Reject] = []

        def reject(item: Reject) -> None:
            files.reject(item)
            examples.extend([item][: 5 - len(examples)])
            if next(rejected) == _HOPELESS_AFTER and is_hopeless(ledger.counts(), self.max_rejected):
                raise too_many_rejects(ledger.counts(), self.max_rejected, examples, so_far=True)

        ledger, rejected = Ledger(reject), itertools.count(1)
        index, verdicts = self.recipe.eval_index, self.shard.verdicts
        context = Context(
            ranges=self.shard.ranges,
            source_options=self.source_options,
            budget=budget,
            ledger=ledger,
            read_tokenizer=lambda: read_checked(self.root, spec.info.definition) if spec else b"",
            read_eval_index=lambda: read_checked(self.root, index.file) if index else b"",
            matcher=(matcher := self._matcher(files)),
            only_curation=isinstance(matcher, Scanner),
            write=files.write,
            on_progress=lambda: on_progress(ledger.source_bytes, ledger.tallies.tokens),
            token_limit=self.shard.token_limit,
            fast=fast,
        )
        try:
            run_stages(self.recipe, context)
            started = time.perf_counter()
            files.commit(ledger.examples)
            ledger.accounts["curate" if files.scan else "write"].seconds += time.perf_counter() - started
            # Where most of the bytes were left unread, as Parquet's other columns are, hashing would cost too much.
            was_read = self.shard.size <= 4 * ledger.tallies.read_bytes + 16 * MIB
            source_digest = digest_sources(self.shard.ranges) if was_read else None
            self._check_unchanged()
        except BaseException as error:
            files.discard()
            if isinstance(error, ShardmillError):  # a file that changed under us looks corrupt or cut off
                with suppress(TransientError):
                    self._check_unchanged()
            raise
        counts, seconds = ledger.counts(), {name: account.seconds for name, account in ledger.accounts.items()}
        receipt = Receipt(
            self.shard.key,
            files.attempt,
            self.shard.sources,
            files.data,
            files.rejects,
            counts,
            ledger.lengths.tolist(),
        )
        receipt.revision, receipt.read_as, receipt.is_cut_short = REVISION, dict(ledger.read_as), ledger.is_cut_short
        receipt.source_digest, receipt.origins, receipt.lines = source_digest, files.origins, ledger.lines
        receipt.funnel, receipt.dropped, receipt.scan = list(ledger.funnel.values()), files.dropped, files.scan
        receipt.scan_key = verdicts.scan_key if verdicts else None
        return Outcome(receipt, counts.tokens, seconds=seconds, warnings=[ledger.warning] if ledger.warning else [])

    def _matcher(self, files: AttemptFiles) -> Matcher | None:
        """With --dedup, a shard that has no verdicts yet is only scanned."""
        if self.recipe.curate.dedup == "none":
            return None
        return Replayer(self.root, self.shard.verdicts, self.shard.label) if self.shard.verdicts else files.scanner()

    def _check_unchanged(self) -> None:
        def changed(file: SourceFile) -> bool:
            entry = Location(file.url, self.source_options).stat()
            return entry is None or (entry.size, entry.identity) != (file.size, file.identity)

        files = [span.file for span in self.shard.ranges if not hub.is_repository(span.file.url)]  # commits never do
        cause = "changed, or went missing, after it was listed. Run the build again once it is at rest."
        if causes := {file.url: cause for file, bad in zip(files, map_ahead(changed, files), strict=True) if bad}:
            raise SourceError(causes)
