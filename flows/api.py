"""Give a command a Prefect server to report to: the configured one, or else one that the command starts."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import httpx
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from shardmill.errors import ShardmillError, UsageError
from shardmill.flows.server import ServerProcess

_START_SECONDS = 180
_DRAIN_SECONDS = 5


def configured_url() -> str | None:
    """Return the URL of the Prefect API that the environment or a profile names."""
    return get_current_settings().api.url


@contextmanager
def prefect_server(launch: Callable[[], ServerProcess]) -> Iterator[str]:
    """Provide the server that flow runs report to within this block, and yield the address of its UI.

    If no server is configured, `launch` is called for one, which is stopped at the end of the block.
    """
    settings = get_current_settings()
    if settings.api.url:
        remedy = "Start that server. Or unset PREFECT_API_URL, and this command will start one of its own."
        check_healthy(settings.api.url, remedy)
        yield settings.ui_url or settings.api.url
        return
    with closing(launch()) as server:
        server.go_on()  # Until now it has waited, without opening its database.
        # This import takes seconds, and so does the server's start. Here the two overlap.
        import shardmill.flows.definitions  # noqa: F401

        _wait_until_serving(server)
        with temporary_settings({PREFECT_API_URL: f"{server.address}/api"}):
            try:
                yield server.address
            finally:
                _drain_logs_and_events()


def check_healthy(url: str, remedy: str) -> None:
    """Raise unless the configured server at `url` answers and lets us in. `remedy` is for when it doesn't answer."""
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise ShardmillError(f"can't reach the Prefect server at {url}: {error}. {remedy}")
        try:
            client.request("GET", "/hello")  # Its health is told to anyone, but this is not.
        except httpx.HTTPStatusError as error:
            if error.response.status_code == httpx.codes.UNAUTHORIZED:
                raise UsageError(
                    f"the Prefect server at {url} refuses these credentials. Set PREFECT_API_AUTH_STRING to its "
                    "USER:PASSWORD, or PREFECT_API_KEY for Prefect Cloud."
                ) from None


def _wait_until_serving(server: ServerProcess) -> None:
    # The server's socket listens from the start, so this one request waits until it is ready.
    try:
        httpx.get(f"{server.address}/api/health", timeout=_START_SECONDS, trust_env=False)
    except httpx.HTTPError:
        home = get_current_settings().home
        raise ShardmillError(
            f"the Prefect server didn't start. Check {home}, or set PREFECT_HOME elsewhere.\n{server.log_tail()}"
        ) from None


def _drain_logs_and_events() -> None:
    """Send what Prefect still has queued, before the server that should get it is stopped."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=_DRAIN_SECONDS)
    EventsWorker.drain_all(timeout=_DRAIN_SECONDS)
