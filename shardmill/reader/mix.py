"""`Mix`, the public way to name several datasets and their weights. Each of them is a *part*."""

import math
from collections.abc import Mapping
from typing import Any

from shardmill.errors import UsageError
from shardmill.format.chat_templates import check_same_templates
from shardmill.reader.dataset import Dataset, Url, catalog_of
from shardmill.reader.io.catalog import Catalog


class Mix:
    """Datasets for a `Stream` to draw from, each in proportion to its weight.

    Args:
        weights: A positive weight for each dataset or URL. They needn't add up to 1.
        split: The split to read of each URL.
        storage_options: fsspec settings for the URLs.
        allow_mixed_templates: Accept datasets that were built with different chat templates.
    """

    def __init__(
        self,
        weights: Mapping[Any, float],
        *,
        split: str = "train",
        storage_options: Mapping[str, Any] | None = None,
        allow_mixed_templates: bool = False,
    ) -> None:
        if not weights or not all(0 < weight < math.inf for weight in weights.values()):
            raise UsageError("a Mix needs at least one dataset, and a positive weight for each.")
        total = math.fsum(weights.values())
        catalogs = [_open(part, split, storage_options) for part in weights]
        _check_same_tokenizer(catalogs)
        _check_same_packing(catalogs)
        if not allow_mixed_templates:
            _check_same_templates(catalogs)
        self._parts = [(catalog, weight / total) for catalog, weight in zip(catalogs, weights.values(), strict=True)]

    def __repr__(self) -> str:
        shares = ", ".join(f"{catalog.root.url!r}: {weight:.3g}" for catalog, weight in self._parts)
        return f"<Mix {shares}>"


def as_mix(source: Dataset | Mix | Url) -> Mix:
    """Return a Mix as it is, and a dataset as a Mix of one part."""
    return source if isinstance(source, Mix) else Mix({source: 1})


def parts_of(source: Dataset | Mix | Url) -> list[tuple[Catalog, float]]:
    """Return each dataset that a stream draws from, with its share. The shares add up to 1."""
    return as_mix(source)._parts  # noqa: SLF001


def _open(part: Dataset | Url, split: str, storage_options: Mapping[str, Any] | None) -> Catalog:
    dataset = part if isinstance(part, Dataset) else Dataset(part, split, storage_options=storage_options)
    return catalog_of(dataset)


def _check_same_tokenizer(catalogs: list[Catalog]) -> None:
    """Refuse parts with different vocabularies. Parts that don't record their tokenizer are taken on trust."""
    known = [(catalog.root, catalog.tokenizer) for catalog in catalogs if catalog.tokenizer]
    if not known:
        return
    first_root, first = known[0]
    for root, tokenizer in known[1:]:
        if tokenizer.vocabulary_hash != first.vocabulary_hash:
            raise UsageError(
                f"{first_root} and {root} have different tokenizers, {first.name} and "
                f"{tokenizer.name}, so their ids can't be mixed. Build them with one."
            )


def _check_same_templates(catalogs: list[Catalog]) -> None:
    manifests = {
        f"version {catalog.version} of {catalog.root}": catalog.manifest for catalog in catalogs if catalog.manifest
    }
    remedy = "To mix them as they are, or to resume a run that did, pass allow_mixed_templates=True to Mix."
    check_same_templates(manifests, remedy=remedy)


def _check_same_packing(catalogs: list[Catalog]) -> None:
    first = catalogs[0]
    for catalog in catalogs:
        if catalog.pack != first.pack:
            raise UsageError(f"{first.root} and {catalog.root} differ in --pack. Build them with one.")
