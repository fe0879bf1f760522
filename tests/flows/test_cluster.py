"""The Dask cluster, mostly one that was started separately."""

import json
import subprocess
import sys
from contextlib import ExitStack
from itertools import pairwise

import pytest

from shardmill.options.budget import Budget
from shardmill.storage import Location
from tests.support.building import ROOT, cli, column, counting, number_ids, rows, write
from tests.support.servers import dask_scheduler, dask_worker, running, wait_for

pytestmark = pytest.mark.slow

TEXTS = counting([7] * 400)
TIMED = """
import os, time
def f(batch):
    start = time.time()
    time.sleep(0.5)
    marks = {"who": os.environ["WHO"], "start": start, "end": time.time()}
    return {name: [value] * len(batch["text"]) for name, value in marks.items()}
"""


def test_workers_join_and_leave_and_threads_stay_within_memory(api, s3, tmp_path, numbers):
    source, output = write(Location(s3) / "in.jsonl", TEXTS), Location(s3) / "out"
    flags = [
        "--shard-size",
        600,
        "--transform",
        f"{write(tmp_path / 't.py', TIMED)}:f",
        "--keep",
        "who:string,start:float,end:float",
    ]
    with ExitStack() as stack, ExitStack() as early:
        _, address = stack.enter_context(dask_scheduler())
        early.enter_context(dask_worker(address, "--nthreads", 4, env={"WHO": "early"}))
        command = [sys.executable, "-m", "shardmill", "build", source, "-o", output, "--tokenizer", numbers, *flags]
        process = stack.enter_context(
            running([*command, "--scheduler", address, "--json"], env=api.env, stdout=subprocess.PIPE)
        )
        wait_for(lambda: len((output / "receipts").walk()) >= 3)
        early.close()
        stack.enter_context(dask_worker(address, "--nthreads", 4, "--memory-limit", "4GiB", env={"WHO": "late"}))
        assert json.loads(process.communicate(timeout=120)[0])["rows"] == 400
        assert "is whole" in cli("verify", output, "--scheduler", address, env=api.env).stdout
    assert column(output) == number_ids(TEXTS)

    def overlaps(who):
        spans = sorted({(row["start"], row["end"]) for row in rows(output) if row["who"] == who})
        return any(end > start for (_, end), (start, _) in pairwise(spans))

    assert (overlaps("early"), overlaps("late")) == (False, True)


def test_a_worker_that_cannot_take_part_is_named(api, s3, tmp_path, numbers):
    source = write(Location(s3) / "in.jsonl", TEXTS)
    write(tmp_path / "sitecustomize.py", "import shardmill; shardmill.__version__ = '0.0.1'")
    other = write(tmp_path / "other/sitecustomize.py", "import tokenizers; tokenizers.__version__ = '0.0.2'").parent
    with (
        dask_scheduler() as (_, address),
        dask_worker(address, "--no-nanny", "--name", "cut-off", env={"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}),
        dask_worker(address, "--no-nanny", "--name", "outdated", env={"PYTHONPATH": str(tmp_path)}),
        dask_worker(address, "--no-nanny", "--name", "other-ids", env={"PYTHONPATH": f"{other}:{ROOT}"}),
    ):
        wait = f"from distributed import Client; Client({address!r}).wait_for_workers(3, 60)"
        subprocess.run([sys.executable, "-c", wait], check=True)
        arguments = ["build", source, "-o", f"{s3}/out", "--tokenizer", numbers, "--scheduler", address]
        lines = cli(*arguments, env=api.env, status=2).stderr.splitlines()
    assert any("cut-off" in line and f"can't read {source}" in line for line in lines)
    assert any("outdated" in line and "shardmill 0.0.1" in line for line in lines)
    assert any("other-ids" in line and "tokenizers 0.0.2" in line for line in lines)
    assert not (Location(s3) / "out/data").walk()


def test_dasks_tls_settings_are_honoured(api, tmp_path, output, numbers):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "cert.pem")
    request = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-keyout",
        key,
        "-out",
        certificate,
    ]
    subprocess.run(["openssl", *request], check=True, capture_output=True)
    tls = {"DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True", "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": certificate}
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        tls |= {
            f"DASK_DISTRIBUTED__COMM__TLS__{role}__{part}": path for part, path in (("KEY", key), ("CERT", certificate))
        }
    with dask_scheduler(protocol="tls", env=tls) as (_, address), dask_worker(address, "--no-nanny", env=tls):
        source = write(tmp_path / "in.jsonl", TEXTS)
        cli("build", source, "-o", output, "--tokenizer", numbers, "--scheduler", address, env=api.env | tls)
    assert column(output) == number_ids(TEXTS)


def test_the_default_worker_count_respects_cpu_and_memory_limits(monkeypatch):
    from shardmill.flows.clusters import local as cluster

    monkeypatch.setattr(cluster, "cpu_count", lambda: 6)
    monkeypatch.setattr(cluster, "memory_limit", lambda: 8 << 30)
    assert [cluster.default_workers(Budget(size << 30)) for size in (1, 2, 16)] == [6, 3, 1]
