"""The build flow, run by the real command on a real Prefect server and Dask cluster."""

import gzip
import json
import os
import pty
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest

from shardmill.storage import Location
from tests.support.building import build, cli, column, counting, jsonl, number_ids, parquet_files, write
from tests.support.servers import children_of, dask_scheduler, dask_worker, is_alive, running, wait_for

TEXTS = counting([7] * 400)
SHARDMILL = [sys.executable, "-P", "-m", "shardmill"]
MARKING = """
import os, time, warnings
def f(batch):
    time.sleep(0.3)
    warnings.warn("mind")
    return {"pid": [os.getpid()] * len(batch["text"])}
"""


@pytest.mark.slow
def test_with_nothing_configured_on_a_terminal(tmp_path, output, numbers):
    ours, theirs = pty.openpty()
    command = [*SHARDMILL, "build", write(tmp_path / "in.jsonl", TEXTS), "-o", output, "--tokenizer", numbers]
    env = {"PREFECT_HOME": str(tmp_path / "home"), "TERM": "xterm"}
    with running(command, env=env, stdout=subprocess.PIPE, stderr=theirs, text=True) as process:
        os.close(theirs)
        screen, children = b"", set()
        with suppress(OSError):
            while data := os.read(ours, 4096):
                screen += data
                children |= set(children_of(process))
        summary = process.communicate()[0]
    assert process.returncode == 0, screen
    assert re.search(r"━.*100%.*tokens/s.*left", screen.decode())
    wait_for(lambda: not any(map(is_alive, children)), 10)
    with closing(sqlite3.connect(tmp_path / "home/prefect.db")) as database:
        states = database.execute(
            "select state_type from flow_run union all select state_type from task_run"
        ).fetchall()
    assert states == [("COMPLETED",)] * 3

    lines = {}
    exec(summary.partition("Read it with:")[2], lines)
    assert next(iter(lines["stream"]))["input_ids"].shape == (8, 256)
    assert column(output) == number_ids(TEXTS)


def test_s3_to_s3_is_reported_and_then_up_to_date(api, s3, output, tmp_path, numbers):
    source = write(Location(s3) / "in/big.jsonl", jsonl(TEXTS) + b"```\x1b[2J <b>[link](x)\n")
    code = write(tmp_path / "t.py", MARKING)
    target = f"{s3}/{output.name}"
    flags = [
        "--shard-size",
        3000,
        "--max-rejected",
        0.1,
        "--workers",
        2,
        "--transform",
        f"{code}:f",
        "--keep",
        "pid:int",
    ]
    arguments = ["build", source, "-o", target, "--tokenizer", numbers, "--json", *flags]
    result = json.loads(cli(*arguments, "--report", tmp_path / "report.html", env=api.env).stdout)
    expected = {
        "version": 1,
        "rows": 400,
        "tokens": 3200,
        "rejected": 1,
        "skipped": 0,
        "shards_built": 6,
        "shards_reused": 0,
    }
    assert result.items() >= expected.items()
    assert column(target) == number_ids(TEXTS)
    assert len(set(column(target, "pid"))) == 2
    assert "Dask Performance Report" in (tmp_path / "report.html").read_text()

    (run,) = api.runs(output.name)
    assert {task["name"] for task in api.ended_tasks(run, 7)} == {
        "publish",
        *(f"big.jsonl, part {n} of 6" for n in range(1, 7)),
    }
    artifacts = {
        artifact["type"]: artifact["data"]
        for artifact in api.of_run("artifacts", run)
        if "dashboard" not in artifact["description"]
    }
    assert artifacts["progress"] == 100
    assert re.search(r"````\n[^`]*```\\x1b\[2J <b>\[link\]\(x\)\n````", artifacts["markdown"])
    assert any(log["level"] == 30 and "mind" in log["message"] for log in api.of_run("logs", run))
    event = {"event": {"name": ["shardmill.dataset.published"]}, "resource": {"id": [f"shardmill.dataset.{target}"]}}
    assert wait_for(lambda: api.find("events", filter=event)["events"], 30)[0]["payload"]["version"] == 1

    again = cli(*arguments, env=api.env)
    assert json.loads(again.stdout).items() >= {"version": 1, "shards_built": 0, "shards_reused": 6}.items()
    assert "Dask" not in again.stderr


@pytest.mark.slow
def test_from_a_script_with_no_main_guard(api, tmp_path, output, numbers):
    source = write(tmp_path / "in.jsonl", TEXTS)
    script = f"""
import os, shardmill
from shardmill.flows import ReadOptions, build_dataset, verify_dataset
print("started")
result = build_dataset(["{source}"], "{output}", "{numbers}", read=ReadOptions(shard_size=5000), run={{"workers": 1}})
print(result.rows, verify_dataset("{output}").version, os.environ.get("MALLOC_ARENA_MAX"))
try:
    build_dataset(["{source}"], "{output}", "{numbers}", output_options={{"secret": "hunter2"}})
except shardmill.ShardmillError as error:
    print("refused")
"""
    command = [sys.executable, write(tmp_path / "script.py", script)]
    assert subprocess.check_output(command, env=os.environ | api.env, text=True) == "started\n400 1 None\nrefused\n"
    runs = api.runs(output.name)
    assert [run["state_type"] for run in runs] == ["COMPLETED", "COMPLETED", "FAILED"]
    assert "hunter2" not in json.dumps([runs, api.of_run("logs", runs[2])])
    build(source, tmp_path / "other", numbers, shard_size=5000, worker_memory="500MiB")
    assert [f.metadata for f in parquet_files(output)] == [f.metadata for f in parquet_files(tmp_path / "other")]


@pytest.mark.slow
def test_every_corrupt_file_is_listed_and_the_good_work_is_kept(api, tmp_path, output, numbers):
    for number in range(4):
        data = gzip.compress(jsonl(TEXTS[number * 100 :][:100]))
        write(tmp_path / f"in/part [{number}].jsonl.gz", data[:-9] if number % 2 else data)
    arguments = ["build", tmp_path / "in", "-o", output, "--tokenizer", numbers, "--shard-size", 20_000, "--json"]
    error = cli(*arguments, env=api.env, status=1).stderr
    assert "Traceback" not in error
    excluded = re.findall(r"--exclude '([^']+)'", error)
    assert excluded == [str(tmp_path / f"in/part [{number}].jsonl.gz") for number in (1, 3)]
    (run,) = api.runs(output.name)
    tasks = sorted((task["state_type"], task["run_count"]) for task in api.ended_tasks(run, 4))
    assert (run["state_type"], tasks) == ("FAILED", [("COMPLETED", 1)] * 2 + [("FAILED", 1)] * 2)
    result = json.loads(cli(*arguments, *(f"--exclude={path}" for path in excluded), env=api.env).stdout)
    assert (result["rows"], result["shards_built"]) == (200, 0)


@pytest.mark.slow
def test_a_large_step_is_one_task_and_its_failures_are_named_by_file(api, tmp_path, output, numbers):
    write(tmp_path / "in/big.jsonl", TEXTS)
    write(tmp_path / "in/cut.jsonl.gz", gzip.compress(jsonl(TEXTS))[:-9])
    arguments = ["build", tmp_path / "in", "-o", output, "--tokenizer", numbers, "--shard-size", 100]
    cli(*arguments, env=api.env, status=1)
    (run,) = api.runs(output.name)
    names = sorted(task["name"] for task in api.ended_tasks(run, 2))
    assert re.fullmatch(r"build-shard, 1\d\d tasks", names[0]) and names[1:] == ["cut.jsonl.gz"]
    errors = [line["message"] for line in api.whole_log(run) if line["level"] == 40]
    assert errors[0].startswith("cut.jsonl.gz failed: ") and not any("\\n" in error for error in errors)


@pytest.mark.slow
def test_the_failed_task_of_a_verification_has_the_name_of_the_bad_file(api, make_dataset, output):
    *_, bad = map(Location, make_dataset(100, output=output).files)
    bad.write(bad.read()[::-1])
    with dask_scheduler() as (_, address), dask_worker(address, "--no-nanny"):
        cli("verify", output, "--scheduler", address, env=api.env, status=1)
    (run,) = api.runs(output.name)
    failed = [task["name"] for task in api.ended_tasks(run, 1) if task["state_type"] == "FAILED"]
    assert failed == [bad.url.rpartition("/")[2]]


HUNGRY = """
import pathlib, time
def f(batch):
    log = pathlib.Path(__file__ + ".log")
    with log.open("a") as file:
        file.write("x")
    if len(log.read_text()) <= DEATHS:
        hoard = b"x" * (700 << 20)
        time.sleep(30)
    return batch
"""


@pytest.mark.slow
def test_a_worker_killed_for_memory(api, tmp_path, output, numbers):
    source, code = write(tmp_path / "in.jsonl", TEXTS), write(tmp_path / "t.py", HUNGRY.replace("DEATHS", "4"))
    arguments = [
        "build",
        source,
        "-o",
        output,
        "--tokenizer",
        numbers,
        "--transform",
        f"{code}:f",
        "--worker-memory",
        "512MiB",
    ]
    error = cli(*arguments, "--retries", 0, env=api.env, status=1).stderr
    assert re.search(rf"kept dying on {source}.*--worker-memory 1GiB", error)
    assert "will be tried again" in cli(*arguments, env=api.env).stderr
    assert column(output) == number_ids(TEXTS)
    assert max(task["run_count"] for task in api.ended_tasks(api.runs(output.name)[1], 2)) == 2


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.slow
def test_a_signal_stops_the_run_and_leaves_no_process(api, tmp_path, output, numbers, number, status):
    code = write(tmp_path / "t.py", "import time\ndef f(b):\n open(__file__ + '.began', 'w'); time.sleep(600)")
    source = write(tmp_path / "in.jsonl", TEXTS)
    command = [
        *SHARDMILL,
        "build",
        source,
        "-o",
        output,
        "--tokenizer",
        numbers,
        "--transform",
        f"{code}:f",
        "--shard-size",
        3000,
    ]
    with running(command, env=api.env, start_new_session=True, stderr=subprocess.PIPE, text=True) as process:
        wait_for((tmp_path / "t.py.began").exists)
        (run,) = api.runs(output.name)
        wait_for(lambda: api.of_run("task_runs", run))
        children = children_of(process)
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # a terminal signals the group
        error = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in error) == (status, False), error
    wait_for(lambda: not any(map(is_alive, children)), 10)
    (run,) = api.runs(output.name)
    assert run["state_type"] == "CRASHED"
    assert {task["state_type"] for task in api.ended_tasks(run, 1)} == {"CANCELLED"}
    assert not list((output / "leases").iterdir())


IN_A_NOTEBOOK = """
import asyncio, sys
from pathlib import Path
from shardmill.flows import ReadOptions, build_dataset

def twice(batch):
    return {"text": [f"{text} {text}" for text in batch["text"]]}

async def cell():  # Jupyter has an event loop running
    source, output, tokenizer = map(Path, sys.argv[1:])
    print(build_dataset([source], output, tokenizer, read={"transform": twice}, run={"workers": 1}).shards_built)
    print(build_dataset(source, output, tokenizer, read=ReadOptions(transform=twice)).shards_built)

asyncio.run(cell())
"""


@pytest.mark.slow
def test_with_paths_and_a_function(api, tmp_path, output, numbers):
    command = [sys.executable, "-c", IN_A_NOTEBOOK, write(tmp_path / "in.jsonl", ["4", "5"]), output, numbers]
    assert subprocess.check_output(command, env=os.environ | api.env, timeout=200).split() == [b"1", b"0"]
    assert column(output) == [[4, 4, 0], [5, 5, 0]]
