"""The token files of other trainers, with one module for each format. All numbers in them are little-endian."""

from shardmill.export.format import ExportFormat
from shardmill.export.megatron import Megatron
from shardmill.export.nanotron import Nanotron
from shardmill.export.raw import Raw

__all__ = ["FORMATS", "ExportFormat"]

FORMATS: dict[str, type[ExportFormat]] = {"megatron": Megatron, "nanotron": Nanotron, "bin": Raw}
"""The formats, by the name that `--to` takes."""
