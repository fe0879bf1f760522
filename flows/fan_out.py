"""One Prefect task for each piece of work, in the flow's process, each waiting on a plain Dask future.

prefect-dask's task runner costs five times the CPU a task, starts a Prefect server in every worker, and
leaves a task Running for ever when its worker dies.
"""

import queue
import random
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError
from typing import Any

from distributed import Client, KilledWorker
from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext

from shardmill.errors import PassingError, ShardmillError
from shardmill.flows.cluster import workers_of
from shardmill.flows.watcher import Watcher
from shardmill.flows.worker import OutOfMemory
from shardmill.text import inert

MOST_IN_FLIGHT = 1024
_FIRST_DELAY, _LONGEST_DELAY = 1.0, 60.0


class WorkerDied(PassingError):
    pass


class Work:
    """A call to make on a worker. Prefect sees only this handle, so it neither walks nor stores the arguments."""

    def __init__(self, label: str, call: Callable[["Work"], tuple[Any, ...]]) -> None:
        """`call` gives the function and its arguments, for each try anew."""
        self.label, self.call = label, call
        self.tries = self.deaths = 0
        self.result: Any = None
        self.error: BaseException | None = None
        self.woken = threading.Event()


class FanOut:
    def __init__(self, client: Client, name: str, retries: int, memory: int, watcher: Watcher) -> None:
        self._client, self._name, self._retries, self._memory, self._watcher = (client, name, retries, memory, watcher)
        self._stopped = threading.Event()
        self._waiting: deque[Work] = deque()

        def run_on_dask(work: Work) -> None:
            self._try(work)

        run_name: Any = lambda parameters: inert(parameters["work"].label)  # noqa: E731
        self._task = Task(
            run_on_dask,
            name=name,
            task_run_name=run_name,
            retries=retries,
            retry_condition_fn=lambda task, run, state: (
                isinstance(state.data, PassingError) and not self._stopped.is_set()
            ),
            cache_policy=NO_CACHE,
            persist_result=False,
        )

    def start_no_more(self) -> None:
        """Let what is running finish, so that its work is kept."""
        self._waiting.clear()

    def run(self, works: Iterable[Work], tick: Callable[[], None] = lambda: None) -> Generator[Work, None, None]:
        """Each piece of work as it ends, with its result or its error. Closing this stops the rest."""
        self._waiting.extend(works)
        running: dict[Work, Any] = {}
        ended: queue.SimpleQueue[Work] = queue.SimpleQueue()
        room, counted, ticked = 0, 0.0, 0.0
        try:
            while self._waiting or running:
                if time.monotonic() - counted > 2:  # workers may join and leave
                    room, counted = self._room(), time.monotonic()
                while self._waiting and len(running) < room:
                    work = self._waiting.popleft()
                    running[work] = self._task.submit(work)
                    running[work].add_done_callback(lambda _, work=work: ended.put(work))
                if time.monotonic() - ticked > 0.2:
                    ticked = time.monotonic()
                    tick()
                try:
                    work = ended.get(timeout=0.2)
                except queue.Empty:
                    continue
                future = running.pop(work)
                if work.result is None and work.error is None:
                    work.error = ShardmillError(f"Prefect couldn't run the task for {work.label}: {future.state}")
                _forget_finished_tasks()
                yield work
        finally:
            self._stopped.set()
            for work in running:
                work.woken.set()
            for future in running.values():
                future.wait(timeout=5)

    def _room(self) -> int:
        """Twice what can run at once, so that a worker has its next task when it finishes one."""
        slots = 0
        for worker in workers_of(self._client).values() if self._client.status == "running" else ():
            fitting = (worker["memory_limit"] or 2**62) // self._memory
            slots += max(min(worker["nthreads"], fitting), 1)
        return min(max(2 * slots, 2), MOST_IN_FLIGHT)

    def _try(self, work: Work) -> None:
        if work.tries:  # Prefect's own delay couldn't be cut short by Ctrl-C
            self._stopped.wait(min(_FIRST_DELAY * 2 ** (work.tries - 1), _LONGEST_DELAY) * random.uniform(0.5, 1.5))
        work.tries += 1
        try:
            work.result, work.error = self._call(work), None
        except Exception as error:
            work.error = error
            work.deaths += isinstance(error, WorkerDied)
            if isinstance(error, PassingError) and work.tries <= self._retries:
                self._watcher.warn(f"{inert(work.label)} will be tried again: {error}")
            raise

    def _call(self, work: Work) -> Any:
        lost = "the Dask scheduler was lost. Run the same command again: finished shards are kept."
        work.woken.clear()
        if self._stopped.is_set():
            raise ShardmillError("the run was stopped.")
        if self._client.status != "running":  # retries on a closed client would all fail at once
            raise ShardmillError(lost)
        future = self._client.submit(*work.call(work), key=(self._name, work.label, secrets.token_hex(4)))
        try:
            future.add_done_callback(lambda _: work.woken.set())
            while not work.woken.wait(2) and not future.done() and self._client.status == "running":
                pass
            if self._stopped.is_set() and not future.done():
                raise ShardmillError("the run was stopped.")
            if not future.done():
                raise ShardmillError(lost)
            return future.result()
        except (KilledWorker, OutOfMemory):
            raise WorkerDied("its worker died, most likely for want of memory.") from None
        except CancelledError as error:
            if self._client.status != "running" or "scheduler" in str(getattr(error, "reason", "")):
                raise ShardmillError(lost) from None
            raise PassingError("Dask cancelled its task.") from None
        finally:
            future.release()


def _forget_finished_tasks() -> None:
    """Prefect keeps every task's state for the flow's lifetime, to draw arrows between tasks. We have none."""
    if context := FlowRunContext.get():
        context.run_results.clear()
