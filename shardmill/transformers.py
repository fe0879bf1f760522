"""Hugging Face's trainers for shardmill's datasets. Each is loaded on first use, since TRL may not be installed."""

from typing import TYPE_CHECKING, Any

from shardmill.errors import import_extra

if TYPE_CHECKING:
    from shardmill.integrations.trainer.base import Trainer
    from shardmill.integrations.trainer.dpo import DPOTrainer
    from shardmill.integrations.trainer.sft import SFTTrainer

__all__ = ["DPOTrainer", "SFTTrainer", "Trainer"]


def __getattr__(name: str) -> Any:
    if name == "Trainer":
        _check_installed(name, extra="transformers")
        from shardmill.integrations.trainer.base import Trainer

        return Trainer
    if name == "SFTTrainer":
        _check_installed(name, extra="trl")
        from shardmill.integrations.trainer.sft import SFTTrainer

        return SFTTrainer
    if name == "DPOTrainer":
        _check_installed(name, extra="trl")
        from shardmill.integrations.trainer.dpo import DPOTrainer

        return DPOTrainer
    raise AttributeError(f"module 'shardmill.transformers' has no attribute {name!r}")


def _check_installed(trainer: str, extra: str) -> None:
    """Raise an error that names the extra if a library is missing. Each extra is named after its main library."""
    for library in ("torch", "accelerate", extra):
        import_extra(library, extra, f"shardmill's {trainer} builds on {library}")
