"""Ranged reads of S3, by obstore where it can be used and by s3fs otherwise."""

import datetime
import json
import os
import random
import ssl
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest

from shardmill.errors import MissingError, StorageError
from shardmill.storage import Location, remote, s3_ranges
from tests.support.building import write
from tests.support.proxy import FAULTS, http_server, proxy

DATA = random.Random(0).randbytes(1000)
NAME = "a b+ü%/file"
FIRST_READS = 8


def count_s3fs_reads(file, monkeypatch):
    """Return a list that gets "start" and "end" for each read that s3fs makes."""
    events, real = [], file.fs.cat_file

    def cat_file(*arguments, **options):
        events.append("start")
        try:
            return real(*arguments, **options)
        finally:
            events.append("end")

    monkeypatch.setattr(file.fs, "cat_file", cat_file)
    return events


def read_ranges(file, count):
    assert [file.read_range(n, 3 * n + 1) for n in range(count)] == [DATA[n : 3 * n + 1] for n in range(count)]


@pytest.fixture
def read_through(s3, s3_endpoint, monkeypatch):
    """Read 50 ranges through a proxy, which answers obstore with `fault`. Return how many requests obstore made."""
    (Location(s3) / NAME).write(DATA)

    def read_through(fault=None, tls=None, **options):
        from_obstore = []

        def choose(_, path):
            if s3fs_events[-1:] == ["start"]:
                return None
            from_obstore.append(path)
            return fault

        with proxy(s3_endpoint, choose, tls=tls) as address:
            file = Location(s3, {"endpoint_url": address, **options}) / NAME
            s3fs_events = count_s3fs_reads(file, monkeypatch)
            read_ranges(file, 50)
            count = len(from_obstore)
            assert fault or count + s3fs_events.count("start") == 50
            with pytest.raises(MissingError):
                (file / "missing").read_range(0, 1)
            remote.forget(s3)
        return count

    return read_through


def test_obstore_makes_all_but_the_first_reads(read_through):
    assert read_through() == 50 - FIRST_READS


@pytest.mark.parametrize("fault", [403, *FAULTS])
def test_s3fs_takes_over_when_obstore_fails_and_that_is_tried_less_and_less(read_through, fault):
    assert read_through(fault) == 2


def test_connection_settings_are_never_bypassed(read_through, monkeypatch):
    assert read_through(config_kwargs={"connect_timeout": 9}) == 0
    monkeypatch.setattr(s3_ranges, "getproxies", lambda: {"http": "http://127.0.0.1:1"})
    monkeypatch.setattr(s3_ranges, "proxy_bypass", lambda host: False)
    assert read_through() == 0


def test_s3fs_serves_an_install_without_obstore(read_through, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert read_through() == 0


def test_https_trusts_the_configured_authority(read_through, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    request += " -addext basicConstraints=critical,CA:FALSE"
    subprocess.run(["openssl", *request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    assert read_through(tls=tls) == 50 - FIRST_READS


def test_each_key_gives_its_own_object(s3, monkeypatch):
    """A client that escaped or tidied one of these keys would read another of them."""
    plain = ["a b", "a%20b", "a%2520b", "a+b", "a%2Bb", "a#b", "a%23b", "a?b", "a", "ü", "%C3%BC", "[~*]", "d/e"]
    keys = plain if os.environ.get("SHARDMILL_MINIO") else [*plain, "/a", "d//e"]
    bucket = Location(s3)
    for number, key in enumerate(keys):
        bucket.fs.call_s3("put_object", Bucket=bucket.path, Key=key, Body=bytes([number]))
    for _ in range(FIRST_READS):
        (bucket / "a").read_range(0, 1)
    s3fs_events = count_s3fs_reads(bucket, monkeypatch)
    assert [(bucket / key).read_range(0, 1)[0] for key in keys] == list(range(len(keys)))
    assert s3fs_events.count("start") == len(keys) - len(plain)


FORKING = """
import multiprocessing, sys

def read():
    from shardmill.storage import Location
    file = Location(sys.argv[1])
    real, by_s3fs = file.fs.cat_file, []
    file.fs.cat_file = lambda *what, **how: by_s3fs.append(what) or real(*what, **how)
    assert all(file.read_range(n, n + 1) == bytes([n]) for n in range(20))
    print(len(by_s3fs), flush=True)

def read_in_a_child():
    child = multiprocessing.get_context("fork").Process(target=read, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
"""


@pytest.mark.parametrize(
    ("program", "reads_by_s3fs"),
    [
        ("import shardmill.storage; read_in_a_child(); read(); read_in_a_child()", [8, 8, 20]),
        ("import obstore; read_in_a_child()", [20]),
    ],
)
def test_s3fs_serves_a_forked_process_that_inherited_obstore(s3, program, reads_by_s3fs):
    Location(f"{s3}/file").write(bytes(range(20)))
    printed = subprocess.check_output([sys.executable, "-c", FORKING + program, f"{s3}/file"], text=True)
    assert [int(line) for line in printed.split()] == reads_by_s3fs


class Bucket(BaseHTTPRequestHandler):
    """Serves `DATA` under any name, and records each request's path and headers."""

    protocol_version = "HTTP/1.1"
    shift = 0  # It sends a range that starts this much later than the one that was asked for.

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.requests.append((self.path, self.headers))
        first, last = (int(edge) for edge in self.headers.get("Range", "bytes=0-0")[6:].split("-"))
        if "Botocore" not in self.headers["User-Agent"]:
            first, last = first + self.shift, last + self.shift
        last = min(last, len(DATA) - 1)
        self.send_response(206)
        self.send_header("Content-Length", last + 1 - first)
        self.send_header("Content-Range", f"bytes {first}-{last}/{len(DATA)}")
        self.end_headers()
        self.wfile.write(DATA[first : last + 1])

    do_PUT = do_POST = do_GET


@pytest.fixture
def bucket():
    handler = type("Recording", (Bucket,), {"requests": []})
    with http_server(handler) as handler.address:
        yield handler
    remote.forget("s3://bucket")


@pytest.fixture
def decoy(monkeypatch):
    """Point every variable from which obstore could take an endpoint or credentials at a server that nobody may ask."""
    handler = type("Decoy", (Bucket,), {"requests": []})
    with http_server(handler) as address:
        for name in ("ENDPOINT", "ENDPOINT_URL", "ENDPOINT_URL_S3", "ENDPOINT_URL_STS", "METADATA_ENDPOINT"):
            monkeypatch.setenv(f"AWS_{name}", address)
        monkeypatch.setenv("AWS_SESSION_TOKEN", "of-the-environment")
        monkeypatch.setenv("AWS_REGION", "of-the-environment")
        yield
    assert handler.requests == []


def signatures(requests):
    """Return the path, the access key, the region and the token of each request."""
    found = []
    for path, headers in requests:
        access_key, _, region, *_ = headers["Authorization"].partition("Credential=")[2].split("/")
        found.append((path, access_key, region, headers["X-Amz-Security-Token"]))
    return found


def made_by_obstore(requests):
    return [request for request in requests if "Botocore" not in request[1]["User-Agent"]]


def test_obstore_has_the_endpoint_region_and_credentials_of_s3fs(bucket, decoy, tmp_path, monkeypatch):
    profile = "[profile own]\naws_access_key_id = own-key\naws_secret_access_key = own-secret\n"
    monkeypatch.setenv("AWS_CONFIG_FILE", str(write(tmp_path / "config", profile)))
    options = {
        "profile": "own",
        "endpoint_url": f"{bucket.address}/gate",
        "client_kwargs": {"region_name": "eu-west-3"},
    }
    read_ranges(Location("s3://bucket/file", options), 12)
    assert signatures(bucket.requests) == 12 * [("/gate/bucket/file", "own-key", "eu-west-3", None)]
    assert len(made_by_obstore(bucket.requests)) == 12 - FIRST_READS


def test_anonymous_reads_look_for_no_credentials(bucket, decoy, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    read_ranges(Location("s3://bucket/file", {"anon": True, "endpoint_url": bucket.address}), 12)
    assert [headers["Authorization"] for _, headers in bucket.requests] == 12 * [None]
    assert len(made_by_obstore(bucket.requests)) == 12 - FIRST_READS


def test_renewed_credentials_reach_obstore(bucket, decoy, tmp_path, monkeypatch):
    def issue(name):
        """botocore asks again at every use, since these expire soon."""
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=12)
        keys = {"AccessKeyId": name, "SecretAccessKey": "secret", "SessionToken": f"{name}-token"}
        return write(tmp_path / "keys.json", json.dumps({"Version": 1, "Expiration": expiry.isoformat(), **keys}))

    profile = f"[profile role]\nregion = us-west-2\ncredential_process = cat {issue('first')}\n"
    monkeypatch.setenv("AWS_CONFIG_FILE", str(write(tmp_path / "config", profile)))
    monkeypatch.setattr(s3_ranges, "_RENEW_SECONDS", 0)
    file = Location("s3://bucket/file", {"profile": "role", "endpoint_url": bucket.address})
    read_ranges(file, FIRST_READS + 1)
    issue("second")
    read_ranges(file, 1)
    used = [(key, token) for _, key, _, token in signatures(made_by_obstore(bucket.requests))]
    assert used == [("first", "first-token"), ("second", "second-token")]


def test_no_other_range_is_taken_for_the_one_asked_for(bucket, quick_retries):
    file = Location("s3://bucket/file", {"endpoint_url": bucket.address})
    read_ranges(file, FIRST_READS)
    with pytest.raises(StorageError, match="got 10 of the 20 bytes"):
        file.read_range(990, 1010)
    bucket.shift = 1
    read_ranges(file, 30)
    assert len(made_by_obstore(bucket.requests)) == 2


def test_the_address_of_a_bucket_at_amazon_names_its_region(monkeypatch):
    """Finding it makes no request."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "af-south-1")
    address = s3_ranges.bucket_address(remote.file_system("s3://regional/key", {}), "regional")
    assert address == ("https://regional.s3.af-south-1.amazonaws.com", "af-south-1")
