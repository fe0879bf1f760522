"""The commands `shardmill verify` and `shardmill gc`, which check and clean a stored dataset.

Their imports wait until they are needed, so that --help is quick.
"""

from functools import partial
from typing import TYPE_CHECKING

import click

from shardmill.cli.options import storage_option, store_options, version_option
from shardmill.common.text import format_size, listed, plural
from shardmill.options import RunOptions
from shardmill.options.secrets import refuse_secrets

if TYPE_CHECKING:
    from shardmill.storage import Location
    from shardmill.tasks.gc import Garbage
    from shardmill.tasks.verify import VerifyResult


@click.command()
@click.argument("url")
@version_option
@click.option("--workers", type=click.IntRange(1), metavar="N", help="Run as a flow on N local Dask workers.")
@click.option("--scheduler", metavar="ADDRESS", help="Run as a flow on an existing Dask cluster.")
@storage_option
def verify(url: str, version: int | None, workers: int | None, scheduler: str | None, storage: tuple[str, ...]) -> None:
    """Check the size, checksum and counts of every file of the dataset at URL."""
    from shardmill.storage import Location
    from shardmill.tasks.verify import verify as verify_here

    root = Location(url, store_options(storage))
    if workers or scheduler:
        result = _verify_as_flow(root, version, RunOptions(workers=workers, scheduler=scheduler))
    else:
        result = verify_here(root, version)
    click.echo(result)


def _verify_as_flow(root: "Location", version: int | None, run: RunOptions) -> "VerifyResult":
    """Verify on Dask workers, as a run of a Prefect flow."""
    from shardmill.cli.launch import terminal_run

    refuse_secrets([root.url, root.options])
    parameters = {"output": root.url, "version": version, "output_options": root.options, "run": run}
    with terminal_run() as terminal:
        from shardmill.flows.definitions import run_verify, verify_dataset
        from shardmill.flows.runs import run_as

        return run_as(verify_dataset, parameters, terminal, partial(run_verify, root, version, run))


@click.command()
@click.argument("url")
@click.option("--keep-versions", type=click.IntRange(1), metavar="N", help="Keep the latest N. Default: all.")
@click.option("--yes", is_flag=True, help="Remove the files. Without this, they are only listed.")
@storage_option
def gc(url: str, keep_versions: int | None, yes: bool, storage: tuple[str, ...]) -> None:
    """Remove old versions of the dataset at URL, and files that no kept version uses."""
    from shardmill.storage import Location
    from shardmill.tasks.gc import collect_garbage

    garbage = collect_garbage(Location(url, store_options(storage)), keep_versions, delete=yes)
    if not garbage.saw_uploads:
        click.echo("These credentials may not list unfinished uploads. Let a lifecycle rule remove those.", err=True)
    if not garbage.files and not garbage.uploads:
        click.echo("There is nothing to remove.")
        return
    for path in garbage.files:
        click.echo(path)
    for path, _ in garbage.uploads:
        click.echo(f"{path} (an unfinished upload)")
    what = _describe(garbage)
    click.echo(f"Removed {what}." if yes else f"Would remove {what}. Pass --yes to do it.")


def _describe(garbage: "Garbage") -> str:
    text = f"{plural(len(garbage.files), 'file')} ({format_size(sum(garbage.files.values()))})"
    if garbage.uploads:
        text += f" and {plural(len(garbage.uploads), 'unfinished upload')}"
    if garbage.versions:
        text += f", with version {listed(map(str, garbage.versions))}"
    return text
