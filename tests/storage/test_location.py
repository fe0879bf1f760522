import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardmill.errors import DeniedError, MissingError, TransientError, UsageError
from shardmill.storage import Location, open_upload
from shardmill.storage.patterns import expand
from shardmill.storage.upload import PART_SIZE, unfinished_uploads
from tests.support.proxy import FAULTS, proxy


def test_only_one_of_many_creators_wins(place):
    target = place / "a/b.json"
    assert target.create(b"first")
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(target.create, [b"later"] * 4))
    assert target.read() == b"first"
    assert list(place.walk()) == ["a/b.json"]


@pytest.mark.parametrize("size", [10, 2 * PART_SIZE + 17])
def test_an_upload_appears_only_when_committed(place, size):
    data = random.Random(0).randbytes(size)
    kept, dropped = open_upload(place / "kept"), open_upload(place / "dropped")
    for upload in (kept, dropped):
        upload.write(data[:7])
        upload.write(data[7:])
    assert (place / "kept").stat() is None
    kept.commit()
    dropped.discard()
    assert (place / "kept").read() == data
    assert list(place.walk()) == ["kept"]
    assert unfinished_uploads(place) == []


def test_other_fsspec_stores_take_uploads_and_conditional_writes():
    root = Location("memory://shardmill-test")
    upload = open_upload(root / "data/file")
    upload.write(b"abc")
    upload.commit()
    assert (root / "data/file").read_range(1, 3) == b"bc"
    assert not (root / "data/file").create(b"other")
    assert list(root.walk()) == ["data/file"]


def test_a_local_file_is_synced_before_it_is_named(tmp_path, monkeypatch):
    events = []
    for name in ("fsync", "link"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, name=name, real=real: (events.append(name), real(*a))[1])
    Location(tmp_path / "file").create(b"x")
    assert events == ["fsync", "link", "fsync"]


def test_a_missing_file_is_named(place):
    with pytest.raises(MissingError, match="nothing"):
        (place / "nothing").read()


@pytest.mark.parametrize("fault", FAULTS)
def test_passing_faults_are_retried(s3, s3_endpoint, quick_retries, fault):
    Location(f"{s3}/file").write(b"0123456789")
    faults = [fault, fault]
    with proxy(s3_endpoint, lambda *_: faults.pop() if faults else None) as address:
        assert Location(f"{s3}/file", {"endpoint_url": address}).read_range(2, 8) == b"234567"
    assert not faults


@pytest.mark.parametrize(("fault", "kind", "requests"), [(403, DeniedError, 1), (503, TransientError, 5)])
def test_a_refusal_fails_at_once_and_an_outage_after_retries(s3, s3_endpoint, quick_retries, fault, kind, requests):
    seen = []
    with proxy(s3_endpoint, lambda *request: seen.append(request) or fault) as address, pytest.raises(kind) as raised:
        Location(f"{s3}/file", {"endpoint_url": address}).write(b"x")
    assert type(raised.value) is kind
    assert len(seen) == requests
    assert f"{s3}/file" in str(raised.value)


def test_globs_and_literal_brackets(place):
    for name in ("data [v2]/a.jsonl", "data [v2]/b.txt", "data [v2]/sub/c.jsonl", "книги 1/d.jsonl"):
        (place / name).write(b"x")

    def names(pattern):
        return sorted(expand(place / pattern)[1])

    assert names("data [v2]") == ["a.jsonl", "b.txt", "sub/c.jsonl"]
    assert names("data [v2]/*.jsonl") == ["a.jsonl"]
    assert names("**/[cd].jsonl") == ["data [v2]/sub/c.jsonl", "книги 1/d.jsonl"]
    assert names("книги*") == ["книги 1/d.jsonl"]
    assert names("*.parquet") == []


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "paramiko", None)
    with pytest.raises(UsageError, match=r"needs a driver.*paramiko"):
        Location("sftp://127.0.0.1:1/file").read()
