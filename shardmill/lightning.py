"""The public name for training with Lightning, as `lightning` or as `pytorch_lightning`."""

from shardmill.integrations.lightning import StreamLoader

__all__ = ["StreamLoader"]
