"""A curated build on a real Prefect server and Dask cluster."""

import json
import signal
import sys

import pytest

from shardmill.storage import Location
from tests.support.building import build, cli, column, write
from tests.support.prose import edited, page
from tests.support.servers import running, wait_for


@pytest.mark.slow
def test_it_resumes_after_a_kill_and_equals_one_in_a_single_shard(prefect_api, s3, tmp_path, gpt2):
    texts = [edited(page(n % 150), "ab"[n // 300]) if n % 7 else "Too short." for n in range(600)]
    source, evals = write(tmp_path / "in.jsonl", texts), write(tmp_path / "evals.txt", page(1))
    whole = build(source, tmp_path / "whole", gpt2, dedup="near", filter="gopher,c4", decontaminate=evals)
    flags = ["--dedup", "near", "--filter", "gopher,c4", "--decontaminate", evals, "--shard-size", "40kB", "--json"]
    arguments = ["build", source, "-o", f"{s3}/out", "--tokenizer", gpt2, "--workers", 2, *flags]
    env = {"PREFECT_API_URL": prefect_api}
    with running([sys.executable, "-P", "-m", "shardmill", *arguments], env=env) as process:
        wait_for(lambda: Location(f"{s3}/out/receipts").walk(), 120)
        process.send_signal(signal.SIGKILL)
    done = cli(*arguments, env=env)
    result = json.loads(done.stdout)
    assert column(f"{s3}/out") == column(tmp_path / "whole") and len(column(tmp_path / "whole")) == 149
    assert result["dropped"] == 451 and f"; {result['shards_built']} scanned" not in done.stderr
    assert whole.summary.split("\n\n")[1].rpartition("\n")[0] in done.stderr
    assert done.stderr.count("Dask dashboard") == 1
