"""Hugging Face's trainers for shardmill's datasets. Each is loaded on first use, since TRL may not be installed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardmill.errors import import_extra

if TYPE_CHECKING:
    from shardmill.integrations.trainer.base import Trainer
    from shardmill.integrations.trainer.sft import SFTTrainer

__all__ = ["SFTTrainer", "Trainer"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'shardmill.transformers' has no attribute {name!r}")
    extra, module = ("transformers", "base") if name == "Trainer" else ("trl", "sft")
    for library in ("torch", "accelerate", extra):
        import_extra(library, extra, f"shardmill's {name} builds on {library}")
    return getattr(import_module(f"shardmill.integrations.trainer.{module}"), name)
