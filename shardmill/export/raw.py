"""Bare token ids, with one file for each split, as nanoGPT reads them."""

import pickle

from shardmill.export.format import TokenFormat
from shardmill.export.splits import ChosenSplits, ExportedSplit, no_training_comment, store_comments
from shardmill.format.splits import VALIDATION

# nanoGPT opens these two files, and has no setting for their names.
_TRAINING_FILE = "train.bin"
_VALIDATION_FILE = "val.bin"
_META_FILE = "meta.pkl"  # It takes the size of the vocabulary from this file alone.


class Raw(TokenFormat):
    """The format of `--to bin`. It has no index, so nothing but the ids shows where a document ends."""

    one_file_per_split = True

    def prefix(self, split: str, number: int) -> str:
        return "val" if split == VALIDATION else split

    def shared_files(self) -> dict[str, bytes]:
        return {_META_FILE: pickle.dumps({"vocab_size": self.tokenizer.vocab_size}, protocol=4)}

    def warning(self) -> str | None:
        if self.dtype.name == "uint16":
            return None
        return (
            f"nanoGPT reads ids as np.uint16, and these don't fit. Change that to np.{self.dtype.name} in its train.py."
        )

    def settings(self, splits: dict[str, ExportedSplit], chosen: ChosenSplits) -> str:
        folder = next(iter(splits.values())).folder  # All splits are in one folder.
        lines = [
            f"dataset = {folder!r}",  # nanoGPT joins this to "data", which an absolute path then replaces.
            f"# The ids are np.{self.dtype.name}, and {_META_FILE} says that there are {self.tokenizer.vocab_size}.",
            f"# Before running sample.py, remove {_META_FILE}, or it will look there for an alphabet.",
            *store_comments(splits, "nanoGPT", readable=[]),
        ]
        if warning := self.warning():
            lines.append(f"# {warning}")
        training_files = self._files(chosen.training)
        if not training_files:
            lines.append(no_training_comment(splits))
        elif _TRAINING_FILE not in training_files:
            lines.append(_use_in_place_of(_TRAINING_FILE, training_files))
        validation_files = self._files(chosen.validation)
        if not validation_files:
            lines.append(f"# nanoGPT also needs {_VALIDATION_FILE}. To get one, build with --validation-fraction.")
        elif _VALIDATION_FILE not in validation_files:
            lines.append(_use_in_place_of(_VALIDATION_FILE, validation_files))
        return "\n".join(lines)

    def _files(self, splits: list[str]) -> list[str]:
        return [self.prefix(split, 0) + self.suffix for split in splits]


def _use_in_place_of(expected: str, files: list[str]) -> str:
    if len(files) == 1:
        return f"# nanoGPT opens {expected}. Have it open {files[0]} instead."
    return f"# nanoGPT opens {expected}. Join these end to end to make it: {', '.join(files)}."
