"""The command `shardmill export`, which writes a dataset as another trainer's files."""

from functools import partial
from typing import Any

import click

from shardmill.cli.options import apply_flags, run_flags, storage_option, store_options, version_option
from shardmill.cli.rows import print_json
from shardmill.options import ExportJob, make_options

_RUN_FLAGS = ("workers", "worker_memory", "retries", "stall_timeout", "scheduler", "scheduler_file", "cluster")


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
def export(url: str, as_json: bool, storage: tuple[str, ...], output_option: tuple[str, ...], **values: Any) -> None:
    """Write the dataset at URL as another trainer's files or as plain Parquet, and print how to read them.

    Running the same command again writes only what is missing.
    """
    from shardmill.cli.launch import check_cluster, terminal_run
    from shardmill.tasks.export.plan import plan_export
    from shardmill.tasks.run.executor import Executor

    run_values = {name: values.pop(name) for name in _RUN_FLAGS}
    parameters = values | {
        "dataset": url,
        "source_options": store_options(storage),
        "output_options": store_options(output_option),
    }
    flags = {
        "dataset": "URL",
        "output": "--output",
        "source_options": "--storage-option",
        "output_options": "--output-option",
    }
    flags |= apply_flags(parameters, run_values)
    job = make_options(ExportJob, parameters, flags)
    check_cluster(job.run)
    # The plan is made before Prefect is loaded, so that a mistake shows at once.
    plan = Executor(job.run).call("plan", partial(plan_export, job))
    with terminal_run() as terminal:
        from shardmill.flows.bodies import run_export
        from shardmill.flows.definitions import export_dataset
        from shardmill.flows.runs import run_as

        result = run_as(export_dataset, dict(job), terminal, partial(run_export, plan, job.run))
    if as_json:
        print_json(vars(result))
    else:
        heading = "The files of each split" if job.to == "parquet" else "For the trainer's settings"
        click.echo(f"{result}\n{heading}:\n\n{result.settings}")


export.params += run_flags(*_RUN_FLAGS)
