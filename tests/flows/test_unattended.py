"""With real processes that stop, starve or die, a build publishes or says why not."""

import json
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.support import servers
from tests.support.building import cli, column, counting, number_ids, write
from tests.support.servers import children_of, running, wait_for

pytestmark = pytest.mark.slow

TEXTS = counting([7] * 400)
SHARDMILL = [sys.executable, "-P", "-m", "shardmill"]
FREEZES_ONCE = """
import os, signal
def f(batch):
    try:
        os.mkdir(__file__ + ".froze")
        os.kill(os.getpid(), signal.SIGSTOP)
    except FileExistsError:
        pass
    return batch
"""


@pytest.fixture
def arguments(tmp_path, output, numbers):
    source = write(tmp_path / "in.jsonl", TEXTS)
    return lambda code, *flags: [
        *("build", source, "-o", output, "--tokenizer", numbers, "--shard-size", 5000),
        *("--transform", f"{write(tmp_path / 't.py', code)}:f", *flags),
    ]


def test_a_frozen_local_worker_is_replaced(api, arguments, output):
    error = cli(*arguments(FREEZES_ONCE, "--workers", 1, "--stall-timeout", 8), env=api.env).stderr
    assert (error.count("made no progress for 8 s"), column(output)) == (1, number_ids(TEXTS))


def test_a_local_worker_that_is_slow_to_come_back_is_not_given_up(api, arguments, output):
    impatient = {"DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT": "10ms"}
    dies_once = FREEZES_ONCE.replace("SIGSTOP", "SIGKILL")
    cli(*arguments(dies_once, "--workers", 1, "--stall-timeout", 20), env=api.env | impatient)
    assert column(output) == number_ids(TEXTS)


def test_a_frozen_worker_of_another_cluster_is_avoided(api, arguments, output):
    with (
        servers.dask_scheduler() as (_, address),
        servers.dask_worker(address, "--no-nanny") as first,
        servers.dask_worker(address, "--no-nanny") as second,
    ):
        cli(*arguments(FREEZES_ONCE, "--scheduler", address, "--stall-timeout", 8), env=api.env)
        for worker in (first, second):
            worker.kill()
    assert column(output) == number_ids(TEXTS)


def test_a_transform_whose_output_outgrows_the_memory_is_named(api, tmp_path, output, numbers):
    code = "import numpy as np\nf = lambda b: {'x': [np.ones((80, 3000), 'float32') for _ in b['text']]}"
    flags = ["--transform", f"{write(tmp_path / 't.py', code)}:f", "--tensor", "x:float32:80,3000", "--workers", 1]
    source = write(tmp_path / "in.jsonl", counting([1] * 2000))
    error = cli("build", source, "-o", output, "--tokenizer", numbers, *flags, env=api.env, status=1).stderr
    assert re.search(rf"dying on {source}.*1\.0 GiB of memory.*--transform-batch-size", error)
    assert error.count("will be tried again") == 1


ADAPTIVE = """
import time
from distributed import LocalCluster
if __name__ == "__main__":
    cluster = LocalCluster(n_workers=0, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    cluster.adapt(minimum=0, maximum=1)
    print(cluster.scheduler_address, flush=True)
    time.sleep(300)
"""


def test_an_adaptive_cluster_grows_from_nothing(api, arguments, output, tmp_path):
    with running([sys.executable, write(tmp_path / "grow.py", ADAPTIVE)], stdout=subprocess.PIPE, text=True) as cluster:
        cli(*arguments("f = dict", "--scheduler", cluster.stdout.readline().strip()), env=api.env)
    assert column(output) == number_ids(TEXTS)


WAITS = """
import os, time
def f(batch):
    open(__file__ + ".began", "w").close()
    while not os.path.exists(__file__ + ".go"):
        time.sleep(0.1)
    return batch
"""


@pytest.mark.parametrize("then", ["publishes", "is terminated"])
def test_a_build_whose_prefect_server_dies(arguments, output, tmp_path, then):
    command, pipes = (
        [*SHARDMILL, *arguments(WAITS, "--json", "--workers", 1)],
        {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE},
    )
    with running(command, env={"PREFECT_HOME": str(tmp_path / "home")}, text=True, **pipes) as process:
        wait_for((tmp_path / "t.py.began").exists)
        (server,) = [child for child in children_of(process) if "shardmill.flows.server" in child.cmdline()]
        server.kill()
        time.sleep(6)  # for a report of progress to fail
        write(tmp_path / "t.py.go", "") if then == "publishes" else process.send_signal(signal.SIGTERM)
        result, error = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in error) == (0 if then == "publishes" else 143, False), error
    if then == "publishes":
        assert (json.loads(result)["published"], column(output)) == (True, number_ids(TEXTS))
        assert re.search("didn't take.*shardmill.dataset.published", error)
