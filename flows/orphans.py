"""Runs whose process is gone. Left as Running, each would hold its deployment's one slot for ever."""

import socket
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from uuid import UUID

import httpx
import psutil
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun, StateType, filters
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.runtime import flow_run
from prefect.states import Cancelled, Crashed

_LABEL = "shardmill.process"
_LOOK_EVERY = 10.0
_START = timedelta(minutes=3)  # by when a run has said which process it is
_ACTIVE = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]


def label_this_process() -> None:
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(UUID(flow_run.id), {_LABEL: _describe(psutil.Process())})


def watch_for_orphans(deployments: list[UUID], stopped: threading.Event) -> None:
    leaked: set[UUID] = set()
    while True:
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:  # the next look may find the server
            for deployment in deployments:
                # A slot is taken just before its run leaves Scheduled, so one look is no proof of a leak.
                if not (limit := _end_orphans(client, deployment)):
                    leaked.discard(deployment)
                elif deployment in leaked:
                    client.update_global_concurrency_limit(limit, GlobalConcurrencyLimitUpdate(active_slots=0))
                else:
                    leaked.add(deployment)
        if stopped.wait(_LOOK_EVERY):
            return


def _end_orphans(client: SyncPrefectClient, deployment: UUID) -> str | None:
    """Returns the name of the deployment's limit, if a slot of it is taken and no run is active."""
    runs = client.read_flow_runs(
        deployment_filter=filters.DeploymentFilter(id=filters.DeploymentFilterId(any_=[deployment])),
        flow_run_filter=filters.FlowRunFilter.model_validate({"state": {"type": {"any_": _ACTIVE}}}),
    )
    orphans = list(filter(_is_orphan, runs))
    for run in orphans:
        end = Cancelled if run.state_type == StateType.CANCELLING else Crashed
        client.set_flow_run_state(run.id, end(message="Its process is gone. Finished shards are kept."), force=True)
    # A server that was restarted has forgotten which run holds a slot, and so never frees it.
    limit = client.read_deployment(deployment).global_concurrency_limit
    return limit.name if limit and limit.active_slots and len(orphans) == len(runs) else None


def _is_orphan(run: FlowRun) -> bool:
    if not (label := str(run.labels.get(_LABEL, ""))):
        return bool(run.state and datetime.now(UTC) - run.state.timestamp > _START)
    host, pid, _ = label.rsplit(" ", 2)
    if host != socket.gethostname():
        return False
    try:
        process = psutil.Process(int(pid))
        return process.status() == psutil.STATUS_ZOMBIE or _describe(process) != label
    except psutil.NoSuchProcess:
        return True


def _describe(process: psutil.Process) -> str:
    """Process ids are used again. The start is counted from the boot, since the clock may be set."""
    return f"{socket.gethostname()} {process.pid} {process.create_time() - psutil.boot_time():.1f}"
