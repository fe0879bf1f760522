"""Report a run to Prefect's log, artifacts and events, and to the terminal if a command started it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from prefect import artifacts, get_run_logger
from prefect.events import Event
from prefect.runtime import flow_run

from shardmill.common.text import format_size, inert, listed
from shardmill.flows.sender import Sender, api_request
from shardmill.report.summary import BuildResult, Summary
from shardmill.tasks.run.reporter import Progress, Reporter

PUBLISHED_EVENT = "shardmill.dataset.published"

_PUBLISHED_TAG = "published"
_UP_TO_DATE_TAG = "up to date"
_PROGRESS = "the progress"
_BAR_SECONDS = 5.0
# Progress is logged often while a run is young, and seldom later.
_YOUNG_RUN_SECONDS = 60.0
_EARLY_LOG_SECONDS = 3.0
_LATER_LOG_SECONDS = 30.0


class PrefectReporter(Reporter):
    """The reporter of one flow run. Make it within the run, and `close` it at the end.

    Reporting never decides a build. Requests go through `sender`, and any that fail are named in one closing warning.
    `worded` puts a message into the words of whoever started the run, who may have typed no flags.
    """

    def __init__(self, terminal: Reporter | None, worded: Callable[[str], str]) -> None:
        self.worded = worded
        self._tags = list(flow_run.tags)
        self.logger = get_run_logger()
        self.sender = Sender(self.logger)
        self._terminal = terminal or Reporter()
        self._bar_ids: dict[str, Any] = {}  # The ids of the progress artifacts, by what each counts.
        self._started_at = time.monotonic()
        self._bar_sent_at = self._started_at
        self._logged_at = self._started_at

    def note(self, text: str) -> None:
        text = self.worded(text)
        self.logger.info(text)
        self._terminal.note(text)

    def warn(self, text: str) -> None:
        text = self.worded(text)
        self.logger.warning(text)
        self._terminal.warn(text)

    def error(self, text: str, task_run_id: str | None = None) -> None:
        """Log the cause of a failure. A terminal is told by the error that ends the command."""
        lines = [inert(line) for line in self.worded(text).split("\n")]  # A message may quote a record.
        self.logger.error("\n".join(lines), extra={"task_run_id": task_run_id} if task_run_id else None)

    def progress(self, progress: Progress) -> None:
        self._terminal.progress(progress)
        percent = round(100 * progress.done / progress.total)
        text = f"{format_size(progress.done)} of {format_size(progress.total)} read"
        if progress.tokens:
            text += f", {progress.tokens:,} tokens"

        now = time.monotonic()
        is_bar_due = not self._bar_ids or now - self._bar_sent_at > _BAR_SECONDS
        is_bar_queued = _PROGRESS in self.sender.unsent
        if progress.final or (is_bar_due and not is_bar_queued):
            self._bar_sent_at = now
            self.sender.send(_PROGRESS, partial(self._show_bar, progress.what, percent, text))

        is_young = now - self._started_at <= _YOUNG_RUN_SECONDS
        log_seconds = _EARLY_LOG_SECONDS if is_young else _LATER_LOG_SECONDS
        if now - self._logged_at > log_seconds:
            self._logged_at = now
            self.logger.info(f"{percent}%: {text}")

    @contextmanager
    def linked(self, url: str, text: str) -> Iterator[None]:
        """Show a link among the run's artifacts until the block ends. After that it may lead to another run's work."""
        artifact_id = None

        def create() -> None:
            nonlocal artifact_id
            artifact_id = artifacts.create_link_artifact(url, text, description=text)

        def delete() -> None:
            if artifact_id is not None:
                api_request("DELETE", f"/artifacts/{artifact_id}")

        self.note(f"{text}: {url}")
        self.sender.send("the dashboard's link", create)
        try:
            yield
        finally:
            self.sender.send("the dashboard's link", delete)

    def announce(self, summary: Summary) -> None:
        """Report the end of a build with a log line, a report and a tag, and with an event if it has published."""
        self.logger.info(summary.text)
        if summary.result.published:
            # Prefect's `emit_event` would only queue it, and the process may end first.
            events = [_published_event(summary.result).model_dump(mode="json")]
            self.sender.send(f"the event {PUBLISHED_EVENT}", partial(api_request, "POST", "/events", events))
        self.add_report(summary.markdown, "Build report")
        self.tag(has_published=summary.result.published)

    def add_report(self, markdown: str, title: str) -> None:
        self.sender.send("the report", partial(artifacts.create_markdown_artifact, markdown, description=title))

    def tag(self, *, has_published: bool) -> None:
        self.update_run("the run's tag", tags=[*self._tags, _PUBLISHED_TAG if has_published else _UP_TO_DATE_TAG])

    def remove_earlier_tag(self) -> None:
        """Remove the tag that an earlier attempt at this run has left."""
        self._tags = [tag for tag in self._tags if tag not in (_PUBLISHED_TAG, _UP_TO_DATE_TAG)]
        self.update_run("the run's tag", tags=self._tags)

    def update_run(self, what: str, **fields: Any) -> None:
        """Change fields of the flow run on the server. `what` names the change in the closing warning."""
        self.sender.send(what, partial(api_request, "PATCH", f"/flow_runs/{flow_run.id}", fields))

    def close(self) -> None:
        self.sender.close()
        if self.sender.unsent:
            distinct = dict.fromkeys(self.sender.unsent)
            self.warn(f"Prefect's server didn't take {listed(distinct)}.")

    def _show_bar(self, what: str, percent: int, text: str) -> None:
        if what in self._bar_ids:
            artifacts.update_progress_artifact(self._bar_ids[what], percent, text)
        else:
            self._bar_ids[what] = artifacts.create_progress_artifact(percent, description=what)


def _published_event(result: BuildResult) -> Event:
    dataset = {"prefect.resource.id": f"shardmill.dataset.{result.output}", "prefect.resource.name": result.output}
    run = {"prefect.resource.id": f"prefect.flow-run.{flow_run.id}", "prefect.resource.role": "flow-run"}
    fields = {"event": PUBLISHED_EVENT, "resource": dataset, "related": [run], "payload": vars(result)}
    return Event.model_validate(fields)
