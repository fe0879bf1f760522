"""The Prefect flows that build, verify and export a dataset, and that run a workflow of several.

This package holds the only code that imports Prefect or Dask. `definitions.py` is the place to start.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardmill.errors import check_whole_install

if TYPE_CHECKING:
    from shardmill.flows.definitions import build_dataset, export_dataset, run_workflow, verify_dataset
    from shardmill.options import CurateOptions, EncodeOptions, ReadOptions, RunOptions, WriteOptions
    from shardmill.report.summary import BuildResult
    from shardmill.tasks.export.protocol import ExportResult
    from shardmill.tasks.verify import VerifyResult

__all__ = [
    "BuildResult",
    "CurateOptions",
    "EncodeOptions",
    "ExportResult",
    "ReadOptions",
    "RunOptions",
    "VerifyResult",
    "WriteOptions",
    "build_dataset",
    "export_dataset",
    "run_workflow",
    "verify_dataset",
]

# Each public name is imported on first use: Dask's workers import this package too, and have no use for Prefect.
_MODULES = {
    "BuildResult": "shardmill.report.summary",
    "CurateOptions": "shardmill.options",
    "EncodeOptions": "shardmill.options",
    "ExportResult": "shardmill.tasks.export.protocol",
    "ReadOptions": "shardmill.options",
    "RunOptions": "shardmill.options",
    "VerifyResult": "shardmill.tasks.verify",
    "WriteOptions": "shardmill.options",
    "build_dataset": "shardmill.flows.definitions",
    "export_dataset": "shardmill.flows.definitions",
    "run_workflow": "shardmill.flows.definitions",
    "verify_dataset": "shardmill.flows.definitions",
}

# Prefect reads these as it is imported, and hands them on to any server that it starts.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shardmill.flows' has no attribute {name!r}")
    check_whole_install()
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
