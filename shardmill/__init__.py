"""Tokenize corpora of any size into Parquet in flat memory, and stream them into training.

The public interface is the names below, `shardmill.flows`, `shardmill.torch`, `shardmill.lightning`,
`shardmill.transformers` and `shardmill.tensorflow`. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardmill.errors import ShardmillError

if TYPE_CHECKING:
    from shardmill.reader.dataset import Dataset
    from shardmill.reader.mix import Mix
    from shardmill.reader.stream import Stream

__version__ = "0.1.0"
__all__ = ["Dataset", "Mix", "ShardmillError", "Stream"]

_MODULE_OF_CLASS = {
    "Dataset": "shardmill.reader.dataset",
    "Mix": "shardmill.reader.mix",
    "Stream": "shardmill.reader.stream",
}
_FRAMEWORK_MODULES = ("lightning", "tensorflow", "torch", "transformers")


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `shardmill --help` doesn't wait for NumPy and pyarrow."""
    if name in _MODULE_OF_CLASS:
        return getattr(import_module(_MODULE_OF_CLASS[name]), name)
    if name in _FRAMEWORK_MODULES:
        return import_module(f"shardmill.{name}")
    raise AttributeError(f"module 'shardmill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
