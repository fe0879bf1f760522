"""The options that say which records to read, and how."""

import codecs
import re
from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from shardmill.errors import UsageError
from shardmill.options.declare import Names, Options, Size, option
from shardmill.options.split_rule import parse_split_rule

PASSED_FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""Transforms that were passed as functions, by the text that stands for each in the options and in Prefect."""

_USABLE_DELIMITER = re.compile(r'[^"\r\n\x80-\U0010ffff]')


class ReadOptions(Options):
    """Which records to read, and how."""

    exclude: Names = option([], "Files to leave out, by name, path or glob.", "GLOB", in_key=False)
    subset: str | None = option(None, "The config to read of a Hub dataset that has several.", "NAME", in_key=False)
    text_column: str = option("text", "The column to tokenize. A dotted path reaches a nested field.", "NAME")
    keep: Names = option([], "Other columns to carry into the dataset.", "A,B[:TYPE]", in_key=False)
    tensor: Names = option([], "A binary or list column to store as a tensor.", "NAME:DTYPE:SHAPE", in_key=False)
    keep_blank: bool = option(False, "Keep texts that are only whitespace.")
    format: Literal[
        "auto", "jsonl", "json", "json-table", "csv", "tsv", "text", "html", "parquet", "arrow", "warc", "webdataset"
    ] = option("auto", "The files' format, if their content doesn't tell.")
    encoding: str | None = option(None, "The encoding of text files that have no BOM. UTF-8 if unset.", "NAME")
    delimiter: str | None = option(None, "The character between CSV cells. Detected if unset.", "CHAR")
    columns: Names = option([], "The column names of CSV files with no header, or of JSON rows that are lists.", "A,B")
    no_quotes: bool = option(False, "Treat quotes in CSV and TSV files as ordinary characters.")
    text_unit: Literal["line", "paragraph", "file"] = option("line", "What one record is in plain text.")
    transform: str | None = option(
        None, "A batched function to run on the records, as MODULE:FN or FILE.py:FN.", "MODULE:FN", in_key=False
    )
    transform_version: str = option(
        "", "Change this to rebuild after changing a package or a file that the transform uses.", "TEXT"
    )
    transform_batch_size: int | None = option(
        None, "The most records that a transform gets at once. 1,000 if unset.", "N", ge=1
    )
    sample: float | None = option(
        None, "Keep only this share of the records, chosen by a hash of the text.", "F", gt=0, le=1
    )
    seed: int = option(0, "Decides which records a sample keeps.", "N")
    validation_fraction: float = option(
        0.0, "The share of the training records to move to a validation split, by a hash of the text.", "F", ge=0, lt=1
    )
    split_by: str | None = option(
        None,
        "Send each training record to the split train_VALUE of this column, or to a bucket between these numbers.",
        "COLUMN[:0.3,0.7]",
    )
    max_record_size: Size = option("32MiB", "A larger record is rejected unread.", "SIZE")
    shard_size: Size = option("128MiB", "The input that one task reads.", "SIZE", in_key=False)

    @field_validator("transform", mode="before")
    @classmethod
    def _name_function(cls, value: Any) -> Any:
        """Prefect stores parameters as JSON, so a function is kept in this process and a name takes its place."""
        if not callable(value):
            return value
        name = f"<function {name_of_function(value)} at {id(value):#x}>"
        PASSED_FUNCTIONS[name] = value
        return name

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"--encoding {self.encoding} is unknown. Try cp1252, latin-1 or utf-16.") from None
        if "" in self.exclude:
            raise UsageError("--exclude has an empty pattern. Give a name, a path or a glob, or leave it out.")
        delimiter = cell_delimiter(self)
        if delimiter is not None and not _USABLE_DELIMITER.fullmatch(delimiter):
            raise UsageError("--delimiter takes one ASCII character, or the word tab.")
        if self.split_by:
            parse_split_rule(self.split_by)
        if self.transform_batch_size and not self.transform:
            raise UsageError("--transform-batch-size applies to a transform. Add --transform, or drop it.")
        return self


def name_of_function(function: Callable[..., Any]) -> str:
    """Return a function's name, or that of its class if it is a callable object."""
    return str(getattr(function, "__name__", type(function).__name__))


def cell_delimiter(options: ReadOptions) -> str | None:
    """Return the character that --delimiter means. A tab is hard to type, so it has two other spellings."""
    return "\t" if options.delimiter in ("tab", "\\t") else options.delimiter
