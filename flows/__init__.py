"""The Prefect flows. This package holds the only code that imports Prefect or Dask."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardmill.errors import check_whole_install

if TYPE_CHECKING:
    from shardmill.flows.definitions import build_dataset, export_dataset, verify_dataset
    from shardmill.options import CurateOptions, EncodeOptions, ReadOptions, RunOptions, WriteOptions
    from shardmill.tasks.build.summary import BuildResult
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
    "verify_dataset",
]

# Prefect reads these as it is imported, and hands them on to any server that it starts.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")


def __getattr__(name: str) -> Any:
    # Loaded on first use: Dask's workers import this package too, and have no use for Prefect.
    if name not in __all__:
        raise AttributeError(f"module 'shardmill.flows' has no attribute {name!r}")
    check_whole_install()
    results = {
        "BuildResult": "tasks.build.summary",
        "ExportResult": "tasks.export.protocol",
        "VerifyResult": "tasks.verify",
    }
    module = results.get(name, "options" if name.endswith("Options") else "flows.definitions")
    return getattr(import_module(f"shardmill.{module}"), name)


def __dir__() -> list[str]:
    return __all__
