"""The files of datatrove's tokenizer, which Nanotron reads."""

import json
import re
from collections.abc import Iterator

from shardmill.export.format import ExportFormat, document_ends
from shardmill.format.arrays import Array


class Nanotron(ExportFormat):
    ids_suffix, side_suffixes, mask_suffix, reads_folders = ".ds", (".ds.index", ".ds.metadata"), ".ds.loss", True

    def name(self, split: str, number: int) -> str:
        return f"{split}/{number:05}"

    def side_file(self, suffix: str, lengths: Array) -> Iterator[bytes]:
        if suffix == ".ds.index":
            yield from (ends.astype("<u8").tobytes() for _, ends in document_ends(lengths))
            return
        tokens, name = int(lengths.sum(dtype="i8")), re.sub(r"[|\r\n]", "_", self.tokenizer.name)
        power = (len(str(tokens)) - 1) // 3
        for_people = f"{tokens / 1000**power:.4g} {['', 'k', 'M', 'G', 'T'][power]}T"
        yield f"{name}|{self.dtype.itemsize}\n{tokens}\n{for_people}".encode()

    def settings(self, parts: dict[str, list[str]]) -> str:
        folder = parts.get("train", next(iter(parts.values())))[0].rpartition("/")[0]
        return (
            f"tokenizer:\n  tokenizer_name_or_path: {json.dumps(self.tokenizer.name)}\n"
            "data_stages:\n- name: training\n  start_training_step: 1\n  data:\n    dataset:\n"
            f"      dataset_folder: {json.dumps(folder)}"
        )
