"""What a command starts, and what it does without."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.building import build, cli, column, counting, number_ids, write
from tests.support.servers import running

TEXTS = counting([3, 4, 5])


@pytest.fixture
def sources(tmp_path):
    return [write(tmp_path / f"in/{number}.jsonl", [text]) for number, text in enumerate(TEXTS)]


@pytest.mark.parametrize(
    ("options", "flags"),
    [({}, []), ({"dedup": "exact"}, ["--dedup", "exact"]), ({"max_tokens": 10}, ["--max-tokens", 10])],
)
def test_a_build_with_nothing_to_do_starts_no_server(tmp_path, sources, output, numbers, options, flags):
    build(tmp_path / "in", output, numbers, **options)
    (home := tmp_path / "home").mkdir()
    done = cli(
        "build",
        tmp_path / "in",
        "-o",
        output,
        "--tokenizer",
        numbers,
        "--json",
        *flags,
        env={"PREFECT_HOME": str(home)},
    )
    result = json.loads(done.stdout)
    assert (result["version"], result["published"], result["shards_built"]) == (1, False, 0)
    assert "Up to date" in done.stderr and "0 to " in done.stderr
    assert not (home / "prefect.db").exists()


@pytest.mark.slow
def test_a_new_version_or_a_lost_file_is_a_flow_run_though_no_shard_is_new(tmp_path, sources, output, numbers):
    build(tmp_path / "in", output, numbers, shard_size=20)
    env = {"PREFECT_HOME": str(tmp_path / "home")}
    command = ["build", tmp_path / "in", "-o", output, "--tokenizer", numbers, "--json", "--shard-size", 20]
    sources[-1].unlink()
    done = cli(*command, env=env)
    assert (json.loads(done.stdout)["shards_built"], done.stderr.count("0 to build")) == (0, 1)
    for file in (output / "data/train").iterdir():
        file.unlink()
    assert json.loads(cli(*command, env=env).stdout)["version"] == 3
    assert column(output) == number_ids(TEXTS[:2])
    with closing(sqlite3.connect(tmp_path / "home/prefect.db")) as database:
        assert database.execute("select state_type from flow_run").fetchall() == [("COMPLETED",)] * 2


@pytest.mark.slow
def test_a_server_that_a_profile_names_gets_the_run(api, prefect_api, tmp_path, sources, output, numbers):
    write(tmp_path / "home/profiles.toml", f'active = "ours"\n[profiles.ours]\nPREFECT_API_URL = "{prefect_api}"\n')
    for _ in range(2):
        cli(
            "build", tmp_path / "in", "-o", output, "--tokenizer", numbers, env={"PREFECT_HOME": str(tmp_path / "home")}
        )
    assert not (tmp_path / "home/prefect.db").exists()
    assert len(api.runs(output.name)) == 2


@pytest.mark.slow
def test_ctrl_c_as_the_workers_begin_prints_no_traceback(api, tmp_path, sources, output, numbers):
    code = write(tmp_path / "t.py", "import time\ndef f(batch):\n time.sleep(1); return batch")
    command = [sys.executable, "-m", "shardmill", "build", tmp_path / "in", "-o", output, "--tokenizer", numbers]
    command += ["--shard-size", 20, "--workers", 2, "--transform", f"{code}:f"]
    with running(command, env=api.env, start_new_session=True, stderr=subprocess.PIPE, text=True) as process:
        assert any("Dask dashboard" in line for line in process.stderr)
        os.killpg(process.pid, signal.SIGINT)
        error = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in error) == (130, False), error


@pytest.mark.slow
def test_the_dashboard_is_loaded_by_its_first_visit():
    script = """
import sys, httpx
from shardmill.flows.clusters import local
from shardmill.options import RunOptions
with local.start(RunOptions(dashboard_address="127.0.0.1:0")) as cluster:
    assert "bokeh.models" not in sys.modules
    for page in ("", "status", "status", "tasks"):
        answer = httpx.get(cluster.dashboard_link.removesuffix("status") + page, follow_redirects=True, timeout=60)
        assert answer.status_code == 200 and "Bokeh" in answer.text, page
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
