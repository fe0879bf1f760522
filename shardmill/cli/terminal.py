"""Show a run on stderr: a progress bar on a terminal, and plain lines elsewhere."""

import sys
import time
from datetime import timedelta

import rich.progress
from rich.console import Console

from shardmill.common.text import format_size, inert
from shardmill.tasks.run.reporter import Progress, Reporter

_SECONDS_BETWEEN_LINES = 10.0


class Terminal(Reporter):
    """The reporter of a command. Call `close` at the end, to remove the bar."""

    def __init__(self, since: float | None = None) -> None:
        self._since = since  # When the work began, if that was before it first reports.
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=24),
            rich.progress.TaskProgressColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            refresh_per_second=4,
        )
        self._bar_id: rich.progress.TaskID | None = None
        # These are of the step that is running.
        self._step = ""
        self._started_at = 0.0
        self._printed_at = 0.0
        self._has_printed_end = False

    def note(self, text: str) -> None:
        self._console.print(inert(text))

    def warn(self, text: str) -> None:
        self._console.print(f"warning: {inert(text)}", style="yellow")

    def progress(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.what != self._step:
            self._begin_step(progress.what, now)
        if progress.final:  # The next step may count the same thing.
            self._step = ""
        text = _describe(progress, elapsed=now - self._started_at)
        if self._bar_id is not None:
            self._bar.update(self._bar_id, description=text, completed=progress.done, total=progress.total)
            return
        is_end = progress.done >= progress.total
        is_due = is_end or now - self._printed_at >= _SECONDS_BETWEEN_LINES
        if is_due and not self._has_printed_end:
            self._printed_at = now
            self._has_printed_end = is_end
            self.note(f"{progress.done / progress.total:.0%}: {text}")

    def close(self) -> None:
        if self._bar_id is not None:
            self._bar.stop()

    def _begin_step(self, step: str, now: float) -> None:
        self._step = step
        self._started_at = self._since or now
        self._printed_at = now
        self._has_printed_end = False
        if sys.stderr.isatty() and self._bar_id is None:
            self._bar_id = self._bar.add_task("")
            self._bar.start()


def _describe(progress: Progress, elapsed: float) -> str:
    text = f"{format_size(progress.done)} of {format_size(progress.total)}"
    if progress.done and elapsed:
        if progress.tokens:
            rate = f"{progress.tokens / elapsed / 1e6:.1f}M tokens/s"
        else:
            rate = f"{format_size(progress.done / elapsed)}/s"
        seconds_left = round(elapsed * (progress.total - progress.done) / progress.done)
        text += f", {rate}, {timedelta(seconds=seconds_left)} left"
    return text if progress.is_main_step else f"{text} ({progress.what.lower()})"
