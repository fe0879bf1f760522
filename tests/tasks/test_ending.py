"""A build that can't publish says why, in bounded time."""

import time
from contextlib import suppress

import pytest

from shardmill.errors import ShardmillError
from shardmill.sources import content
from tests.storage.test_stores import Web
from tests.support.building import build, column, counting, jsonl, number_ids, write
from tests.support.proxy import http_server

TEXTS = counting([5] * 40)
STUCK_ONCE = """
import os, time
def f(batch):
    if not os.path.exists(__file__ + ".tried"):
        open(__file__ + ".tried", "w").close()
        time.sleep(60)
    return batch
"""


@pytest.mark.slow
def test_stuck_work_is_tried_again_and_then_named(tmp_path, numbers, quick_retries):
    source, code = write(tmp_path / "in.jsonl", TEXTS), write(tmp_path / "t.py", STUCK_ONCE)
    options = {"transform": f"{code}:f", "stall_timeout": 2}
    assert (
        "will be tried again, after try 1 of 4: it made no progress for 2 s"
        in build(source, tmp_path / "a", numbers, **options).warnings[0]
    )
    (tmp_path / "t.py.tried").unlink()
    with pytest.raises(ShardmillError, match=r"in\.jsonl made no progress.*--stall-timeout"):
        build(source, tmp_path / "b", numbers, retries=0, **options)


def test_slow_work_that_moves_is_left_alone(tmp_path, numbers):
    code = write(tmp_path / "t.py", "import time\nf = lambda batch: time.sleep(0.2) or batch")
    options = {"transform": f"{code}:f", "transform_batch_size": 2, "stall_timeout": 2}
    assert build(write(tmp_path / "in.jsonl", TEXTS), tmp_path / "out", numbers, **options).warnings == []
    assert column(tmp_path / "out") == number_ids(TEXTS)


def test_a_store_that_trickles_ends_the_build(tmp_path):
    class Trickles(Web):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 9999\r\n\r\n")
            with suppress(OSError):
                for _ in range(100):
                    self.wfile.write(b" ")
                    time.sleep(0.1)

    with http_server(Trickles) as address, pytest.raises(ShardmillError, match="no progress for 1 s"):
        build(f"{address}/a.jsonl", tmp_path / "out", stall_timeout=1)


@pytest.mark.parametrize("name", ["in.jsonl", "in.ndjson.1"])
def test_a_build_stops_when_its_first_shards_are_wholly_rejected(tmp_path, numbers, name):
    with pytest.raises(ShardmillError, match=r"of the first .* --max-rejected"):
        build(write(tmp_path / name, [{"text": 5}] * 3000), tmp_path / "out", numbers, shard_size=500)
    assert len(list((tmp_path / "out/receipts").iterdir())) <= 3


def test_a_build_stops_once_its_rejects_are_sure_to_be_too_many(tmp_path, numbers):
    source = write(tmp_path / "in.jsonl", ["1", {"text": 5}] * 3000)
    with pytest.raises(ShardmillError, match="of the first"):
        build(source, tmp_path / "out", numbers, shard_size=500, max_rejected=0.01)
    assert len(list((tmp_path / "out/receipts").iterdir())) < 15


def test_one_large_shard_of_bad_records_is_not_read_to_its_end(tmp_path, numbers, monkeypatch):
    monkeypatch.setattr("shardmill.tasks.build.shard._HOPELESS_AFTER", 100)
    monkeypatch.setattr(content, "CHUNK", 500)
    with pytest.raises(ShardmillError, match="100 records of the first 100 "):
        build(write(tmp_path / "in.jsonl", b"bad\n" * 3000), tmp_path / "out", numbers)


def test_one_bad_file_within_the_limit_stops_nothing(tmp_path, numbers, monkeypatch):
    monkeypatch.setattr("shardmill.tasks.build.shard._HOPELESS_AFTER", 10)
    write(tmp_path / "in/a.jsonl", b"bad\n" * 50)
    write(tmp_path / "in/b.jsonl", jsonl(TEXTS) * 20)
    assert build(tmp_path / "in", tmp_path / "out", numbers, shard_size=1000, max_rejected=0.1).counts.rejected == 50
