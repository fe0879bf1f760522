"""`run.cluster` and `run.scheduler_file`. tests/clusters has the tests on Slurm."""

import pytest

from shardmill.errors import UsageError
from shardmill.flows.clusters import named
from shardmill.flows.clusters.lazy import LazyCluster
from shardmill.options import RunOptions
from tests.support.building import cli, column, counting, job, number_ids, write
from tests.support.servers import dask_scheduler, dask_worker, free_port

TEXTS = counting([7] * 40)
SEES = """
import os, dask
def f(batch):
    seen = f"{os.environ['MALLOC_ARENA_MAX']} {dask.config.get('distributed.worker.memory.pause')}"
    return {"seen": [seen] * len(batch["text"])}
"""


@pytest.mark.slow
def test_a_named_class_is_started_with_our_settings_and_may_adapt(api, tmp_path, output, numbers):
    settings = ["class=distributed.LocalCluster", "n_workers=0", "host=127.0.0.1"]
    settings += ["threads_per_worker=1", 'adapt={"maximum": 1}']
    flags = ["--transform", f"{write(tmp_path / 't.py', SEES)}:f", "--keep", "seen:string"]
    flags += [f"--cluster={setting}" for setting in settings]
    flags += ["--dashboard-address", dashboard := f"127.0.0.1:{free_port()}"]
    done = cli("build", write(tmp_path / "in.jsonl", TEXTS), "-o", output, "--tokenizer", numbers, *flags, env=api.env)
    assert f"http://{dashboard}/status" in done.stderr
    assert (column(output), set(column(output, "seen"))) == (number_ids(TEXTS), {"2 False"})


@pytest.mark.slow
def test_a_scheduler_is_found_by_its_file(api, tmp_path, output, numbers):
    file = tmp_path / "scheduler.json"
    with dask_scheduler("--scheduler-file", file) as (_, address), dask_worker(address, "--no-nanny"):
        source = write(tmp_path / "in.jsonl", TEXTS)
        cli("build", source, "-o", output, "--tokenizer", numbers, "--scheduler-file", file, env=api.env)
    assert column(output) == number_ids(TEXTS)


@pytest.mark.parametrize(("content", "problem"), [(None, "doesn't exist"), ("{}", "has no address")])
def test_a_bad_scheduler_file_is_not_waited_for_for_ever(tmp_path, content, problem):
    file = tmp_path / "scheduler.json"
    if content:
        write(file, content)
    cluster = LazyCluster(RunOptions(scheduler_file=str(file), stall_timeout=0.1))
    with pytest.raises(UsageError, match=problem) as first:
        cluster.get(tasks=1)
    with pytest.raises(UsageError) as second:
        cluster.get(tasks=1)
    assert second.value is first.value


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ({"cluster": {"cores": 4}}, "needs a class"),
        ({"cluster": {"class": "dask_jobqueue.SlurmCluster"}}, "can't be imported"),
        ({"cluster": {"class": "os.getcwd"}}, "no class of Dask clusters"),
        ({"cluster": {"class": "dask_jobqueue.SLURMCluster"}}, "Set --workers"),
        ({"cluster": {"class": "dask_jobqueue.SLURMCluster", "core": 4}, "workers": 4}, "Use cores"),
        ({"cluster": {"class": "distributed.LocalCluster"}, "scheduler": "tcp://127.0.0.1:1"}, "Give one"),
        ({"cluster": {"class": "distributed.LocalCluster", "adapt": {}}, "workers": 2}, "Give one"),
    ],
)
def test_a_mistake_shows_before_the_cluster_is_started(run, message):
    with pytest.raises(UsageError, match=message):
        named.check_cluster(job("in", "out", **run).run)
