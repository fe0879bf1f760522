"""The Prefect server for a command that has none configured.

Prefect's own temporary server dies with the same Ctrl-C that the flow must report to it, and outlives a
flow that is killed. This one has its own session, and ends when its parent does.
"""

import fcntl
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from shardmill.errors import ShardmillError, UsageError

_START_SECONDS = 180


@contextmanager
def prefect_server(host: str = "127.0.0.1", port: int = 0, *, persistent: bool = False) -> Iterator[str]:
    """Use the configured server, or start one. Yields the address of its UI."""
    settings = get_current_settings()
    if settings.api.url:
        check_healthy(settings.api.url)
        yield settings.ui_url or settings.api.url
        return
    settings.home.mkdir(parents=True, exist_ok=True)
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise UsageError(
            f"can't listen on {host}:{port}: {os.strerror(error.errno or 0)}. Pass another --port, or set "
            "PREFECT_API_URL to use a server that is running."
        ) from None
    address = f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{listener.getsockname()[1]}"
    environment = os.environ | settings.to_environment_variables(exclude_unset=True)
    environment |= {"PREFECT_SERVER_UI_API_URL": "/api", "PREFECT_SERVER_UI_ENABLED": str(persistent)}
    environment.setdefault("PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT", "false")
    command = [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(persistent)]
    with tempfile.TemporaryFile() as log, open(settings.home / "shardmill.lock", "w") as lock:
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(lock, fcntl.LOCK_EX)  # two servers that create one database at once break it
        with listener:
            output = sys.stderr if persistent else log
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        try:
            import shardmill.flows.definitions  # noqa: F401 (it takes seconds, as does the server's start)

            try:
                httpx.get(f"{address}/api/health", timeout=_START_SECONDS, trust_env=False)
            except httpx.HTTPError:
                log.seek(0)
                cause = log.read()[-1000:].decode(errors="replace").strip()
                raise ShardmillError(
                    f"the Prefect server didn't start. Check {settings.home}, or set PREFECT_HOME elsewhere.\n{cause}"
                ) from None
            lock.close()
            with temporary_settings({PREFECT_API_URL: f"{address}/api"}):
                try:
                    yield address
                finally:
                    _send_what_is_queued()
        finally:
            _stop(process)


def check_healthy(url: str) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise ShardmillError(
                f"can't reach the Prefect server at {url}: {error}. Start it, or unset PREFECT_API_URL to use an "
                "embedded one."
            )


def _send_what_is_queued() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=5)
    EventsWorker.drain_all(timeout=5)


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.communicate(timeout=8)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _serve(descriptor: int, persistent: bool) -> None:
    server = None

    def end_with_parent() -> None:
        while os.read(0, 1):
            pass
        if server is not None and server.started:
            server.should_exit = True
            threading.Event().wait(10)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()

    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=not persistent, final=True)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2))
    server.run(sockets=[socket.socket(fileno=descriptor)])
    os._exit(0)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2] == "True")
