"""A build on several hosts that share no folder, while their network fails."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import fasttext
import pytest

from shardmill.flows.clusters import settings
from shardmill.options import RunOptions
from tests.support.building import ROOT, build, rows, write
from tests.support.network import network
from tests.support.prose import ENGLISH, GERMAN, edited, page
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow

WORKERS = ["worker1", "worker2", "worker3"]
STALL_SECONDS = 12
TEXTS = [edited(page(number % 500), "ab"[number // 500]) for number in range(900)]
# It tells the test that its worker is in the middle of a shard.
TRANSFORM = """
import os, time
def f(batch):
    if "IS_WORKER" in os.environ:
        print("at work", flush=True)
        time.sleep(1)
    return {"text": [text.replace(" of ", " from ") for text in batch["text"]]}
"""
UPLOAD = """
import sys
from shardmill.storage import Location
Location("s3://test").fs.call_s3("create_bucket", Bucket="test")
Location("s3://test/in.jsonl").write(Location(sys.argv[1]).read())
"""
PRINT_ROWS = "import json; from tests.support.building import rows; print(json.dumps(rows('s3://test/out')))"


def test_the_rows_equal_those_of_one_machine(tmp_path, tmp_path_factory, gpt2):
    source, transform = write(tmp_path / "in.jsonl", TEXTS), f"{write(tmp_path / 't.py', TRANSFORM)}:f"
    examples = write(tmp_path / "train.txt", f"__label__hq {ENGLISH} {page(1)}\n__label__cc {GERMAN}\n")
    fasttext.train_supervised(str(examples), dim=4, thread=1, verbose=0).save_model(str(tmp_path / "model.bin"))
    score = f"quality={tmp_path}/model.bin:hq"
    build(source, tmp_path / "here", gpt2, transform=transform, score=[score], dedup="near")
    flags = ["--tokenizer", gpt2, "--transform", transform, "--score", score, "--dedup", "near"]
    flags += ["--shard-size", "32kB", "--stall-timeout", STALL_SECONDS, "--retries", 5, "--json"]

    # Only the flow's host has the transform, the model and the tokenizer.
    hidden = dict.fromkeys(["store", "scheduler", *WORKERS], tmp_path_factory.getbasetemp())
    with network(["flow", *hidden], hide=hidden) as hosts, ExitStack() as stack:
        flow, store, scheduler = hosts["flow"], hosts["store"], hosts["scheduler"]
        address = f"tcp://{scheduler.address}:8786"
        env = {"AWS_ENDPOINT_URL": f"http://{store.address}:9000", "PREFECT_HOME": str(tmp_path / "prefect")}
        dask_env = env | settings.as_variables(settings.of_cluster(RunOptions(scheduler=address)))

        def start(host, *command, **options):
            with open(tmp_path / f"{host.name}.log", "w") as log:
                stack.enter_context(host.running(*command, stdout=log, stderr=log, **options))

        def wait_until_at_work(name):
            log = tmp_path / f"{name}.log"
            before = log.read_text().count("at work")
            wait_for(lambda: process.poll() is not None or log.read_text().count("at work") > before)
            assert process.poll() is None, process.communicate()[1]

        start(store, sys.executable, "-m", "moto.server", "-H", store.address, "-p", 9000)
        start(scheduler, "dask", "scheduler", "--host", scheduler.address, "--no-dashboard", env=dask_env)
        for name in WORKERS:
            options = ["--nthreads", 1, "--memory-limit", "2GiB", "--no-dashboard"]
            start(hosts[name], "dask", "worker", address, *options, env=dask_env | {"IS_WORKER": "1"})
        store.wait_for_port(9000)
        flow.run(sys.executable, "-c", UPLOAD, source, env=os.environ | env)
        command = [sys.executable, "-P", "-m", "shardmill", "build", "s3://test/in.jsonl", "-o", "s3://test/out"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = stack.enter_context(
            flow.running(*command, *flags, "--scheduler", address, env=env, text=True, **pipes)
        )

        wait_until_at_work("worker1")
        hosts["worker1"].unplug()
        time.sleep(STALL_SECONDS + 5)
        hosts["worker1"].plug_in()
        wait_until_at_work("worker1")

        store.unplug()
        time.sleep(STALL_SECONDS / 2)
        store.plug_in()

        wait_until_at_work("worker2")
        hosts["worker2"].unplug()  # So no one is told that its connections have ended.
        hosts["worker2"].switch_off()

        result, error = process.communicate(timeout=300)
        assert (process.returncode, "Traceback" in error) == (0, False), error
        built = json.loads(flow.run(sys.executable, "-c", PRINT_ROWS, env=os.environ | env, cwd=ROOT))
    assert json.loads(result)["dropped"] == 400
    assert "will be tried again" in error
    assert built == rows(tmp_path / "here")
