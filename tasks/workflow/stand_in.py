"""Make a *stand-in* for a dataset that isn't built yet: a dataset of its first few rows, in a temporary folder.

The builds and exports that will read the real one can be planned against it, so their mistakes show before any work.
"""

from dataclasses import replace
from functools import partial

import pyarrow as pa

from shardmill.common.text import MIB
from shardmill.format.manifest import encode_manifest
from shardmill.format.paths import manifest_path
from shardmill.format.receipt import Counts, Receipt, Receipts
from shardmill.pipeline.ledger import Ledger
from shardmill.records.batch import Records
from shardmill.sources.files import SourceFile
from shardmill.sources.listing import Listing
from shardmill.storage import Location
from shardmill.tasks.build.attempt import AttemptFiles
from shardmill.tasks.build.publish import new_manifest
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.plan.shards import Shard
from shardmill.tasks.plan.trial import Enough, run_trial, sample_matcher
from shardmill.tasks.plan.user_code import call_user_code

_MOST_SPLITS = 8
_ENOUGH_ROWS = 1000
_ENOUGH_BYTES = 4 * MIB
_MOST_REJECTS = 10_000


def make_stand_in(plan: Plan, folder: Location) -> bool:
    """Write a stand-in for the plan's dataset. Return False if its first records give no row to make one of."""
    first_of_split: dict[str, Shard] = {}
    for shard in plan.shards:
        if shard.size and len(first_of_split) < _MOST_SPLITS:
            first_of_split.setdefault(shard.split, shard)
    small = replace(plan, output=folder, latest=None, bundle=Receipts(), shards=[], unconfirmed=[], listing=Listing())
    # Models and tokenizers are loaded for this, and would stay in our memory.
    write_rows = partial(_write_first_rows, small, list(first_of_split.values()))
    receipts = call_user_code(plan.job.run, write_rows, "a trial on the first records")
    if not receipts or not all(receipt.files for receipt in receipts):
        return False

    counts = sum((receipt.counts for receipt in receipts), Counts())
    manifest = new_manifest(small, receipts, fingerprint="", counts=counts, funnel=[])
    for file in manifest.tokenizer.files if manifest.tokenizer else []:
        (folder / file.path).write(plan.read_asset(file))
    (folder / manifest_path(manifest.version)).write(encode_manifest(manifest))
    return True


def _write_first_rows(plan: Plan, shards: list[Shard]) -> list[Receipt]:
    return [_FirstRows(plan, shard).write() for shard in shards]


class _FirstRows:
    """Writes the first rows of one shard."""

    def __init__(self, plan: Plan, shard: Shard) -> None:
        self._plan = plan
        self._shard = shard
        self._files = AttemptFiles(plan.output, shard, plan.recipe)
        self._rows = 0
        self._bytes = 0
        self._rejects = 0

    def write(self) -> Receipt:
        sources: list[SourceFile] = [span.file for span in self._shard.ranges]
        ledger = Ledger(on_reject=lambda _: self._count_reject())
        run_trial(self._plan, sources, ledger, matcher=sample_matcher(self._plan), write=self._add_rows)
        self._files.commit()
        return Receipt(
            key=self._shard.key,
            attempt=self._files.attempt,
            sources=self._shard.sources,
            files=self._files.data,
            rejects=None,
            counts=Counts(documents=self._rows, rows=self._rows, tokens=ledger.tallies.tokens),
            lengths=ledger.lengths.tolist(),
        )

    def _add_rows(self, rows: pa.RecordBatch, records: Records) -> None:
        self._files.write(rows, records)
        self._rows += rows.num_rows
        self._bytes += rows.nbytes
        if self._rows >= _ENOUGH_ROWS or self._bytes >= _ENOUGH_BYTES:
            raise Enough

    def _count_reject(self) -> None:
        self._rejects += 1
        if self._rejects >= _MOST_REJECTS:
            raise Enough
