"""What a finished build says: its result, a summary for the terminal, and a report for Prefect's UI."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from shardmill.common.text import format_size, histogram, inert, listed, plural
from shardmill.errors import StorageError
from shardmill.format.columns import LABELS, TOKEN_TYPE_IDS
from shardmill.format.funnel import describe_funnel, funnel_warnings
from shardmill.format.manifest import Manifest
from shardmill.format.receipt import Receipts
from shardmill.format.rejects import SHOWN, describe_reject, first_rejects, read_rejects
from shardmill.tasks.build.publish import Published
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.run.step import Stats

_KINDS_SHOWN = 20


@dataclass(frozen=True)
class BuildResult:
    """The version that a build published, or found to be up to date. Counts are of the whole version."""

    output: str
    version: int
    published: bool
    rows: int
    tokens: int
    rejected: int
    skipped: int
    shards_built: int
    shards_reused: int
    seconds: float
    """Spent building shards, without start-up."""
    peak_worker_memory: int
    dropped: int = 0


@dataclass(frozen=True)
class Summary:
    result: BuildResult
    text: str
    markdown: str


def summarize(plan: Plan, published: Published, receipts: Receipts, stats: Stats) -> Summary:
    manifest, counts = published.manifest, published.manifest.counts
    built = sum(key in stats.keys for key in receipts)
    result = BuildResult(
        output=plan.output.url,
        version=manifest.version,
        published=published.is_new,
        rows=counts.rows,
        tokens=counts.tokens,
        rejected=counts.all_rejected,
        skipped=counts.all_skipped,
        shards_built=built,
        shards_reused=len(receipts) - built,
        seconds=round(stats.seconds, 3),
        peak_worker_memory=stats.peak_memory,
        dropped=counts.dropped,
    )
    heading = f"Published version {result.version}" if result.published else f"Up to date at version {result.version}"
    facts, code = _facts(result, manifest, stats), _reading_code(plan, manifest)
    summary = "\n".join([f"{heading}: {result.output}", *(f"  {name:<9} {value}" for name, value in facts.items())])
    read_as = [
        f"{plural(files, 'file')}: {inert(how)}"
        for how, files in sum((Counter(r.read_as) for r in receipts.values()), Counter[str]()).most_common(_KINDS_SHOWN)
    ]
    summary += "".join(f"\n  {'' if number else 'Read':<9} {line}" for number, line in enumerate(read_as))
    if manifest.funnel:
        summary += f"\n\n{describe_funnel(manifest.funnel)}"
    if any(stage.dropped for stage in manifest.funnel):
        summary += f"\nSee what was dropped with: shardmill inspect {result.output} --dropped"
    if result.rejected:
        summary += f"\nSee what was rejected with: shardmill inspect {result.output} --rejects"
    summary += f"\n\nRead it with:\n\n{code}"

    examples = ""
    with suppress(StorageError):  # the version is published, whatever becomes of its report
        examples = "\n".join(map(describe_reject, first_rejects(read_rejects(plan.output, receipts.values()))))
    some = f": the first {SHOWN} of {result.rejected:,}" if result.rejected > SHOWN else ""
    blocks = {
        "What curation dropped": describe_funnel(manifest.funnel),
        "How the files were read": "\n".join(read_as),
        f"Rejected records{some}": examples,
        "Documents by length, in tokens": histogram(manifest.lengths),
    }
    report = [f"## {heading}", _verbatim(result.output), "| | |\n|---|---|"]
    report[-1] += "".join(f"\n| {name} | {value} |" for name, value in facts.items())
    report += [f"### {title}\n\n{_verbatim(text)}" for title, text in (blocks | {"Read it with": code}).items() if text]
    return Summary(result, summary, "\n\n".join(report))


def curation_warnings(plan: Plan, manifest: Manifest) -> list[str]:
    emptied = {file.split for file in plan.listing.files} - manifest.splits.keys()
    if not any(stage.dropped for stage in manifest.funnel) or not emptied:
        return funnel_warnings(manifest.funnel)
    return [*funnel_warnings(manifest.funnel), f"No document is left of the split {listed(sorted(emptied))}."]


def _facts(result: BuildResult, manifest: Manifest, stats: Stats) -> dict[str, str]:
    counts, splits = manifest.counts, manifest.splits
    facts = {"Rows": f"{result.rows:,}"}
    if len(splits) > 1:
        facts["Rows"] += f" ({', '.join(f'{name} {split.rows:,}' for name, split in splits.items())})"
    if manifest.tokenizer:
        facts["Tokens"] = f"{result.tokens:,}"
    if manifest.pack:
        facts["Padding"] = f"{1 - result.tokens / (result.rows * manifest.pack):.2%}"
    facts["Records"] = counts.describe()
    files = plural(sum(split.files for split in splits.values()), "file")
    facts["Size"] = f"{format_size(sum(split.size for split in splits.values()))} in {files}"
    facts["Shards"] = f"{result.shards_built:,} built, {result.shards_reused:,} reused"
    if manifest.duplicates:
        facts["Shards"] += f"; {len(stats.scanned):,} scanned for duplicates"
    if stats.keys:
        tokens = f", {stats.tokens / stats.seconds:,.0f} tokens/s" if manifest.tokenizer else ""
        facts["Speed"] = f"{format_size(stats.size / stats.seconds)}/s{tokens}, for {stats.seconds:.1f} s"
        facts["Memory"] = f"{format_size(stats.peak_memory)} at most in any worker"
    return facts


def _reading_code(plan: Plan, manifest: Manifest) -> str:
    """Two lines that work as they stand, also for a tiny dataset."""
    name = "train" if "train" in manifest.splits else next(iter(manifest.splits))
    split, source = manifest.splits[name], repr(plan.output.url)
    settings = {"split": name if name != "train" else None, "storage_options": plan.job.output_options}
    if given := "".join(f", {key}={value!r}" for key, value in settings.items() if value):
        source = f"shardmill.Dataset({source}{given})"
    shape = f"batch_size={min(8, split.rows)}"
    if manifest.tokenizer and not manifest.pack and not plan.recipe.has_mask and not _is_by_row(manifest):
        batch = min(8, split.tokens)
        shape = f"batch_size={batch}, seq_len={min(2048, 1 << (split.tokens // batch).bit_length() - 1)}"
    return f"import shardmill\nstream = shardmill.Stream({source}, {shape})"


def _is_by_row(manifest: Manifest) -> bool:
    return any(column.name in (LABELS, TOKEN_TYPE_IDS) for column in manifest.schema) or "stride" in manifest.recipe


def _verbatim(text: str) -> str:
    """A code block that nothing within can close, so that text from records is never live Markdown."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
