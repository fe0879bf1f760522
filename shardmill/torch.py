"""The public name for reading with PyTorch."""

from shardmill.integrations.torch import StreamDataset

__all__ = ["StreamDataset"]
