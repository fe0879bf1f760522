"""`shardmill run`, on a real Prefect server, Dask cluster and S3."""

import gzip
import json

import numpy as np
import pytest
import yaml

from shardmill.storage import Location
from tests.support.building import cli, column, counting, jsonl, number_ids, write

pytestmark = pytest.mark.slow

TEXTS = counting([7] * 50_000)
WITH_PID = "import os\nf = lambda batch: {'text': batch['text'], 'NAME': [os.getpid()] * len(batch['text'])}"


def test_a_branch_fails_and_a_second_run_does_only_what_is_left(api, s3, tmp_path, output, numbers):
    write(Location(s3) / "raw/a.jsonl", TEXTS[:20])
    damaged = write(Location(s3) / "more/cut.jsonl.gz", gzip.compress(jsonl(TEXTS))[:-9])

    def marking(name, *kept):
        code = write(tmp_path / f"{name}.py", WITH_PID.replace("NAME", name))
        return {"transform": f"{code}:f", "keep": [f"{name}:int", *kept]}

    text = {"sources": f"{s3}/raw", "output": f"{s3}/text", "encode": {"no_tokenize": True}}
    builds = {
        "more": {"sources": f"{s3}/more", "output": f"{s3}/more-set", "tokenizer": numbers},
        "tokens": {"sources": f"{s3}/text", "output": f"{s3}/tokens", "tokenizer": numbers, "read": marking("second")},
        "text": text | {"read": marking("first", "text")},
    }
    exports = {
        "flat": {"dataset": f"{s3}/tokens", "output": "flat", "to": "bin", "tokens_only": True},
        "more-flat": {"dataset": f"{s3}/more-set", "output": "more-flat", "to": "bin"},
    }
    job = write(output.with_suffix(".yaml"), yaml.safe_dump({"builds": builds, "exports": exports}, sort_keys=False))

    error = cli("run", job, "--workers", 1, env=api.env, status=1).stderr
    assert "the build more failed" in error and "cut.jsonl.gz" in error and "Traceback" not in error
    assert np.fromfile(tmp_path / "flat/train.bin", "<u2").tolist() == np.ravel(number_ids(TEXTS[:20])).tolist()
    assert column(f"{s3}/text", "first") == column(f"{s3}/tokens", "second"), "They had different workers."
    (run,) = api.runs(output.name)
    states = {name: subflow["state_name"] for name, subflow in api.subflows(run).items()}
    finished = dict.fromkeys(["text", "tokens", "flat"], "Completed")
    assert (run["state_name"], states) == ("Failed", finished | {"more": "Failed", "more-flat": "Skipped"})
    assert api.arrows(run) == {("text", "tokens"), ("tokens", "flat"), ("more", "more-flat")}
    assert api.subflows(run)["tokens"]["parameters"]["sources"] == [f"{s3}/text@1"]

    write(damaged, gzip.compress(jsonl(TEXTS[:5])))
    results = json.loads(cli("run", job, "--workers", 1, "--json", env=api.env).stdout)
    assert [results[name]["published"] for name in builds] == [True, False, False]
    assert [results[name]["parts_written"] for name in exports] == [0, 1]
    assert api.runs(output.name)[1]["tags"] == ["published"]
