"""The loss of an evaluation, as the mean over all trained tokens, whatever the batch size and world size."""

import numpy as np
from accelerate.utils import gather_object

from shardmill.integrations.trainer.eval_loader import EvalLoader
from shardmill.reader.io.catalog import Catalog


class EvalLosses:
    """Adds up the losses of one pass over a loader, for each of its datasets."""

    def __init__(self, loader: EvalLoader) -> None:
        self._loader = loader
        self._sums = np.zeros(len(loader.catalogs))
        self._weights = np.zeros(len(loader.catalogs))

    def add(self, loss: float) -> None:
        """Count the mean loss of the loader's latest batch."""
        if self._loader.weight:
            self._sums[self._loader.part] += loss * self._loader.weight
            self._weights[self._loader.part] += self._loader.weight

    def metrics(self, prefix: str) -> dict[str, float]:
        """Return the loss over all processes, and for a mix each part's too. Every process must call this."""
        sums, weights = np.sum(gather_object([(self._sums, self._weights)]), axis=0)
        metrics = {}
        if weights.any():
            metrics[f"{prefix}_loss"] = float(sums.sum() / weights.sum())
        if len(weights) > 1:
            for name, total, weight in zip(_part_names(self._loader.catalogs), sums, weights, strict=True):
                if weight:
                    metrics[f"{prefix}_{name}_loss"] = float(total / weight)
        return metrics


def _part_names(catalogs: list[Catalog]) -> list[str]:
    """Return a short name for each dataset of a mix: its folder, its split, both, or else its whole URL."""
    folders = [catalog.root.url.rpartition("/")[2] for catalog in catalogs]
    splits = [catalog.split for catalog in catalogs]
    both = [f"{folder}_{split}" for folder, split in zip(folders, splits, strict=True)]
    for names in (folders, splits, both, [catalog.name for catalog in catalogs]):
        if len(set(names)) == len(names):
            return names
    return [f"{name}_{number}" for number, name in enumerate(folders)]
