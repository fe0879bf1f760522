"""The Prefect server for a command that has none configured: its process, and the command's hold on that.

Prefect's own temporary server dies with the same Ctrl-C that the flow must report to it, and outlives a
flow that is killed. This one has its own session, and ends when its parent does. It spends seconds on imports, so it
can be launched early. It leaves the database alone until it is let go on.
"""

import fcntl
import gc
import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress

from shardmill.errors import UsageError


class ServerProcess:
    def __init__(self, host: str = "127.0.0.1", port: int = 0, *, persistent: bool = False) -> None:
        try:
            listener = socket.create_server((host, port))
        except OSError as error:
            raise UsageError(
                f"can't listen on {host}:{port}: {os.strerror(error.errno or 0)}. Pass another --port, or set "
                "PREFECT_API_URL to use a server that is running."
            ) from None
        self.address = f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{listener.getsockname()[1]}"
        environment = os.environ | {"PREFECT_SERVER_UI_API_URL": "/api", "PREFECT_SERVER_UI_ENABLED": str(persistent)}
        environment.setdefault("PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT", "false")
        if not persistent:  # a build uses no blocks
            environment["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
            environment["PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION"] = "false"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does)
        with listener:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(persistent)],
                stdin=subprocess.PIPE,
                stdout=sys.stderr if persistent else self._log,
                stderr=sys.stderr if persistent else self._log,
                env=environment,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def go_on(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # it has died, which the first request will show
            os.write(self._process.stdin.fileno(), b".")

    def last_words(self) -> str:
        self._log.seek(0)
        return self._log.read()[-1000:].decode(errors="replace").strip()

    def close(self) -> None:
        if self._process.returncode is None:
            try:
                self._process.communicate(timeout=8)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
        self._log.close()


def _serve(descriptor: int, persistent: bool) -> None:
    server, may_go_on = None, threading.Event()

    def end_with_parent() -> None:
        while os.read(0, 1):
            may_go_on.set()
        if server is not None and server.started:
            server.should_exit = True
            threading.Event().wait(10)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    gc.disable()  # imports make a million lasting objects

    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    may_go_on.wait()
    (home := get_current_settings().home).mkdir(parents=True, exist_ok=True)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            with open(home / "shardmill.lock", "w") as lock:
                with suppress(OSError):  # not every file system has locks
                    fcntl.flock(lock, fcntl.LOCK_EX)  # two servers that create one database at once break it
                await super().startup(sockets)

    app = create_app(ephemeral=not persistent, final=True)
    server = Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2))
    server.run(sockets=[socket.socket(fileno=descriptor)])
    os._exit(0)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2] == "True")
