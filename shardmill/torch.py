from shardmill.integrations.torch import StreamDataset

__all__ = ["StreamDataset"]
