"""Start real servers on loopback for a test, and stop them afterwards."""

import os
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress

import psutil


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=120, every=0.1):
    """Return the first true value that `condition` gives, or fail after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(every)
    return value


def answers(url, trust=None):
    with suppress(OSError), urllib.request.urlopen(url, timeout=5, context=trust):
        return True
    return False


@contextmanager
def running(command, ready=None, env=None, trust=None, **options):
    """Yield a process once the URL `ready` answers. It is stopped, with its children, at the end of the block."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    process = subprocess.Popen(list(map(str, command)), env=os.environ | (env or {}), **options)
    try:
        if ready:
            wait_for(lambda: process.poll() is not None or answers(ready, trust))
            assert process.poll() is None, f"{command} didn't start"
        yield process
    finally:
        children = children_of(process) if process.poll() is None else []
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        for child in [process, *children]:
            with suppress(psutil.Error):
                child.kill()
        process.wait()


def children_of(process):
    with suppress(psutil.Error):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def s3_server(folder=None, certificates=None):
    """Yield the endpoint of moto, or of MinIO if SHARDMILL_MINIO names its program.

    MinIO speaks HTTPS if it is given certificates.
    """
    address = f"127.0.0.1:{free_port()}"
    if minio := os.environ.get("SHARDMILL_MINIO"):
        env = {
            "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        with tempfile.TemporaryDirectory(dir=folder) as data:
            command = [minio, "server", data, "--address", address, "--certs-dir", certificates or f"{data}/.certs"]
            endpoint = f"{'https' if certificates else 'http'}://{address}"
            trust = ssl.create_default_context(cafile=certificates / "public.crt") if certificates else None
            with running(command, f"{endpoint}/minio/health/cluster", env, trust):
                yield endpoint
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", address.partition(":")[2]]
        with running(command, f"http://{address}/moto-api/"):
            yield f"http://{address}"


@contextmanager
def prefect_server():
    port = free_port()
    command = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", port, "--no-ui"]
    url = f"http://127.0.0.1:{port}/api"
    with tempfile.TemporaryDirectory() as home, running(command, f"{url}/health", {"PREFECT_HOME": home}):
        yield url


@contextmanager
def dask_scheduler(*flags, protocol="tcp", env=None, has_dashboard=False):
    """Yield the process of a new scheduler, and its address."""
    port, dashboard = free_port(), f"127.0.0.1:{free_port()}"
    command = ["dask", "scheduler", "--host", "127.0.0.1", "--port", port, "--dashboard-address", dashboard]
    command += ["--protocol", protocol, "--dashboard" if has_dashboard else "--no-dashboard", *flags]
    with running(command, f"http://{dashboard}/health", env) as process:
        yield process, f"{protocol}://127.0.0.1:{port}"


def dask_worker(address, *flags, env=None):
    command = ["dask", "worker", address, "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    return running([*command, "--nthreads", 1, "--memory-limit", "1GiB", *flags], env=env)
