"""The command `shardmill fate`. Its imports wait until they are needed, so that --help is quick."""

from typing import TYPE_CHECKING

import click

from shardmill.cli.looking import json_option, open_dataset, progress_shown
from shardmill.cli.options import storage_option
from shardmill.cli.rows import print_json
from shardmill.common.text import inert
from shardmill.errors import UsageError

if TYPE_CHECKING:
    from shardmill.explore.findings import Finding


@click.command()
@click.argument("dataset")
@click.option("--url", metavar="URL", help="A record's value in the column url.")
@click.option("--id", "record_id", metavar="ID", help="A record's value in the column id.")
@click.option(
    "--line", metavar="FILE:N", help="A source file, or the end of its path, and a line, row or record in it."
)
@json_option
@storage_option
def fate(
    dataset: str, url: str | None, record_id: str | None, line: str | None, as_json: bool, storage: tuple[str, ...]
) -> None:
    """Say what became of one record of the sources, in DATASET and in the datasets that it was made from."""
    from shardmill.explore.fate import Inquiry
    from shardmill.explore.findings import Line, Named

    if [url, record_id, line].count(None) != 2 or not (url or record_id or line or "").strip():
        raise UsageError("name the record with one of --url, --id and --line.")
    question = Line.parse(line) if line else Named("url", url) if url else Named("id", record_id or "")
    version = open_dataset(dataset, storage)
    with progress_shown("Looked through") as on_progress:
        inquiry = Inquiry(question, on_progress)
        findings = inquiry.findings(version)
    for finding in findings:
        if as_json:
            print_json(finding.as_json())
        else:
            _print_finding(finding)
    for sentence in inquiry.unreachable:
        click.echo(f"warning: {inert(sentence)}", err=True)
    if not findings:
        click.echo("\n  ".join(["No such record was found.", *map(inert, inquiry.gaps)]), err=True)


def _print_finding(finding: "Finding") -> None:
    from shardmill.explore.words import describe_evidence

    click.secho(inert(f"{finding.place}: {finding.headline}, in {finding.version}"), bold=True)
    if finding.explanation:
        click.echo(f"  {inert(finding.explanation)}")
    for line in describe_evidence(finding.example) if finding.example else ():
        click.echo(f"  {line}")
