"""One Prefect task for each unit, in the flow's process, each waiting on a plain Dask future.

prefect-dask's task runner costs five times the CPU a task, starts a Prefect server in every worker, and
leaves a task Running for ever when its worker dies.
"""

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import prefect
from distributed import Client, KilledWorker
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.runtime import task_run
from prefect.states import Cancelled, Failed

from shardmill.common.text import inert
from shardmill.errors import ShardmillError, TransientError, WorkerDied
from shardmill.flows import cluster, local_cluster, worker
from shardmill.flows.reporter import PrefectReporter
from shardmill.options import RunOptions
from shardmill.options.budget import Budget
from shardmill.tasks.build.publish import PlanAgain
from shardmill.tasks.run.executor import Executor, Outcome, Pool, Requirements, Task, stalled

T = TypeVar("T")
MOST_IN_FLIGHT = 1024
_START_SECONDS = 20  # for a worker to start, on top of --stall-timeout
_LOST = "the Dask scheduler was lost. Run the same command again: finished shards are kept."


class DaskExecutor(Executor):
    def __init__(self, options: RunOptions, reporter: PrefectReporter, local: Client | None = None) -> None:
        """`local` is of a cluster that the command has already begun to start."""
        super().__init__(options)
        self._reporter, self._local = reporter, local
        self._shared: ExitStack | None = None
        self._client: Client | None = None

    def call(self, name: str, function: Callable[[], T]) -> T:
        """As a Prefect task, but with its result, which may be large, kept out of Prefect's hands."""
        outcome: Future[T] = Future()

        @prefect.task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)
        def run() -> Any:
            try:
                return outcome.set_result(super(DaskExecutor, self).call(name, function))
            except (ShardmillError, PlanAgain) as error:  # Prefect would log it, with a traceback
                outcome.set_exception(error)
                return Failed(message="The flow run says why.")

        state = run(return_state=True)
        return outcome.result() if outcome.done() else cast(T, state.result())

    @contextmanager
    def same_workers(self) -> Iterator[None]:
        try:
            with ExitStack() as self._shared:
                yield
        finally:
            self._shared = self._client = None

    @contextmanager
    def start(self, name: str, tasks: int, requirements: Requirements) -> Iterator[Pool]:
        with nullcontext() if self._shared else self.same_workers():
            assert self._shared
            if self._client:
                local_cluster.grow(self._client, self.options, self.budget, tasks)
            else:
                connection = cluster.connect(
                    self.options, self.budget, tasks, requirements, self._reporter, self._local
                )
                self._client = self._shared.enter_context(connection)
            with closing(_DaskPool(self._client, name, self.budget, self.options)) as pool:
                yield pool


@dataclass
class _Try:
    task: Task
    moved: float
    worker: str | None = None  # once it has started


class _DaskPool(Pool):
    def __init__(self, client: Client, name: str, budget: Budget, options: RunOptions) -> None:
        super().__init__(budget, options)
        self._client, self._name = client, name
        self._running: dict[str, tuple[Task, Any]] = {}
        self._tries: dict[str, _Try] = {}  # by token
        self._moved: dict[str | None, float] = {}  # when each worker last reported, and under None, when any did
        self._avoided: set[str] = set()  # stalled workers that are not ours to replace
        self._capacity, self._counted = 0, 0.0
        self._topic = f"shardmill-{secrets.token_hex(6)}"
        client.subscribe_topic(self._topic, lambda event: self._report(*event[1]))

        def run_on_dask(task: Task) -> Any:  # Prefect neither walks nor stores an object of a class it doesn't know
            try:
                return task.try_once(self._call)
            except ShardmillError as error:
                if task.may_retry:
                    raise
                return (
                    Cancelled(message="The run was stopped.") if task.cancelled.is_set() else Failed(message=str(error))
                )

        run_name: Any = lambda parameters: inert(parameters["task"].unit.label)  # noqa: E731
        self._prefect_task = prefect.Task(
            run_on_dask,
            name=name,
            task_run_name=run_name,
            retries=options.retries,
            retry_condition_fn=lambda *_, **__: task_run.parameters["task"].may_retry,
            cache_policy=NO_CACHE,
            persist_result=False,
        )

    def capacity(self) -> int:
        """Twice what can run at once, so that a worker has its next task when it finishes one."""
        if time.monotonic() - self._counted > 2:  # workers may join and leave
            workers = cluster.workers_of(self._client).values() if self._client.status == "running" else []
            slots = sum(self.budget.units_at_once(w["nthreads"], w["memory_limit"]) for w in workers)
            self._capacity, self._counted = min(max(2 * slots, 2), MOST_IN_FLIGHT), time.monotonic()
        return self._capacity

    def submit(self, task: Task, on_end: Callable[[Task], None]) -> None:
        def end(_: object) -> None:
            del self._running[task.unit.key]
            on_end(task)

        _forget_ended_tasks()
        future = self._prefect_task.submit(task)
        self._running[task.unit.key] = (task, future)
        future.add_done_callback(end)

    def close(self) -> None:
        running = list(self._running.values())
        for task, _ in running:
            task.cancelled.set()
        for _, future in running:
            future.wait(timeout=5)

    def _report(self, token: str, address: str, size: int, tokens: int) -> None:
        if found := self._tries.get(token):  # a report may arrive after the result
            found.task.report(size, tokens)
            found.worker = address
            found.moved = self._moved[address] = self._moved[None] = time.monotonic()

    def _check_moving(self, current: _Try, future: Any) -> None:
        now, limit, address = time.monotonic(), self.options.stall_timeout, current.worker
        if address is None:  # it is waiting, which is well for as long as the work before it moves
            limit += _START_SECONDS
        if now - current.moved < limit:
            return
        if address is None:
            address = next((worker for worker, keys in self._client.processing().items() if future.key in keys), None)
            if now - self._moved.get(address, -math.inf) < limit:
                current.moved = self._moved[address]
                return
            if not cluster.workers_of(self._client):
                raise ShardmillError(
                    f"Dask had no worker for {limit:g} s. Start one, or raise --stall-timeout to wait longer."
                )
        future.cancel()
        if address and local_cluster.replace_worker(self._client, address):
            for other in list(self._tries.values()):  # those that waited there are not to blame
                other.moved = other.moved if other.worker else now
        elif address:
            self._avoided.add(address)
        raise stalled(current.task.unit.label, self.options.stall_timeout)

    def _call(self, task: Task) -> Outcome[Any]:
        client, done, token = self._client, threading.Event(), secrets.token_hex(6)
        if client.status != "running":  # retries on a closed client would all fail at once
            raise ShardmillError(_LOST)
        assignment = worker.Assignment(task.work, replace(self.budget, deaths=task.deaths), self._topic, token)
        others = list(cluster.workers_of(client).keys() - self._avoided) if self._avoided else []
        current = self._tries[token] = _Try(task, time.monotonic())
        future = client.submit(worker.run, assignment, key=(self._name, task.unit.label, token), workers=others or None)
        try:
            future.add_done_callback(lambda _: done.set())
            while not (task.cancelled.is_set() or done.wait(0.5) or future.done()) and client.status == "running":
                self._check_moving(current, future)
            if not future.done():
                task.check_wanted()
                raise ShardmillError(_LOST)
            outcome: Outcome[Any] = future.result()
            return outcome
        except (KilledWorker, WorkerDied):
            raise WorkerDied("its worker died, most likely for want of memory.") from None
        except CancelledError as error:
            if client.status != "running" or "scheduler" in str(getattr(error, "reason", "")):
                raise ShardmillError(_LOST) from None
            raise TransientError("Dask cancelled its task.") from None
        finally:
            del self._tries[token]
            future.release()


def _forget_ended_tasks() -> None:
    """Prefect keeps kilobytes of each task until the flow ends, mostly to draw arrows between them. We have none."""
    if context := FlowRunContext.get():
        context.run_results.clear()
        context.task_run_assets.clear()
        getattr(context.task_runner, "_cancel_events", {}).clear()  # our tasks have their own
