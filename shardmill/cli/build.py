"""shardmill build and shardmill preview."""

from contextlib import suppress
from typing import Any

import click

from shardmill.cli.options import JobCommand, job_from
from shardmill.cli.rows import print_json, print_row
from shardmill.common.text import format_size, inert, plural
from shardmill.errors import ShardmillError
from shardmill.options import Job, is_curated


@click.command(cls=JobCommand)
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
@click.option("--dry-run", is_flag=True, help="Plan and estimate, and write nothing.")
def build(as_json: bool, dry_run: bool, **values: Any) -> None:
    """Tokenize SOURCES and publish them as a version of a dataset.

    A source is a file, a folder or a glob, local or at any fsspec URL. Running the same command again
    builds only what is missing or has changed.
    """
    job = job_from(values)
    if dry_run:
        _dry_run(job, as_json)
        return
    from shardmill.cli.launch import launch_build

    summary = launch_build(job)
    click.echo(summary.text, err=as_json)
    if as_json:
        print_json(vars(summary.result))


def _dry_run(job: Job, as_json: bool) -> None:
    from shardmill.tasks.build.receipts import find_receipts
    from shardmill.tasks.plan.planner import make_plan
    from shardmill.tasks.plan.sample import estimate

    plan = make_plan(job)
    reused = len(find_receipts(plan.output, [shard.key for shard in plan.shards], plan.bundle))
    guess, files = estimate(plan), len(plan.listing.files)
    for line in [*plan.notes, *(f"warning: {warning}" for warning in plan.listing.warnings + plan.warnings)]:
        click.echo(inert(line), err=True)
    if as_json:
        known = {"files": files, "source_bytes": plan.source_bytes, "shards": len(plan.shards), "shards_reused": reused}
        print_json(known | {f"estimated_{name}": value for name, value in vars(guess).items()})
        return
    tokens = f"{guess.tokens:,} tokens, " if plan.recipe.tokenizer else ""
    click.echo(f"{plural(files, 'file')}, {format_size(plan.source_bytes)}")
    verb = "build" if job.curate.dedup == "none" else "scan for duplicates"
    click.echo(f"{plural(len(plan.shards), 'shard')}: {len(plan.shards) - reused:,} to {verb}, {reused:,} to reuse")
    click.echo(f"Estimated from a sample: {guess.rows:,} rows, {tokens}{format_size(guess.size)} of output")
    click.echo("Nothing was written.")


@click.command(cls=JobCommand)
@click.option("--rows", type=click.IntRange(1), default=5, metavar="N", help="How many rows to show. Default: 5.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each row.")
def preview(rows: int, as_json: bool, **values: Any) -> None:
    """Show the first rows that a build would store, and what curation drops of a sample. Write nothing."""
    job = job_from(values)
    from shardmill.format.funnel import describe_funnel, funnel_warnings
    from shardmill.format.manifest import latest_manifest
    from shardmill.format.rejects import describe_reject, no_rows, too_many_rejects
    from shardmill.storage import Location
    from shardmill.tasks.plan import sample
    from shardmill.tasks.plan.planner import prepare

    latest = None
    with suppress(ShardmillError):  # its types hold for the next version, but a preview needs no output
        latest = latest_manifest(Location(job.output, job.output_options)) if job.output else None
    prepared = prepare(job, latest, for_preview=True)
    found = sample.preview(prepared, rows)
    kept = {column.name for column in prepared.recipe.kept}
    listing = prepared.listing
    for line in [
        *listing.notes,
        *(f"Read {how}" for how in sample.describe_reading(prepared)),
        *(f"warning: {w}" for w in listing.warnings),
    ]:
        click.echo(inert(line), err=True)
    has_splits = {*found.splits, *(file.split for file in listing.files)} != {"train"}
    for number, (row, split) in enumerate(zip(found.rows, found.splits, strict=True)):
        if as_json:
            print_json({"split": split} | row if has_splits else row)
        else:
            print_row(
                number,
                {name: row[name] for name in row if name != "text" or name in kept},
                found.decode,
                split if has_splits else None,
                has_target=bool(job.encode.target_column),
            )
    if (found.complete or not found.rows) and found.counts.rejected_share > job.write.max_rejected:
        raise too_many_rejects(found.counts, job.write.max_rejected, found.rejects)
    funnel = sample.sample_funnel(prepared) if is_curated(job.curate) else []
    if not found.rows and not (funnel and funnel[-1].documents_out):
        raise no_rows(found.counts, funnel)
    if funnel:
        within = " Duplicates are counted only within it." * (job.curate.dedup != "none")
        click.echo(f"\nCuration, on a sample of the sources.{within}\n{describe_funnel(funnel)}", err=as_json)
    for warning in funnel_warnings(funnel):
        click.echo(f"warning: {warning}", err=True)
    for reject in found.rejects[:5]:
        click.echo(f"rejected: {describe_reject(reject)}", err=True)
    if len(found.rejects) > 5:
        click.echo(f"rejected: {len(found.rejects) - 5:,} more so far", err=True)
