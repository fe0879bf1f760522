"""`run.cluster` with dask-jobqueue, on a real Slurm."""

import json
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import yaml

from shardmill.flows.clusters.settings import WORKER_ENVIRONMENT
from tests.support.building import ROOT, column, counting, number_ids, write
from tests.support.servers import wait_for
from tests.support.slurm import slurm_cluster

pytestmark = pytest.mark.slow

TEXTS = counting([7] * 400)
# It says which job runs it, and then waits to be let go.
WAITS = """
import os, pathlib, time
import dask
from distributed import get_worker
from shardmill.common.watchdog import beat

def f(batch):
    folder = pathlib.Path(__file__).parent
    (folder / f"began-{os.environ['SLURM_JOB_ID']}").touch()
    while not (folder / "go").exists():
        time.sleep(0.1)
        beat()
    pause = dask.config.get("distributed.worker.memory.pause")
    seen = f"{os.environ['MALLOC_TRIM_THRESHOLD_']} {pause} {get_worker().address[:3]}"
    return {"seen": [seen] * len(batch["text"])}
"""


@pytest.fixture
def slurm(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


@pytest.fixture
def building(slurm, tmp_path, numbers):
    """Return a block that runs the shipped job file, on local files and with two jobs of one worker each."""

    @contextmanager
    def start(**cluster):
        job = yaml.safe_load((ROOT / "deployments/jobs/slurm.yaml").read_text())
        job |= {"sources": "in.jsonl", "output": "out", "tokenizer": numbers}
        job["read"] = {"shard_size": 3000, "transform": "t.py:f", "keep": ["seen:string"]}
        job["run"] |= {"workers": 2, "stall_timeout": 10}
        job["run"]["cluster"] |= {"cores": 1, "log_directory": str(tmp_path / "logs")} | cluster
        write(tmp_path / "in.jsonl", TEXTS)
        write(tmp_path / "t.py", WAITS)
        command = [sys.executable, "-P", "-m", "shardmill", "run", write(tmp_path / "job.yaml", yaml.safe_dump(job))]
        env = slurm.env | {"HOME": str(tmp_path), "PREFECT_HOME": str(tmp_path / "prefect")}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with slurm.host.running(*command, "--json", env=env, text=True, **pipes) as process:
            yield process

    return start


def jobs_at_work(folder):
    return sorted(path.name.removeprefix("began-") for path in folder.glob("began-*"))


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        pytest.param({"queue": "absent"}, "takes no job: .*invalid partition", id="refused"),
        pytest.param({"python": "/absent/python"}, "ended without starting a worker.*log_directory", id="failing"),
    ],
)
def test_jobs_that_can_never_work_end_the_run_with_the_cause(slurm, building, cluster, message):
    with building(**cluster) as process:
        error = process.communicate(timeout=150)[1]
    assert (process.returncode, "Traceback" in error) == (1, False), error
    assert re.search(message, error), error
    assert not slurm.jobs("pending,running")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["terminated", "killed"])
def test_no_job_outlives_a_run_that_is_stopped(slurm, building, tmp_path, number):
    with building(job_extra_directives=["--exclusive"]) as process:  # So one job runs, and the other waits.
        wait_for(lambda: jobs_at_work(tmp_path))
        assert sorted(slurm.jobs().values()) == ["PENDING", "RUNNING"]
        (keys,) = tmp_path.glob(".shardmill-*")
        process.send_signal(number)
        process.wait(60)
        wait_for(lambda: not slurm.unfinished_jobs(), 30, every=1)
    assert list(slurm.jobs().values()) == ["CANCELLED"] * 2
    assert not keys.exists()


# This one is last, so that pytest-xdist runs it beside the other long test, of several hosts.
def test_jobs_wait_in_the_queue_are_cancelled_and_reach_their_time_limit(slurm, building, tmp_path):
    slurm.hold_queue(True)
    with building(walltime="00:01:00") as process:
        wait_for(lambda: len(slurm.jobs("pending")) == 2, every=1)
        time.sleep(35)  # Without a queue, a run gives up after 20 s more than its stall timeout.
        assert process.poll() is None
        slurm.hold_queue(False)
        cancelled, timed_out = wait_for(lambda: len(jobs := jobs_at_work(tmp_path)) == 2 and jobs)
        slurm.run("scancel", cancelled)
        wait_for(lambda: len(slurm.jobs("running").keys() - {cancelled}) == 2, every=1)
        wait_for(lambda: slurm.jobs()[timed_out] == "TIMEOUT", 150, every=1)
        write(tmp_path / "go", "")
        result, error = process.communicate(timeout=150)
    assert (process.returncode, "Traceback" in error) == (0, False), error
    assert json.loads(result)["rows"] == len(TEXTS)
    assert column(tmp_path / "out") == number_ids(TEXTS)
    assert set(column(tmp_path / "out", "seen")) == {f"{WORKER_ENVIRONMENT['MALLOC_TRIM_THRESHOLD_']} False tls"}
    assert not slurm.jobs("pending,running")
    assert "Dask dashboard: http://127.0.0.1:8787/status" in error
