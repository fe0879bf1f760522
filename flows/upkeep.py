"""What `shardmill serve` does beside starting runs, so that Prefect's record of them stays true.

A run whose process died with an earlier `serve` is an *orphan*. Left as Running, it would hold its deployment's one
concurrency slot for ever.
"""

import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import StateType
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed, Scheduled

from shardmill.flows.leftovers import ACTIVE_STATES, clear_leftovers, find
from shardmill.flows.run_locks import Attempt, dead_attempts
from shardmill.options.secrets import without_secrets

_POLL_SECONDS = 5.0
_TIME_TO_START = timedelta(minutes=3)  # The process of a Pending run has begun it by then.


def drop_missed_runs(deployments: list[UUID]) -> None:
    """Delete the runs that came due while nothing served them. A `serve` that is killed can't pause its schedules."""
    overdue = {
        "state": {"type": {"any_": [StateType.SCHEDULED]}},
        "expected_start_time": {"before_": datetime.now(UTC).isoformat()},
        "tags": {"all_": ["auto-scheduled"]},
    }
    with get_client(sync_client=True) as client:
        while missed := [run for run in _runs_of(client, deployments, overdue) if _is_missed(run)]:
            for run in missed:
                client.delete_flow_run(run["id"])


def _is_missed(run: dict[str, Any]) -> bool:
    return bool(run["auto_scheduled"] and not run["run_count"])  # Otherwise a user has asked for it, or for its retry.


class Upkeep:
    """Looks after the runs of some deployments, from `run` until `stopped` is set."""

    def __init__(self, deployments: list[UUID]) -> None:
        self.stopped = threading.Event()
        self._deployments = deployments
        self._started_at = datetime.now(UTC)
        self._suspected: set[UUID] = set()  # These deployments seemed to have a leaked slot at the last look.

    def run(self) -> None:
        while True:
            # If the server can't be reached, or something was deleted just now, the next look will do.
            with suppress(httpx.HTTPError, ObjectNotFound), get_client(sync_client=True) as client:
                self.look(client)
            if self.stopped.wait(_POLL_SECONDS):
                return

    def look(self, client: SyncPrefectClient) -> None:
        for attempt in dead_attempts():
            with suppress(ObjectNotFound):  # It may be another server's run.
                _end_orphan(client, attempt)
        self._remove_secrets(client)
        active = _runs_of(client, self._deployments, {"state": {"type": {"any_": ACTIVE_STATES}}})
        for run in active:
            if self._was_never_started(run):
                message = "The serve that was to start it has ended."
                client.set_flow_run_state(run["id"], Scheduled(message=message), force=True)
        busy = {UUID(run["deployment_id"]) for run in active}
        self._suspected -= busy
        for deployment in set(self._deployments) - busy:
            self._free_leaked_slot(client, deployment)

    def _was_never_started(self, run: dict[str, Any]) -> bool:
        """Return whether an earlier `serve` took a run and left it Pending.

        It has no lock yet, so nothing proves that its process is gone. So it is scheduled again, and not ended.
        """
        taken_at = datetime.fromisoformat(run["state"]["timestamp"])
        is_overdue = datetime.now(UTC) - taken_at > _TIME_TO_START
        return bool(run["state_type"] == StateType.PENDING and taken_at < self._started_at and is_overdue)

    def _free_leaked_slot(self, client: SyncPrefectClient, deployment: UUID) -> None:
        """A server that was restarted has forgotten which run holds a slot, and so never frees it."""
        limit = client.read_deployment(deployment).global_concurrency_limit
        if not limit or not limit.active_slots:
            self._suspected.discard(deployment)
        elif deployment in self._suspected:
            client.update_global_concurrency_limit(limit.name, GlobalConcurrencyLimitUpdate(active_slots=0))
        else:  # A slot is also taken just before its run leaves Scheduled, so one look is no proof of a leak.
            self._suspected.add(deployment)

    def _remove_secrets(self, client: SyncPrefectClient) -> None:
        """Remove secrets from runs that haven't started. They get there only if validation was switched off."""
        for state in (StateType.SCHEDULED, StateType.CANCELLED):
            unstarted = {"state": {"type": {"any_": [state]}}, "start_time": {"is_null_": True}}
            for run in _runs_of(client, self._deployments, unstarted):
                cleaned = without_secrets(run["parameters"])
                if cleaned != run["parameters"]:
                    client.update_flow_run(run["id"], parameters=cleaned)


def _end_orphan(client: SyncPrefectClient, attempt: Attempt) -> None:
    """Give a run whose process is gone its final state, if it lacks one. Its retry has another process, and is left."""
    run = client.read_flow_run(attempt.run_id)
    if run.run_count == attempt.run_count:
        message = "Its process is gone. Finished shards are kept."
        is_cancelled = run.state_type in (StateType.CANCELLING, StateType.CANCELLED)
        if run.state_type in (StateType.RUNNING, StateType.CANCELLING):
            client.set_flow_run_state(run.id, (Cancelled if is_cancelled else Crashed)(message=message), force=True)
        clear_leftovers(client, run.id, StateType.CANCELLED if is_cancelled else StateType.CRASHED)
    attempt.path.unlink(missing_ok=True)


def _runs_of(client: SyncPrefectClient, deployments: list[UUID], flow_runs: dict[str, Any]) -> list[dict[str, Any]]:
    ids = {"any_": [str(deployment) for deployment in deployments]}
    return find(client, "flow_runs", flow_runs=flow_runs | {"deployment_id": ids}, sort="EXPECTED_START_TIME_DESC")
