"""A split's role: its records are either trained on or held out. The split's name alone decides which."""

import re
from collections.abc import Collection, Iterable

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"

_TRAINING_NAME = re.compile(r"^train|[_.-]train(ing)?($|[_.-])", re.IGNORECASE)
_VALIDATION_NAME = re.compile(r"(^|[_.-])(validation|valid|val|dev)($|[_.\d-])", re.IGNORECASE)
_TEST_NAME = re.compile(r"(^|[_.-])(test|testing|eval|evaluation)($|[_.\d-])", re.IGNORECASE)


def is_training(split: str) -> bool:
    """Return whether a split is trained on, as `train`, `train_sft` and `sft_train` are. Any other is held out."""
    return bool(_TRAINING_NAME.search(split))


def training_splits(splits: Iterable[str]) -> list[str]:
    """Return the splits that are trained on, in their order, but with `train` itself first."""
    return sorted(filter(is_training, splits), key=lambda split: split != TRAIN)


def validation_splits(splits: Iterable[str]) -> list[str]:
    """Return the held-out splits that are named for validation, with `validation` itself first."""
    named = [split for split in splits if not is_training(split) and _VALIDATION_NAME.search(split)]
    return sorted(named, key=lambda split: split != VALIDATION)


def testing_splits(splits: Iterable[str]) -> list[str]:
    """Return the held-out splits that are named for testing, with `test` itself first."""
    held_out = [split for split in splits if not is_training(split)]
    named = [split for split in held_out if _TEST_NAME.search(split) and not _VALIDATION_NAME.search(split)]
    return sorted(named, key=lambda split: split != TEST)


def evaluation_splits(splits: Collection[str]) -> list[str]:
    """Return the held-out splits that are fittest to evaluate on. There are several only if none stands out."""
    for plain_name, named in ((VALIDATION, validation_splits(splits)), (TEST, testing_splits(splits))):
        if named:
            return [plain_name] if plain_name in named else named
    return [split for split in splits if not is_training(split)]


def default_split(splits: Collection[str]) -> str:
    """Return the split to show when the user names none: a training split if there is one, or else the first."""
    return next(iter(training_splits(splits) or splits))
