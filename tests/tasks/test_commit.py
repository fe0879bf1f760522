"""The commit protocol under faults and races."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

import shardmill
from shardmill.errors import ShardmillError, TransientError
from shardmill.format.manifest import list_versions
from shardmill.storage import Location, upload
from shardmill.tasks.build.publish import store_assets
from shardmill.tasks.build.shard import BuildShard
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.plan.planner import make_plan
from shardmill.tasks.verify import verify
from tests.support import tokenizers
from tests.support.building import build, column, counting, job, jsonl, number_ids, write
from tests.support.proxy import proxy

TEXTS = counting([5] * 20)


@pytest.fixture
def small(tmp_path):
    """The arguments of a build of two shards, one with a reject."""
    source = write(tmp_path / "in.jsonl", jsonl(TEXTS) + b"bad\n")
    return {"sources": source, "tokenizer": tokenizers.numbers(tmp_path, 200), "shard_size": 400, "max_rejected": 1}


def first_shard(place, small):
    plan = make_plan(job(output=place, **small))
    store_assets(plan)
    return partial(BuildShard(shard=plan.shards[0], recipe=plan.recipe, root=place, source_options={}), plan.budget)


@pytest.mark.parametrize("place", ["local", pytest.param("s3", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize("got_through", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_failure_at_each_storage_call_in_turn(place, small, monkeypatch, got_through):
    real, state, lock = Location.call, {"left": -1}, threading.Lock()

    def call(self, action, function, **retry):
        with lock:
            state["left"] -= 1
            fails = state["left"] == 0
        if fails:
            if got_through:
                real(self, action, function, **retry)
            raise TransientError("injected")
        return real(self, action, function, **retry)

    monkeypatch.setattr(Location, "call", call)
    for number in itertools.count(1):
        output, state["left"] = place / str(number), number
        with suppress(ShardmillError):
            build(output=output, retries=0, **small)
        left, state["left"] = state["left"], -1
        if list_versions(output):
            verify(output)
        receipts = sum(name.endswith(".json") for name in (output / "receipts").walk())
        assert build(output=output, **small).built == 2 - receipts
        assert (column(output), list_versions(output)) == (number_ids(TEXTS), [1])
        if left > 0:
            break
    assert number > 25


def test_a_second_attempt_adopts_the_first_and_removes_its_own_files(place, small):
    late = first_shard(place, small)
    published = []

    def overtake(*_):
        if not published:
            build(output=place, **small)
            published.append(place.walk())

    outcome = late(overtake)
    assert place.walk() == published[0]
    assert outcome.receipt.files[0].path in published[0]


def test_a_receipt_whose_response_was_lost_keeps_its_files(s3, s3_endpoint, small, quick_retries):
    seen = set()

    def lose_once(method, path):
        if method == "PUT" and path not in seen:
            seen.add(path)
            return "lost"
        return None

    with proxy(s3_endpoint, lose_once) as address:
        assert build(output=s3, output_options={"endpoint_url": address}, **small).is_new
    assert column(s3) == number_ids(TEXTS)


def test_a_receipt_whose_files_are_missing_counts_as_absent(place, small):
    build(output=place, **small)
    Location(shardmill.Dataset(place.url).files[0]).delete()
    assert build(output=place, **small).built == 1
    assert column(place) == number_ids(TEXTS)


def test_racing_builds_of_one_job_publish_one_version(place, small):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: build(output=place, **small), range(3)))
    assert ([r.manifest.version for r in results], sum(r.is_new for r in results)) == ([1, 1, 1], 1)
    assert column(place) == number_ids(TEXTS)
    assert collect_garbage(place).files == {}


def test_losing_the_manifest_to_another_job_overwrites_nothing_and_plans_again(place, small, monkeypatch):
    real = Location.create

    def create(self, data):
        if "/manifests/" in self.url:
            monkeypatch.setattr(Location, "create", real)
            build(output=place, **small)
        return real(self, data)

    monkeypatch.setattr(Location, "create", create)
    built = build(output=place, eos="none", **small)
    assert (built.built, list_versions(place)) == (2, [1, 2])
    assert any("planned again" in note for note in built.notes)
    assert column(place, version=1) == number_ids(TEXTS)
    assert column(place) == [ids[:-1] for ids in number_ids(TEXTS)]


def test_a_failed_shard_leaves_no_valid_parquet_behind(place, small, monkeypatch):
    monkeypatch.setattr("shardmill.pipeline.stages.join._SMALL", 0)
    monkeypatch.setattr("shardmill.format.writer.GROUP_WEIGHT", 10)
    monkeypatch.setattr("shardmill.format.writer.GROUPS_PER_FILE", 4)

    def fail(size, tokens):
        if tokens:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        first_shard(place, small)(fail)
    assert ((place / "data").walk(), upload.unfinished_uploads(place)) == ({}, [])
