"""Work that was given up changes nothing in any store."""

import gc
import os
import secrets
from contextlib import contextmanager

import pytest

from shardmill.common.watchdog import around_write
from shardmill.errors import Abandoned
from shardmill.storage import Location, open_upload
from shardmill.storage.upload import PART_SIZE, abort_upload, unfinished_uploads
from tests.support import clouds
from tests.support.proxy import proxy
from tests.support.stores import LocalHadoop


class Watcher:
    """Stands in for a Watchdog, and gives the work up when the test says so."""

    def __init__(self):
        self.is_abandoned = False
        self.refusals = 0

    def abandon(self):
        self.is_abandoned = True

    @contextmanager
    def write(self):
        if self.is_abandoned:
            self.refusals += 1
            raise Abandoned
        yield


@pytest.fixture
def watcher():
    watcher = Watcher()
    token = around_write.set(watcher.write)
    yield watcher
    around_write.reset(token)


@pytest.fixture(
    params=[
        "local",
        "memory",
        "hdfs",
        "google",
        pytest.param("s3", marks=pytest.mark.s3),
        pytest.param("azure", marks=pytest.mark.slow),
    ]
)
def folder(request, tmp_path):
    if request.param == "google":
        with clouds.google():
            yield Location("gs://bucket/folder")
    elif request.param == "azure":
        if not (program := os.environ.get("SHARDMILL_AZURITE")):
            pytest.skip("SHARDMILL_AZURITE must name the program azurite-blob, as in .ci/run")
        with clouds.azure(program):
            yield Location("abfs://container/folder")
    elif request.param == "memory":
        yield Location(f"memory://{secrets.token_hex(4)}")
    elif request.param == "local":
        yield Location(tmp_path)
    else:
        yield Location(str(request.getfixturevalue(request.param)))


def contents(folder):
    return {name: (folder / name).read() for name in folder.walk()}


def test_small_files_are_neither_written_nor_deleted(folder, watcher):
    old, new = folder / "old", folder / "new"
    old.write(b"old")
    watcher.abandon()
    changes = [lambda: old.write(b"x"), lambda: new.create(b"x"), old.delete, lambda: upload_whole(new, b"x")]
    for change in changes:
        with pytest.raises(Abandoned):
            change()
    assert watcher.refusals == len(changes)
    assert contents(folder) == {"old": b"old"}


def upload_whole(target, data):
    upload = open_upload(target, replace=True)
    upload.write(data)
    upload.commit()


@pytest.mark.parametrize("size", [10, 2 * PART_SIZE])
def test_an_upload_leaves_the_file_of_whoever_took_over(folder, watcher, size):
    upload = open_upload(folder / "file", replace=True)
    upload.write(bytes(size))
    (folder / "file").write(b"theirs")
    watcher.abandon()
    with pytest.raises(Abandoned):
        upload.commit()
    upload.discard()
    del upload
    gc.collect()
    assert contents(folder) == {"file": b"theirs"}
    assert unfinished_uploads(folder) == []


def test_upload_threads_are_refused_too(s3, watcher):
    upload = open_upload(Location(f"{s3}/file"))
    watcher.abandon()
    upload.write(bytes(PART_SIZE))
    with pytest.raises(Abandoned):
        upload.commit()
    assert unfinished_uploads(Location(s3)) == []


def test_the_uploads_of_others_are_not_aborted(s3, watcher):
    root = Location(s3)
    upload_id = root.fs.call_s3("create_multipart_upload", Bucket=root.path, Key="file")["UploadId"]
    watcher.abandon()
    with pytest.raises(Abandoned):
        abort_upload(root / "file", upload_id)
    assert ("file", upload_id) in unfinished_uploads(root)
    # MinIO would list it to the tests of other buckets.
    root.fs.call_s3("abort_multipart_upload", Bucket=root.path, Key="file", UploadId=upload_id)


@pytest.mark.parametrize("status", [503, 501])
def test_a_second_try_is_refused(s3, s3_endpoint, watcher, quick_retries, status):
    """A 503 is retried after a back-off. After a 501, the file would be written without the condition."""
    methods = []

    def refuse_and_abandon(method, path):
        methods.append(method)
        watcher.abandon()
        return status if method == "PUT" else None

    with proxy(s3_endpoint, refuse_and_abandon) as address, pytest.raises(Abandoned):
        Location(f"{s3}/file", {"endpoint_url": address}).create(b"x")
    assert methods.count("PUT") == 1


@pytest.mark.parametrize("store", ["local", "hdfs"])
def test_a_staged_file_is_not_renamed(tmp_path, hdfs, watcher, monkeypatch, store):
    folder = hdfs if store == "hdfs" else Location(tmp_path)
    owner, slow_step = (LocalHadoop, "pipe_file") if store == "hdfs" else (os, "fsync")
    real = getattr(owner, slow_step)

    def abandon_meanwhile(*arguments):
        real(*arguments)
        watcher.abandon()

    monkeypatch.setattr(owner, slow_step, abandon_meanwhile)
    with pytest.raises(Abandoned):
        (folder / "file").write(b"x")
    assert contents(folder) == {}
