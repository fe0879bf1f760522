"""A try on a real Dask worker may write only for as long as the flow wants it."""

import threading
import time
from contextlib import closing
from contextvars import copy_context
from dataclasses import dataclass, field
from types import SimpleNamespace

import cloudpickle
import pytest
from distributed import Client, LocalCluster

from shardmill.common.watchdog import around_write, beat, on_beat
from shardmill.errors import Abandoned, ShardmillError, Stalled, TransientError
from shardmill.flows import worker
from shardmill.flows.clusters.base import Cluster
from shardmill.flows.tries import DaskTries
from shardmill.options import RunOptions
from shardmill.options.budget import Budget
from shardmill.storage import Location
from shardmill.tasks.run.executor import Requirements
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.task import Outcome, Task
from tests.support.servers import wait_for

BUDGET = Budget(1 << 30)


@dataclass
class Scene:
    """What a test shares with its work. The worker is in this process, but it gets only a copy of the work."""

    folder: Location
    began: threading.Event = field(default_factory=threading.Event)
    may_go_on: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)
    contexts: list = field(default_factory=list)


scenes = []


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "use_one_thread", lambda: None)  # It would hold for this process's other tests.
    scenes.append(Scene(Location(str(tmp_path))))
    yield scenes[-1]
    scenes[-1].may_go_on.set()


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        memory_limit=None,
    ) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def client(cluster):
    """A client that joins by address, as with --scheduler, so that a stalled worker is not killed."""
    with closing(Client(cluster.scheduler_address, set_as_default=False)) as client:
        yield client


def write_twice(budget, on_progress):
    scene = scenes[-1]
    try:
        (scene.folder / "first").write(b"1")
        scene.contexts.append(copy_context())
        scene.began.set()
        scene.may_go_on.wait(60)
        beat()
        (scene.folder / "second").write(b"2")
        return Outcome(None)
    finally:
        scene.ended.set()


def work_steadily(budget, on_progress):
    for _ in range(30):
        time.sleep(0.1)
        beat()
    (scenes[-1].folder / "late").write(b"1")
    return Outcome(None)


def refuse_to_write(budget, on_progress):
    raise Abandoned


def arguments_for(work, stall_timeout=60):
    """Return the arguments of `worker.run`."""
    assignment = worker.Assignment(
        work,
        BUDGET,
        topic="reports",
        try_id="try",
        stall_timeout=stall_timeout,
        report_seconds=0.1,
        packages={},
        needed_memory=0,
    )
    return cloudpickle.dumps(assignment), worker.code_version()


def try_once(client, work, stall_timeout=60, packages=None):
    """Send one try as a flow does, and raise its error."""
    task = Task(SimpleNamespace(label="a shard"), work, retries=0, most_deaths=1, reporter=Reporter())
    requirements = Requirements(reads=[], packages=packages or {})
    with closing(DaskTries(Cluster(client), "step", RunOptions(stall_timeout=stall_timeout), requirements)) as tries:
        tries.send([task])
        ((_, result),) = wait_for(lambda: tries.poll(0.1), 60, every=0)
    if isinstance(result, Exception):
        raise result


def test_a_try_that_is_wanted_writes_but_the_threads_that_it_leaves_behind_do_not(client, scene):
    scene.may_go_on.set()
    future = client.submit(worker.run, *arguments_for(write_twice), pure=False)
    future.result(60)
    with pytest.raises(Abandoned):
        scene.contexts[0].run((scene.folder / "third").write, b"3")
    assert sorted(scene.folder.walk()) == ["first", "second"]


def test_a_worker_that_joins_late_with_another_tokenizers_does_no_work(client, scene):
    with pytest.raises(ShardmillError, match=r"a worker has tokenizers .*, and the flow has 0\.0\.2"):
        try_once(client, write_twice, packages={"tokenizers": "0.0.2"})
    assert not scene.folder.walk()


def test_a_cancelled_try_begins_no_further_write(cluster, client, scene):
    future = client.submit(worker.run, *arguments_for(write_twice), pure=False)
    assert scene.began.wait(60)
    future.release()
    wait_for(lambda: cluster.workers[0].state.tasks[future.key].state == "cancelled", 60)
    scene.may_go_on.set()
    assert scene.ended.wait(60)
    assert list(scene.folder.walk()) == ["first"]


def test_a_try_that_the_flow_gives_up_as_stalled_begins_no_further_write(client, scene):
    with pytest.raises(Stalled):
        try_once(client, write_twice, stall_timeout=2)
    scene.may_go_on.set()
    assert scene.ended.wait(60)
    assert list(scene.folder.walk()) == ["first"]


def test_a_stalled_try_stops_writing_before_it_hears_from_the_flow(client, scene):
    future = client.submit(worker.run, *arguments_for(write_twice, stall_timeout=2), pure=False)
    assert scene.began.wait(60)
    time.sleep(2.1)
    scene.may_go_on.set()
    with pytest.raises(Abandoned):
        future.result(60)
    assert list(scene.folder.walk()) == ["first"]


def test_a_try_that_beats_may_write_for_longer_than_the_stall_timeout(client, scene):
    try_once(client, work_steadily, stall_timeout=2)
    assert list(scene.folder.walk()) == ["late"]


def test_a_try_that_its_worker_gives_up_is_a_transient_fault(client, scene):
    with pytest.raises(TransientError, match="its worker gave it up"):
        try_once(client, refuse_to_write)


def run_and_compare_hooks(*arguments):
    before = on_beat.get(), around_write.get()
    worker.run(*arguments)
    return before == (on_beat.get(), around_write.get())


def test_a_try_leaves_no_hook_on_its_thread(client, scene):
    scene.may_go_on.set()
    assert client.submit(run_and_compare_hooks, *arguments_for(write_twice), pure=False).result(60)
