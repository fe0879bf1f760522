"""The command line, which only parses, calls and prints.

Each command imports what it needs when it runs, so that `--help` and a mistake in the flags are answered at once.
"""

import atexit
import gc as collector
import signal
import sys

import click

import shardmill
from shardmill.cli.browse import browse
from shardmill.cli.build import build
from shardmill.cli.diff import diff
from shardmill.cli.export import export
from shardmill.cli.fate import fate
from shardmill.cli.inspect import inspect
from shardmill.cli.maintain import gc, verify
from shardmill.cli.operate import deploy, serve
from shardmill.cli.preview import preview
from shardmill.cli.run import run
from shardmill.cli.search import search
from shardmill.cli.trace import trace
from shardmill.common.text import inert
from shardmill.errors import ShardmillError, UsageError

_FAILED = 1
_WRONG_CALL = 2
_INTERRUPTED = 128 + signal.SIGINT
_TERMINATED = 128 + signal.SIGTERM
_GC_THRESHOLD = 50_000


@click.group(
    commands=[build, run, preview, inspect, browse, search, fate, trace, diff, export, verify, gc, serve, deploy],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(shardmill.__version__, prog_name="shardmill")
def cli() -> None:
    """Tokenize corpora of any size into Parquet in flat memory, and stream them into training."""


def main() -> None:
    """Run the command, and turn any of our errors into a message and an exit status.

    The status is 0 if it is done, 1 if it failed, 2 for a wrong call, 130 if interrupted and 143 if terminated.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(_TERMINATED))
    # Imports make up to a million lasting objects. Searching them for cycles only slows the start and the exit.
    collector.set_threshold(_GC_THRESHOLD)
    atexit.register(collector.freeze)
    try:
        cli.main(prog_name="shardmill", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except ShardmillError as error:
        lines = [inert(line) for line in str(error).split("\n")]  # A message may quote a record.
        click.echo("error: " + "\n".join(lines), err=True)
        sys.exit(_WRONG_CALL if isinstance(error, UsageError) else _FAILED)
    except click.Abort:
        click.echo("Interrupted.", err=True)
        sys.exit(_INTERRUPTED)
