"""The commands `shardmill verify` and `shardmill gc`, which check and clean a stored dataset.

Their imports wait until they are needed, so that --help is quick.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from shardmill.cli.options import apply_flags, run_flags, storage_option, store_options, version_option
from shardmill.common.text import format_size, listed, plural
from shardmill.options import VerifyJob, make_options

if TYPE_CHECKING:
    from shardmill.tasks.gc import Garbage
    from shardmill.tasks.verify import VerifyResult


@click.command()
@click.argument("url")
@version_option
@storage_option
def verify(url: str, version: int | None, storage: tuple[str, ...], **run_values: Any) -> None:
    """Check the size, checksum and counts of every file of the dataset at URL.

    That is done in this process, or as a flow if a flag says on which Dask workers.
    """
    from shardmill.storage import Location
    from shardmill.tasks.verify import verify as verify_here

    parameters = {"output": url, "version": version, "output_options": store_options(storage)}
    if flags := apply_flags(parameters, run_values):
        flags |= {"output": "URL", "output_options": "--storage-option"}
        result = _verify_as_flow(make_options(VerifyJob, parameters, flags))
    else:
        result = verify_here(Location(url, store_options(storage)), version)
    click.echo(result)


verify.params += run_flags("workers", "scheduler", "scheduler_file", "cluster")


def _verify_as_flow(job: VerifyJob) -> "VerifyResult":
    from shardmill.cli.launch import check_cluster, terminal_run

    check_cluster(job.run)
    with terminal_run() as terminal:
        from shardmill.flows.bodies import run_verify
        from shardmill.flows.definitions import verify_dataset
        from shardmill.flows.runs import run_as

        return run_as(verify_dataset, dict(job), terminal, partial(run_verify, job))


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
