"""The files that datatrove's tokenizer writes and Nanotron reads, with one folder for each split."""

import json
import re
from collections.abc import Iterator

from shardmill.export.format import SideFile, TokenFormat, document_blocks
from shardmill.export.splits import ChosenSplits, ExportedSplit, no_training_comment, store_comments
from shardmill.format.arrays import Array

_INDEX_SUFFIX = ".ds.index"
_METADATA_SUFFIX = ".ds.metadata"
_METRIC_PREFIXES = ("", "k", "M", "G", "T")


class Nanotron(TokenFormat):
    """The format of `--to nanotron`. Beside the ids, it makes an index of documents and a file of metadata."""

    suffix = ".ds"
    side_suffixes = (_INDEX_SUFFIX, _METADATA_SUFFIX)
    is_read_in_order = True
    reads_folders = True

    def prefix(self, split: str, number: int) -> str:
        return f"{split}/{number:05}"

    def side_file(self, suffix: str, lengths: Array) -> Iterator[bytes]:
        if suffix == _INDEX_SUFFIX:
            for block in document_blocks(lengths):
                yield block.ends.astype("<u8").tobytes()
        else:
            yield self._metadata(tokens=int(lengths.sum(dtype="i8"))).encode()

    def is_whole(self, suffix: str, file: SideFile, tokens: int) -> bool:
        if suffix == _METADATA_SUFFIX:
            return file.size == len(self._metadata(tokens).encode())
        has_whole_numbers = file.size > 0 and file.size % 8 == 0
        return has_whole_numbers and int.from_bytes(file.read(file.size - 8, file.size), "little") == tokens

    @property
    def _tokenizer_name(self) -> str:
        """The name in the metadata, which Nanotron holds against those in its config."""
        return re.sub(r"[|\r\n]", "_", self.tokenizer.name)  # These characters separate the fields.

    def _metadata(self, tokens: int) -> str:
        """Return three lines: the tokenizer with the bytes of an id, the token count, and that count for people."""
        thousands = (len(str(tokens)) - 1) // 3
        rounded = f"{tokens / 1000**thousands:.4g} {_METRIC_PREFIXES[thousands]}T"
        return f"{self._tokenizer_name}|{self.dtype.itemsize}\n{tokens}\n{rounded}"

    def settings(self, splits: dict[str, ExportedSplit], chosen: ChosenSplits) -> str:
        lines = ["tokenizer:", f"  tokenizer_name_or_path: {json.dumps(self._tokenizer_name)}"]
        if not chosen.training:
            return "\n".join([*lines, no_training_comment(splits)])
        lines += ["data_stages:", "- name: training", "  start_training_step: 1", "  data:", "    dataset:"]
        folders = [splits[name].folder for name in chosen.training]
        if len(folders) == 1:
            lines.append(f"      dataset_folder: {json.dumps(folders[0])}")
        else:
            # Without weights, Nanotron would draw as much from a small split as from a large one.
            weights = [splits[name].tokens for name in chosen.training]
            lines.append(f"      dataset_folder: {json.dumps(folders)}")
            lines.append(f"      dataset_weights: {json.dumps(weights)}")
        # Nanotron looks for the metadata only on a local disk, and from it would count no added tokens.
        lines.append(f"      tokenizer_name: {json.dumps(self._tokenizer_name)}")
        lines.append(f"      vocab_size: {self.tokenizer.vocab_size}")
        lines.append(f"      token_size_in_bytes: {self.dtype.itemsize}")
        return "\n".join([*lines, *store_comments(splits, "Nanotron", readable=["s3"])])
