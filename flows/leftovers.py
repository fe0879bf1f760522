"""Clear away what an attempt at a run leaves in Prefect's UI when its process dies: its tasks, subflows and link."""

from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun, StateType

DASHBOARD = "Dask dashboard"
ACTIVE_STATES = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]
_UNFINISHED = {"state": {"type": {"any_": [*ACTIVE_STATES, StateType.SCHEDULED]}}}


def clear_leftovers(client: SyncPrefectClient, run_id: UUID, final_state: StateType) -> None:
    """Give the run's unfinished subflows and tasks this state, and remove the link to its dashboard."""
    state = {"state": {"type": final_state, "message": "Its run's process is gone."}, "force": True}
    of_run = {"id": {"any_": [str(run_id)]}}
    for subflow in find(client, "flow_runs", flow_runs={"parent_flow_run_id": of_run["id"]} | _UNFINISHED):
        _request(client, "POST", f"/flow_runs/{subflow['id']}/set_state", state)
        clear_leftovers(client, subflow["id"], final_state)
    for task in find(client, "task_runs", flow_runs=of_run, task_runs=_UNFINISHED):
        _request(client, "POST", f"/task_runs/{task['id']}/set_state", state)
    for artifact in find(client, "artifacts", flow_runs=of_run, artifacts={"type": {"any_": ["markdown"]}}):
        if artifact["description"] == DASHBOARD:
            _request(client, "DELETE", f"/artifacts/{artifact['id']}")


def clear_after_crash(flow: Any, flow_run: FlowRun, state: Any) -> None:
    """Clear a crashed run's leftovers. This is our flows' `on_crashed` hook, which `serve` or a worker calls."""
    with get_client(sync_client=True) as client:
        clear_leftovers(client, flow_run.id, StateType.CRASHED)


def find(client: SyncPrefectClient, what: str, **filters: Any) -> list[dict[str, Any]]:
    """Return the server's first page of the flow runs, task runs or artifacts that these filters match."""
    found: list[dict[str, Any]] = _request(client, "POST", f"/{what}/filter", filters).json()
    return found


def _request(client: SyncPrefectClient, method: Any, path: Any, body: Any = None) -> Any:
    return client.request(method, path, json=body).raise_for_status()
