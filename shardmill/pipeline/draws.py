"""The *draws* of --sample and --validation-fraction, each of which chooses records by a hash with some seed.

A dataset may be the source of another. A draw that it has been through would choose all of its records again, or none.
So a manifest counts the draws that lie behind it, by name, and a further draw of the same name gets another seed.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import xxhash

from shardmill.format.manifest import Manifest
from shardmill.options import ReadOptions
from shardmill.pipeline.recipe import Recipe

_VALIDATION = "validation"


@dataclass(frozen=True)
class Draw:
    """One option's choice of records."""

    label: str  # "validation", or "sample" and the value of --seed
    recipe: Recipe

    @property
    def name(self) -> str:
        """Its name in a manifest. A hash of a record's ids has nothing in common with one of its text."""
        return _name(self.label, by_ids=bool(self.recipe.tokenized))

    @property
    def repeats(self) -> int:
        """How often the sources have been through this draw."""
        return self.recipe.earlier_draws.get(self.name, 0)

    @property
    def seed(self) -> int:
        if self.repeats:
            return xxhash.xxh3_64_intdigest(f"{self.label}, again {self.repeats}".encode())
        # Stored datasets depend on these two. If they were equal, a small sample would all be held out.
        return 0 if self.label == _VALIDATION else xxhash.xxh3_64_intdigest(self.label.encode())

    def key(self) -> dict[str, Any]:
        return {f"repeats of {self.name}": self.repeats} if self.repeats else {}


def sample_draw(recipe: Recipe) -> Draw:
    return Draw(_sample_label(recipe.read.seed), recipe)


def validation_draw(recipe: Recipe) -> Draw:
    return Draw(_VALIDATION, recipe)


def draws_after(recipe: Recipe) -> dict[str, int]:
    """Return the draws that lie behind a dataset with this recipe, for its manifest."""
    own = _own_draws(dict(recipe.read), by_ids=bool(recipe.tokenized))
    return dict(Counter(recipe.earlier_draws) + Counter(own))


def draws_behind(sources: Iterable[Manifest]) -> dict[str, int]:
    """Return how often each draw lies behind any of these source datasets."""
    draws: Counter[str] = Counter()
    for manifest in sources:
        # An older manifest has no count, but its recipe shows its own draws.
        draws |= Counter(manifest.draws or _own_draws(manifest.recipe, by_ids="tokenized" in manifest.recipe))
    return dict(draws)


def _own_draws(options: Mapping[str, Any], *, by_ids: bool) -> list[str]:
    labels = []
    if options.get("sample"):
        labels.append(_sample_label(options.get("seed", ReadOptions.model_fields["seed"].default)))
    if options.get("validation_fraction"):
        labels.append(_VALIDATION)
    return [_name(label, by_ids=by_ids) for label in labels]


def _sample_label(seed: int) -> str:
    return f"sample {seed}"


def _name(label: str, *, by_ids: bool) -> str:
    return f"{label} by ids" if by_ids else f"{label} by text"
