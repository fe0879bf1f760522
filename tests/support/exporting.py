"""Export in this process, with the real protocol but no Prefect or Dask."""

from unittest.mock import patch

from shardmill.options import ExportJob, make_options
from shardmill.tasks.export import plan as planning
from shardmill.tasks.export import protocol
from shardmill.tasks.run.executor import Executor
from shardmill.tasks.run.reporter import Reporter


def export(dataset, output, to, version=None, tokens_only=False, replace=False, reporter=None, **options):
    """Return the result of an export in which each Parquet file becomes one export part."""
    fields = {"dataset": str(dataset), "output": str(output), "to": to, "version": version, "replace": replace}
    fields |= {name: options.pop(name, None) for name in ("shuffle", "seed")}
    job = make_options(ExportJob, fields | {"tokens_only": tokens_only, "run": options})
    with patch.object(planning, "MAX_PART_TOKENS", 1):
        plan = planning.plan_export(job)
    return protocol.export(plan, Executor(job.run), reporter or Reporter())
