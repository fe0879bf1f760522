"""Find a plan's duplicates: scan each shard, bring equal keys together, and give each shard its list of drops."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import msgspec
import numpy as np

from shardmill.common.threads import map_ahead
from shardmill.dedup.keys import NUMBER_BITS
from shardmill.errors import DatasetError, StorageError, UsageError
from shardmill.format.lease import Lease
from shardmill.format.paths import curation_path
from shardmill.format.receipt import Receipt, Receipts, Scan, StoredFile
from shardmill.format.sidecar import Duplicates, ScannedShard, Verdicts, read_duplicates, store_duplicates
from shardmill.storage import Location
from shardmill.tasks.build.publish import check_counts
from shardmill.tasks.build.steps import ScanShards
from shardmill.tasks.dedup.shuffle import Pile, Shuffle
from shardmill.tasks.dedup.sort import ShardDrops
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.plan.shards import Shard
from shardmill.tasks.run.executor import Executor
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Stats, run_step
from shardmill.tasks.verify import check_file


def find_duplicates(plan: Plan, lease: Lease, executor: Executor, reporter: Reporter, stats: Stats) -> "Deduplicated":
    step, scanning, sorting = ScanShards(plan, lease, reporter), Stats(), Stats()
    run_step(step, executor, scanning)
    scans = step.final_receipts()
    key = hashlib.sha256(msgspec.json.encode([(r.key, r.attempt) for r in scans.values()])).hexdigest()
    spent: list[str] = []
    if found := executor.watch("reading the duplicates", partial(_of_latest, plan, key)):
        duplicates, file = found
    else:
        executor.watch("checking the scans", partial(check_counts, plan, scans.values()))
        documents = sum(_scan(receipt).documents for receipt in scans.values())
        if documents >> NUMBER_BITS:
            raise UsageError(f"--dedup takes {1 << NUMBER_BITS:,} documents at most. Divide the sources.")
        settings = (plan.budget.sort_size, documents, step.requirements, plan.job.write.repair)
        duplicates, spent = _compare(Shuffle(plan.output, key, *settings, executor, reporter, sorting), scans)
        file = executor.watch("storing the duplicates", partial(store_duplicates, plan.output, duplicates))
    stats.seconds += scanning.seconds + sorting.seconds
    stats.peak_memory = max(stats.peak_memory, scanning.peak_memory, sorting.peak_memory)
    stats.scanned |= scanning.keys
    shards = list(map(_with_verdicts, plan.shards, scans.values(), duplicates.shards))
    # The scan has given the plan's warnings, if it had anything to do.
    warnings = [] if scanning.keys else plan.warnings
    return Deduplicated(replace(plan, shards=shards, warnings=warnings, scans=scans, duplicates=file), spent)


@dataclass
class Deduplicated:
    plan: Plan  # whose shards have their verdicts
    spent: list[str] = field(default_factory=list)  # files that only an unfinished build has a use for

    def clear_up(self) -> None:
        with suppress(StorageError):  # gc takes whatever is left
            list(map_ahead(lambda path: (self.plan.output / path).delete(), self.spent))


def _scan(receipt: Receipt) -> Scan:
    assert receipt.scan
    return receipt.scan


def _of_latest(plan: Plan, key: str) -> tuple[Duplicates, StoredFile] | None:
    """The latest version's, if they are of these very scans, and whole."""
    if plan.latest is None or (file := plan.latest.duplicates) is None:
        return None
    try:
        duplicates = read_duplicates(plan.output, file)
    except DatasetError:
        return None
    is_whole = duplicates.key == key and _are_whole(plan.output, duplicates.files, plan.job.write.repair)
    return (duplicates, file) if is_whole else None


def _are_whole(root: Location, files: list[StoredFile], repair: bool) -> bool:
    def is_whole(file: StoredFile) -> bool:
        if repair:
            return check_file(root, file) is None
        return (entry := (root / file.path).stat()) is not None and entry.size == file.size

    return all(map_ahead(is_whole, files))


def _compare(shuffle: Shuffle, scans: Receipts) -> tuple[Duplicates, list[str]]:
    keys, drops, starts, shards = Pile(), Pile(), [0], []
    for receipt in scans.values():
        keys.runs += [(run, starts[-1]) for run in _scan(receipt).runs]
        shards.append(ScannedShard(receipt.key, _scan(receipt).documents, receipt.stored, receipt.origins, [], 0))
        starts.append(starts[-1] + _scan(receipt).documents)
    written: dict[str, StoredFile] = {}
    for part in shuffle.sort("keys", keys):
        written[part.key] = part.file
        drops.runs += [(part.drops, 0)] if part.drops and any(part.drops.sizes) else []
    found: list[ShardDrops] = []
    for part in shuffle.sort("drops", drops, np.array(starts[:-1], np.uint64)):
        written[part.key] = part.file
        found += part.by_shard
    for piece in sorted(found, key=lambda piece: piece.first):
        shards[piece.shard].drops.append(piece.drops)
        shards[piece.shard].digest = (shards[piece.shard].digest + piece.digest) % 2**64
    used = {piece.drops.path for piece in found}
    spent = [curation_path(key, "json") for key in written]
    spent += [file.path for file in written.values() if file.path not in used]
    return Duplicates(shuffle.key, shards, [file for file in written.values() if file.path in used]), spent


def _with_verdicts(shard: Shard, receipt: Receipt, scanned: ScannedShard) -> Shard:
    """Only a shard whose drops have changed gets a new key."""
    key = hashlib.sha256(f"{shard.key} without {scanned.digest}".encode()).hexdigest()[:32]
    return msgspec.structs.replace(shard, key=key, verdicts=Verdicts(shard.key, _scan(receipt).marks, scanned.drops))
