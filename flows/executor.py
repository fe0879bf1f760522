"""Run a step's units on Dask, and show each as a Prefect task.

A *step* is a set of *units* of work that run side by side, such as the shards of a build. A `Task` takes one unit
through its *tries*.

The Prefect task stays in the flow's process, on a thread of its own, and waits on a plain Dask future. prefect-dask's
task runner costs five times the CPU for each task, starts a Prefect server in every worker, and leaves a task Running
for ever when its worker dies.
"""

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import distributed
import prefect
from distributed import Client, KilledWorker
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.runtime import task_run
from prefect.states import Cancelled, Failed

from shardmill.common.text import inert
from shardmill.errors import Abandoned, ShardmillError, Stalled, TransientError, WorkerDied
from shardmill.flows import cluster, local_cluster, worker
from shardmill.flows.reporter import PrefectReporter
from shardmill.options import RunOptions
from shardmill.options.budget import Budget
from shardmill.tasks.build.publish import PlanAgain
from shardmill.tasks.run.executor import Executor, Pool, Requirements
from shardmill.tasks.run.task import Outcome, Task

T = TypeVar("T")

_TASKS_PER_SLOT = 2  # With two, a worker has its next task at hand when it finishes one.
_MAX_IN_FLIGHT = 1024
_RECOUNT_SECONDS = 2  # Workers may join and leave, so they are counted again this often.
_POLL_SECONDS = 0.5
_CANCEL_SECONDS = 5
_WORKER_START_SECONDS = 20  # A try that no worker has begun gets this long on top of --stall-timeout.
_SCHEDULER_LOST = "the Dask scheduler was lost. Run the same command again: finished shards are kept."


class DaskExecutor(Executor):
    """The executor that a flow hands to a build, a verification or an export.

    It connects to the cluster when a step first has work. `early_client` belongs to a local cluster that the command
    has already begun to start.
    """

    def __init__(self, options: RunOptions, reporter: PrefectReporter, early_client: Client | None = None) -> None:
        super().__init__(options)
        self._reporter = reporter
        self._early_client = early_client
        # These are set only within `same_workers`, whose end closes the connection.
        self._connection: ExitStack | None = None
        self._client: Client | None = None

    def call(self, name: str, function: Callable[[], T]) -> T:
        """Run the function here as a Prefect task. Its result may be large, so it is kept out of Prefect's hands."""
        call_here = super().call
        outcome: Future[T] = Future()

        @prefect.task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)
        def run() -> Any:
            try:
                outcome.set_result(call_here(name, function))
            except (ShardmillError, PlanAgain) as error:  # If it were raised, Prefect would log it with a traceback.
                outcome.set_exception(error)
                return Failed(message="The flow run says why.")
            return None

        state = run(return_state=True)
        if outcome.done():
            return outcome.result()
        return cast(T, state.result())  # This raises the unexpected error that ended the task.

    @contextmanager
    def same_workers(self) -> Iterator[None]:
        """Keep one connection, and so one set of workers, for all steps that start within this block."""
        try:
            with ExitStack() as connection:
                self._connection = connection
                yield
        finally:
            self._connection = None
            self._client = None

    @contextmanager
    def start(self, name: str, tasks: int, requirements: Requirements) -> Iterator[Pool]:
        with self.same_workers() if self._connection is None else nullcontext():
            client = self._connect(tasks, requirements)
            with closing(_DaskPool(client, name, self.budget, self.options, requirements)) as pool:
                yield pool

    def _connect(self, tasks: int, requirements: Requirements) -> Client:
        """Return the client that an earlier step has left, with enough workers for this one, or else a new one."""
        if self._client is not None:
            local_cluster.grow(self._client, self.options, self.budget, tasks)
            return self._client
        assert self._connection is not None
        connecting = cluster.connect(
            self.options,
            self.budget,
            tasks=tasks,
            requirements=requirements,
            reporter=self._reporter,
            early_client=self._early_client,
        )
        self._client = self._connection.enter_context(connecting)
        return self._client


class _DaskPool(Pool):
    """Runs the tasks of one step. Each is a Prefect task, whose retries are the unit's tries on Dask."""

    def __init__(
        self, client: Client, name: str, budget: Budget, options: RunOptions, requirements: Requirements
    ) -> None:
        super().__init__(budget, options)
        self._client = client
        self._tries = _DaskTries(client, name, budget, options.stall_timeout, requirements.packages)
        self._threads = ThreadPoolExecutor(_MAX_IN_FLIGHT, thread_name_prefix="shardmill-task")
        self._running: dict[Future[Any], Task] = {}
        self._capacity = 0
        self._counted_at = -math.inf
        self._prefect_task = _make_prefect_task(name, self._tries.run, retries=options.retries)

    def capacity(self) -> int:
        if time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
            slots = max(self._count_slots(), 1)
            self._capacity = min(_TASKS_PER_SLOT * slots, _MAX_IN_FLIGHT)
            self._counted_at = time.monotonic()
        return self._capacity

    def submit(self, task: Task, on_end: Callable[[Task], None]) -> None:
        def run_prefect_task() -> None:
            self._prefect_task(task, return_state=True)

        def end(future: Future[Any]) -> None:
            del self._running[future]
            on_end(task)

        _forget_ended_tasks()
        # The copy of the context makes the task part of the flow run. Prefect's own `submit` does the same, but it
        # keeps an object for each task until the flow ends.
        future = self._threads.submit(copy_context().run, run_prefect_task)
        self._running[future] = task
        future.add_done_callback(end)

    def close(self) -> None:
        """Cancel the tasks that are still running, and give each a moment to record that."""
        running = self._running.copy()
        for task in running.values():
            task.cancelled.set()
        for future in running:
            wait([future], timeout=_CANCEL_SECONDS)
        self._threads.shutdown(wait=False)

    def _count_slots(self) -> int:
        """Return how many units the cluster can run at once."""
        if not _is_connected(self._client):
            return 0
        workers = cluster.workers_of(self._client).values()
        return sum(self.budget.units_at_once(info["nthreads"], info["memory_limit"]) for info in workers)


def _make_prefect_task(name: str, run_try: Callable[[Task], Outcome[Any]], *, retries: int) -> prefect.Task[..., Any]:
    # A Task is safe as a parameter, since Prefect neither walks nor stores an object of a class that it doesn't know.
    def run_on_dask(task: Task) -> Any:
        try:
            return task.try_once(run_try)
        except ShardmillError as error:
            if task.may_retry:
                raise
            if task.cancelled.is_set():
                return Cancelled(message="The run was stopped.")
            return Failed(message=str(error))

    def run_name(parameters: dict[str, Any]) -> str:
        return inert(parameters["task"].unit.label)

    def may_retry(*_: Any, **__: Any) -> bool:
        task: Task = task_run.parameters["task"]
        return task.may_retry

    return prefect.Task(
        run_on_dask,
        name=name,
        task_run_name=cast(Any, run_name),
        retries=retries,
        retry_condition_fn=may_retry,
        cache_policy=NO_CACHE,
        persist_result=False,
    )


def _forget_ended_tasks() -> None:
    """Drop the kilobytes that Prefect keeps of each task, mostly to draw arrows between tasks. Ours have none."""
    if context := FlowRunContext.get():
        context.run_results.clear()
        context.task_run_assets.clear()


@dataclass
class _Try:
    """One try of a unit that has been sent to Dask."""

    task: Task
    alive_at: float  # When it last showed that it is alive.
    worker_address: str | None = None  # It is None until a worker has begun the try.


class _DaskTries:
    """Sends tries to Dask, follows the reports of the workers, and gives up any try that stalls.

    Many threads call `run` at once, each for its own task.
    """

    def __init__(
        self, client: Client, step_name: str, budget: Budget, stall_timeout: float, packages: Mapping[str, str]
    ) -> None:
        self._client = client
        self._step_name = step_name
        self._budget = budget
        self._stall_timeout = stall_timeout
        self._packages = packages
        self._tries: dict[str, _Try] = {}  # The keys are the tries' ids.
        self._worker_reported_at: dict[str, float] = {}
        self._any_reported_at = -math.inf
        self._avoided_workers: set[str] = set()  # They have stalled, and are not ours to replace.
        self._topic = f"shardmill-{_random_id()}"
        client.subscribe_topic(self._topic, self._on_report)

    def run(self, task: Task) -> Outcome[Any]:
        """Run one try of the task on a worker, and wait for its outcome."""
        if not _is_connected(self._client):  # Retries on a closed client would all fail at once.
            raise ShardmillError(_SCHEDULER_LOST)
        try_id = _random_id()
        assignment = worker.Assignment(
            work=task.work,
            budget=replace(self._budget, deaths=task.deaths),
            topic=self._topic,
            try_id=try_id,
            stall_timeout=self._stall_timeout,
            packages=self._packages,
        )
        allowed_workers = self._allowed_workers()
        current = _Try(task, alive_at=time.monotonic())
        self._tries[try_id] = current
        key = (self._step_name, task.unit.label, try_id)
        future = self._client.submit(worker.run, assignment, key=key, workers=allowed_workers)
        try:
            return self._wait_for(current, future)
        except (KilledWorker, WorkerDied):
            raise WorkerDied("its worker died, most likely for want of memory.") from None
        except (Abandoned, worker.Stopped):
            raise TransientError("its worker gave it up, since it had stalled or the worker was closing.") from None
        except CancelledError as error:
            # When the scheduler is lost, Dask's reason is scheduler-connection-lost or scheduler-restart.
            blames_scheduler = "scheduler" in str(getattr(error, "reason", ""))
            if blames_scheduler or not _is_connected(self._client):
                raise ShardmillError(_SCHEDULER_LOST) from None
            raise TransientError("Dask cancelled its task.") from None
        finally:
            del self._tries[try_id]
            future.release()  # If the try is still running, this is how its worker learns that it is not wanted.

    def _allowed_workers(self) -> list[str] | None:
        """Return the workers that have not stalled, or None for any worker."""
        if not self._avoided_workers:
            return None
        return list(cluster.workers_of(self._client).keys() - self._avoided_workers) or None

    def _wait_for(self, current: _Try, future: distributed.Future[Any]) -> Outcome[Any]:
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        while not current.task.cancelled.is_set():
            if done.wait(_POLL_SECONDS) or future.done() or not _is_connected(self._client):
                break
            self._give_up_if_stalled(current, future)
        if not future.done():
            current.task.check_wanted()
            raise ShardmillError(_SCHEDULER_LOST)
        outcome: Outcome[Any] = future.result()
        return outcome

    def _on_report(self, event: tuple[float, list[Any]]) -> None:
        _, fields = event
        report = worker.Report(*fields)
        current = self._tries.get(report.try_id)
        if current is None:  # A report may arrive after the result.
            return
        now = time.monotonic()
        current.task.report(report.size, report.tokens)
        current.worker_address = report.worker_address
        current.alive_at = now
        self._worker_reported_at[report.worker_address] = now
        self._any_reported_at = now

    def _give_up_if_stalled(self, current: _Try, future: distributed.Future[Any]) -> None:
        if current.worker_address is None:
            self._give_up_if_queue_stalled(current, future)
        elif time.monotonic() - current.alive_at >= self._stall_timeout:
            self._give_up(current, future, current.worker_address)

    def _give_up_if_queue_stalled(self, current: _Try, future: distributed.Future[Any]) -> None:
        """Check a try that no worker has begun. It may wait for as long as the work ahead of it moves."""
        now = time.monotonic()
        limit = self._stall_timeout + _WORKER_START_SECONDS
        if now - current.alive_at < limit:
            return
        address = self._worker_holding(future)
        if address is None:
            queue_alive_at = self._any_reported_at
        else:
            queue_alive_at = self._worker_reported_at.get(address, -math.inf)
        if now - queue_alive_at < limit:
            current.alive_at = queue_alive_at
            return
        if not cluster.workers_of(self._client):
            raise ShardmillError(
                f"Dask had no worker for {limit:g} s. Start one, or raise --stall-timeout to wait longer."
            )
        self._give_up(current, future, address)

    def _worker_holding(self, future: distributed.Future[Any]) -> str | None:
        """Return the worker that the scheduler has given this future's task to, if any."""
        for address, keys in self._client.processing().items():
            if future.key in keys:
                return str(address)
        return None

    def _give_up(self, current: _Try, future: distributed.Future[Any], worker_address: str | None) -> None:
        """Cancel a stalled try, replace or avoid its worker, and raise."""
        future.cancel()
        if worker_address is not None:
            if local_cluster.replace_worker(self._client, worker_address):
                self._restart_waiting_clocks()
            else:
                self._avoided_workers.add(worker_address)
        raise Stalled(inert(current.task.unit.label), self._stall_timeout)

    def _restart_waiting_clocks(self) -> None:
        """Give the tries that have not begun their full time again. They may have waited behind a stalled one."""
        now = time.monotonic()
        for other in list(self._tries.values()):
            if other.worker_address is None:
                other.alive_at = now


def _is_connected(client: Client) -> bool:
    return bool(client.status == "running")


def _random_id() -> str:
    return secrets.token_hex(6)
