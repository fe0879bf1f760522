"""shardmill verify and shardmill gc."""

import click

from shardmill.cli.options import storage_option, store_options, version_option
from shardmill.common.text import format_size, listed, plural
from shardmill.options import RunOptions
from shardmill.options.secrets import refuse_secrets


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
    if not (workers or scheduler):
        click.echo(verify_here(root, version))
        return
    from shardmill.cli.launch import terminal_run

    run = RunOptions(workers=workers, scheduler=scheduler)
    parameters = {"output": root.url, "version": version, "output_options": root.options, "run": run}
    refuse_secrets([root.url, root.options])
    with terminal_run() as terminal:
        from shardmill.flows.definitions import run_verify, verify_dataset
        from shardmill.flows.runs import run_as

        result = run_as(verify_dataset, parameters, terminal, lambda reporter: run_verify(root, version, run, reporter))
    click.echo(result)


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
    for path in [*garbage.files, *(f"{path} (an unfinished upload)" for path, _ in garbage.uploads)]:
        click.echo(path)
    parts = [f"{plural(len(garbage.files), 'file')} ({format_size(sum(garbage.files.values()))})"]
    parts += [plural(len(garbage.uploads), "unfinished upload")] if garbage.uploads else []
    versions = f", with version {listed(map(str, garbage.versions))}" if garbage.versions else ""
    what = " and ".join(parts) + versions
    click.echo(f"Removed {what}." if yes else f"Would remove {what}. Pass --yes to do it.")
