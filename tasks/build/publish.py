"""Publish a version: check that it is whole, and then create its manifest if no one else has."""

import datetime
import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

import shardmill
from shardmill.common.cache import Slot
from shardmill.common.text import MIB, format_size
from shardmill.errors import UsageError
from shardmill.explore.version import Version
from shardmill.format import paths
from shardmill.format.funnel import FunnelStage, add_funnels, with_transform
from shardmill.format.index import store_index
from shardmill.format.inventory import VERSION_FOLDERS, FolderListing, files_of_version, is_sound, is_there
from shardmill.format.large_files import store_file
from shardmill.format.lease import Lease
from shardmill.format.manifest import (
    Manifest,
    encode_manifest,
    format_for,
    latest_manifest,
    read_manifest,
    summarize_splits,
)
from shardmill.format.matched_items import store_matched_items
from shardmill.format.receipt import Counts, Receipt, Receipts, StoredFile
from shardmill.format.rejects import read_rejects
from shardmill.format.scores import summarize_scores
from shardmill.format.splits import training_splits
from shardmill.options.score_rule import score_rules
from shardmill.options.split_rule import parse_split_rule
from shardmill.pipeline.draws import draws_after
from shardmill.pipeline.planning import advice_by_stage, describe
from shardmill.report.records import no_rows, too_many_rejects
from shardmill.storage import Location
from shardmill.tasks.build.lineage import lineage_of
from shardmill.tasks.build.matched_items import find_matched_items
from shardmill.tasks.build.receipts import write_bundle
from shardmill.tasks.plan.planner import Plan

_PASSED_OVER_LISTED = 100
_LARGE_ASSET = 16 * MIB
_EVAL_INDEX = Slot("decontaminate", "index")  # The manifest has a field of its own for this asset.


class PlanAgain(Exception):
    """The dataset changed under this plan: another version appeared, or a file went missing."""


@dataclass(frozen=True)
class Published:
    """The version that holds a build's shards. It isn't new if an earlier or a rival build had published the same."""

    manifest: Manifest
    is_new: bool


def unsound_assets(plan: Plan) -> list[StoredFile]:
    """Return the tokenizer's files and the stages' assets that the output lacks, or has with other content."""

    def is_stored(file: StoredFile) -> bool:
        # Every run would read a whole model. Workers check it as they fetch it.
        is_large = isinstance(plan.asset_contents[file.path], Path) and file.size > _LARGE_ASSET
        return is_there(plan.output, file) if is_large and not plan.job.write.repair else is_sound(plan.output, file)

    return [file for file in plan.asset_files if not is_stored(file)]


def store_assets(plan: Plan) -> None:
    """Store what workers read from the output. Each file is named by its content, so writing it harms no version."""
    for file in unsound_assets(plan):
        content = plan.asset_contents[file.path]
        if isinstance(content, Path):
            store_file(content, plan.output, file)
        else:
            (plan.output / file.path).write(content)


def publish(plan: Plan, receipts: Receipts, lease: Lease) -> Published:
    """Make these receipts, which are in the order of their shards, the latest version."""
    root = plan.output
    counts, funnel = check_counts(plan, receipts.values())
    fingerprint = version_fingerprint(plan, receipts)
    latest = latest_manifest(root)
    if not is_bundled(plan, receipts):
        write_bundle(root, fingerprint, chain(plan.scans.values(), receipts.values()))
    if latest and latest.fingerprint == fingerprint and has_sound_own_files(root, latest):
        return Published(latest, is_new=False)
    if _version_of(latest) != _version_of(plan.latest):
        raise PlanAgain

    manifest = new_manifest(plan, receipts.values(), fingerprint=fingerprint, counts=counts, funnel=funnel)
    if not FolderListing(root, VERSION_FOLDERS).has_all(files_of_version(root, manifest, receipts.values())):
        raise PlanAgain
    if items := find_matched_items(plan, Version(root, manifest, receipts.values())):
        manifest.matched_items = store_matched_items(root, items)
    if not lease.unbroken:  # Once the lease has lapsed, a gc may be deleting what was listed.
        raise PlanAgain
    if (root / paths.manifest_path(manifest.version)).create(encode_manifest(manifest)):
        return Published(manifest, is_new=True)
    winner = read_manifest(root, manifest.version)
    if winner.fingerprint != fingerprint:
        raise PlanAgain
    # The winner is this very manifest if a request got through although its answer was lost.
    return Published(winner, is_new=winner.created == manifest.created)


def has_sound_own_files(root: Location, manifest: Manifest) -> bool:
    """Return whether the files that publishing itself wrote for a version are whole."""
    return all(is_sound(root, file) for file in (manifest.index, manifest.matched_items) if file)


def version_fingerprint(plan: Plan, receipts: Receipts) -> str:
    """Return a hash that two versions share only if they have the very same files."""
    tokenizer_hash = plan.recipe.tokenizer.info.hash if plan.recipe.tokenizer else None
    attempts = [(receipt.key, receipt.attempt) for receipt in receipts.values()]
    described: list[object] = [tokenizer_hash, attempts]
    if plan.duplicates:
        described.append(plan.duplicates.sha256)
    return hashlib.sha256(msgspec.json.encode(described)).hexdigest()


def is_bundled(plan: Plan, receipts: Receipts) -> bool:
    """Return whether the latest version's bundle has just these receipts, with those of the plan's scans.

    A *bundle* is the one file that holds all of a version's receipts. A *scan* is a shard's first pass, for --dedup.
    """
    return list(plan.bundle.encoded.values()) == [*plan.scans.encoded.values(), *receipts.encoded.values()]


def check_counts(plan: Plan, receipts: Collection[Receipt]) -> tuple[Counts, list[FunnelStage]]:
    """Return the receipts' totals, or raise if a version with those must not be published."""
    counts = sum((receipt.counts for receipt in receipts), Counts())
    funnel = add_funnels(receipt.funnel for receipt in receipts)
    funnel = with_transform(funnel, counts.transform_in, counts.transform_out)
    if counts.rejected_share > plan.job.write.max_rejected:
        raise too_many_rejects(counts, plan.job.write.max_rejected, read_rejects(plan.output, receipts))
    if counts.rows == 0:
        raise no_rows(counts, funnel, advice_by_stage(plan.recipe), read_rejects(plan.output, receipts))
    max_tokens = plan.job.encode.max_tokens
    if max_tokens and not any(receipt.training_tokens for receipt in receipts):
        raise UsageError(
            f"no training document fits in --max-tokens {max_tokens}, so only held-out ones would be published. "
            "Raise it, or truncate the documents with --max-length."
        )
    if split_by := plan.job.read.split_by:  # Each shard may have met only a few of its values.
        splits = {file.split for receipt in receipts for file in receipt.files}
        parse_split_rule(split_by).check_splits(training_splits(splits))
    _guard_against_shrinking(plan, counts)
    return counts, funnel


def _guard_against_shrinking(plan: Plan, counts: Counts) -> None:
    """Raise if under half as many bytes were read as for the latest version.

    Planning has a guard like this one, but it can't judge files whose server tells no size.
    """
    has_unsized_files = any(not file.size and not file.seekable for file in plan.listing.files)
    if not has_unsized_files or plan.latest is None or plan.job.write.replace:
        return
    before = plan.latest.counts.read_bytes
    if counts.read_bytes < before / 2:
        raise UsageError(
            f"these sources hold only {format_size(counts.read_bytes)}, where those behind the latest version of "
            f"{plan.output} held {format_size(before)}. Check that nothing is missing. "
            "If that is meant, pass --replace."
        )


def new_manifest(
    plan: Plan, receipts: Collection[Receipt], *, fingerprint: str, counts: Counts, funnel: list[FunnelStage]
) -> Manifest:
    """Store the receipts' index, and return the manifest that follows the plan's latest."""
    recipe = plan.recipe
    parent = _version_of(plan.latest)
    assets = {slot: asset.file for slot, asset in recipe.assets.items()}
    eval_index = assets.pop(_EVAL_INDEX, None)
    lengths = sum(np.array(receipt.lengths) for receipt in receipts)
    return Manifest(
        format_version=format_for(recipe.schema),
        version=(parent or 0) + 1,
        parent=parent,
        created=datetime.datetime.now(datetime.UTC).isoformat(),
        written_by=f"shardmill {shardmill.__version__}",
        fingerprint=fingerprint,
        index=store_index(plan.output, receipts),
        schema=list(recipe.schema),
        recipe=describe(recipe),
        tokenizer=recipe.tokenizer.info if recipe.tokenizer else None,
        pack=recipe.encode.pack,
        splits=summarize_splits(file for receipt in receipts for file in receipt.files),
        counts=counts,
        lengths=np.trim_zeros(np.asarray(lengths), "b").tolist(),
        source_bytes=sum(source.end - source.start for receipt in receipts for source in receipt.sources),
        exclude=plan.job.read.exclude,
        passed_over=plan.listing.passed_over[:_PASSED_OVER_LISTED],
        funnel=funnel,
        duplicates=plan.duplicates,
        eval_index=eval_index,
        assets=list(assets.values()),
        draws=draws_after(recipe),
        source_templates=list(recipe.source_templates),
        scores={
            rule.name: summarize_scores(rule.model, (receipt.scores.get(rule.name) for receipt in receipts))
            for rule in score_rules(recipe.curate.score)
        },
        lineage=lineage_of(plan),
    )


def _version_of(manifest: Manifest | None) -> int | None:
    return manifest.version if manifest else None
