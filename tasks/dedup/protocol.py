"""Find a plan's duplicates: scan each shard, bring equal keys together, and give each shard its list of drops."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate

import msgspec
import numpy as np

from shardmill.common.threads import map_ahead
from shardmill.dedup.drops import add_digests
from shardmill.dedup.keys import NUMBER_BITS
from shardmill.dedup.matchers import Verdicts
from shardmill.errors import DatasetError, StorageError, UsageError
from shardmill.format.inventory import files_of_receipt, is_sound, is_there
from shardmill.format.paths import curation_path
from shardmill.format.receipt import Receipt, Receipts, Scan, StoredFile
from shardmill.format.sidecar import Duplicates, ScannedShard, read_duplicates, store_duplicates
from shardmill.storage import Location
from shardmill.tasks.build.publish import check_counts
from shardmill.tasks.dedup.confirm import AttachSketches, CompareSketches, StoredSketches
from shardmill.tasks.dedup.scan import ScanShards
from shardmill.tasks.dedup.shuffle import Shuffle
from shardmill.tasks.dedup.sort import Run, SortDrops, Sorted, SortKeys
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.plan.shards import Shard, derived_key
from shardmill.tasks.run.executor import Executor, Requirements
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Stats, run_step

_MOST_DOCUMENTS = 1 << NUMBER_BITS


def find_duplicates(
    plan: Plan, requirements: Requirements, executor: Executor, reporter: Reporter, stats: Stats
) -> tuple[Plan, list[str]]:
    """Return the plan with each shard's verdicts, and the paths of files that are of no use after publishing."""
    step = ScanShards(plan, requirements, reporter)
    own_stats = Stats()
    run_step(step, executor, own_stats)
    scans = step.final_receipts()
    stats.scanned |= own_stats.keys
    if own_stats.keys:
        plan = replace(plan, warnings=[])  # The scan has given them.

    spent_paths: list[str] = []
    deduplicated = executor.watch("reading the duplicates", partial(with_published_duplicates, plan, scans))
    if deduplicated is None:
        if not plan.job.encode.max_tokens:  # A scan goes past that limit, where no bad record counts.
            executor.watch("checking the scans", partial(check_counts, plan, scans.values()))
        shuffle = Shuffle(
            root=plan.output,
            key=_key_of_scans(scans),
            unit_size=plan.budget.sort_size,
            documents=_count_documents(scans),
            repair=plan.job.write.repair,
            requirements=requirements,
            executor=executor,
            reporter=reporter,
            stats=own_stats,
        )
        duplicates, spent_paths = _compare(scans, shuffle)
        file = executor.watch("storing the duplicates", partial(store_duplicates, plan.output, duplicates))
        deduplicated = _with_duplicates(plan, scans, duplicates, file)
    stats.seconds += own_stats.seconds
    stats.peak_memory = max(stats.peak_memory, own_stats.peak_memory)
    return deduplicated, spent_paths


def with_published_duplicates(plan: Plan, scans: Receipts) -> Plan | None:
    """Return the plan with the latest version's verdicts, if those came from these very scans and are still whole."""
    file = plan.latest.duplicates if plan.latest else None
    if file is None:
        return None
    try:
        duplicates = read_duplicates(plan.output, file)
    except DatasetError:
        return None
    if duplicates.key != _key_of_scans(scans):
        return None
    is_whole = is_sound if plan.job.write.repair else is_there
    if not all(map_ahead(partial(is_whole, plan.output), duplicates.files)):
        return None
    return _with_duplicates(plan, scans, duplicates, file)


def remove_spent_files(root: Location, paths: list[str]) -> None:
    with suppress(StorageError):  # gc takes whatever is left.
        for _ in map_ahead(lambda path: (root / path).delete(), paths):
            pass


def _scan_of(receipt: Receipt) -> Scan:
    assert receipt.scan
    return receipt.scan


def _key_of_scans(scans: Receipts) -> str:
    attempts = [(receipt.key, receipt.attempt) for receipt in scans.values()]
    return hashlib.sha256(msgspec.json.encode(attempts)).hexdigest()


def _count_documents(scans: Receipts) -> int:
    documents = sum(_scan_of(receipt).documents for receipt in scans.values())
    if documents >= _MOST_DOCUMENTS:
        raise UsageError(f"--dedup takes {_MOST_DOCUMENTS:,} documents at most. Divide the sources.")
    return documents


def _compare(scans: Receipts, shuffle: Shuffle) -> tuple[Duplicates, list[str]]:
    """Sort the keys, any candidates and the drops. Return each shard's drops, and the paths of the other files."""
    shards = [_scanned_shard(receipt) for receipt in scans.values()]
    # Documents are numbered over all shards, in order.
    first_documents = list(accumulate((shard.documents for shard in shards), initial=0))[:-1]
    key_runs = [
        Run(pieces, first_document)
        for receipt, first_document in zip(scans.values(), first_documents, strict=True)
        for pieces in _scan_of(receipt).runs
    ]
    units = shuffle.sort("keys", key_runs, SortKeys)
    sketches = StoredSketches.of_scans([_scan_of(receipt).sketches for receipt in scans.values()], first_documents)
    units += _confirm(units, sketches, shuffle)
    drop_runs = [Run(unit.drops) for unit in units if unit.drops]
    gather = partial(SortDrops, first_documents=np.array(first_documents, np.uint64))
    sorted_drops = shuffle.sort("drops", drop_runs, gather)

    pieces = [piece for unit in sorted_drops for piece in unit.by_shard]
    for piece in sorted(pieces, key=lambda piece: piece.first):
        shard = shards[piece.shard]
        shard.drops.append(piece.drops)
        shard.digest = add_digests(shard.digest, piece.digest)

    units += sorted_drops
    paths_in_use = {piece.drops.path for piece in pieces}
    files_in_use = [unit.file for unit in units if unit.file.path in paths_in_use]
    spent_paths = [curation_path(unit.key, "json") for unit in units]
    spent_paths += [unit.file.path for unit in units if unit.file.path not in paths_in_use]
    return Duplicates(shuffle.key, shards, files_in_use), spent_paths


def _confirm(units_of_keys: list[Sorted], sketches: StoredSketches, shuffle: Shuffle) -> list[Sorted]:
    """Compare the sketches of the candidates that the keys gave, and return the receipts of both sorts."""

    def pairs_of(units: list[Sorted]) -> list[Run]:
        return [Run(pieces) for unit in units for pieces in unit.candidates]

    attached = shuffle.sort(
        "originals", pairs_of(units_of_keys), lambda given: AttachSketches(given, sketches.for_unit(given))
    )
    compared = shuffle.sort(
        "candidates", pairs_of(attached), lambda given: CompareSketches(given, sketches.for_unit(given))
    )
    return attached + compared


def _scanned_shard(receipt: Receipt) -> ScannedShard:
    return ScannedShard(
        key=receipt.key,
        documents=_scan_of(receipt).documents,
        files=files_of_receipt(receipt),
        origins=receipt.origins,
        drops=[],
        digest=0,
    )


def _with_duplicates(plan: Plan, scans: Receipts, duplicates: Duplicates, file: StoredFile) -> Plan:
    each = zip(plan.shards, scans.values(), duplicates.shards, strict=True)
    shards = [_with_verdicts(shard, receipt, scanned) for shard, receipt, scanned in each]
    return replace(plan, shards=shards, scans=scans, duplicates=file)


def _with_verdicts(shard: Shard, receipt: Receipt, scanned: ScannedShard) -> Shard:
    """Return the shard as it is built. Its key follows its drops, so it is built again only if those change."""
    verdicts = Verdicts(
        scan_key=shard.key,
        marks=_scan_of(receipt).marks,
        sizes=_scan_of(receipt).sizes,
        drops=scanned.drops,
        has_held_out=receipt.has_held_out,
    )
    return msgspec.structs.replace(shard, key=derived_key(shard.key, f"without {scanned.digest}"), verdicts=verdicts)
