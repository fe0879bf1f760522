"""Ranged reads of S3 through presigned URLs."""

import random
import ssl
import subprocess

import pytest

from shardmill.errors import MissingError
from shardmill.storage import Location
from tests.support.proxy import FAULTS, proxy

DATA = random.Random(0).randbytes(1000)
NAME = "a b+ü%/file"


@pytest.fixture
def read_through(s3, s3_endpoint):
    """Reads 50 ranges through a proxy, which answers presigned requests with `fault`. Returns how many came."""
    (Location(s3) / NAME).write(DATA)

    def read_through(fault=None, tls=None, **options):
        signed = []

        def choose(_, path):
            return signed.append(path) or fault if "X-Amz-Signature" in path else None

        with proxy(s3_endpoint, choose, tls=tls) as address:
            file = Location(s3, {"endpoint_url": address, **options}) / NAME
            assert [file.read_range(n, 3 * n + 1) for n in range(50)] == [DATA[n : 3 * n + 1] for n in range(50)]
            count = len(signed)
            with pytest.raises(MissingError):
                (file / "missing").read_range(0, 1)
        return count

    return read_through


def test_all_but_the_first_reads_are_presigned(read_through):
    assert read_through() == 42


def test_they_go_on_with_a_server_that_closes_each_connection(s3, monkeypatch):
    """As moto does."""
    file = Location(s3, {"anon": False}) / NAME
    file.write(DATA)
    for _ in range(8):
        file.read_range(0, 1)
    monkeypatch.setattr(file.fs, "cat_file", lambda *_, **__: pytest.fail("s3fs took over"))
    assert [file.read_range(n, 2 * n) for n in range(1, 9)] == [DATA[n : 2 * n] for n in range(1, 9)]


@pytest.mark.parametrize("fault", [403, *FAULTS])
def test_s3fs_takes_over_when_they_fail_and_they_are_tried_less_and_less(read_through, fault):
    assert read_through(fault) == 2


def test_connection_settings_are_never_bypassed(read_through, monkeypatch):
    assert read_through(config_kwargs={"connect_timeout": 9}) == 0
    monkeypatch.setattr("shardmill.storage.signed.getproxies", lambda: {"http": "http://127.0.0.1:1"})
    monkeypatch.setattr("shardmill.storage.signed.proxy_bypass", lambda host: False)
    assert read_through() == 0


def test_https_trusts_the_configured_authority(read_through, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    assert read_through(tls=tls) == 42
