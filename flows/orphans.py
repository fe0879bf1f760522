"""End the runs of served deployments whose process is gone.

Left as Running, such an orphan would hold its deployment's one concurrency slot for ever. So each run labels itself
with its process, and `shardmill serve` watches for labels whose process no longer exists.
"""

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

_PROCESS_LABEL = "shardmill.process"
_POLL_SECONDS = 10.0
_TIME_TO_LABEL = timedelta(minutes=3)  # A run that is alive has labelled itself by then.
_ACTIVE_STATES = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]


def label_this_process() -> None:
    """Label the current flow run with the process that runs it."""
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(UUID(flow_run.id), {_PROCESS_LABEL: _label_of(psutil.Process())})


def watch_for_orphans(deployments: list[UUID], stopped: threading.Event) -> None:
    """End the orphans of these deployments and free their slots, again and again until `stopped` is set."""
    suspected: set[UUID] = set()  # These deployments seemed to have a leaked slot at the last look.
    while True:
        # If the server can't be reached, the next look may find it.
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            for deployment in deployments:
                live_runs = _end_orphans(client, deployment)
                limit = client.read_deployment(deployment).global_concurrency_limit
                # A server that was restarted has forgotten which run holds a slot, and so never frees it. But a slot
                # is also taken just before its run leaves Scheduled, so one look is no proof of a leak.
                if live_runs or not limit or not limit.active_slots:
                    suspected.discard(deployment)
                elif deployment in suspected:
                    client.update_global_concurrency_limit(limit.name, GlobalConcurrencyLimitUpdate(active_slots=0))
                else:
                    suspected.add(deployment)
        if stopped.wait(_POLL_SECONDS):
            return


def _end_orphans(client: SyncPrefectClient, deployment: UUID) -> int:
    """Give each orphan of the deployment a final state, and return how many of its runs are still active."""
    runs = client.read_flow_runs(
        deployment_filter=filters.DeploymentFilter(id=filters.DeploymentFilterId(any_=[deployment])),
        flow_run_filter=filters.FlowRunFilter.model_validate({"state": {"type": {"any_": _ACTIVE_STATES}}}),
    )
    orphans = [run for run in runs if _is_orphan(run)]
    for run in orphans:
        final_state = Cancelled if run.state_type == StateType.CANCELLING else Crashed
        message = "Its process is gone. Finished shards are kept."
        client.set_flow_run_state(run.id, final_state(message=message), force=True)
    return len(runs) - len(orphans)


def _is_orphan(run: FlowRun) -> bool:
    label = str(run.labels.get(_PROCESS_LABEL, ""))
    if not label:
        return run.state is not None and datetime.now(UTC) - run.state.timestamp > _TIME_TO_LABEL
    host, pid, _ = label.rsplit(" ", 2)
    if host != socket.gethostname():  # Only its own host can tell.
        return False
    try:
        process = psutil.Process(int(pid))
        return process.status() == psutil.STATUS_ZOMBIE or _label_of(process) != label
    except psutil.NoSuchProcess:
        return True


def _label_of(process: psutil.Process) -> str:
    """Return the host, id and start time of a process.

    The id alone would not do, since ids are used again. The start is counted from the boot, since the clock may be set.
    """
    started = process.create_time() - psutil.boot_time()
    return f"{socket.gethostname()} {process.pid} {started:.1f}"
