"""Export in this process, with the real protocol but no Prefect or Dask."""

from unittest.mock import patch

from shardmill.options import RunOptions
from shardmill.storage import Location
from shardmill.tasks.export import protocol
from shardmill.tasks.run.executor import Executor
from shardmill.tasks.run.reporter import Reporter


def export(dataset, output, to, version=None, tokens_only=False, replace=False, **run):
    """A part is one Parquet file here."""
    places = Location(str(dataset)), Location(str(output))
    with patch.object(protocol, "PART_TOKENS", (1, 1)):
        plan = protocol.plan_export(*places, to, version, tokens_only=tokens_only, replace=replace)
    return protocol.export(plan, Executor(RunOptions(**run)), Reporter())
