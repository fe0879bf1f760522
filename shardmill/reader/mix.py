"""Several datasets, blended by weight."""

import math
from collections.abc import Mapping
from typing import Any

from shardmill.errors import UsageError
from shardmill.reader.catalog import Catalog
from shardmill.reader.dataset import Dataset, Url, catalog_of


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
        self._parts = [
            (_open(part, split, storage_options), weight / math.fsum(weights.values()))
            for part, weight in weights.items()
        ]
        _check_compatible([catalog for catalog, _ in self._parts])

    def __repr__(self) -> str:
        return f"<Mix {', '.join(f'{catalog.root.url!r}: {weight:.3g}' for catalog, weight in self._parts)}>"


def as_mix(source: Dataset | Mix | Url) -> Mix:
    return source if isinstance(source, Mix) else Mix({source: 1})


def parts_of(source: Dataset | Mix | Url) -> list[tuple[Catalog, float]]:
    """Each dataset that a stream draws from, with its share."""
    return as_mix(source)._parts  # noqa: SLF001


def _open(part: Dataset | Url, split: str, storage_options: Mapping[str, Any] | None) -> Catalog:
    return catalog_of(part if isinstance(part, Dataset) else Dataset(part, split, storage_options=storage_options))


def _check_compatible(catalogs: list[Catalog]) -> None:
    known = [(c.root, c.manifest.tokenizer) for c in catalogs if c.manifest and c.manifest.tokenizer]
    for root, tokenizer in known[1:]:
        if tokenizer.vocabulary_hash != known[0][1].vocabulary_hash:
            raise UsageError(
                f"{known[0][0]} and {root} have different tokenizers, {known[0][1].name} and "
                f"{tokenizer.name}, so their ids can't be mixed. Build them with one."
            )
    for catalog in catalogs:
        if catalog.pack != catalogs[0].pack:
            raise UsageError(f"{catalogs[0].root} and {catalog.root} differ in --pack. Build them with one.")
