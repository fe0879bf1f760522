"""Run the commands that look into a dataset, in this process."""

import json

from click.testing import CliRunner

from shardmill.cli import cli


def shown(*arguments):
    """Return all that a command prints. An error of ours is raised."""
    return _run(arguments).output


def asked(*arguments):
    """Return each JSON object that a command prints with --json."""
    text = _run([*arguments, "--json"]).stdout
    return [json.loads(text)] if text.startswith("{\n") else [json.loads(line) for line in text.splitlines()]


def examples(dataset, *flags):
    return asked("inspect", dataset, "--dropped", *flags)


def _run(arguments):
    return CliRunner().invoke(cli, [*map(str, arguments)], standalone_mode=False, catch_exceptions=False)
