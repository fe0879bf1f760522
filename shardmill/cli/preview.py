"""The command `shardmill preview`. Its imports wait until they are needed, so that --help is quick."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from shardmill.cli.options import JobCommand, job_from
from shardmill.cli.rows import print_json, print_row
from shardmill.common.text import inert
from shardmill.common.watchdog import Watchdog
from shardmill.errors import ShardmillError
from shardmill.format.splits import TRAIN
from shardmill.options import Job

if TYPE_CHECKING:
    from shardmill.format.manifest import Manifest
    from shardmill.format.receipt import Reject
    from shardmill.tasks.plan.prepare import PreparedJob
    from shardmill.tasks.plan.preview import Preview

T = TypeVar("T")


@click.command(cls=JobCommand)
@click.option("--rows", type=click.IntRange(1), default=5, metavar="N", help="How many rows to show. Default: 5.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each row.")
def preview(rows: int, as_json: bool, **values: Any) -> None:
    """Show the first rows that a build would store, and what curation drops of a sample. Write nothing."""
    job = job_from(values)
    from shardmill.report.records import too_many_rejects
    from shardmill.tasks.plan.prepare import prepare
    from shardmill.tasks.plan.preview import preview as first_rows

    prepared = _watched(job, lambda: prepare(job, _latest_version(job), for_preview=True))
    found = _watched(job, lambda: first_rows(prepared, rows))
    _show_reading(prepared)
    _show_rows(prepared, found, as_json)
    # A few rejects at the start say little of the whole, unless they are all that there is.
    can_judge_rejects = found.complete or not found.rows
    if can_judge_rejects and found.counts.rejected_share > job.write.max_rejected:
        raise too_many_rejects(found.counts, job.write.max_rejected, found.rejects)
    _show_curation(prepared, found, as_json)
    _show_rejects(found.rejects)


def _watched(job: Job, function: Callable[[], T]) -> T:
    """Run a function that prints nothing. It is given up as a build's work is, should it get stuck."""
    return Watchdog(job.run.stall_timeout, "the preview").run(function)


def _latest_version(job: Job) -> "Manifest | None":
    """Return the output's latest version, whose types would hold for the next. A preview can do without it."""
    from shardmill.format.manifest import latest_manifest
    from shardmill.storage import Location

    if not job.output:
        return None
    try:
        return latest_manifest(Location(job.output, job.output_options))
    except ShardmillError:
        return None


def _show_reading(prepared: "PreparedJob") -> None:
    from shardmill.tasks.plan.preview import describe_reading

    for note in prepared.listing.notes:
        click.echo(inert(note), err=True)
    for way in _watched(prepared.job, lambda: describe_reading(prepared)):
        click.echo(f"Read {inert(way)}", err=True)
    for warning in prepared.listing.warnings:
        click.echo(f"warning: {inert(warning)}", err=True)


def _show_rows(prepared: "PreparedJob", found: "Preview", as_json: bool) -> None:
    all_splits = {*found.splits, *(file.split for file in prepared.listing.files)}
    shows_splits = all_splits != {TRAIN}
    stores_text = "text" in prepared.recipe.kept_names
    has_target = bool(prepared.job.encode.target_column)
    for number, (row, split) in enumerate(zip(found.rows, found.splits, strict=True)):
        if as_json:
            print_json({"split": split, **row} if shows_splits else row)
            continue
        # A tokenized row comes with its text, under "text", though the dataset may not store that.
        stored = {name: value for name, value in row.items() if name != "text" or stores_text}
        print_row(number, stored, found.decode, split if shows_splits else None, has_target=has_target)


def _show_curation(prepared: "PreparedJob", found: "Preview", as_json: bool) -> None:
    """Show what each stage of curation drops of a sample. Raise if neither that nor the first files give a row."""
    from shardmill.format.funnel import with_transform
    from shardmill.pipeline.planning import advice_by_stage
    from shardmill.report.funnel import describe_funnel, funnel_warnings
    from shardmill.report.records import no_rows
    from shardmill.report.scores import describe_scores
    from shardmill.tasks.plan.preview import sample_curation

    funnel, scores = _watched(prepared.job, lambda: sample_curation(prepared))
    if not funnel and found.counts.transform_out < found.counts.transform_in:
        funnel = with_transform([], found.counts.transform_in, found.counts.transform_out)
    advice = advice_by_stage(prepared.recipe)
    if not found.rows and not (funnel and funnel[-1].documents_out):
        if scores:  # They show where a cut would keep something.
            click.echo(describe_scores(scores), err=True)
        raise no_rows(found.counts, funnel, advice)
    if not funnel:
        return
    heading = "Curation, on a sample of the sources."
    if prepared.has_dedup:
        heading += " Duplicates are counted only within it."
    click.echo(f"\n{heading}\n{describe_funnel(funnel)}", err=as_json)
    if scores:
        click.echo(f"\n{describe_scores(scores)}", err=as_json)
    for warning in funnel_warnings(funnel, advice):
        click.echo(f"warning: {warning}", err=True)


def _show_rejects(rejects: "list[Reject]") -> None:
    from shardmill.report.records import REJECTS_SHOWN, describe_reject

    for reject in rejects[:REJECTS_SHOWN]:
        click.echo(f"rejected: {describe_reject(reject)}", err=True)
    if len(rejects) > REJECTS_SHOWN:
        click.echo(f"rejected: {len(rejects) - REJECTS_SHOWN:,} more so far", err=True)
