"""The options that say what is stored, and when it may be published."""

from typing import Literal

from shardmill.options.declare import Options, option


class WriteOptions(Options):
    """What is stored, and when it may be published."""

    parquet_encoding: Literal["split", "plain"] = option(
        "split", "split is smaller and faster; plain suits old Parquet readers."
    )
    max_rejected: float = option(
        0.001, "The share of bad records, or of their bytes, above which nothing is published.", "F", ge=0, le=1
    )
    replace: bool = option(False, "Allow a version that changes tokenizer or drops over half the source bytes.")
    allow_mixed_templates: bool = option(False, "Merge datasets that were built with different chat templates.")
    repair: bool = option(False, "Check the stored files, and build again the shards with a bad one.")
