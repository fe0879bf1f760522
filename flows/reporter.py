"""Report to Prefect's log, artifacts and events, and to the terminal if the command started the run.

Reporting never decides a build. Requests to the server are made on a thread, and whatever fails is named at the end.
"""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from typing import Any

import httpx
from prefect import artifacts, get_client, get_run_logger
from prefect.events import Event
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.runtime import flow_run
from prefect.settings import PREFECT_API_REQUEST_TIMEOUT, PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from shardmill.common.text import format_size, listed
from shardmill.tasks.build.summary import Summary
from shardmill.tasks.run.reporter import Progress, Reporter

PUBLISHED_EVENT = "shardmill.dataset.published"
_ARTIFACT_EVERY = 5.0
_LOG_EVERY = (3.0, 30.0)  # at first, and later
_CLOSING_SECONDS = 60.0


class PrefectReporter(Reporter):
    def __init__(self, terminal: Reporter | None) -> None:
        self.logger, self._terminal = get_run_logger(), terminal or Reporter()
        self._requests: queue.SimpleQueue[tuple[str, Callable[[], object]] | None] = queue.SimpleQueue()
        self._unsent: list[str] = []
        self._sender = threading.Thread(target=copy_context().run, args=(self._send_all,), daemon=True)
        self._sender.start()
        self.is_server_lost = False
        self._bars: dict[str, Any] = {}
        self._started = self._shown_at = self._logged_at = time.monotonic()

    def note(self, text: str) -> None:
        self.logger.info(text)
        self._terminal.note(text)

    def warn(self, text: str) -> None:
        self.logger.warning(text)
        self._terminal.warn(text)

    @contextmanager
    def linked(self, url: str, text: str) -> Iterator[None]:
        """A link for as long as it leads to this run's work."""
        made: list[Any] = []
        self.note(f"{text}: {url}")
        self.send(
            "the dashboard's link", lambda: made.append(artifacts.create_link_artifact(url, text, description=text))
        )
        try:
            yield
        finally:
            self.send("the dashboard's link", lambda: made and _request("DELETE", f"/artifacts/{made[0]}"))

    def progress(self, progress: Progress) -> None:
        self._terminal.progress(progress)
        now, percent = time.monotonic(), round(100 * progress.done / progress.total)
        tokens = f", {progress.tokens:,} tokens" if progress.tokens else ""
        text = f"{format_size(progress.done)} of {format_size(progress.total)} read{tokens}"

        def show() -> None:
            if progress.what in self._bars:
                artifacts.update_progress_artifact(self._bars[progress.what], percent, text)
            else:
                self._bars[progress.what] = artifacts.create_progress_artifact(percent, description=progress.what)

        is_due = not self._bars or now - self._shown_at > _ARTIFACT_EVERY
        if progress.final or (is_due and "the progress" not in self._unsent):
            self._shown_at = now
            self.send("the progress", show)
        if now - self._logged_at > _LOG_EVERY[now - self._started > 60]:
            self._logged_at = now
            self.logger.info(f"{percent}%: {text}")

    def announce(self, summary: Summary) -> None:
        self.logger.info(summary.text)
        result, run, tags = summary.result, flow_run.id, flow_run.tags
        if result.published:
            resource = {
                "prefect.resource.id": f"shardmill.dataset.{result.output}",
                "prefect.resource.name": result.output,
            }
            related = {"prefect.resource.id": f"prefect.flow-run.{run}", "prefect.resource.role": "flow-run"}
            fields = {"event": PUBLISHED_EVENT, "resource": resource, "related": [related], "payload": vars(result)}
            # `emit_event` only queues it, and the process may end first.
            event = Event.model_validate(fields).model_dump(mode="json")
            self.send(f"the event {PUBLISHED_EVENT}", lambda: _request("POST", "/events", [event]))
        self.send(
            "the report", lambda: artifacts.create_markdown_artifact(summary.markdown, description="Build report")
        )
        self.update_run("the run's tag", tags=[*tags, "published" if result.published else "up to date"])

    def update_run(self, what: str, **fields: Any) -> None:
        path = f"/flow_runs/{flow_run.id}"
        self.send(what, lambda: _request("PATCH", path, fields))

    def send(self, what: str, request: Callable[[], object]) -> None:
        self._unsent.append(what)
        self._requests.put((what, request))

    def close(self) -> None:
        self._requests.put(None)
        self.is_server_lost = not _is_server_up()
        self._sender.join(0 if self.is_server_lost else _CLOSING_SECONDS)
        if self._unsent:
            self.warn(f"Prefect's server didn't take {listed(dict.fromkeys(self._unsent))}.")

    def _send_all(self) -> None:
        patient = copy_context()
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):  # once, as this takes longer than a request
            while item := self._requests.get():
                what, request = item
                try:
                    if not _try_briefly(request):
                        patient.run(request)
                    self._unsent.remove(what)
                except Exception as error:
                    self.logger.debug(f"can't report {what}: {error!r}")


def _try_briefly(request: Callable[[], object]) -> bool:
    """A server on SQLite often answers 503 when writes meet. Prefect would wait two seconds, and the run with it."""
    for pause in (0.02, 0.05, 0.1, 0.3):
        try:
            request()
            return True
        except httpx.HTTPError as error:
            if not isinstance(error, httpx.HTTPStatusError) or error.response.status_code != 503:
                break
        time.sleep(pause)
    return False


def without_patience() -> AbstractContextManager[Any]:
    """Prefect would try each request again for a minute."""
    return temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0, PREFECT_API_REQUEST_TIMEOUT: 20})


def abandon_queued() -> None:
    """At exit, Prefect would wait a minute or more for the events and log lines that a lost server can't take."""
    kinds: Any = (EventsWorker, APILogWorker)
    for kind in kinds:
        for service in list(kind._instances.values()):  # noqa: SLF001 (it has no public way)
            if service._done_event:  # noqa: SLF001
                service._loop.call_soon_threadsafe(service._done_event.set)  # noqa: SLF001


def _is_server_up() -> bool:
    with without_patience(), get_client(sync_client=True) as client:
        return client.api_healthcheck() is None


def _request(method: Any, path: Any, body: Any = None) -> object:
    with get_client(sync_client=True) as client:
        return client.request(method, path, json=body).raise_for_status()
