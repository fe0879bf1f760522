"""Gather what there is to say of a build that has ended well. `report/summary.py` puts it into words."""

from collections import Counter
from contextlib import suppress

from shardmill.common.text import listed
from shardmill.errors import DatasetError, StorageError
from shardmill.explore.breakdown import break_down
from shardmill.explore.version import Version
from shardmill.explore.words import describe_breakdown, describe_reasons
from shardmill.format.columns import LABELS, TOKEN_TYPE_IDS
from shardmill.format.manifest import Manifest
from shardmill.format.receipt import Receipts, Reject
from shardmill.format.rejects import read_rejects
from shardmill.format.splits import VALIDATION, training_splits
from shardmill.pipeline.planning import advice_by_stage
from shardmill.pipeline.recipe import Recipe
from shardmill.report.funnel import funnel_warnings
from shardmill.report.records import first_rejects
from shardmill.report.summary import REPORT_WIDTH, BuildResult, FinishedBuild, Summary, Throughput, summarize
from shardmill.tasks.build.publish import Published
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.run.step import Stats

_SOURCES_SHOWN = 20


def closing_summary(
    plan: Plan, published: Published, receipts: Receipts, stats: Stats, *, for_prefect: bool = True
) -> Summary:
    """Return the summary of a build. `receipts` cover all of its shards, and `stats` only this run's own work."""
    read_as: Counter[str] = Counter()  # How many files were read in each way.
    for receipt in receipts.values():
        read_as.update(receipt.read_as)
    rejects: list[Reject] = []
    reasons = by_source = ""
    with suppress(StorageError, DatasetError):  # The version is published, whatever becomes of its report.
        rejects = first_rejects(read_rejects(plan.output, receipts.values()))
        if for_prefect and any(stage.dropped for stage in published.manifest.funnel):
            version = Version(plan.output, published.manifest, receipts.values())
            reasons = describe_reasons(version)
            breakdown = break_down(version, "source")
            if len(breakdown.groups) > 1:
                by_source = describe_breakdown(breakdown, "source", _SOURCES_SHOWN, REPORT_WIDTH)
    build = FinishedBuild(
        result=_result(plan, published, receipts, stats),
        manifest=published.manifest,
        storage_options=plan.job.output_options,
        is_running_text=_is_running_text(plan.recipe),
        throughput=Throughput(stats.size, stats.tokens, stats.seconds) if stats.keys else None,
        shards_scanned=len(stats.scanned),
        read_as=read_as,
        first_rejects=rejects,
        reasons=reasons,
        by_source=by_source,
    )
    return summarize(build)


def closing_warnings(plan: Plan, manifest: Manifest, receipts: Receipts) -> list[str]:
    """Return a warning for each thing that the version has far less of than the user may expect."""
    warnings = funnel_warnings(manifest.funnel, advice_by_stage(plan.recipe))
    emptied = _source_splits(plan, receipts) - manifest.splits.keys()
    if plan.job.read.split_by and training_splits(manifest.splits):  # Their records are in other splits now.
        emptied -= set(training_splits(emptied))
    if emptied:
        warnings.append(f"No document is left of the split {listed(sorted(emptied))}.")
    if plan.job.read.validation_fraction and VALIDATION not in manifest.splits:
        warnings.append(
            f"--validation-fraction moved no record. It takes them from splits with 'train' in their name, and this "
            f"version has {listed(manifest.splits)}, with {manifest.counts.documents:,} documents in all."
        )
    return warnings


def _source_splits(plan: Plan, receipts: Receipts) -> set[str]:
    # An archive is listed as a file of `train`, whichever splits it holds.
    splits = {file.split for file in plan.listing.files if not file.may_hold_splits}
    if any(file.may_hold_splits for file in plan.listing.files):
        for receipt in receipts.values():
            splits.update(receipt.member_splits)
    return splits


def _result(plan: Plan, published: Published, receipts: Receipts, stats: Stats) -> BuildResult:
    counts = published.manifest.counts
    shards_built = len(stats.keys & receipts.keys())
    return BuildResult(
        output=plan.output.url,
        version=published.manifest.version,
        published=published.is_new,
        rows=counts.rows,
        tokens=counts.tokens,
        rejected=counts.all_rejected,
        skipped=counts.all_skipped,
        shards_built=shards_built,
        shards_reused=len(receipts) - shards_built,
        seconds=round(stats.seconds, 3),
        peak_worker_memory=stats.peak_memory,
        dropped=counts.dropped,
    )


def _is_running_text(recipe: Recipe) -> bool:
    """Return whether the rows are whole plain texts, which training joins and cuts to a length."""
    options = recipe.encode
    is_plain_text = recipe.tokenizer is not None and recipe.shape.is_single_text and not recipe.has_mask
    has_labels = any(name in (LABELS, TOKEN_TYPE_IDS) for name in recipe.kept_names)
    return is_plain_text and not has_labels and not options.pack and options.stride is None
