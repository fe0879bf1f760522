"""The command `shardmill search`. Its imports wait until they are needed, so that --help is quick."""

from itertools import islice
from typing import TYPE_CHECKING

import click

from shardmill.cli.looking import echo, json_option, open_dataset, progress_shown
from shardmill.cli.options import storage_option
from shardmill.cli.rows import json_text
from shardmill.common.text import inert, plural

if TYPE_CHECKING:
    from shardmill.explore.search import Hit


@click.command()
@click.argument("url")
@click.argument("phrase")
@click.option("--ignore-case", "-i", is_flag=True, help="Match capital and small letters alike.")
@click.option("--split", metavar="NAME", help="Search only this split. Default: all.")
@click.option("--column", metavar="NAME", help="Search only this column. Default: all that hold text or tokens.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Stop after N documents.")
@json_option
@storage_option
def search(
    url: str,
    phrase: str,
    ignore_case: bool,
    split: str | None,
    column: str | None,
    limit: int | None,
    as_json: bool,
    storage: tuple[str, ...],
) -> None:
    """Print each document of the dataset at URL that has PHRASE, with its origin."""
    from shardmill.explore.search import Search

    version = open_dataset(url, storage)
    splits = [version.choose_split(split)] if split else list(version.manifest.splits)
    finder = Search(version, phrase, ignore_case=ignore_case, column=column)
    found = 0
    with progress_shown("Searched") as on_progress:
        for hit in islice(finder.hits(splits, on_progress), limit):
            found += 1
            echo(json_text(hit.as_json()) if as_json else _describe(hit))
    stopped = "Stopped after " if found == limit else "Found in "
    click.echo(f"{stopped}{plural(found, 'document')}. {finder.caveat}".rstrip(), err=True)


def _describe(hit: "Hit") -> str:
    times = f", {hit.occurrences:,} times" if hit.occurrences > 1 else ""
    heading = f"row {hit.address.row} of {hit.address.split}, in {hit.column}{times}, from {hit.origin}"
    match = click.style(inert(hit.match), fg="red", bold=True)
    return f"{click.style(inert(heading), bold=True)}\n  {inert(hit.before)}{match}{inert(hit.after)}"
