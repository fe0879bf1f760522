"""Register job files as Prefect deployments, which either this process serves or a work pool runs."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from prefect import Flow, get_client
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Cron, Schedule
from prefect.types.entrypoint import EntrypointType

from shardmill.errors import UsageError
from shardmill.flows.api import check_healthy, configured_url
from shardmill.flows.definitions import build_dataset, export_dataset, run_workflow, verify_dataset
from shardmill.flows.upkeep import Upkeep, drop_missed_runs
from shardmill.options import EITHER_TOKENIZER_OR_NONE, Job, make_job, with_field_names
from shardmill.options.job_file import JobFile
from shardmill.options.workflow import make_workflow
from shardmill.sources.listing import list_sources

MANUAL = "manual"
"""The name of the deployments that have no job file, and are started from the form."""

_FLOWS: list[Flow[..., Any]] = [build_dataset, verify_dataset, export_dataset]
_POLL_SECONDS = 2


def job_deployments(jobs: list[JobFile], pool: str | None = None) -> list[RunnerDeployment]:
    """Return a deployment for each job file, or raise at the first mistake. Nothing is registered yet."""
    names = [job.name for job in jobs]
    deployments = []
    for job in jobs:
        if job.name == MANUAL or names.count(job.name) > 1:
            raise UsageError(f'{job.path}: the name "{job.name}" is taken. Set another with name: in the file.')
        schedule = schedule_of(job)
        try:
            deployments.append(_job_deployment(job, schedule, pool))
        except ValueError as error:
            raise UsageError(f"{job.path}: {with_field_names(str(error))}") from None
    return deployments


def schedule_of(job: JobFile) -> Schedule | None:
    """Return a job file's schedule, or raise if it has a mistake."""
    try:
        return Cron(job.cron, timezone=job.timezone) if job.cron else None
    except ValueError as error:
        raise UsageError(f"{job.path}: {error}") from None


def _job_deployment(job_file: JobFile, schedule: Schedule | None, pool: str | None) -> RunnerDeployment:
    flow: Flow[..., Any]
    if job_file.is_workflow:
        flow = run_workflow
        parameters = make_workflow(job_file.parameters).as_parameters()
    else:
        flow = build_dataset
        parameters = _parameters_of_build(make_job(job_file.parameters))
    return _deployment(
        flow,
        job_file.name,
        schedule=schedule,
        parameters=parameters,
        work_pool_name=pool,
        concurrency_limit=1,  # A run that comes due during another waits for it.
    )


def _parameters_of_build(job: Job) -> dict[str, Any]:
    if not job.output:
        raise UsageError("there is no output. Set output: to a folder or a URL.")
    # A source that is a shardmill dataset may bring its own tokens.
    if not (job.tokenizer or job.encode.no_tokenize or list_sources(job).datasets):
        raise UsageError(EITHER_TOKENIZER_OR_NONE)
    return {"sources": job.sources} | job.model_dump(mode="json", exclude_unset=True)


def serve(deployments: list[RunnerDeployment], on_ready: Callable[[list[str], str | None], None]) -> None:
    """Serve these deployments, and a manual one of each flow, until interrupted.

    Once they are registered, `on_ready` is called with their names and the URL of the API.
    """
    manual_deployments = [_deployment(flow, MANUAL) for flow in _FLOWS]
    deployments = manual_deployments + deployments
    runner = Runner("shardmill", query_seconds=_POLL_SECONDS, prefetch_seconds=_POLL_SECONDS, pause_on_shutdown=True)
    ids: list[Any] = [runner.add_deployment(deployment) for deployment in deployments]
    drop_missed_runs(ids)
    upkeep = Upkeep(ids)
    # The thread needs a copy of the context, which holds Prefect's settings.
    threading.Thread(target=copy_context().run, args=(upkeep.run,), daemon=True).start()
    on_ready([deployment.full_name for deployment in deployments], configured_url())
    try:
        asyncio.run(runner.start())
    finally:
        upkeep.stopped.set()


def deploy(job: JobFile, pool: str) -> str:
    """Register a job file on a work pool, and return the deployment's full name."""
    url = configured_url()
    if not url:
        raise UsageError("deploying needs the Prefect server that the pool's workers use. Set PREFECT_API_URL.")
    check_healthy(url, remedy="Start that server, or correct PREFECT_API_URL.")
    (deployment,) = job_deployments([job], pool)
    with get_client(sync_client=True) as client:
        try:
            client.read_work_pool(pool)
        except ObjectNotFound:
            raise UsageError(
                f'there is no work pool "{pool}". Create it with: prefect work-pool create {pool} --type process'
            ) from None
    deployment.apply()
    return deployment.full_name


def _deployment(flow: Flow[..., Any], name: str, **options: Any) -> RunnerDeployment:
    deployment = RunnerDeployment.from_flow(flow, name, entrypoint_type=EntrypointType.MODULE_PATH, **options)
    # The server stores the entrypoint, so it must be the flow's public name, which later releases keep.
    deployment.entrypoint = f"shardmill.flows.{flow.fn.__name__}"
    return deployment
