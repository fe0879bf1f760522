"""A publish that is given up after --stall-timeout never leaves a version that names deleted files."""

import threading
import time

import pytest

from shardmill.errors import ShardmillError, Stalled
from shardmill.format.lease import live_leases
from shardmill.format.manifest import list_versions
from shardmill.storage import Location, local
from shardmill.tasks.build import publish
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.verify import verify
from tests.support.building import build, column, counting, number_ids, write

TEXTS = counting([3] * 20)


class Hang:
    """Holds up the thread that calls it, until the test lets that go on to its end."""

    def __init__(self):
        self._released = threading.Event()
        self._thread = None

    def __call__(self):
        self._thread = threading.current_thread()
        self._released.wait(60)

    def end(self):
        self._released.set()
        self._thread.join(60)


@pytest.fixture
def build_second_version(tmp_path, numbers):
    write(tmp_path / "in/a.jsonl", TEXTS[:10])
    build(tmp_path / "in", tmp_path / "out", numbers)
    write(tmp_path / "in/b.jsonl", TEXTS[10:])
    return lambda: build(tmp_path / "in", tmp_path / "out", numbers, stall_timeout=2)


def test_it_writes_nothing_when_it_wakes_after_a_gc(tmp_path, build_second_version, monkeypatch):
    root, hang, encode_manifest = Location(tmp_path / "out"), Hang(), publish.encode_manifest
    monkeypatch.setattr(publish, "encode_manifest", lambda manifest: hang() or encode_manifest(manifest))
    with pytest.raises(Stalled, match="the publish step made no progress"):
        build_second_version()
    assert collect_garbage(root, delete=True).files
    hang.end()
    assert list_versions(root) == [1]
    verify(root)


def test_a_write_that_is_on_its_way_keeps_gc_out_until_it_lands(tmp_path, build_second_version, monkeypatch):
    root, hang, link = Location(tmp_path / "out"), Hang(), local.os.link

    def slow_link(source, target):
        if str(target).endswith("00000002.json"):
            hang()
        link(source, target)

    monkeypatch.setattr(local.os, "link", slow_link)
    with pytest.raises(Stalled):
        build_second_version()
    with pytest.raises(ShardmillError, match="is running"):
        collect_garbage(root, delete=True)

    hang.end()
    deadline = time.monotonic() + 60
    while live_leases(root, "build") and time.monotonic() < deadline:
        time.sleep(0.01)
    collect_garbage(root, delete=True)
    assert verify(root).version == 2
    assert column(tmp_path / "out") == number_ids(TEXTS)
