"""Send tries of units to Dask, follow the workers' reports, and give up any try that stalls.

One thread does that for all tries, a batch at a time: it calls `send`, and then `poll` until they have ended.
"""

import math
import pickle
import secrets
import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
from distributed import Future, KilledWorker

from shardmill.common.text import inert, parse_size
from shardmill.errors import Abandoned, ShardmillError, Stalled, TransientError, WorkerDied
from shardmill.flows import worker
from shardmill.flows.clusters.base import SCHEDULER_LOST, Census, Cluster
from shardmill.options import RunOptions
from shardmill.options.budget import Budget
from shardmill.tasks.run.executor import Requirements
from shardmill.tasks.run.task import Outcome, Task

_CENSUS_SECONDS = 2  # Workers may join and leave, so they are counted again this often.
_LEAST_ANSWER_SECONDS = 60  # The scheduler has this long to answer, or --stall-timeout if that is longer.
_WORKER_START_SECONDS = 20  # A try that no worker has begun gets this long on top of --stall-timeout.
_LEAST_REPORT_SECONDS = 0.5
_REPORTS_A_SECOND = 100  # Many workers each report less often, to stay at about this many in all.
_MOST_WORKERS_OF_TRY = 4  # Dask begins a task again whenever its worker leaves, and would for ever.

Result = Outcome[Any] | Exception


@dataclass
class _Try:
    """One try of a unit that has been sent to Dask."""

    task: Task
    alive_at: float  # When it last showed that it is alive.
    future: Future[None] | None = None  # It is None only while the try is being sent.
    worker_address: str | None = None  # It is None while no worker is running the try.
    begun_on: set[str] = field(default_factory=set)
    outcome: bytes | None = None


class DaskTries:
    """The tries of one step that are in flight. Call `close` to cancel them."""

    def __init__(self, cluster: Cluster, step_name: str, options: RunOptions, requirements: Requirements) -> None:
        self._cluster = cluster
        self._step_name = step_name
        self._budget = Budget(parse_size(options.worker_memory))
        self._stall_timeout = options.stall_timeout
        self._requirements = requirements
        self._tries: dict[str, _Try] = {}  # The keys are the tries' ids.
        self._all_have_outcomes = threading.Event()
        self._worker_reported_at: dict[str, float] = {}
        self._any_reported_at = -math.inf
        self._avoided_workers: set[str] = set()  # They have stalled, and are not ours to replace.
        self._topic = f"shardmill-{_random_id()}"
        cluster.client.subscribe_topic(self._topic, self._on_report)
        self._census = self._take_census(keys=[])
        self._counted_at = time.monotonic()
        self.slots = self._count_slots()
        """How many units the cluster can run at once."""

    def send(self, tasks: list[Task]) -> None:
        """Begin a try of each task."""
        if not self._cluster.is_connected:  # A closed client would raise an error of its own.
            raise ShardmillError(SCHEDULER_LOST)
        now = time.monotonic()
        tries = {_random_id(): _Try(task, alive_at=now) for task in tasks}
        self._tries.update(tries)  # A report may come before `map` returns.
        allowed_workers = list(self._census.workers.keys() - self._avoided_workers) if self._avoided_workers else []
        futures = self._cluster.client.map(
            worker.run,
            [cloudpickle.dumps(self._assignment(try_id, current.task)) for try_id, current in tries.items()],
            [worker.code_version()] * len(tries),
            key=[(self._step_name, current.task.unit.label, try_id) for try_id, current in tries.items()],
            pure=False,
            workers=allowed_workers or None,
            allow_other_workers=bool(allowed_workers),  # They may all leave.
        )
        for current, future in zip(tries.values(), futures, strict=True):
            current.future = future

    def begun(self) -> list[Task]:
        """Return the tasks whose try a worker is running."""
        return [current.task for current in self._tries.values() if current.worker_address]

    def poll(self, seconds: float) -> list[tuple[Task, Result]]:
        """Wait so long, or until every try has succeeded. Return the tries that have ended, with what came of each."""
        self._all_have_outcomes.wait(seconds)
        self._all_have_outcomes.clear()
        results = {try_id: result for try_id, current in self._tries.items() if (result := self._result_of(current))}
        ended = self._remove(results)
        if self._tries and not self._cluster.is_connected:
            raise ShardmillError(SCHEDULER_LOST)
        if self._tries and time.monotonic() - self._counted_at >= _CENSUS_SECONDS:
            ended += self._remove(self._find_stalled())
        return ended

    def close(self) -> None:
        self._remove(dict.fromkeys(self._tries, ShardmillError("the run was stopped.")))
        if self._cluster.is_connected:
            self._cluster.client.unsubscribe_topic(self._topic)
            with suppress(ShardmillError):
                self._cluster.census(timeout=_CENSUS_SECONDS, spent_topic=self._topic)

    def _assignment(self, try_id: str, task: Task) -> worker.Assignment:
        report_seconds = max(self.slots / _REPORTS_A_SECOND, _LEAST_REPORT_SECONDS)
        return worker.Assignment(
            work=task.work,
            budget=replace(self._budget, deaths=task.deaths),
            topic=self._topic,
            try_id=try_id,
            stall_timeout=self._stall_timeout,
            report_seconds=min(report_seconds, self._stall_timeout / 10),
            packages=self._requirements.packages,
            needed_memory=self._requirements.memory,
        )

    def _on_report(self, event: tuple[float, list[Any]]) -> None:
        """Take in a worker's report. This runs on the thread of Dask's client."""
        _, fields = event
        report = worker.Report(*fields)
        now = time.monotonic()
        if report.is_last:  # If the worker had stalled, it is free again.
            self._avoided_workers.discard(report.worker_address)
        current = self._tries.get(report.try_id)
        if current is None:  # It was given up.
            return
        current.task.report(report.size, report.tokens)
        current.alive_at = now
        current.worker_address = report.worker_address
        current.begun_on.add(report.worker_address)
        self._worker_reported_at[report.worker_address] = now
        self._any_reported_at = now
        if report.outcome is not None:
            current.outcome = report.outcome
            if all(other.outcome is not None for other in list(self._tries.values())):
                self._all_have_outcomes.set()

    def _result_of(self, current: _Try) -> Result | None:
        """Return what came of a try, or None if it hasn't ended."""
        assert current.future is not None
        if current.outcome is not None:
            outcome: Outcome[Any] = pickle.loads(current.outcome)
            return outcome
        if len(current.begun_on) > _MOST_WORKERS_OF_TRY:
            return TransientError("its workers kept leaving before it was done. Give them a longer time limit.")
        if current.future.status not in ("error", "cancelled"):
            return None
        try:
            current.future.result()
        except (Exception, CancelledError) as error:
            return self._as_our_error(error)
        return None

    def _as_our_error(self, error: Exception) -> Exception:
        if isinstance(error, KilledWorker | WorkerDied):
            return WorkerDied("its worker died, most likely for want of memory.")
        if isinstance(error, Abandoned | worker.Stopped):
            return TransientError("its worker gave it up, since it had stalled or the worker was closing.")
        if not self._cluster.is_connected:
            return ShardmillError(SCHEDULER_LOST)
        if isinstance(error, CancelledError):
            # When the scheduler is lost, Dask's reason is scheduler-connection-lost or scheduler-restart.
            blames_scheduler = "scheduler" in str(getattr(error, "reason", ""))
            return ShardmillError(SCHEDULER_LOST) if blames_scheduler else TransientError("Dask cancelled its task.")
        return error

    def _remove(self, results: dict[str, Result]) -> list[tuple[Task, Result]]:
        ended = []
        for try_id, result in results.items():
            current = self._tries.pop(try_id)
            if current.future is not None:
                current.future.release()  # If the try is still running, this is how its worker learns to stop.
            ended.append((current.task, result))
        return ended

    # Workers that leave or stall

    def _take_census(self, keys: list[Any]) -> Census:
        timeout = max(self._stall_timeout, _LEAST_ANSWER_SECONDS)
        return self._cluster.census(timeout, keys, spent_topic=self._topic)

    def _count_slots(self) -> int:
        workers = self._census.workers.values()
        return sum(self._budget.units_at_once(info.threads, info.memory_limit) for info in workers)

    def _find_stalled(self) -> dict[str, Result]:
        """Count the workers again, and return the tries to give up, by id."""
        now = self._counted_at = time.monotonic()
        limit = self._stall_timeout + _WORKER_START_SECONDS
        overdue = {
            try_id: current.future.key
            for try_id, current in self._tries.items()
            if current.future is not None and current.worker_address is None and now - current.alive_at >= limit
        }
        self._census = self._take_census(list(overdue.values()))
        self.slots = self._count_slots()
        if not self._census.workers and self._cluster.expects_workers():
            self._any_reported_at = now

        stalled: dict[str, str | None] = {}  # the worker that holds each, if any
        for try_id, current in self._tries.items():
            address = current.worker_address
            if try_id in overdue and address is None:
                holder = self._census.holders.get(overdue[try_id])
                # It may wait for as long as the work ahead of it moves.
                queue_alive_at = self._worker_reported_at.get(holder, -math.inf) if holder else self._any_reported_at
                current.alive_at = max(current.alive_at, queue_alive_at)
                if now - current.alive_at >= limit:
                    stalled[try_id] = holder
            elif address and address not in self._census.workers and current.alive_at < now:
                current.worker_address = None  # Its worker has left, and Dask will give it to another.
                current.alive_at = now
            elif address and now - current.alive_at >= self._stall_timeout:
                stalled[try_id] = address
        if stalled and not self._census.workers:
            raise ShardmillError(
                f"Dask had no worker for {limit:g} s. Start one, or raise --stall-timeout to wait longer."
            )
        for address in set(filter(None, stalled.values())):
            self._deal_with_stalled_worker(address)
        return {try_id: Stalled(inert(self._tries[try_id].task.unit.label), self._stall_timeout) for try_id in stalled}

    def _deal_with_stalled_worker(self, address: str) -> None:
        if not self._cluster.replace_worker(address):
            self._avoided_workers.add(address)
            return
        # The tries that have not begun get their full time again. They may have waited behind the stalled one.
        for current in self._tries.values():
            if current.worker_address is None:
                current.alive_at = time.monotonic()


def _random_id() -> str:
    return secrets.token_hex(6)
