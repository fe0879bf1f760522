"""Choose the splits that an export's printed settings name for training, for validation and for testing.

The *settings* are the lines that an export prints for the user to give to the trainer.
"""

from collections.abc import Collection
from dataclasses import dataclass

from shardmill.common.text import listed
from shardmill.format.splits import TEST, TRAIN, VALIDATION, testing_splits, training_splits, validation_splits


@dataclass(frozen=True)
class ExportedSplit:
    """The files that one split was exported to."""

    tokens_by_prefix: dict[str, int]  # For each export part, by the URL that its files share without their suffixes.

    @property
    def tokens(self) -> int:
        return sum(self.tokens_by_prefix.values())

    @property
    def folder(self) -> str:
        return next(iter(self.tokens_by_prefix)).rpartition("/")[0]

    @property
    def store(self) -> str:
        """The kind of store that the files are in, such as "s3", or "" for a local disk."""
        return self.folder.partition("://")[0] if "://" in self.folder else ""


@dataclass(frozen=True)
class ChosenSplits:
    """The names of the splits that the trainer is given for each purpose. Any of the lists may be empty."""

    training: list[str]
    validation: list[str]
    test: list[str]


def choose_splits(names: Collection[str]) -> ChosenSplits:
    """Return the plainly named split for each purpose, such as `train`, or else every split with that role."""
    return ChosenSplits(
        training=_plain_or_all(TRAIN, training_splits(names)),
        validation=_plain_or_all(VALIDATION, validation_splits(names)),
        test=_plain_or_all(TEST, testing_splits(names)),
    )


def _plain_or_all(plain_name: str, names: list[str]) -> list[str]:
    return [plain_name] if plain_name in names else names


def training_warning(names: Collection[str]) -> str | None:
    """Return a warning if the settings train on nothing, or leave out a training split."""
    chosen = choose_splits(names).training
    if not chosen:
        return f"the settings name no training data, since every split is held out: {listed(names)}."
    left_out = [name for name in training_splits(names) if name not in chosen]
    if left_out:
        return f"the settings train on {listed(chosen)} alone. To train on {listed(left_out)} too, add those files."
    return None


def store_comments(splits: dict[str, ExportedSplit], trainer: str, *, readable: Collection[str]) -> list[str]:
    """Return a comment if the files are in a kind of store that the trainer can't read."""
    store = next(iter(splits.values())).store
    if not store or store in readable:
        return []
    return [f"# {trainer} can't read {store}://. Copy the files to a disk, and change these paths to match."]


def no_training_comment(names: Collection[str]) -> str:
    """Return the line that stands in for the training data. It is a comment in a shell, in YAML and in Python."""
    return f"# No training data is named, since every split is held out: {listed(names)}."
