"""The command `shardmill build`. Its imports wait until they are needed, so that --help is quick."""

from typing import Any

import click

from shardmill.cli.options import JobCommand, job_from
from shardmill.cli.rows import print_json
from shardmill.common.text import format_size, inert, plural
from shardmill.options import Job


@click.command(cls=JobCommand)
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
@click.option("--dry-run", is_flag=True, help="Plan and estimate, and write nothing.")
def build(as_json: bool, dry_run: bool, **values: Any) -> None:
    """Tokenize SOURCES and publish them as a version of a dataset.

    A source is a file, a folder or a glob, local or at any fsspec URL. Running the same command again
    builds only what is missing or has changed.
    """
    build_job(job_from(values), as_json=as_json, dry_run=dry_run)


def build_job(job: Job, *, as_json: bool, dry_run: bool) -> None:
    if dry_run:
        _dry_run(job, as_json)
        return
    from shardmill.cli.launch import launch_build

    summary = launch_build(job)
    click.echo(summary.text, err=as_json)
    if as_json:
        print_json(vars(summary.result))


def _dry_run(job: Job, as_json: bool) -> None:
    from shardmill.cli.launch import check_cluster
    from shardmill.tasks.build.receipts import find_receipts
    from shardmill.tasks.plan.compare_sources import compared_here
    from shardmill.tasks.plan.estimate import estimate
    from shardmill.tasks.plan.planner import make_plan
    from shardmill.tasks.run.executor import Executor

    watch = Executor(job.run).watch
    check_cluster(job.run)
    plan = compared_here(watch("the plan step", lambda: make_plan(job)))
    files = len(plan.listing.files)
    shards = len(plan.shards)
    receipts = watch(
        "looking for receipts",
        lambda: find_receipts(plan.output, plan.shards, plan.recipe, plan.bundle, plan.job.source_options),
    )
    reused = len(receipts)
    estimated = watch("the estimate", lambda: estimate(plan))
    for note in plan.notes:
        click.echo(inert(note), err=True)
    for warning in plan.listing.warnings + plan.warnings:
        click.echo(f"warning: {inert(warning)}", err=True)
    if as_json:
        known = {"files": files, "source_bytes": plan.source_bytes, "shards": shards, "shards_reused": reused}
        print_json(known | {f"estimated_{name}": value for name, value in vars(estimated).items()})
        return
    verb = "scan for duplicates" if plan.has_dedup else "build"
    tokens = f"{estimated.tokens:,} tokens, " if plan.recipe.tokenizer else ""
    click.echo(f"{plural(files, 'file')}, {format_size(plan.source_bytes)}")
    click.echo(f"{plural(shards, 'shard')}: {shards - reused:,} to {verb}, {reused:,} to reuse")
    rows = plural(estimated.rows, "row")
    click.echo(f"Estimated from a sample: {rows}, {tokens}{format_size(estimated.size)} of output")
    click.echo("Nothing was written.")
