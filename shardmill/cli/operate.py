"""The commands `shardmill serve` and `shardmill deploy`, which make job files into Prefect deployments."""

import click


@click.command()
@click.argument("job_files", nargs=-1, metavar="[JOB.yaml]...")
@click.option("--host", default="127.0.0.1", help="Where a server that this starts listens. Default: 127.0.0.1.")
@click.option("--port", default=4200, help="Its port. Default: 4200.")
def serve(job_files: tuple[str, ...], host: str, port: int) -> None:
    """Serve an on-demand build and each job file, with Prefect's UI.

    This starts a Prefect server too, unless one is configured.
    """
    from shardmill.options.job_file import load_job_file

    # The files are read before Prefect is loaded, so that a mistake in one shows at once.
    jobs = [load_job_file(path) for path in job_files]

    from shardmill.flows import deploy as deployments
    from shardmill.flows.api import prefect_server
    from shardmill.flows.server import ServerProcess

    served = deployments.job_deployments(jobs)
    with prefect_server(lambda: ServerProcess(host, port, persistent=True)) as address:

        def on_ready(names: list[str], api_url: str | None) -> None:
            click.echo(f"Serving {', '.join(names)}\nPrefect UI: {address}")
            click.echo(f"For other terminals: export PREFECT_API_URL={api_url}")

        deployments.serve(served, on_ready)


@click.command()
@click.argument("job_file", metavar="JOB.yaml")
@click.option("--pool", required=True, metavar="NAME", help="The Prefect work pool that will run it.")
def deploy(job_file: str, pool: str) -> None:
    """Register a job file as a deployment on a work pool."""
    from shardmill.options.job_file import load_job_file

    # The file is read before Prefect is loaded, so that a mistake in it shows at once.
    job = load_job_file(job_file)

    from shardmill.flows import deploy as deployments

    name = deployments.deploy(job, pool)
    click.echo(f"Deployed {name} to the pool {pool}. Start a run with: prefect deployment run {name}")
