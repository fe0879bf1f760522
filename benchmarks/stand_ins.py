"""The two short cuts that shardmill takes: obstore beside s3fs, and our Parquet page writer beside pyarrow."""

import os
import subprocess
import sys
from functools import partial

from benchmarks.bench import SCRIPTS
from benchmarks.measure import in_turn, reported, table, verdict
from shardmill.flows.clusters.settings import WORKER_ENVIRONMENT
from tests.support import servers

CLIENTS = ("obstore", "s3fs")


def run(bench):
    _ranges(bench)
    _pages(bench)


def _ranges(bench):
    certificates = bench.empty("certificates")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=bench -addext subjectAltName=IP:127.0.0.1"
    request += " -addext basicConstraints=critical,CA:FALSE -out public.crt -keyout private.key"
    subprocess.run(request.split(), cwd=certificates, check=True, capture_output=True)
    with servers.s3_server(bench.work, certificates) as endpoint:
        env = {"AWS_ENDPOINT_URL": endpoint} | dict.fromkeys(
            ("AWS_CA_BUNDLE", "SSL_CERT_FILE"), f"{certificates}/public.crt"
        )
        script = [sys.executable, SCRIPTS / "read_over_tls.py"]
        subprocess.run([*script, "upload", bench.dataset(10)], env=os.environ | env, check=True)
        runs = in_turn(bench.repeat, **{name: partial(bench.run, [*script, name], env) for name in CLIENTS})
    obstore, s3fs = (reported(each, "rate") / 1e6 for each in runs.values())
    table(
        ("a stream over HTTPS, with ranges fetched by", "M tokens/s", "obstore over it"),
        ("obstore", f"{obstore:.0f}", ""),
        ("s3fs", f"{s3fs:.0f}", verdict(obstore / s3fs, 1.2)),
    )


def _pages(bench):
    """With the workers' settings of malloc, since that is where pages are written."""

    def write(who):
        return bench.run([sys.executable, SCRIPTS / "write_pages.py", who, bench.dataset(1)], WORKER_ENVIRONMENT)

    runs = in_turn(bench.repeat, **{who: partial(write, who) for who in ("shardmill", "pyarrow")})
    ours, theirs = (reported(each, "rate") / 1e6 for each in runs.values())
    table(
        ("the same row groups, written by", "M tokens/s", "ours over it"),
        ("shardmill", f"{ours:.0f}", ""),
        ("pyarrow", f"{theirs:.0f}", verdict(ours / theirs, 1.2)),
    )
