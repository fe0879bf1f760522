"""Servers are started once and shared. Nothing here reaches any host but loopback and the Hub."""

import os
import random
import secrets
from unittest.mock import patch

import pytest
from hypothesis import settings

import shardmill
from shardmill.storage import Location, faults
from shardmill.tasks.run import task
from tests.support import chats, environment, servers, stores, tokenizers
from tests.support.browser import chromium
from tests.support.building import build, counting, write

environment.isolate()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        local = getattr(item, "callspec", None) and item.callspec.params.get("place") == "local"
        if {"s3", "place"} & set(item.fixturenames) and not local:
            item.add_marker(pytest.mark.s3)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _no_skipping((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skipping((yield))


def _no_skipping(report):
    is_known_failure = hasattr(report, "wasxfail")
    if report.skipped and not is_known_failure and os.environ.get("SHARDMILL_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"SHARDMILL_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def s3_endpoint():
    with servers.s3_server() as endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        yield endpoint


@pytest.fixture
def s3(s3_endpoint):
    """The URL of a new bucket."""
    bucket = Location(f"s3://test-{secrets.token_hex(6)}")
    bucket.fs.call_s3("create_bucket", Bucket=bucket.path)
    return bucket.url


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    """An empty folder in each kind of store."""
    return Location(tmp_path / "place" if request.param == "local" else request.getfixturevalue("s3") + "/place")


@pytest.fixture(scope="session")
def prefect_api():
    with servers.prefect_server() as url:
        yield url


@pytest.fixture(scope="session")
def numbers(tmp_path_factory):
    """A tokenizer in which the word "17" has the id 17, and 0 ends a document."""
    return tokenizers.numbers(tmp_path_factory.mktemp("numbers"))


@pytest.fixture(scope="session")
def make_dataset(tmp_path_factory, numbers):
    """A dataset in which every token but the end token is unique, with uneven shards and tiny row groups."""

    def make(documents, start=1, output=None, **options):
        folder = tmp_path_factory.mktemp("dataset")
        texts = counting(random.Random(documents).choices([1, 2, 5, 9, 30], k=documents), start)
        source = write(folder / "in.jsonl", [{"text": text, "id": start + n} for n, text in enumerate(texts)])
        with patch("shardmill.format.writer.GROUP_WEIGHT", 700):
            build(source, output or folder / "out", numbers, shard_size=3000, replace=True, **options)
        return shardmill.Dataset(str(output or folder / "out"))

    return make


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tokenizers.from_hub("openai-community/gpt2", tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def small_gpt2(tmp_path_factory):
    return tokenizers.abridged("openai-community/gpt2", tmp_path_factory.mktemp("small_gpt2"))


@pytest.fixture(scope="session")
def small_smol(tmp_path_factory):
    return tokenizers.abridged(chats.SMOL, tmp_path_factory.mktemp("small_smol"))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(faults, "FIRST_DELAY", 0.001)
    monkeypatch.setattr(task, "FIRST_DELAY", 0.001)


@pytest.fixture
def hdfs(tmp_path):
    """An empty folder at hdfs://."""
    with stores.hdfs():
        yield Location(f"hdfs://{tmp_path}/hdfs")
