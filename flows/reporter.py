"""Report to Prefect's log, artifacts and events, and to the terminal if the command started the run."""

import time
from contextlib import suppress
from typing import Any

from prefect import artifacts, get_run_logger
from prefect.events import emit_event

from shardmill.tasks.reporter import Progress, Reporter
from shardmill.tasks.summary import Summary
from shardmill.text import format_size

PUBLISHED_EVENT = "shardmill.dataset.published"
_ARTIFACT_EVERY = 5.0
_LOG_EVERY = 30.0


class PrefectReporter(Reporter):
    def __init__(self, terminal: Reporter | None) -> None:
        self.logger, self._terminal = get_run_logger(), terminal or Reporter()
        self._artifact: Any = None
        self._artifact_at = self._logged_at = 0.0

    def note(self, text: str) -> None:
        self.logger.info(text)
        self._terminal.note(text)

    def warn(self, text: str) -> None:
        self.logger.warning(text)
        self._terminal.warn(text)

    def link(self, url: str, text: str) -> None:
        self.note(f"{text}: {url}")
        artifacts.create_link_artifact(url, text, description=text)

    def progress(self, progress: Progress) -> None:
        self._terminal.progress(progress)
        now, tokens = time.monotonic(), f", {progress.tokens:,} tokens" if progress.tokens else ""
        text = f"{format_size(progress.done)} of {format_size(progress.total)} read{tokens}"
        if self._artifact is None:
            self._artifact = artifacts.create_progress_artifact(0, description=progress.what)
            self._artifact_at = self._logged_at = now
        if progress.final or now - self._artifact_at > _ARTIFACT_EVERY:
            self._artifact_at = now
            with suppress(Exception):  # a build doesn't fail for want of a progress bar
                artifacts.update_progress_artifact(self._artifact, 100 * progress.done / progress.total, text)
        if progress.final:
            self._artifact = None
        elif now - self._logged_at > _LOG_EVERY:
            self._logged_at = now
            self.logger.info(text)

    def announce(self, summary: Summary) -> None:
        self.logger.info(summary.text)
        artifacts.create_markdown_artifact(summary.markdown, description="Build report")
        if (result := summary.result).published:
            resource = {
                "prefect.resource.id": f"shardmill.dataset.{result.output}",
                "prefect.resource.name": result.output,
            }
            emit_event(PUBLISHED_EVENT, resource, payload=vars(result).copy())
