"""The command `shardmill diff`. Its imports wait until they are needed, so that --help is quick."""

from typing import TYPE_CHECKING

import click

from shardmill.cli.looking import json_option, open_dataset, progress_shown
from shardmill.cli.options import storage_option
from shardmill.cli.rows import print_json
from shardmill.common.text import inert, plural

if TYPE_CHECKING:
    from shardmill.explore.diff import Change, DocumentsDiff

_CHARACTERS_SHOWN = 200


@click.command()
@click.argument("old")
@click.argument("new")
@click.option("--examples", type=click.IntRange(0), default=3, metavar="N", help="How many of each kind. Default: 3.")
@json_option
@storage_option
def diff(old: str, new: str, examples: int, as_json: bool, storage: tuple[str, ...]) -> None:
    """Compare two versions, such as URL@1 and URL@2: their options, and the documents added and removed."""
    from shardmill.explore.diff import KINDS, changed_documents, changed_options

    versions = open_dataset(old, storage), open_dataset(new, storage)
    changes = changed_options(*versions)
    if not as_json:
        click.echo(inert(f"From {versions[0]} to {versions[1]}"))
        _print_options(changes)
    with progress_shown("Compared") as on_progress:
        documents = changed_documents(*versions, examples, on_progress)
    if not as_json:
        _print_documents(documents)
        return
    print_json(
        {
            "old": str(versions[0]),
            "new": str(versions[1]),
            "options": {change.name: {"old": change.old, "new": change.new} for change in changes},
            **{kind: documents.counts[kind] for kind in KINDS},
            "splits": documents.by_split,
            "shared_files": documents.shared_files,
            "examples": {kind: [one.as_json() for one in shown] for kind, shown in documents.examples.items()},
        },
        indent=2,
    )


def _print_options(changes: list["Change"]) -> None:
    click.secho("\nOptions" if changes else "\nNo option changed.", bold=bool(changes))
    for change in changes:
        old, new = change.described()
        click.echo(inert(f"  {change.name}: {old} -> {new}"))


def _print_documents(documents: "DocumentsDiff") -> None:
    click.secho("\nDocuments", bold=True)
    for split, counts in documents.by_split.items():
        click.echo(f"  {split}: " + ", ".join(f"{count:,} {kind}" for kind, count in counts.items()))
    if documents.shared_files:
        click.echo(f"  Both versions share {plural(documents.shared_files, 'file')} of data.")
    for kind, examples in documents.examples.items():
        if examples:
            click.secho(f"\n{kind.capitalize()}, {len(examples):,} of {documents.counts[kind]:,}", bold=True)
        for address, origin, text, changes in examples:
            click.echo(inert(f"  row {address.row} of {address.split}, from {origin}:"))
            click.echo(f"    {inert(text, _CHARACTERS_SHOWN)}")
            for change in changes:
                click.echo(inert(f"    {change.name}: {change.old} -> {change.new}"))
