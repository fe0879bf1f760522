"""The Prefect server that a command starts when none is configured. This module is also that server's main script.

Prefect's own temporary server dies with the same Ctrl-C that the flow must report to it, and outlives a flow that is
killed. This one has its own session, and ends when its parent does.

The parent steers it through its standard input. One byte lets it open its database and serve, and the end of the input
stops it. So it can be launched early, to spend its seconds on imports, before it is known to be needed.
"""

import fcntl
import gc
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardmill.errors import UsageError
from shardmill.flows.busy_retry import RetryWhenBusy

_LOG_TAIL_BYTES = 1000
_STDIN = 0
_GC_THRESHOLD = 50_000
# As the server stops, requests get the first of these times. Then its parent kills it, or else it ends itself.
_LAST_REQUESTS_SECONDS = 2
_KILL_SECONDS = 8
_EXIT_SECONDS = 10


class ServerProcess:
    """A Prefect server in a child process. Making this launches it, `go_on` lets it serve, and `close` stops it.

    A persistent server is that of `shardmill serve`. It has the UI, and logs to the terminal.
    """

    def __init__(self, host: str = "127.0.0.1", port: int = 0, *, persistent: bool = False) -> None:
        # The socket is opened here, so that the address is known at once and early requests wait in its queue.
        try:
            listener = socket.create_server((host, port))
        except OSError as error:
            raise UsageError(
                f"can't listen on {host}:{port}: {os.strerror(error.errno or 0)}. Pass another --port, or set "
                "PREFECT_API_URL to use a server that is running."
            ) from None
        reachable_host = "127.0.0.1" if host == "0.0.0.0" else host
        self.address = f"http://{reachable_host}:{listener.getsockname()[1]}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it.)
        output = sys.stderr if persistent else self._log
        with listener:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(persistent)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=_server_environment(persistent=persistent),
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def go_on(self) -> None:
        """Let the server open its database and serve. Until then, it has touched nothing."""
        assert self._process.stdin
        with suppress(BrokenPipeError):  # It has died, which the first request will show.
            os.write(self._process.stdin.fileno(), b".")

    def log_tail(self) -> str:
        self._log.seek(0)
        return self._log.read()[-_LOG_TAIL_BYTES:].decode(errors="replace").strip()

    def close(self) -> None:
        if self._process.returncode is None:
            try:
                self._process.communicate(timeout=_KILL_SECONDS)  # This closes its input, and waits for its end.
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
        self._log.close()


def _server_environment(*, persistent: bool) -> dict[str, str]:
    environment = dict(os.environ)
    environment["PREFECT_SERVER_UI_API_URL"] = "/api"
    environment["PREFECT_SERVER_UI_ENABLED"] = str(persistent)
    environment.setdefault("PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT", "false")
    if not persistent:  # A build uses none of Prefect's blocks.
        environment["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
        environment["PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION"] = "false"
    return environment


def _serve(listener_descriptor: int, *, persistent: bool) -> None:
    """Be the server. This runs in the child process, and never returns."""
    server = None
    may_go_on = threading.Event()

    def follow_parent() -> None:
        while os.read(_STDIN, 1):
            may_go_on.set()
        if server is not None and server.started:
            server.should_exit = True
            time.sleep(_EXIT_SECONDS)
        os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()

    # These imports make a million lasting objects, and searching them for cycles only slows the start.
    gc.disable()
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    gc.enable()

    may_go_on.wait()
    home = get_current_settings().home
    home.mkdir(parents=True, exist_ok=True)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            with _locked(home / "shardmill.lock"):  # Two servers that create one database at once break it.
                await super().startup(sockets)

    app = RetryWhenBusy(create_app(ephemeral=not persistent, final=True))
    server = Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=_LAST_REQUESTS_SECONDS))
    server.run(sockets=[socket.socket(fileno=listener_descriptor)])
    os._exit(0)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with open(path, "w") as lock:
        with suppress(OSError):  # Not every file system has locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


if __name__ == "__main__":
    _serve(int(sys.argv[1]), persistent=sys.argv[2] == "True")
