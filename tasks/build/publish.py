"""Publish a version: check that it is whole, then create its manifest if no one else has."""

import datetime
import hashlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import chain

import msgspec
import numpy as np

import shardmill
from shardmill.common.text import format_size
from shardmill.errors import DatasetError, UsageError
from shardmill.format import paths
from shardmill.format.funnel import FunnelStage, add_funnels
from shardmill.format.index import encode_index, read_checked, store
from shardmill.format.manifest import (
    Manifest,
    encode_manifest,
    format_for,
    latest_manifest,
    read_manifest,
    summarize_splits,
)
from shardmill.format.receipt import Counts, Receipt, Receipts, StoredFile
from shardmill.format.rejects import no_rows, read_rejects, too_many_rejects
from shardmill.format.sidecar import read_duplicates
from shardmill.options import is_curated
from shardmill.pipeline.run import describe
from shardmill.storage import Location
from shardmill.tasks.build.receipts import stored_sizes, write_bundle
from shardmill.tasks.plan.planner import Plan

_LISTED = 100


class PlanAgain(Exception):
    """The dataset changed under this plan: another version appeared, or a file went missing."""


@dataclass(frozen=True)
class Published:
    manifest: Manifest
    is_new: bool


def store_inputs(plan: Plan) -> None:
    """What workers read from the output. It is named by its content, so writing it again harms no version."""
    for file in plan.recipe.tokenizer.info.files if plan.recipe.tokenizer else ():
        if not _is_sound(plan.output, file):
            (plan.output / file.path).write(plan.tokenizer_files[file.path.rpartition("/")[2]])
    if (index := plan.recipe.eval_index) and not _is_sound(plan.output, index.file):
        (plan.output / index.file.path).write(plan.eval_runs)


def publish(plan: Plan, by_key: Receipts, if_new: Callable[[], None] = lambda: None) -> Published:
    """There is a receipt for each shard of the plan, in order."""
    root, receipts = plan.output, by_key.values()
    counts, funnel = check_counts(plan, receipts)
    tokenizer = plan.recipe.tokenizer.info if plan.recipe.tokenizer else None
    attempts = [tokenizer and tokenizer.hash, [(receipt.key, receipt.attempt) for receipt in receipts]]
    attempts += [plan.duplicates.sha256] if plan.duplicates else []
    fingerprint = hashlib.sha256(msgspec.json.encode(attempts)).hexdigest()
    latest = latest_manifest(root)
    if list(plan.bundle.encoded.values()) != [*plan.scans.encoded.values(), *by_key.encoded.values()]:
        write_bundle(root, fingerprint, chain(plan.scans.values(), receipts))
    if latest and latest.fingerprint == fingerprint and _is_sound(root, latest.index):
        return Published(latest, is_new=False)
    if_new()
    index = plan.recipe.eval_index.file if plan.recipe.eval_index else None
    others = [index, plan.duplicates, *(read_duplicates(root, plan.duplicates).files if plan.duplicates else ())]
    parent = latest.version if latest else None
    if parent != (plan.latest.version if plan.latest else None) or not _are_stored(
        root, chain(receipts, plan.scans.values()), others
    ):
        raise PlanAgain

    manifest = Manifest(
        format_version=format_for(plan.recipe.schema),
        version=(parent or 0) + 1,
        parent=parent,
        created=datetime.datetime.now(datetime.UTC).isoformat(),
        written_by=f"shardmill {shardmill.__version__}",
        fingerprint=fingerprint,
        index=store_index(root, receipts),
        schema=list(plan.recipe.schema),
        recipe=describe(plan.recipe),
        tokenizer=tokenizer,
        pack=plan.recipe.encode.pack,
        splits=summarize_splits(file for receipt in receipts for file in receipt.files),
        counts=counts,
        lengths=np.trim_zeros(np.asarray(sum(np.array(receipt.lengths) for receipt in receipts)), "b").tolist(),
        source_bytes=sum(source.end - source.start for receipt in receipts for source in receipt.sources),
        exclude=plan.job.read.exclude,
        passed_over=plan.listing.passed_over[:_LISTED],
        funnel=funnel,
        duplicates=plan.duplicates,
        eval_index=index,
    )
    if (root / paths.manifest_path(manifest.version)).create(encode_manifest(manifest)):
        return Published(manifest, is_new=True)
    winner = read_manifest(root, manifest.version)
    if winner.fingerprint != fingerprint:
        raise PlanAgain
    return Published(winner, is_new=winner.created == manifest.created)


def check_counts(plan: Plan, receipts: Collection[Receipt]) -> tuple[Counts, list[FunnelStage]]:
    """The totals, if they may be published."""
    counts = sum((receipt.counts for receipt in receipts), Counts())
    funnel = add_funnels(receipt.funnel for receipt in receipts) if is_curated(plan.job.curate) else []
    if counts.rejected_share > plan.job.write.max_rejected:
        raise too_many_rejects(counts, plan.job.write.max_rejected, read_rejects(plan.output, receipts))
    if counts.rows == 0:
        raise no_rows(counts, funnel, read_rejects(plan.output, receipts))
    # Planning can't compare the sizes of files whose server doesn't tell them.
    is_unsized = any(not file.size and not file.seekable for file in plan.listing.files)
    before = plan.latest.counts.read_bytes if plan.latest and is_unsized and not plan.job.write.replace else 0
    if 2 * counts.read_bytes < before:
        raise UsageError(
            f"these sources hold only {format_size(counts.read_bytes)}, where those behind the latest version of "
            f"{plan.output} held {format_size(before)}. Check that nothing is missing. "
            "If that is meant, pass --replace."
        )
    return counts, funnel


def _are_stored(root: Location, receipts: Iterable[Receipt], others: list[StoredFile | None]) -> bool:
    sizes, files = stored_sizes(root), (file for receipt in receipts for file in receipt.stored)
    return all(sizes.get(file.path) == file.size for file in chain(files, filter(None, others)))


def store_index(root: Location, receipts: Iterable[Receipt]) -> StoredFile:
    data = encode_index(receipts)
    return store(root, paths.index_path(hashlib.sha256(data).hexdigest()), data)


def _is_sound(root: Location, file: StoredFile) -> bool:
    try:
        read_checked(root, file)
    except DatasetError:
        return False
    return True
