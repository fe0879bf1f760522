"""A job: all the options of one build, with the checks that concern more than one group."""

import re
from typing import Self

from pydantic import Field, model_validator

from shardmill.errors import UsageError
from shardmill.options.curate import CurateOptions, is_curated
from shardmill.options.declare import Options, Path, Paths, StoreOptions, option
from shardmill.options.encode import EncodeOptions, counts_tokens
from shardmill.options.read import ReadOptions
from shardmill.options.run import RunOptions
from shardmill.options.shape import shape_of
from shardmill.options.write import WriteOptions

SPLIT_NAME = re.compile(r"\w[\w.-]*")
EITHER_TOKENIZER_OR_NONE = "give either --tokenizer NAME_OR_PATH or --no-tokenize."

GROUPS: dict[str, type[Options]] = {
    "read": ReadOptions,
    "curate": CurateOptions,
    "encode": EncodeOptions,
    "write": WriteOptions,
    "run": RunOptions,
}


class Job(Options):
    """One build: the parameters of the build-dataset flow."""

    sources: Paths = option(
        [], "Files, folders or globs, local or at any fsspec URL. In a deployment, paths are absolute."
    )
    output: Path = option("", "The dataset's folder or URL. In a deployment, a path is absolute.", "URL")
    tokenizer: Path | None = option(
        None, "A Hub name, a folder or a tokenizer.json. Needed, unless nothing is to be tokenized.", "NAME_OR_PATH"
    )
    splits: dict[str, Paths] = option({}, "Sources of further splits. Plain sources are train.", "NAME=SOURCE")
    source_options: StoreOptions = option({}, "Non-secret fsspec settings for the sources.", "KEY=VALUE")
    output_options: StoreOptions = option({}, "Non-secret fsspec settings for the output.", "KEY=VALUE")
    read: ReadOptions = Field(default_factory=ReadOptions, description=ReadOptions.__doc__)
    curate: CurateOptions = Field(default_factory=CurateOptions, description=CurateOptions.__doc__)
    encode: EncodeOptions = Field(default_factory=EncodeOptions, description=EncodeOptions.__doc__)
    write: WriteOptions = Field(default_factory=WriteOptions, description=WriteOptions.__doc__)
    run: RunOptions = Field(default_factory=RunOptions, description=RunOptions.__doc__)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.sources and not any(self.splits.values()):
            raise UsageError("there is no source. Name a file, a folder or a glob.")
        if self.tokenizer and self.encode.no_tokenize:
            raise UsageError(EITHER_TOKENIZER_OR_NONE)
        if self.encode.no_tokenize and self._needs_tokens():
            raise UsageError("chat data, pairs, --pack, --max-length and --max-tokens need tokens. Drop --no-tokenize.")
        if "c4" in self.curate.filter and not shape_of(self.encode).is_single_text:
            raise UsageError("--filter c4 takes lines out of a single text, so it can't take chat or pairs. Drop it.")
        if self.read.format == "html" and self.curate.extract == "none":
            raise UsageError("--format html takes each page's main text. For its HTML, pass --text-unit file instead.")
        if self.encode.pack and (self.read.keep or self.read.tensor):
            raise UsageError("--pack joins documents into rows, so they can't keep columns. Drop one of the two.")
        for name in self.splits:
            if not SPLIT_NAME.fullmatch(name):
                raise UsageError(f'"{name}" can\'t name a split. Use letters, digits, "_", "-" and ".".')
        return self

    def _needs_tokens(self) -> bool:
        """Return whether some option would have no effect without a tokenizer."""
        if counts_tokens(self.encode):
            return True
        # A record's shape also says what curation judges, and what identifies a record.
        has_use_for_shape = is_curated(self.curate) or self.read.sample or self.read.validation_fraction
        return not shape_of(self.encode).is_single_text and not has_use_for_shape
