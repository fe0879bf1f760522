"""Make requests to Prefect's server on a thread, so that a slow or lost server never holds up or fails a run."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import copy_context
from typing import Any, NamedTuple

import httpx
from prefect import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_REQUEST_TIMEOUT, PREFECT_CLIENT_MAX_RETRIES, temporary_settings

_CLOSING_SECONDS = 60.0
_SINGLE_TRY_SECONDS = 20
_BUSY_PAUSES = (0.02, 0.05, 0.1, 0.3)  # These are the seconds to wait after each try that finds the server busy.


class _Request(NamedTuple):
    what: str  # This names it in a warning, as in "the report".
    make: Callable[[], object]


class Sender:
    """Makes the requests that `send` is given, in order. After `close`, `unsent` names those that didn't succeed."""

    def __init__(self, logger: "logging.Logger | logging.LoggerAdapter[Any]") -> None:
        self.unsent: list[str] = []
        self.is_server_lost = False
        self._logger = logger
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()  # None ends the thread.
        # The thread needs a copy of the context, which holds Prefect's settings and the flow run.
        self._thread = threading.Thread(target=copy_context().run, args=(self._send_all,), daemon=True)
        self._thread.start()

    def send(self, what: str, request: Callable[[], object]) -> None:
        self.unsent.append(what)
        self._requests.put(_Request(what, request))

    def close(self) -> None:
        """Wait a limited time for the requests that are queued, unless the server is gone."""
        self._requests.put(None)
        self.is_server_lost = not _is_server_up()
        if not self.is_server_lost:
            self._thread.join(_CLOSING_SECONDS)

    def _send_all(self) -> None:
        context_with_retries = copy_context()
        # Changing the settings takes longer than a request does, so it is done once for all of them.
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
            while request := self._requests.get():
                try:
                    if not _try_briefly(request.make):
                        context_with_retries.run(request.make)
                    self.unsent.remove(request.what)
                except Exception as error:
                    self._logger.debug(f"can't report {request.what}: {error!r}")


def _try_briefly(request: Callable[[], object]) -> bool:
    """Make a request, and again soon if the server is busy. Return whether it got through.

    A server on SQLite often answers 503 when writes meet. Prefect's own retry would wait two seconds, and the run's end
    with it.
    """
    for pause in _BUSY_PAUSES:
        try:
            request()
            return True
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                return False
        except httpx.HTTPError:
            return False
        time.sleep(pause)
    return False


def api_request(method: Any, path: Any, body: Any = None) -> None:
    """Make a request of Prefect's REST API, and raise if it fails."""
    with get_client(sync_client=True) as client:
        client.request(method, path, json=body).raise_for_status()


def without_retries() -> AbstractContextManager[Any]:
    """Return a context in which Prefect tries each request once. By default it goes on trying for a minute."""
    return temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0, PREFECT_API_REQUEST_TIMEOUT: _SINGLE_TRY_SECONDS})


def abandon_logs_and_events() -> None:
    """Keep Prefect from waiting at exit, for a minute or more, to send events and log lines to a lost server.

    It has no public way to do that: `drain_all` takes a timeout, but its hook at exit then waits again with none.
    """
    service_classes: Any = (EventsWorker, APILogWorker)
    for service_class in service_classes:
        for service in list(service_class._instances.values()):  # noqa: SLF001
            if service._done_event:  # noqa: SLF001
                service._loop.call_soon_threadsafe(service._done_event.set)  # noqa: SLF001


def _is_server_up() -> bool:
    with without_retries(), get_client(sync_client=True) as client:
        return client.api_healthcheck() is None
