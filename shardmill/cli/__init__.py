"""The command line. It parses, calls and prints; each command imports what it needs only when it runs."""

import atexit
import gc as collector
import signal
import sys

import click

import shardmill
from shardmill.cli.build import build, preview
from shardmill.cli.export import export
from shardmill.cli.inspect import inspect
from shardmill.cli.maintain import gc, verify
from shardmill.cli.operate import deploy, serve
from shardmill.cli.trace import trace
from shardmill.common.text import inert
from shardmill.errors import ShardmillError, UsageError


@click.group(
    commands=[build, preview, inspect, trace, export, verify, gc, serve, deploy],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(shardmill.__version__, prog_name="shardmill")
def cli() -> None:
    """Tokenize corpora of any size into Parquet in flat memory, and stream them into training."""


def main() -> None:
    """Exit status: 0 done, 1 failed, 2 wrong call, 130 interrupted, 143 terminated."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    # Imports make up to a million lasting objects. Searching them for cycles only slows the start and the exit.
    collector.set_threshold(50_000)
    atexit.register(collector.freeze)
    try:
        cli.main(prog_name="shardmill", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except ShardmillError as error:
        click.echo("error: " + "\n".join(map(inert, str(error).split("\n"))), err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except click.Abort:
        click.echo("Interrupted.", err=True)
        sys.exit(130)
