"""The executor that runs a flow's steps on Dask, and shows them in Prefect's UI."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from typing import TypeVar

from prefect.client.schemas import StateType

from shardmill.flows.clusters.base import Cluster
from shardmill.flows.clusters.checks import check_workers
from shardmill.flows.clusters.lazy import LazyCluster
from shardmill.flows.leftovers import DASHBOARD
from shardmill.flows.pool import DaskPool
from shardmill.flows.reporter import PrefectReporter
from shardmill.flows.task_runs import StepDisplay, TaskRun
from shardmill.flows.tries import DaskTries
from shardmill.options import RunOptions
from shardmill.options.run import has_local_workers
from shardmill.storage import Location
from shardmill.tasks.build.publish import PlanAgain
from shardmill.tasks.run.executor import Executor, Pool, Requirements

T = TypeVar("T")


class DaskExecutor(Executor):
    """The executor that a flow hands to a build, a verification or an export.

    It connects to the cluster when a step first has work, and closes it after the last. A `shared` cluster stays open,
    since it is a workflow's or a command's.
    """

    def __init__(self, options: RunOptions, reporter: PrefectReporter, shared: LazyCluster | None = None) -> None:
        super().__init__(options)
        self._reporter = reporter
        self._shared = shared
        # These are set only within `same_workers`.
        self._until_last_step: ExitStack | None = None
        self._lazy_cluster: LazyCluster | None = None
        self._checked: Requirements | None = None

    def call(self, name: str, function: Callable[[], T]) -> T:
        task_run = TaskRun(self._reporter, name, name)
        try:
            result = super().call(name, function)
        except PlanAgain:
            task_run.set_state(StateType.CANCELLED, "The dataset changed, so the build is planned again.")
            raise
        except BaseException as error:
            task_run.end(error)
            raise
        task_run.end(None)
        return result

    @contextmanager
    def same_workers(self) -> Iterator[None]:
        try:
            with ExitStack() as stack:
                self._until_last_step = stack
                self._lazy_cluster = self._shared or stack.enter_context(closing(LazyCluster(self.options)))
                yield
        finally:
            self._until_last_step = self._lazy_cluster = self._checked = None

    @contextmanager
    def start(self, name: str, tasks: int, requirements: Requirements) -> Iterator[Pool]:
        with self.same_workers() if self._lazy_cluster is None else nullcontext():
            cluster = self._connect(tasks, requirements)
            with closing(DaskTries(cluster, name, self.options, requirements)) as tries:
                if not tries.slots:  # They may be in a queue, and a cluster that adapts grows only once it has tasks.
                    self._reporter.note("Waiting for a Dask worker to join.")
                display = StepDisplay(self._reporter, name, tasks)
                try:
                    yield DaskPool(tries, display, self.budget, self.options)
                except BaseException as error:
                    display.close(error)
                    raise
                display.close(None)

    def _connect(self, tasks: int, requirements: Requirements) -> Cluster:
        assert self._lazy_cluster is not None and self._until_last_step is not None
        scheduler_file = self.options.scheduler_file
        if scheduler_file and self._checked is None and not Location(scheduler_file).stat():
            self._reporter.note(f"Looking for the scheduler file {scheduler_file}.")
        cluster = self._lazy_cluster.get(tasks)
        if self._checked is None:
            with suppress(KeyError):  # A scheduler may have no dashboard.
                self._until_last_step.enter_context(self._reporter.linked(cluster.dashboard_link, DASHBOARD))
        if requirements is not self._checked:
            self._checked = requirements
            if has_local_workers(self.options):  # Local workers reach whatever this process does.
                requirements = Requirements(reads=[], memory=requirements.memory)
            check_workers(cluster, requirements, self.options.stall_timeout)
        return cluster
