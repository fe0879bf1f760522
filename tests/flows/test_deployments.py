"""`prefect deployment run` and schedules, through `shardmill serve` and through a work pool."""

import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import httpx
import pytest

from shardmill.format.manifest import list_versions
from shardmill.options import GROUPS
from shardmill.storage import Location
from tests.support.building import ROOT, build, cli, column, counting, number_ids, write
from tests.support.prefect_api import serving
from tests.support.servers import children_of, free_port, is_alive, running, wait_for

pytestmark = pytest.mark.slow

TEXTS = counting([7] * 40)
STUCK = """
import os, pathlib, time
def f(batch):
    pathlib.Path(__file__ + ".pid").write_text(str(os.getpid()))
    time.sleep(600)
"""


def prefect(api, *arguments, **options):
    command = [sys.executable, "-m", "prefect", "--no-prompt", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | api.env, capture_output=True, text=True, timeout=200, **options)


def start(api, name, *flags, **parameters):
    pairs = [f"--param={key}={json.dumps(value)}" for key, value in parameters.items()]
    return prefect(api, "deployment", "run", name, *pairs, *flags)


def named(run_name):
    return "--flow-run-name", run_name


WATCH = ("--watch", "--watch-interval", 1)


@pytest.fixture(scope="module")
def served(tmp_path_factory, numbers):
    """`shardmill serve` with its own server, and a job that runs every minute and has a new file to find."""
    folder = tmp_path_factory.mktemp("served")
    build(write(folder / "in/a.jsonl", TEXTS[:20]).parent, folder / "scheduled", numbers)
    write(folder / "in/b.jsonl", TEXTS[20:])
    job = write(folder / "often.yaml", f"cron: '* * * * *'\nsources: [in]\noutput: scheduled\ntokenizer: {numbers}\n")
    with serving(job, home=folder / "home") as api:
        api.folder = folder
        yield api
        children = children_of(api.process)
        api.process.terminate()
        api.process.wait(60)
        wait_for(lambda: not any(map(is_alive, children)), 20)


def test_the_form_describes_every_option(served):
    assert "<html" in httpx.get(served.url.removesuffix("api")).text
    assert httpx.get(f"{served.url}/admin/settings").json()["server"]["analytics_enabled"] is False
    schema = httpx.get(f"{served.url}/deployments/name/build-dataset/manual").json()["parameter_openapi_schema"]
    fields = [field for model in (schema, *schema["definitions"].values()) for field in model["properties"].items()]
    assert len(fields) > 40
    assert [name for name, field in fields if not field.get("description")] == list(GROUPS)
    assert all(group["description"] for group in schema["definitions"].values())
    assert [name for name, field in fields if "default" not in field] == ["sources", "output"]
    assert not re.search(r" --[a-z]", json.dumps(schema)), "The form names a flag."


def test_a_manual_runs_exit_status_is_the_builds(served, tmp_path, output, numbers):
    parameters = {"sources": [str(write(tmp_path / "in.jsonl", TEXTS))], "tokenizer": numbers}
    assert start(served, "build-dataset/manual", *WATCH, output=f" {output}\n", **parameters).returncode == 0
    assert served.runs(output.name) == []  # Prefect named it, but a user might have.
    assert column(output) == number_ids(TEXTS)
    like_prefects = named("brave-otter")
    assert (
        start(served, "build-dataset/manual", *WATCH, *like_prefects, output="relative", **parameters).returncode == 1
    )
    assert "is a relative path" in served.runs("brave-otter")[0]["state"]["message"]


def test_an_export_from_its_deployment(served, make_dataset, tmp_path, output):
    tokens = make_dataset(20, output=tmp_path / "set").num_tokens
    parameters = {"dataset": f"{tmp_path}/set\n", "output": str(output), "to": "bin"}
    write(output / "train.bin", "in the way")
    assert start(served, "export-dataset/manual", *WATCH, *named(output.name), **parameters).returncode == 1
    assert "another output, or replace to" in served.runs(output.name)[0]["state"]["message"]
    assert start(served, "export-dataset/manual", *WATCH, replace=True, **parameters).returncode == 0
    assert (output / "train.bin").stat().st_size == 2 * tokens


MISTAKES = {
    "build": (
        {"sources": ["SOURCE"], "tokenizer": "NUMBERS", "read": {"text_column": "txet"}},
        "read.text_column text",
    ),
    "verify": ({"run": {"worker_memory": "much"}}, "run.worker_memory"),
    "export": ({"dataset": "/absent", "to": "bin", "run": {"worker_memory": "much"}}, "run.worker_memory"),
}


def test_a_mistake_in_the_form_is_logged_once_as_an_error(served, tmp_path, output, numbers):
    runs = {}
    for flow, (parameters, _) in MISTAKES.items():
        text = json.dumps(parameters).replace("SOURCE", str(write(tmp_path / "in.jsonl", TEXTS)))
        parameters = json.loads(text.replace("NUMBERS", numbers)) | {"output": str(output)}
        runs[flow] = served.start(f"{flow}-dataset/manual", parameters=parameters)
    for flow, (_, cause) in MISTAKES.items():
        assert cause in served.ended(runs[flow])["state"]["message"]
        log = served.whole_log(runs[flow])
        assert [line["level"] for line in log if cause in line["message"]] == [40], log
        assert "Traceback" not in json.dumps(log)


def test_a_secret_that_gets_past_the_forms_check_is_removed_before_its_run_starts(served):
    parameters = {"sources": ["/in"], "output": "/out", "source_options": {"secret": "hunter2"}}
    later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}
    refused = served.submit("build-dataset/manual", parameters=parameters, state=later)
    assert (refused.status_code, "hunter2" in refused.text) == (409, False)
    run = served.start("build-dataset/manual", parameters=parameters, state=later, enforce_parameter_schema=False)
    wait_for(lambda: "hunter2" not in json.dumps(served.get(f"flow_runs/{run['id']}")), 60, 1)


def test_cancelling_in_prefect_stops_every_process(served, tmp_path, output, numbers):
    code = write(tmp_path / "t.py", STUCK)
    source, mark = write(tmp_path / "in.jsonl", TEXTS), tmp_path / "t.py.pid"
    start(
        served,
        "build-dataset/manual",
        *named(output.name),
        sources=[str(source)],
        output=str(output),
        tokenizer=numbers,
        read={"transform": f"{code}:f"},
    )
    pid = int(wait_for(lambda: mark.exists() and mark.read_text()))
    (worker,) = [child for child in children_of(served.process) if child.pid == pid]
    processes, (run,) = [worker.parent(), *worker.parent().children()], served.runs(output.name)
    wait_for(lambda: len(served.of_run("task_runs", run)) == 2)
    prefect(served, "flow-run", "cancel", run["id"])
    wait_for(lambda: not any(map(is_alive, processes)), 60)
    wait_for(lambda: served.runs(output.name)[0]["state_type"] == "CANCELLED", 60, 0.5)
    assert served.ended_tasks(run, 2)
    assert [line for line in served.of_run("logs", run) if line["level"] >= 40 and line["task_run_id"]] == []


def test_a_schedule_fires_and_publishes_version_2(served):
    wait_for(lambda: list_versions(Location(served.folder / "scheduled")) == [1, 2], 150)
    assert column(served.folder / "scheduled") == number_ids(TEXTS)
    assert served.runs("scheduled") == []  # A user may have renamed it while it waited.
    deployment = httpx.get(f"{served.url}/deployments/name/build-dataset/often").json()
    assert deployment["global_concurrency_limit"]["limit"] == 1


def test_a_configured_server_that_is_down_gets_the_remedy_that_suits_the_command(tmp_path, numbers):
    write(tmp_path / "in.jsonl", TEXTS)
    job = write(tmp_path / "job.yaml", json.dumps({"sources": "in.jsonl", "output": "set", "tokenizer": numbers}))
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}/api"
        served = cli("serve", job, env={"PREFECT_API_URL": url}, status=1).stderr
        deployed = cli("deploy", job, "--pool", "any", env={"PREFECT_API_URL": url}, status=1).stderr
    assert url in served and "unset PREFECT_API_URL, and this command will start one" in served
    assert url in deployed and "correct PREFECT_API_URL" in deployed and "unset" not in deployed


def test_a_work_pool_runs_jobs_on_s3_through_a_server_with_a_password(s3, tmp_path, numbers):
    write(Location(s3) / "in.jsonl", TEXTS)
    builds = {"tokens": {"sources": f"{s3}/in.jsonl", "output": f"{s3}/set", "tokenizer": numbers}}
    exports = {"flat": {"dataset": f"{s3}/set", "output": f"{s3}/flat", "to": "bin"}}
    workflow = write(tmp_path / "whole.yaml", json.dumps({"builds": builds, "exports": exports}))
    job = write(tmp_path / "pooled.yaml", json.dumps(builds["tokens"]))
    with serving(home=tmp_path / "home", password="open-sesame") as api:
        assert httpx.post(f"{api.url}/deployments/filter").status_code == 401
        refused = cli("run", job, env={"PREFECT_API_URL": api.url}, status=2).stderr
        assert "PREFECT_API_AUTH_STRING" in refused and "Traceback" not in refused

        assert "work-pool create" in cli("deploy", job, "--pool", "shardmill", env=api.env, status=2).stderr
        prefect(api, "work-pool", "create", "shardmill", "--type", "process", check=True)
        for file in (job, workflow):
            cli("deploy", file, "--pool", "shardmill", env=api.env)
        shipped = shutil.copytree(ROOT / "deployments", tmp_path / "deployments")
        prefect(api, "deploy", "--all", cwd=shipped, check=True)
        shutil.rmtree(shipped)
        scheduled = {found["name"] for found in api.find("deployments") if found["schedules"]}
        assert scheduled == {"nightly", "weekly"}

        worker = [sys.executable, "-m", "prefect", "worker", "start", "--pool", "shardmill"]
        with running(worker, env=api.env | {"PREFECT_WORKER_QUERY_SECONDS": "1"}, cwd=tmp_path):
            built = api.ended(api.start("build-dataset/pooled"))
            runs = [
                api.start("run-workflow/whole"),
                api.start("verify-dataset/weekly", parameters={"output": f"{s3}/set"}),
            ]
            assert [api.ended(run)["state_type"] for run in (built, *runs)] == ["COMPLETED"] * 3
        assert (built["tags"], len(api.ended_tasks(built, 3))) == (["published"], 3)
    assert column(f"{s3}/set") == number_ids(TEXTS)
    assert (Location(s3) / "flat/train.bin").stat().size == 2 * 8 * len(TEXTS)


def test_after_serve_is_killed_its_run_is_crashed_and_missed_runs_are_dropped(tmp_path, numbers):
    write(tmp_path / "in.jsonl", TEXTS)
    unless_told = "time.sleep(600 * (not os.path.exists(__file__ + '.go'))); return batch"
    write(tmp_path / "t.py", STUCK.replace("time.sleep(600)", unless_told))
    in_12_hours = f"0 {(time.gmtime().tm_hour + 12) % 24} * * *"
    fields = {"cron": in_12_hours, "sources": "in.jsonl", "output": "out", "tokenizer": numbers}
    job = write(tmp_path / "job.yaml", json.dumps(fields | {"read": {"transform": "t.py:f"}}))
    home, port = tmp_path / "home", free_port()
    is_scheduled = {"tags": {"all_": ["auto-scheduled"]}}

    with serving(job, home=home, port=port) as api:
        killed = api.start("build-dataset/job")
        wait_for((tmp_path / "t.py.pid").exists)
        wait_for(lambda: len(api.of_run("task_runs", killed)) == 2)  # The shard's is shown a moment after it begins.
        missed = wait_for(lambda: api.find("flow_runs", flow_runs=is_scheduled))
        for member in [*children_of(api.process), api.process]:
            member.kill()
    with closing(sqlite3.connect(home / "prefect.db")) as database, database:  # It is as if their time had passed.
        times = "expected_start_time = :past, next_scheduled_start_time = :past"
        database.execute(f"update flow_run set {times} where auto_scheduled", {"past": "2020-02-29 00:00:00.000000"})
    write(tmp_path / "t.py.go", "")

    with serving(job, home=home, port=port) as api:
        assert {api.request("GET", f"flow_runs/{run['id']}").status_code for run in missed} == {404}
        assert api.ended(api.start("build-dataset/job"))["tags"] == ["published"]
        assert api.ended(killed)["state_type"] == "CRASHED"
        assert {task["state_type"] for task in api.ended_tasks(killed, 2)} == {"COMPLETED", "CRASHED"}
        assert "Dask dashboard" not in json.dumps(api.of_run("artifacts", killed))
    assert column(tmp_path / "out") == number_ids(TEXTS)
