"""The options of an export and of a verification, which are the parameters of their flows."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from shardmill.options.declare import Options, Path, StoreOptions, option, refuse_empty
from shardmill.options.run import RunOptions

_Place = Annotated[Path, AfterValidator(refuse_empty)]


class ExportJob(Options):
    """One export: the parameters of the export-dataset flow."""

    dataset: _Place = option(..., "The dataset's folder or URL. In a deployment, a path is absolute.")
    output: _Place = option(..., "The folder or URL for the exported files. In a deployment, a path is absolute.")
    to: Literal["megatron", "nanotron", "bin", "parquet"] = option(
        ..., "The trainer's format, or plain Parquet. bin is nanoGPT's."
    )
    version: int | None = option(None, "The version to export. The latest if unset.")
    tokens_only: bool = option(False, "Leave out kept columns, and any loss mask.")
    shuffle: bool | None = option(
        None, "Shuffle the rows of the training splits. If unset, that is done for nanotron, or if there is a seed."
    )
    seed: int | None = option(None, "Decides the shuffled order. 0 if unset.")
    replace: bool = option(False, "Remove an export of other data from the output first.")
    source_options: StoreOptions = option({}, "Non-secret fsspec settings for the dataset.")
    output_options: StoreOptions = option({}, "Non-secret fsspec settings for the output.")
    run: RunOptions = Field(default_factory=RunOptions, description=RunOptions.__doc__)


class VerifyJob(Options):
    """One verification: the parameters of the verify-dataset flow."""

    output: _Place = option(..., "The dataset's folder or URL. In a deployment, a path is absolute.")
    version: int | None = option(None, "The version to check. The latest if unset.")
    output_options: StoreOptions = option({}, "Non-secret fsspec settings for the dataset.")
    run: RunOptions = Field(default_factory=RunOptions, description=RunOptions.__doc__)
