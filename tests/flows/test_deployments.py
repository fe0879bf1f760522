"""`prefect deployment run` and schedules, through `shardmill serve` and through a work pool."""

import json
import os
import shutil
import subprocess
import sys

import httpx
import pytest

from shardmill.format.manifest import list_versions
from shardmill.options import GROUPS
from shardmill.storage import Location
from tests.support.building import ROOT, build, cli, column, counting, number_ids, write
from tests.support.prefect_api import Api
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
    folder, port = tmp_path_factory.mktemp("served"), free_port()
    build(write(folder / "in/a.jsonl", TEXTS[:20]).parent, folder / "scheduled", numbers)
    write(folder / "in/b.jsonl", TEXTS[20:])
    job = write(folder / "often.yaml", f"cron: '* * * * *'\nsources: [in]\noutput: scheduled\ntokenizer: {numbers}\n")
    command = [sys.executable, "-P", "-m", "shardmill", "serve", job, "--port", port]
    with running(command, env={"PREFECT_HOME": str(folder / "home")}, stdout=subprocess.PIPE, text=True) as process:
        assert any(f"Prefect UI: http://127.0.0.1:{port}" in line for line in process.stdout)
        api = Api(f"http://127.0.0.1:{port}/api")
        api.folder, api.process = folder, process
        yield api
        children = children_of(process)
        process.terminate()
        process.wait(60)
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


def test_a_mistake_in_the_form_is_logged_once_and_a_secret_is_removed(served, tmp_path, numbers):
    source = str(write(tmp_path / "in.jsonl", TEXTS))
    mistakes = {"typo": {"read": {"text_column": "txet"}}, "secret": {"source_options": {"secret": "hunter2"}}}
    for name, mistake in mistakes.items():
        parameters = {"sources": [source], "output": str(tmp_path / name), "tokenizer": numbers} | mistake
        served.start("build-dataset/manual", name=name, parameters=parameters)
    wait_for(lambda: [run["state_type"] for name in mistakes for run in served.runs(name)] == ["FAILED"] * 2, every=1)
    (typo,), (secret,) = map(served.runs, mistakes)
    assert "Pass read.text_column text" in typo["state"]["message"]
    wait_for(
        lambda: any("txet" in log["message"] and "Finished" in log["message"] for log in served.of_run("logs", typo))
    )
    logs = json.dumps(served.of_run("logs", typo))
    assert (logs.count("txet"), "Traceback" in logs) == (1, False), logs
    assert "hunter2" not in json.dumps(secret)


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
    prefect(served, "flow-run", "cancel", run["id"])
    wait_for(lambda: not any(map(is_alive, processes)), 60)
    wait_for(lambda: served.runs(output.name)[0]["state_type"] == "CANCELLED", 60, 0.5)
    assert served.ended_tasks(run, 2)


def test_a_schedule_fires_and_publishes_version_2(served):
    wait_for(lambda: list_versions(Location(served.folder / "scheduled")) == [1, 2], 150)
    assert column(served.folder / "scheduled") == number_ids(TEXTS)
    assert served.runs("scheduled")  # A scheduled run is named after its output.
    deployment = httpx.get(f"{served.url}/deployments/name/build-dataset/often").json()
    assert deployment["global_concurrency_limit"]["limit"] == 1


def test_a_work_pool_runs_a_deployed_job_and_the_shipped_prefect_yaml(api, tmp_path, output, numbers):
    write(tmp_path / "in.jsonl", TEXTS)
    job = write(tmp_path / "pooled.yaml", f"sources: [in.jsonl]\noutput: {output.name}\ntokenizer: {numbers}\n")
    assert "work-pool create" in cli("deploy", job, "--pool", "shardmill", env=api.env, status=2).stderr
    prefect(api, "work-pool", "create", "shardmill", "--type", "process", check=True)
    cli("deploy", job, "--pool", "shardmill", env=api.env)
    prefect(api, "deploy", "--all", cwd=shutil.copytree(ROOT / "deployments", tmp_path / "deployments"), check=True)
    shutil.rmtree(tmp_path / "deployments")
    scheduled = {d["name"]: bool(d["schedules"]) for d in api.find("deployments")}
    assert scheduled == {"pooled": False, "on-demand": False, "nightly": True, "weekly": True}
    worker = [sys.executable, "-m", "prefect", "worker", "start", "--pool", "shardmill"]
    with running(worker, env=api.env | {"PREFECT_WORKER_QUERY_SECONDS": "1"}, cwd=tmp_path):
        assert start(api, "build-dataset/pooled", *WATCH).returncode == 0
        assert start(api, "verify-dataset/weekly", *WATCH, output=str(output)).returncode == 0
    assert column(output) == number_ids(TEXTS)


def test_a_run_that_died_with_serve_becomes_crashed_and_the_next_one_starts(tmp_path, numbers):
    write(tmp_path / "in.jsonl", TEXTS)
    write(
        tmp_path / "t.py",
        STUCK.replace("time.sleep(600)", "time.sleep(600 * (not os.path.exists(__file__ + '.go'))); return batch"),
    )
    job = write(
        tmp_path / "job.yaml", f"sources: [in.jsonl]\noutput: out\ntokenizer: {numbers}\nread: {{transform: 't.py:f'}}"
    )
    api, env = Api(f"http://127.0.0.1:{(port := free_port())}/api"), {"PREFECT_HOME": str(tmp_path / "home")}
    command = [sys.executable, "-P", "-m", "shardmill", "serve", job, "--port", port]

    def start_run(process):
        assert any("Prefect UI" in line for line in process.stdout)
        api.start("build-dataset/job", name="my run")

    with running(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        start_run(process)
        wait_for((tmp_path / "t.py.pid").exists)
        for member in [*children_of(process), process]:
            member.kill()
    write(tmp_path / "t.py.go", "")
    with running(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        start_run(process)
        wait_for(lambda: [run["state_type"] for run in api.runs("my run")] == ["CRASHED", "COMPLETED"], 180, 1)
        assert api.runs("my run")[1]["tags"] == ["published"]
    assert column(tmp_path / "out") == number_ids(TEXTS)
