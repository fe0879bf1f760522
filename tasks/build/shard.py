"""What a worker does with one shard: stream its rows to the output, and then commit its receipt.

The *receipt* is the stored proof that the shard is done, and lists its files.
"""

import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

from shardmill.common.text import MIB
from shardmill.common.threads import map_ahead
from shardmill.dedup.matchers import Replayer
from shardmill.errors import ShardmillError, SourceError, TransientError
from shardmill.format import paths
from shardmill.format.index import read_checked
from shardmill.format.inventory import files_of_receipt, is_sound, is_there
from shardmill.format.large_files import fetch_file
from shardmill.format.receipt import Receipt, Reject
from shardmill.format.scores import sample_scores
from shardmill.options.budget import Budget
from shardmill.pipeline.ledger import Ledger
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.run import run_stages
from shardmill.pipeline.stage import Context
from shardmill.report.records import REJECTS_SHOWN, too_many_rejects
from shardmill.sources.files import SourceFile
from shardmill.storage import Location, hub
from shardmill.tasks.build import revisions
from shardmill.tasks.build.attempt import AttemptFiles, remove_files
from shardmill.tasks.build.early_stop import is_hopeless
from shardmill.tasks.build.example_sample import example_budget
from shardmill.tasks.build.json_sources import JsonSources
from shardmill.tasks.build.receipts import commit_receipt, whole_receipt
from shardmill.tasks.plan.reuse import digest_sources
from shardmill.tasks.plan.shards import Shard
from shardmill.tasks.run.task import OnProgress, Outcome
from shardmill.tokenizer.encoder import EnginesDiffer

F = TypeVar("F", bound=AttemptFiles)

_HOPELESS_AFTER = 50_000  # rejects


@dataclass(frozen=True, kw_only=True)
class ShardWork(ABC, Generic[F]):
    """Work that reads a shard and leaves a receipt. A worker calls it.

    Several attempts at one shard may run at once. Each writes files of its own, and the first receipt wins.
    """

    shard: Shard
    recipe: Recipe
    root: Location
    source_options: dict[str, Any]
    repair: bool = False  # Whether to check the content of an existing receipt's files, and not just their sizes.
    max_rejected: float = 1.0  # If it is low, an attempt gives up when its first records are all bad.
    share_of_build: float = 1.0  # It decides how many examples of drops the shard stores.

    @abstractmethod
    def open_files(self) -> F:
        """Begin the files of a new attempt."""

    @abstractmethod
    def run(self, files: F, context: Context) -> None:
        """Run the stages."""

    def __call__(self, budget: Budget, on_progress: OnProgress) -> Outcome[Receipt]:
        """Return the shard's receipt, and do the work first unless a current one is stored with all of its files."""
        existing = whole_receipt(self.root, self.shard.key, is_sound if self.repair else is_there)
        json_sources = JsonSources(self.recipe, self.source_options)
        if existing and revisions.is_current(existing, self.shard, self.recipe, json_sources):
            return Outcome(existing, existing.counts.tokens, reused=True)
        if self.repair and not existing:  # A damaged file may have its right size, and so its receipt would win.
            self._receipt_file.delete()
        try:
            outcome = self._attempt(budget, on_progress, fast=True)
        except EnginesDiffer as difference:
            outcome = self._attempt(budget, on_progress, fast=False)
            outcome.warnings.append(f"Slow path: {self.shard.label} was redone with tokenizers, since {difference}.")
        # From here on a failure leaves the files alone: the receipt may have got through, and be in use.
        if existing:
            return self._replace_older(existing, outcome)
        winner = commit_receipt(self.root, outcome.receipt)
        if winner.attempt != outcome.receipt.attempt:
            remove_files(self.root, files_of_receipt(outcome.receipt))
        return replace(outcome, receipt=winner)

    @property
    def _receipt_file(self) -> Location:
        return self.root / paths.receipt_path(self.shard.key)

    def _replace_older(self, older: Receipt, outcome: Outcome[Receipt]) -> Outcome[Receipt]:
        """Store a receipt in place of one that older code made. If the shard came out the same, the old files stay."""
        new = outcome.receipt
        if _content_of(older) == _content_of(new):
            remove_files(self.root, files_of_receipt(new))
            renewed = msgspec.structs.replace(
                older,
                revision=new.revision,
                read_as=new.read_as,
                member_splits=new.member_splits,
                has_held_out=new.has_held_out,
                is_cut_short=new.is_cut_short,
                held_out_tokens=new.held_out_tokens,
                source_digest=new.source_digest,
            )
            outcome = replace(outcome, receipt=renewed, reused=True)
        self._receipt_file.write(msgspec.json.encode(outcome.receipt))
        return outcome

    def _attempt(self, budget: Budget, on_progress: OnProgress, *, fast: bool) -> Outcome[Receipt]:
        files = self.open_files()
        ledger = _RejectWatch(files, self.max_rejected).ledger
        context = Context(
            ranges=self.shard.ranges,
            source_options=self.source_options,
            budget=budget,
            ledger=ledger,
            read_asset=partial(read_checked, self.root),
            fetch_asset=partial(fetch_file, self.root),
            write=files.write,
            on_progress=lambda: on_progress(ledger.source_bytes, ledger.tallies.tokens),
            fast=fast,
        )
        try:
            self.run(files, context)
            started = time.perf_counter()
            files.commit()
            ledger.accounts["write"].seconds += time.perf_counter() - started
            receipt = self._receipt(files, ledger)
            self._check_sources_unchanged()
        except BaseException as error:
            files.discard()
            if isinstance(error, ShardmillError):  # A file that changed while it was read looks corrupt or cut off.
                with suppress(TransientError):
                    self._check_sources_unchanged()
            raise
        return Outcome(
            receipt,
            tokens=receipt.counts.tokens,
            seconds={name: account.seconds for name, account in ledger.accounts.items()},
            warnings=[ledger.warning] if ledger.warning else [],
        )

    def _receipt(self, files: AttemptFiles, ledger: Ledger) -> Receipt:
        # Where most of the bytes were left unread, as Parquet's other columns are, hashing them would cost too much.
        was_mostly_read = self.shard.size <= 4 * ledger.tallies.read_bytes + 16 * MIB
        return Receipt(
            key=self.shard.key,
            attempt=files.attempt,
            sources=self.shard.sources,
            files=files.data,
            rejects=files.rejects,
            counts=ledger.counts(),
            lengths=ledger.lengths.tolist(),
            origins=files.origins,
            lines=ledger.lines,
            funnel=list(ledger.funnel.values()),
            dropped=files.drops.examples,
            fates=files.drops.fates,
            hosts=files.drops.hosts,
            all_dropped=files.drops.all_dropped,
            scan_key=self.shard.verdicts.scan_key if self.shard.verdicts else None,
            scan=files.scan,
            revision=revisions.REVISION,
            read_as=dict(ledger.read_as),
            member_splits=sorted(ledger.member_splits),
            has_held_out=ledger.has_held_out,
            is_cut_short=ledger.is_cut_short,
            held_out_tokens=ledger.held_out_tokens,
            scores={name: sample_scores(batches) for name, batches in ledger.scores.items()},
            source_digest=digest_sources(self.shard.ranges) if was_mostly_read else None,
        )

    def _check_sources_unchanged(self) -> None:
        # A file on the Hub is read at a commit, and so can't change.
        files = [span.file for span in self.shard.ranges if not hub.is_repository(span.file.url)]
        findings = zip(files, map_ahead(self._has_changed, files), strict=True)
        changed = [file.url for file, has_changed in findings if has_changed]
        if changed:
            cause = "changed, or went missing, after it was listed. Run the build again once it is at rest."
            raise SourceError(dict.fromkeys(changed, cause))

    def _has_changed(self, file: SourceFile) -> bool:
        entry = Location(file.url, self.source_options).stat()
        return entry is None or entry.size != file.size or entry.identity != file.identity


class BuildShard(ShardWork[AttemptFiles]):
    """Takes a shard through all the stages, and stores its rows."""

    def open_files(self) -> AttemptFiles:
        return AttemptFiles(self.root, self.shard, self.recipe, example_budget(self.shard, self.share_of_build))

    def run(self, files: AttemptFiles, context: Context) -> None:
        shard = self.shard
        context = replace(
            context, drop_log=files.drops, token_limit=shard.token_limit, may_have_held_out=shard.may_have_held_out
        )
        if shard.verdicts:  # With --dedup, an earlier scan has settled which documents to drop.
            context = replace(context, matcher=Replayer(self.root, shard.verdicts, shard.label))
        run_stages(self.recipe, context)


class _RejectWatch:
    """Stores an attempt's rejects, and stops the attempt if it has found nothing else for a long time."""

    def __init__(self, files: AttemptFiles, max_rejected: float) -> None:
        self._files = files
        self._max_rejected = max_rejected
        self._examples: list[Reject] = []
        self._count = 0
        self.ledger = Ledger(on_reject=self._enter)

    def _enter(self, reject: Reject) -> None:
        self._files.reject(reject)
        self._count += 1
        if len(self._examples) < REJECTS_SHOWN:
            self._examples.append(reject)
        if self._count == _HOPELESS_AFTER:
            counts = self.ledger.counts()
            if is_hopeless(counts, self._max_rejected):
                raise too_many_rejects(counts, self._max_rejected, self._examples, so_far=True)


def _content_of(receipt: Receipt) -> tuple[Any, ...]:
    """Return what two attempts have in common if they came out the same. The names of their files always differ."""
    rows = [(file.split, file.digest) for file in receipt.files]
    scan = receipt.scan.file.sha256 if receipt.scan else None
    return receipt.counts, receipt.funnel, rows, scan
