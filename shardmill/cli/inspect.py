"""The command `shardmill inspect`. Its imports wait until they are needed, so that --help is quick."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from shardmill.cli.looking import open_dataset
from shardmill.cli.options import storage_option, version_option
from shardmill.cli.rows import print_json, print_row
from shardmill.common.text import histogram, inert
from shardmill.errors import UsageError

if TYPE_CHECKING:
    from shardmill.explore.breakdown import Grouping
    from shardmill.explore.version import Version


@click.command()
@click.argument("url")
@version_option
@click.option("--split", metavar="NAME", help="The split for --files and --rows. Default: the training split.")
@click.option("--json", "as_json", is_flag=True, help="Print the manifest, or the rows or records, as JSON.")
@click.option("--files", is_flag=True, help="Print the split's Parquet files, one a line, in row order.")
@click.option("--rows", type=click.IntRange(1), metavar="N", help="Show the first N rows.")
@click.option("--rejects", is_flag=True, help="Show the records that were rejected.")
@click.option("--dropped", is_flag=True, help="Show examples of what curation dropped, for each reason.")
@click.option("--reason", metavar="NAME", help="Show what was dropped for this reason, or by this stage.")
@click.option("--by", type=click.Choice(["source", "file", "host"]), help="Give the funnel of each of these.")
@click.option("--all", "everything", is_flag=True, help="With --dropped or --by, list every one.")
@click.option("--job", is_flag=True, help="Print a job file that builds this version again.")
@storage_option
def inspect(
    url: str,
    version: int | None,
    split: str | None,
    as_json: bool,
    files: bool,
    rows: int | None,
    rejects: bool,
    dropped: bool,
    reason: str | None,
    by: "Grouping | None",
    everything: bool,
    job: bool,
    storage: tuple[str, ...],
) -> None:
    """Describe the dataset at URL, or its version URL@N: what it holds, how it was made, and what it dropped."""
    from shardmill.cli.dropped import show_all, show_breakdown, show_examples

    dropped = dropped or reason is not None
    if [files, bool(rows), rejects, dropped, bool(by), job].count(True) > 1:
        raise UsageError("--files, --rows, --rejects, --dropped, --by and --job are alternatives. Give one.")
    if everything and not (dropped or by):
        raise UsageError("--all goes with --dropped or --by. Add one of them.")
    opened = open_dataset(url, storage, version)
    split = opened.choose_split(split)
    if files or rows:
        _show_split(opened, split, rows, as_json)
    elif rejects:
        _show_rejects(opened, as_json)
    elif dropped:
        show = show_all if everything else show_examples
        show(opened, reason, as_json=as_json)
    elif by:
        show_breakdown(opened, by, as_json=as_json, everything=everything)
    elif job:
        _show_job(opened, as_json)
    elif as_json:
        print_json(_as_json(opened), indent=2)
    else:
        click.echo("\n\n".join(filter(None, _describe(opened))))


def _show_split(version: "Version", split: str, rows: int | None, as_json: bool) -> None:
    dataset = version.dataset(split)
    if not rows:
        click.echo("\n".join(dataset.files))
        return
    decode = dataset.decode if version.manifest.tokenizer else None
    for number in range(min(rows, len(dataset))):
        if as_json:
            print_json(dataset[number])
        else:
            print_row(number, dataset[number], decode, has_target="target_column" in version.manifest.recipe)


def _show_rejects(version: "Version", as_json: bool) -> None:
    import msgspec

    from shardmill.report.records import describe_reject

    for reject in (reject for shard in version.shards for reject in version.rejects(shard)):
        if as_json:
            print_json(msgspec.to_builtins(reject))
        else:
            click.echo(describe_reject(reject))
    if not version.manifest.counts.all_rejected:
        click.echo("No record was rejected.", err=True)


def _show_job(version: "Version", as_json: bool) -> None:
    import yaml

    from shardmill.explore.job import job_file
    from shardmill.explore.lineage import rebuilding_warnings

    warnings = rebuilding_warnings(version)
    for warning in warnings:
        click.echo(f"warning: {warning}", err=True)
    if as_json:
        print_json(yaml.safe_load(job_file(version, warnings)), indent=2)
    else:
        click.echo(job_file(version, warnings), nl=False)


def _as_json(version: "Version") -> dict[str, Any]:
    """Return the manifest, with its totals and with all that is known of its lineage."""
    import msgspec

    from shardmill.explore.job import job_of
    from shardmill.explore.lineage import models_of, upstream_of

    manifest = version.manifest
    upstream = [
        msgspec.to_builtins(one.upstream) | {"latest": one.latest, "has_moved_on": one.has_moved_on}
        for one in upstream_of(version)
    ]
    lineage = {
        "job": job_of(version),
        "layouts": manifest.lineage.layouts if manifest.lineage else {},
        "models": models_of(manifest),
        "upstream": upstream,
    }
    totals = {"rows": manifest.counts.rows, "tokens": manifest.counts.tokens}
    return {**totals, **msgspec.to_builtins(manifest), "lineage": lineage}


def _describe(version: "Version") -> Iterator[str]:
    """Yield the paragraphs of the description. Some may be empty."""
    from shardmill.explore.facts import facts_of
    from shardmill.explore.lineage import describe_options, how_it_was_made, upstream_of
    from shardmill.report.funnel import describe_funnel
    from shardmill.report.scores import describe_scores

    manifest = version.manifest
    yield f"{inert(version.root.url)}\n{_labelled(facts_of(version))}"
    yield f"How it was made\n{_labelled(how_it_was_made(version))}"
    yield describe_funnel(manifest.funnel)
    yield describe_scores(manifest.scores)
    for one in upstream_of(version):
        details = [*map(inert, describe_options(one.upstream.job)), describe_funnel(one.upstream.funnel)]
        yield f"Upstream: {one}\n" + textwrap.indent("\n".join(details).rstrip(), "  ")
    if manifest.lengths:
        yield f"Documents by length, in tokens:\n{histogram(manifest.lengths)}"


def _labelled(lines: list[tuple[str, str]]) -> str:
    return "\n".join(f"  {label:<10} {inert(line)}" for label, line in lines)
