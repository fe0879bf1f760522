"""The files that datatrove's tokenizer writes and Nanotron reads, with one folder for each split."""

import json
import re
from collections.abc import Iterator

from shardmill.export.format import ExportFormat, document_blocks
from shardmill.export.splits import ChosenSplits, ExportedSplit, no_training_comment
from shardmill.format.arrays import Array

_INDEX_SUFFIX = ".ds.index"
_METADATA_SUFFIX = ".ds.metadata"
_METRIC_PREFIXES = ("", "k", "M", "G", "T")


class Nanotron(ExportFormat):
    """The format of `--to nanotron`. Beside the ids, it makes an index of documents and a file of metadata."""

    ids_suffix = ".ds"
    side_suffixes = (_INDEX_SUFFIX, _METADATA_SUFFIX)
    mask_suffix = ".ds.loss"
    reads_folders = True

    def prefix(self, split: str, number: int) -> str:
        return f"{split}/{number:05}"

    def side_file(self, suffix: str, lengths: Array) -> Iterator[bytes]:
        if suffix == _INDEX_SUFFIX:
            for block in document_blocks(lengths):
                yield block.ends.astype("<u8").tobytes()
        else:
            yield self._metadata(tokens=int(lengths.sum(dtype="i8"))).encode()

    def _metadata(self, tokens: int) -> str:
        """Return three lines: the tokenizer with the bytes of an id, the token count, and that count for people."""
        tokenizer = re.sub(r"[|\r\n]", "_", self.tokenizer.name)  # These characters separate the fields.
        thousands = (len(str(tokens)) - 1) // 3
        rounded = f"{tokens / 1000**thousands:.4g} {_METRIC_PREFIXES[thousands]}T"
        return f"{tokenizer}|{self.dtype.itemsize}\n{tokens}\n{rounded}"

    def settings(self, splits: dict[str, ExportedSplit], chosen: ChosenSplits) -> str:
        lines = ["tokenizer:", f"  tokenizer_name_or_path: {json.dumps(self.tokenizer.name)}"]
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
        return "\n".join(lines)
