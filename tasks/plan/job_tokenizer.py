"""Which of its tokenizer's files a job stores with the dataset."""

from dataclasses import dataclass, replace
from typing import Self

import msgspec

from shardmill.format.manifest import Manifest
from shardmill.format.paths import GENERATION_CONFIG
from shardmill.format.tokenizer_files import Files, as_used, name_of, with_files
from shardmill.tokenizer.resolve import TokenizerSpec


@dataclass(frozen=True)
class JobTokenizer:
    """A job's tokenizer, with its files as they were `given`, which the spec describes, and as they are `used`."""

    spec: TokenizerSpec
    given: Files
    used: Files

    @classmethod
    def of_given_files(cls, spec: TokenizerSpec, files: Files) -> Self:
        """Return the tokenizer of --tokenizer. `files` are all that were fetched, of which only some are stored."""
        names = [name_of(file, spec.info) for file in spec.info.files]
        given = {name: files[name] for name in names}
        generation_config = {name: files[name] for name in files if name == GENERATION_CONFIG}
        used = as_used(given | generation_config, spec.info, msgspec.to_builtins(spec.chat), spec.stops)
        return cls(spec, given, used)

    def to_store(self, latest: Manifest | None) -> tuple[TokenizerSpec, dict[str, bytes]]:
        """Return the spec with the files to store, and their content by their paths in the dataset.

        A dataset whose `latest` version has the files as they were given keeps those. Otherwise an upgrade alone would
        publish a version of every dataset that an earlier release built.
        """
        is_stored_as_given = latest and latest.tokenizer and latest.tokenizer.hash == self.spec.info.hash
        files = self.given if is_stored_as_given else self.used
        info = with_files(self.spec.info, files)
        return replace(self.spec, info=info), {file.path: files[name_of(file, info)] for file in info.files}
