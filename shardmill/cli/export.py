"""The command `shardmill export`, which writes a dataset as another trainer's files."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click
import pydantic

from shardmill.cli.options import storage_option, store_options, version_option
from shardmill.cli.rows import print_json
from shardmill.errors import UsageError
from shardmill.options import RunOptions
from shardmill.options.secrets import refuse_secrets


def _run_option(name: str, kind: Any, metavar: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return the flag for a field of `RunOptions`, with that field's description as its help."""
    field = RunOptions.model_fields[name]
    return click.option(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=field.description)


@click.command()
@click.argument("url")
@click.option(
    "--to", required=True, type=click.Choice(["megatron", "nanotron", "bin", "parquet"]), help="bin is nanoGPT's."
)
@click.option("--output", "-o", required=True, metavar="URL", help="The folder or URL for the files.")
@version_option
@click.option("--tokens-only", is_flag=True, help="Leave out kept columns and any loss mask.")
@click.option("--shuffle/--no-shuffle", default=None, help="Shuffle the training rows. Default: only for nanotron.")
@click.option("--seed", type=int, metavar="N", help="Shuffle, in the order that this gives. Default: 0.")
@click.option("--replace", is_flag=True, help="Remove an export of other data from the output first.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
@storage_option
@click.option("--output-option", metavar="KEY=VALUE", multiple=True, help="The same, for the output.")
@_run_option("workers", click.IntRange(1), "N")
@_run_option("worker_memory", str, "SIZE")
@_run_option("retries", click.IntRange(0), "N")
@_run_option("stall_timeout", click.FloatRange(0, min_open=True), "SECONDS")
@_run_option("scheduler", str, "ADDRESS")
def export(
    url: str,
    to: str,
    output: str,
    version: int | None,
    tokens_only: bool,
    shuffle: bool | None,
    seed: int | None,
    replace: bool,
    as_json: bool,
    storage: tuple[str, ...],
    output_option: tuple[str, ...],
    **run_flags: Any,
) -> None:
    """Write the dataset at URL as another trainer's files or as plain Parquet, and print how to read them.

    Running the same command again writes only what is missing.
    """
    from shardmill.cli.launch import terminal_run
    from shardmill.storage import Location
    from shardmill.tasks.export.plan import plan_export
    from shardmill.tasks.run.executor import Executor

    run = _run_options(run_flags)
    dataset = Location(url, store_options(storage))
    target = Location(output, store_options(output_option))
    choices: dict[str, Any] = {"tokens_only": tokens_only, "replace": replace, "shuffle": shuffle, "seed": seed}
    parameters = {
        "dataset": dataset.url,
        "output": target.url,
        "to": to,
        "version": version,
        "run": run,
        "source_options": dataset.options,
        "output_options": target.options,
        **choices,
    }
    refuse_secrets(list(parameters.values()))
    # The plan is made before Prefect is loaded, so that a mistake shows at once.
    make_plan = partial(plan_export, dataset, target, to, version, **choices)
    plan = Executor(run).call("plan", make_plan)
    with terminal_run() as terminal:
        from shardmill.flows.definitions import export_dataset, run_export
        from shardmill.flows.runs import run_as

        result = run_as(export_dataset, parameters, terminal, partial(run_export, plan, run))
    if as_json:
        print_json(vars(result))
    else:
        heading = "The files of each split" if to == "parquet" else "For the trainer's settings"
        click.echo(f"{result}\n{heading}:\n\n{result.settings}")


def _run_options(flags: dict[str, Any]) -> RunOptions:
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return RunOptions(**given)
    except pydantic.ValidationError as error:
        # Click has checked the types, so this is the error of one of our own validators, which pydantic has wrapped.
        our_error = error.errors()[0]["ctx"]["error"]
        raise UsageError(str(our_error)) from None
