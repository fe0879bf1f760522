"""What the commands that look into a dataset share."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import click

from shardmill.cli.options import store_options

if TYPE_CHECKING:
    from shardmill.explore import OnProgress
    from shardmill.explore.version import Version

_QUIET_SECONDS = 2.0

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def open_dataset(url: str, storage: tuple[str, ...], number: int | None = None) -> "Version":
    from shardmill.explore.version import Version

    return Version.open(url, store_options(storage), number)


@contextmanager
def progress_shown(what: str) -> Iterator["OnProgress"]:
    """Yield a function that shows progress on stderr, once the work has turned out to be long."""
    from shardmill.cli.terminal import Terminal
    from shardmill.tasks.run.reporter import Progress

    started = time.monotonic()
    with closing(Terminal(since=started)) as terminal:

        def on_progress(done: int, total: int) -> None:
            if total and time.monotonic() - started > _QUIET_SECONDS:
                terminal.progress(Progress(what=what, done=done, total=total, tokens=0, final=done >= total))

        yield on_progress


def echo(text: str) -> None:
    """Print a result while a progress bar may be showing. The bar then has `sys.stdout` write above itself."""
    click.echo(text, file=sys.stdout)
