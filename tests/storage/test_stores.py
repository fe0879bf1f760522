"""What particular stores and permissions do."""

import errno
import gzip
import json
import os
import time
from functools import partial
from http.server import BaseHTTPRequestHandler

import botocore.session
import pyarrow as pa
import pytest

import shardmill
from shardmill.errors import DatasetError, DeniedError, ShardmillError, StorageError
from shardmill.storage import Location
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.verify import verify
from tests.support.building import build, column, counting, jsonl, number_ids, write
from tests.support.files import parquet
from tests.support.proxy import http_server
from tests.support.stores import LocalHadoop

TEXTS = counting([5] * 30)


def corpus(folder):
    for number in range(3):
        write(folder / f"in/{number}/a.jsonl", TEXTS[10 * number :][:10])
    return folder / "in"


def test_hdfs_holds_sources_and_datasets(hdfs, numbers):
    build(corpus(hdfs), hdfs / "out", numbers, eos="none")
    build(hdfs / "in", hdfs / "out", numbers, shard_size=100)
    assert collect_garbage(hdfs / "out", 1, delete=True).versions == [1]
    assert (verify(hdfs / "out").version, column(hdfs / "out")) == (2, number_ids(TEXTS))
    assert len(list(shardmill.Stream((hdfs / "out").url, 3))) == 10


def failing(real, name):
    def call(*arguments, **options):
        if any(str(argument).endswith(name) for argument in arguments):
            raise OSError(errno.EIO, "Input/output error")
        return real(*arguments, **options)

    return call


@pytest.mark.parametrize("source", ["hdfs", "", "*/*.jsonl", "**/a.jsonl"])
def test_a_folder_that_cannot_be_listed_fails_the_build(hdfs, tmp_path, monkeypatch, quick_retries, source):
    source = corpus(hdfs) if source == "hdfs" else corpus(tmp_path) / source
    for owner, name in ((LocalHadoop, "ls"), (os, "scandir"), (os, "listdir")):
        monkeypatch.setattr(owner, name, failing(getattr(owner, name), "in/1"))
    with pytest.raises(StorageError, match=r"can't list.*Input/output error"):
        build(source, tmp_path / "out")


@pytest.mark.parametrize("fault", ["error", "empty", "short"])
def test_gc_deletes_nothing_unless_it_has_seen_the_manifests(hdfs, numbers, monkeypatch, quick_retries, fault):
    build(corpus(hdfs), hdfs / "out", numbers, eos="none")
    build(hdfs / "in", hdfs / "out", numbers)
    before, real = hdfs.walk(), LocalHadoop.ls

    def ls(self, path, **options):
        listing = sorted(real(self, path, **options), key=lambda info: info["name"])
        return listing[: fault == "short"] if path.endswith("manifests") else listing

    with monkeypatch.context() as broken:
        broken.setattr(LocalHadoop, "ls", failing(real, "manifests") if fault == "error" else ls)
        with pytest.raises(DatasetError if fault == "empty" else StorageError):
            collect_garbage(hdfs / "out", 1, delete=True)
    assert hdfs.walk() == before


def test_a_role_that_is_limited_to_prefixes_builds_reads_and_collects(s3, s3_endpoint, numbers, monkeypatch):
    """MinIO enforces the policy, which is that of the docs. moto takes any."""
    bucket = s3.removeprefix("s3://")
    corpus(Location(s3))
    objects = {"in": ["GetObject"], "out": ["GetObject", "PutObject", "DeleteObject", "AbortMultipartUpload"]}
    statements = [
        {"Action": [f"s3:{a}" for a in actions], "Resource": f"arn:aws:s3:::{bucket}/{name}/*"}
        for name, actions in objects.items()
    ]
    listing = {"StringLike": {"s3:prefix": ["in/*", "out/*"]}}
    statements.append({"Action": "s3:ListBucket", "Resource": f"arn:aws:s3:::{bucket}", "Condition": listing})
    policy = json.dumps({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **s} for s in statements]})
    sts = botocore.session.Session().create_client("sts", endpoint_url=s3_endpoint)
    role = sts.assume_role(RoleArn="arn:aws:iam::123456789012:role/builder", RoleSessionName="test", Policy=policy)[
        "Credentials"
    ]
    for name, key in (
        ("ACCESS_KEY_ID", "AccessKeyId"),
        ("SECRET_ACCESS_KEY", "SecretAccessKey"),
        ("SESSION_TOKEN", "SessionToken"),
    ):
        monkeypatch.setenv(f"AWS_{name}", role[key])
    if os.environ.get("SHARDMILL_MINIO"):
        with pytest.raises(DeniedError):
            Location(s3).walk()
    build(f"{s3}/in/", f"{s3}/out/", numbers, eos="none")
    build(f"{s3}/in/*/*.jsonl", f"{s3}/out", numbers)
    assert collect_garbage(Location(f"{s3}/out"), 1, delete=True).versions == [1]
    assert (verify(Location(f"{s3}/out")).version, column(f"{s3}/out")) == (2, number_ids(TEXTS))


def test_credentials_that_could_not_be_had_are_asked_for_again(s3, tmp_path, monkeypatch, quick_retries):
    Location(f"{s3}/file").write(b"x")
    keys = {"AccessKeyId": os.environ["AWS_ACCESS_KEY_ID"], "SecretAccessKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    answer = write(tmp_path / "keys.json", json.dumps({"Version": 1, **keys}))
    script = write(tmp_path / "get.sh", f"test -e {tmp_path}/asked && cat {answer} || ! touch {tmp_path}/asked")
    monkeypatch.setenv(
        "AWS_CONFIG_FILE", str(write(tmp_path / "config", f"[profile role]\ncredential_process = sh {script}\n"))
    )
    assert Location(f"{s3}/file", {"profile": "role"}).read() == b"x"
    assert (tmp_path / "asked").exists()


def test_s3_express_is_listed_by_whole_folders(s3_endpoint, monkeypatch):
    folder, asked = Location("s3://b--use1-az4--x-s3/leases"), []
    page = {"Contents": [{"Key": f"leases/{name}", "Size": 1} for name in ("gc-1", "build-1")]}
    monkeypatch.setattr(folder.fs, "call_s3", lambda _, **request: asked.append(request["Prefix"]) or page)
    assert (list(folder.walk("gc")), asked) == (["gc-1"], ["leases/"])


def test_emrs_folder_markers_are_not_parquet(tmp_path):
    write(tmp_path / "day=1/a.parquet", parquet(pa.table({"x": [1]})))
    write(tmp_path / "day=1_$folder$", b"")
    assert len(shardmill.Dataset.from_parquet(tmp_path)) == 1


class Web(BaseHTTPRequestHandler):
    body, always_gzips, refusals = jsonl(TEXTS), False, ()

    def log_message(self, *_):
        pass

    def do_GET(self):
        gzips = self.always_gzips or "gzip" in self.headers.get("Accept-Encoding", "")
        body, status = gzip.compress(self.body) if gzips else self.body, 200
        headers = {"ETag": '"1"', **({"Content-Encoding": "gzip"} if gzips else {})}
        if self.refusals:
            body, status, headers = b"", 429, {"Retry-After": self.refusals.pop()}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.parametrize("always", [False, True])
def test_a_web_server_may_gzip_its_answers(tmp_path, always):
    with http_server(type("Gzips", (Web,), {"always_gzips": always})) as address:
        build(f"{address}/a.jsonl", tmp_path / "out")
        assert Location(address).fs.client_kwargs["timeout"].total is None
    assert column(tmp_path / "out", "text") == TEXTS


def test_a_gzipped_answer_of_no_stated_length_is_not_taken_in_part(tmp_path, quick_retries):
    class Unsized(Web):
        body, share = jsonl(f"text {number**3}" for number in range(9000)), 0.5

        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Encoding", "gzip")
            self.send_header("ETag", f'"{len(self.body)}"')
            self.end_headers()
            sent = gzip.compress(self.body)
            self.wfile.write(sent[: int(len(sent) * self.share)])

    with http_server(Unsized) as address:
        run = partial(build, f"{address}/a.jsonl", tmp_path / "out")
        with pytest.raises(ShardmillError, match=r"can't read .*a\.jsonl: Compressed file ended"):
            run()
        Unsized.share = 1
        assert run().counts.rows == 9000
        Unsized.body = gzip.compress(jsonl(["few"]))  # and so gzipped twice
        with pytest.raises(ShardmillError, match=r"hold only.*--replace"):
            run()
        assert run(replace=True).counts.rows == 1


def test_the_folder_that_can_not_be_listed_is_named(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if path.endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real(path)

    write(tmp_path / "locked/a.jsonl", ["a"])
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(ShardmillError, match=f"can't list {tmp_path}/locked: Permission"):
        Location(tmp_path).walk()


def test_retry_after_is_honoured(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    with http_server(type("Busy", (Web,), {"refusals": [42]})) as address:
        assert Location(f"{address}/a.jsonl").stat().size == len(Web.body)
    assert waits == [42]


def test_a_file_system_may_lack_links_and_syncing(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    for name in ("link", "fsync"):
        monkeypatch.setattr(os, name, unsupported)
    build(corpus(tmp_path), tmp_path / "out")
    assert column(tmp_path / "out", "text") == TEXTS
