"""The question that lets the command do without a flow."""

import pytest

from shardmill.errors import ShardmillError
from shardmill.storage import Location
from shardmill.tasks.build.up_to_date import summary_if_up_to_date
from shardmill.tasks.plan.planner import make_plan
from tests.support.building import Recorder, build, counting, job, jsonl, write

TEXTS = counting([6] * 40) * 2


@pytest.fixture(params=[{}, {"dedup": "exact"}, {"max_tokens": 200}], ids=str)
def described(request, tmp_path, numbers):
    source = write(tmp_path / "in.jsonl", b"no record\n" + jsonl(TEXTS))
    options = {"shard_size": 1000, "max_rejected": 0.5} | request.param
    return {"sources": source, "output": tmp_path / "out", "tokenizer": numbers} | options


def test_it_says_what_a_build_would_and_writes_nothing(described, monkeypatch):
    build(**described)
    again = build(**described)
    for method in ("write", "create", "delete"):
        monkeypatch.delattr(Location, method)
    reporter = Recorder()
    assert summary_if_up_to_date(make_plan(job(**described)), reporter).text == again.summary
    assert (reporter.notes[-1], reporter.warnings) == (again.notes[-1], again.warnings)


@pytest.mark.parametrize("lost", ["data/*/*", "tokenizers/*/tokenizer.json", "receipts/*.gz"])
def test_it_says_nothing_if_a_file_is_lost(described, lost):
    build(**described)
    for path in described["output"].glob(lost):
        path.unlink()
    reporter = Recorder()
    assert summary_if_up_to_date(make_plan(job(**described)), reporter) is None
    assert reporter.notes == []


def test_it_still_holds_the_version_to_max_rejected(described):
    build(**described)
    with pytest.raises(ShardmillError, match="over --max-rejected"):
        summary_if_up_to_date(make_plan(job(**described | {"max_rejected": 0})), Recorder())
