"""Export in this process, with the real protocol but no Prefect or Dask."""

from unittest.mock import patch

from shardmill.options import RunOptions
from shardmill.storage import Location
from shardmill.tasks.export import plan as planning
from shardmill.tasks.export import protocol
from shardmill.tasks.run.executor import Executor
from shardmill.tasks.run.reporter import Reporter


def export(
    dataset, output, to, version=None, tokens_only=False, replace=False, reporter=None, shuffle=None, seed=None, **run
):
    """Return the result of an export in which each Parquet file becomes one export part."""
    with patch.object(planning, "MAX_PART_TOKENS", 1):
        plan = planning.plan_export(
            Location(str(dataset)),
            Location(str(output)),
            to,
            version,
            tokens_only=tokens_only,
            replace=replace,
            shuffle=shuffle,
            seed=seed,
        )
    return protocol.export(plan, Executor(RunOptions(**run)), reporter or Reporter())
