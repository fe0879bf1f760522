"""Register jobs as Prefect deployments: served by this process, or run by a work pool."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from prefect import Flow, get_client
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from shardmill.errors import UsageError
from shardmill.flows.api import check_healthy
from shardmill.flows.definitions import build_dataset, export_dataset, verify_dataset
from shardmill.flows.orphans import watch_for_orphans
from shardmill.options import EITHER_TOKENIZER_OR_NONE, make_job, with_field_names
from shardmill.options.job_file import JobFile
from shardmill.sources.listing import list_sources

MANUAL = "manual"
_ON_DEMAND: list[Flow[..., Any]] = [build_dataset, verify_dataset, export_dataset]


def job_deployments(jobs: list[JobFile], pool: str | None = None) -> list[RunnerDeployment]:
    deployments = []
    for job in jobs:
        if job.name == MANUAL or [other.name for other in jobs].count(job.name) > 1:
            raise UsageError(f'{job.path}: the name "{job.name}" is taken. Set another with name: in the file.')
        try:
            checked = make_job(job.parameters)
            if not checked.output:
                raise UsageError("there is no output. Set output: to a folder or a URL.")
            if not (checked.tokenizer or checked.encode.no_tokenize or list_sources(checked).datasets):
                raise UsageError(with_field_names(EITHER_TOKENIZER_OR_NONE))
            schedule = Cron(job.cron, timezone=job.timezone) if job.cron else None
            parameters = {"sources": checked.sources} | checked.model_dump(mode="json", exclude_unset=True)
            options = {"schedule": schedule, "parameters": parameters, "work_pool_name": pool}
            # One at a time: a run that comes due during another waits for it.
            deployments.append(_deployment(build_dataset, job.name, concurrency_limit=1, **options))
        except ValueError as error:
            raise UsageError(f"{job.path}: {error}") from None
    return deployments


def serve(deployments: list[RunnerDeployment], on_ready: Callable[[list[str], str | None], None]) -> None:
    """Run these and the on-demand deployments until interrupted."""
    deployments = [*(_deployment(flow, MANUAL) for flow in _ON_DEMAND), *deployments]
    runner = Runner("shardmill", query_seconds=2, prefetch_seconds=2, pause_on_shutdown=True)
    ids: list[Any] = [runner.add_deployment(deployment) for deployment in deployments]
    stopped = threading.Event()
    threading.Thread(target=copy_context().run, args=(watch_for_orphans, ids, stopped), daemon=True).start()
    on_ready([deployment.full_name for deployment in deployments], get_current_settings().api.url)
    try:
        asyncio.run(runner.start())
    finally:
        stopped.set()


def deploy(job: JobFile, pool: str) -> str:
    if not (url := get_current_settings().api.url):
        raise UsageError("deploying needs the Prefect server that the pool's workers use. Set PREFECT_API_URL.")
    check_healthy(url)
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
    deployment.entrypoint = f"shardmill.flows.{flow.fn.__name__}"  # the public name, which later releases keep
    return deployment
