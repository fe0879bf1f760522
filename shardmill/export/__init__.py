"""The formats of exports, with one module for each. All numbers in the trainers' token files are little-endian."""

from shardmill.export.format import ExportFormat, TokenFormat
from shardmill.export.megatron import Megatron
from shardmill.export.nanotron import Nanotron
from shardmill.export.parquet import Parquet
from shardmill.export.raw import Raw

__all__ = ["PARQUET", "TOKEN_FORMATS", "ExportFormat", "Parquet"]

TOKEN_FORMATS: dict[str, type[TokenFormat]] = {"megatron": Megatron, "nanotron": Nanotron, "bin": Raw}
"""The trainers' formats, by the name that `--to` takes."""
PARQUET = "parquet"
