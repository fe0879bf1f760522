"""Several datasets, blended by weight."""

import math
from collections.abc import Mapping
from typing import Any

from shardmill.errors import UsageError
from shardmill.reader.dataset import Dataset, Url


class Mix:
    """Datasets for a `Stream` to draw from, each in proportion to its weight.

    Args:
        weights: A positive weight for each dataset or URL. They needn't add up to 1.
        split: The split to read of each URL.
        storage_options: fsspec settings for the URLs.
    """

    def __init__(
        self, weights: Mapping[Any, float], *, split: str = "train", storage_options: Mapping[str, Any] | None = None
    ) -> None:
        if not weights or not all(0 < weight < math.inf for weight in weights.values()):
            raise UsageError("a Mix needs at least one dataset, and a positive weight for each.")
        self._weights = [weight / math.fsum(weights.values()) for weight in weights.values()]
        self._datasets = [_open(part, split, storage_options) for part in weights]
        first, *others = self._datasets
        known = [(d, d._manifest.tokenizer) for d in self._datasets if d._manifest and d._manifest.tokenizer]
        for dataset, tokenizer in known[1:]:
            if tokenizer.vocabulary_hash != known[0][1].vocabulary_hash:
                raise UsageError(
                    f"{known[0][0]._root} and {dataset._root} have different tokenizers, {known[0][1].name} and "
                    f"{tokenizer.name}, so their ids can't be mixed. Build them with one."
                )
        for dataset in others:
            if dataset._pack != first._pack:
                raise UsageError(f"{first._root} and {dataset._root} differ in --pack. Build them with one.")

    def __repr__(self) -> str:
        parts = (f"{d._root.url!r}: {w:.3g}" for d, w in zip(self._datasets, self._weights, strict=True))
        return f"<Mix {', '.join(parts)}>"


def _open(part: Dataset | Url, split: str, storage_options: Mapping[str, Any] | None) -> Dataset:
    return part if isinstance(part, Dataset) else Dataset(part, split, storage_options=storage_options)
