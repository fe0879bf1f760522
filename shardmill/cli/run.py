"""The command `shardmill run`. Its imports wait until they are needed, so that --help is quick."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from shardmill.cli.build import build_job
from shardmill.cli.options import apply_flags, run_flags
from shardmill.cli.rows import print_json
from shardmill.common.text import inert
from shardmill.errors import UsageError
from shardmill.options import make_job, with_field_names

if TYPE_CHECKING:
    from shardmill.options.workflow import Workflow


@click.command()
@click.argument("job_file", metavar="JOB.yaml")
@click.option("--json", "as_json", is_flag=True, help="Print the results as one JSON object, by name.")
@click.option("--dry-run", is_flag=True, help="Check everything, say what each would do, and write nothing.")
@click.option("--replace", is_flag=True, help="Let each build change its tokenizer, or drop over half of its sources.")
def run(job_file: str, as_json: bool, dry_run: bool, replace: bool, **run_values: Any) -> None:
    """Run the builds and exports of a job file as one flow, each after those whose outputs it reads.

    Running the same command again does only what is missing or has changed. Flags override the file's run options.
    """
    from shardmill.cli.launch import check_cluster
    from shardmill.options.job_file import allow_replacing, load_job_file
    from shardmill.options.workflow import make_workflow

    loaded = load_job_file(job_file)
    flags = apply_flags(loaded.parameters, run_values)
    if replace:
        allow_replacing(loaded.parameters)
    if dry_run and loaded.cron:
        from shardmill.flows.deploy import schedule_of

        schedule_of(loaded)
    if not loaded.is_workflow:
        build_job(make_job(loaded.parameters, flags), as_json=as_json, dry_run=dry_run)
        return
    try:
        workflow = make_workflow(loaded.parameters, flags)
        check_cluster(workflow.run)
    except UsageError as error:
        raise UsageError(f"{loaded.path}: {error if flags else with_field_names(str(error))}") from None
    if dry_run:
        _dry_run(workflow, as_json)
    else:
        _run(workflow, loaded.name, as_json)


run.params += run_flags()


def _dry_run(workflow: "Workflow", as_json: bool) -> None:
    from shardmill.tasks.run.executor import Executor
    from shardmill.tasks.workflow.rehearsal import forecast_workflow

    forecasts = Executor(workflow.run).call("check", partial(forecast_workflow, workflow))
    if as_json:
        print_json({node.name: {"after": list(node.upstream), **vars(forecasts[node.name])} for node in workflow.nodes})
        return
    width = max(map(len, forecasts))
    for name, forecast in forecasts.items():
        click.echo(f"{name:<{width}}  {forecast.text}")
    click.echo("Nothing was written.")


def _run(workflow: "Workflow", name: str, as_json: bool) -> None:
    from shardmill.cli.launch import terminal_run
    from shardmill.tasks.run.executor import Executor
    from shardmill.tasks.workflow.rehearsal import check_workflow

    # This is done before Prefect is loaded, so that a mistake shows at once.
    Executor(workflow.run).call("check", partial(check_workflow, workflow))
    with terminal_run() as terminal:
        from shardmill.flows.definitions import build_dataset, export_dataset, run_workflow
        from shardmill.flows.runs import run_as
        from shardmill.flows.subflows import run_subflows

        body = partial(run_subflows, workflow, build_flow=build_dataset, export_flow=export_dataset, terminal=terminal)
        finished = run_as(run_workflow, workflow.as_parameters(), terminal, body, run_name=name)
    if as_json:
        print_json({name: vars(result) for name, result in finished.plain_results().items()})
    else:
        click.echo("\n".join(["", *map(inert, finished.describe().split("\n"))]))
