"""The Prefect API that a command reports to: the configured one, or else that of a server of its own."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import httpx
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from shardmill.errors import ShardmillError
from shardmill.flows.server import ServerProcess

_START_SECONDS = 180


def configured_url() -> str | None:
    return get_current_settings().api.url


@contextmanager
def prefect_server(launch: Callable[[], ServerProcess]) -> Iterator[str]:
    """Yields the address of its UI."""
    settings = get_current_settings()
    if settings.api.url:
        check_healthy(settings.api.url)
        yield settings.ui_url or settings.api.url
        return
    with closing(launch()) as server:
        server.go_on()
        import shardmill.flows.definitions  # noqa: F401 (it takes seconds, as does the server's start)

        try:
            httpx.get(f"{server.address}/api/health", timeout=_START_SECONDS, trust_env=False)
        except httpx.HTTPError:
            raise ShardmillError(
                f"the Prefect server didn't start. Check {settings.home}, or set PREFECT_HOME elsewhere.\n"
                f"{server.last_words()}"
            ) from None
        with temporary_settings({PREFECT_API_URL: f"{server.address}/api"}):
            try:
                yield server.address
            finally:
                _send_what_is_queued()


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
