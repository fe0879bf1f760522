"""Show a run on stderr: a progress bar on a terminal, and plain lines elsewhere."""

import sys
import time
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from shardmill.common.text import format_size, inert
from shardmill.tasks.run.reporter import Progress, Reporter

_LINE_EVERY = 10.0


class Terminal(Reporter):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (bars.BarColumn(24), bars.TaskProgressColumn(), bars.TextColumn("{task.description}", markup=False))
        self._bar = bars.Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
        self._what, self._started, self._printed = "", 0.0, 0.0

    def note(self, text: str) -> None:
        self._console.print(inert(text))

    def warn(self, text: str) -> None:
        self._console.print(f"warning: {inert(text)}", style="yellow")

    def progress(self, progress: Progress) -> None:
        now, done, total, tokens = time.monotonic(), progress.done, progress.total, progress.tokens
        if progress.what != self._what:  # a step has begun
            self._what, self._started, self._printed = progress.what, now, now
            if sys.stderr.isatty() and not self._bar.task_ids:
                self._bar.add_task("")
                self._bar.start()
        elapsed, text = now - self._started, f"{format_size(done)} of {format_size(total)}"
        if done and elapsed:
            text += f", {tokens / elapsed / 1e6:.1f}M tokens/s" if tokens else f", {format_size(done / elapsed)}/s"
            text += f", {timedelta(seconds=round(elapsed * (total - done) / done))} left"
        text += "" if progress.what.endswith(" read") else f" ({progress.what.lower()})"
        if self._bar.task_ids:
            self._bar.update(self._bar.task_ids[0], description=text, completed=done, total=total)
        elif now - self._printed >= _LINE_EVERY or (done >= total and self._printed < float("inf")):
            self._printed = float("inf") if done >= total else now
            self.note(f"{done / total:.0%}: {text}")

    def close(self) -> None:
        if self._bar.task_ids:
            self._bar.stop()
