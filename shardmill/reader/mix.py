"""`Mix`, the public way to name several datasets and their weights. Each of them is a *part*."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

from shardmill.errors import UsageError
from shardmill.format.chat_templates import check_same_templates
from shardmill.reader.batch.plan import check_can_give_samples
from shardmill.reader.dataset import Dataset, Url, catalog_of
from shardmill.reader.forecast import Forecast, forecast
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.order.legs import Weighting


class Mix:
    """Datasets for a `Stream` to draw from, each in proportion to its weight.

    Args:
        weights: A positive weight for each dataset or URL. They needn't add up to 1.
        split: The split to read of each URL.
        storage_options: fsspec settings for the URLs.
        allow_mixed_templates: Accept datasets that were built with different chat templates.
        changes: For some steps, the datasets and weights that hold from that step on.
    """

    def __init__(
        self,
        weights: Mapping[Any, float],
        *,
        split: str = "train",
        storage_options: Mapping[str, Any] | None = None,
        allow_mixed_templates: bool = False,
        changes: Mapping[int, Mapping[Any, float]] | None = None,
    ) -> None:
        weights_by_step = {0: weights, **_checked_changes(changes or {})}
        if changes:  # A weight of 0 then says that a dataset rests.
            weights_by_step = {step: _without_zeros(given) for step, given in weights_by_step.items()}
        for given in weights_by_step.values():
            if not given or not all(map(_is_positive, given.values())):
                raise UsageError("a Mix needs at least one dataset, and a positive weight for each.")

        parts = dict.fromkeys(part for given in weights_by_step.values() for part in given)
        opened = {part: _open(part, split, storage_options) for part in parts}
        catalogs = list(opened.values())
        _check_same_tokenizer(catalogs)
        _check_same_packing(catalogs)
        if not allow_mixed_templates:
            _check_same_templates(catalogs)
        self._weightings: list[Weighting] = []
        for step, given in weights_by_step.items():
            weighting = Weighting(step=step, catalogs=[opened[part] for part in given], amounts=list(given.values()))
            # A change skips the rest of a shuffle window, so one that changes nothing is left out.
            if not self._weightings or not weighting.is_like(self._weightings[-1]):
                self._weightings.append(weighting)

    @classmethod
    def from_epochs(cls, epochs: Mapping[Any, float], **options: Any) -> Self:
        """Return a Mix whose one epoch goes so many times through each dataset. The options are those of `Mix`."""
        if options.get("changes"):
            raise UsageError("changes would undo the epochs that from_epochs is given. Give the Mix weights instead.")
        mix = cls(epochs, **options)
        mix._weightings = [replace(mix._weightings[0], counts_epochs=True)]
        return mix

    def forecast(self, tokens: float, *, seq_len: int | None = None, global_batch_size: int | None = None) -> Forecast:
        """Return the tokens and epochs that each part gives to a run of so many tokens. The result prints as a table.

        Args:
            seq_len: That of the stream, if it will have one.
            global_batch_size: That of the stream. It is needed only if the Mix has `changes`.
        """
        catalogs = catalogs_of(self)
        check_can_give_samples(catalogs, seq_len)
        seq_len = None if catalogs[0].pack else seq_len
        return forecast(self._weightings, tokens, seq_len=seq_len, global_batch=global_batch_size)

    def __repr__(self) -> str:
        return f"<Mix {'; '.join(map(_describe, self._weightings))}>"


def as_mix(source: Dataset | Mix | Url) -> Mix:
    """Return a Mix as it is, and a dataset as a Mix of one part."""
    return source if isinstance(source, Mix) else Mix({source: 1})


def weightings_of(source: Dataset | Mix | Url) -> list[Weighting]:
    """Return what a stream draws from at step 0, and then from each change on."""
    return as_mix(source)._weightings  # noqa: SLF001


def catalogs_of(source: Dataset | Mix | Url) -> list[Catalog]:
    """Return each dataset that a stream draws from at any step."""
    return list(dict.fromkeys(catalog for weighting in weightings_of(source) for catalog in weighting.catalogs))


def _checked_changes(changes: Mapping[int, Mapping[Any, float]]) -> dict[int, Mapping[Any, float]]:
    """Return the changes in the order of their steps."""
    for step, weights in changes.items():
        if not isinstance(step, Integral) or step < 1 or not isinstance(weights, Mapping):
            raise UsageError(
                f"changes has {step!r}: {weights!r}. Give a whole number of steps, at least 1, with all the datasets "
                "and weights that hold from then on, as in changes={1000: {web: 1, books: 3}}."
            )
    return {int(step): changes[step] for step in sorted(changes)}


def _is_positive(weight: Any) -> bool:
    return not isinstance(weight, str | None) and bool(0 < weight < math.inf)


def _without_zeros(weights: Mapping[Any, float]) -> dict[Any, float]:
    return {part: weight for part, weight in weights.items() if weight != 0}


def _describe(weighting: Weighting) -> str:
    amounts = weighting.amounts if weighting.counts_epochs else weighting.shares(seq_len=None)
    unit = " epochs" if weighting.counts_epochs else ""
    pairs = zip(weighting.catalogs, amounts, strict=True)
    parts = ", ".join(f"{catalog.name!r}: {amount:.3g}{unit}" for catalog, amount in pairs)
    return f"from step {weighting.step:,}, {parts}" if weighting.step else parts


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
