"""The histograms of a version: its documents' lengths, and each of its scores."""

from typing import NamedTuple

import numpy as np

from shardmill.common.threads import map_ahead
from shardmill.explore.texts import Texts
from shardmill.explore.version import Version
from shardmill.format.arrays import row_bytes
from shardmill.pipeline.ledger import length_histogram
from shardmill.reader.io.groups import GroupReader

_GROUPS_SAMPLED = 12


class Histogram(NamedTuple):
    title: str
    bars: list[tuple[str, int]]  # each with its label


def histograms_of(version: Version, texts: Texts) -> list[Histogram]:
    manifest = version.manifest
    histograms = []
    if manifest.lengths:
        histograms.append(Histogram("Documents by length, in tokens", _by_powers_of_two(manifest.lengths)))
    elif texts.stored_text_columns:
        histograms.append(_sampled_lengths(version, texts.stored_text_columns))
    for name, score in manifest.scores.items():
        if score.histogram:
            edges = np.linspace(score.percentiles["0"], score.percentiles["100"], len(score.histogram) + 1)
            bars = [(f"{edges[n]:.3g} to {edges[n + 1]:.3g}", count) for n, count in enumerate(score.histogram)]
            histograms.append(Histogram(f"Documents by {name}, before any cut (estimated)", bars))
    return histograms


def _sampled_lengths(version: Version, columns: list[str]) -> Histogram:
    """A dataset with no tokens has recorded no lengths. So some row groups are read, at even steps."""
    catalog = version.catalog(version.choose_split(None))
    groups = np.unique(np.linspace(0, len(catalog.rows) - 1, _GROUPS_SAMPLED).astype(int)).tolist()
    reader = GroupReader(catalog)
    sampled = map_ahead(lambda group: sum(map(row_bytes, reader.read(group, columns).values())), groups)
    lengths = np.concatenate(list(sampled))
    sample = f", in a sample of {len(lengths):,}" if len(lengths) < version.manifest.counts.rows else ""
    return Histogram(f"Documents by length, in bytes{sample}", _by_powers_of_two(length_histogram(lengths).tolist()))


def _by_powers_of_two(counts: list[int]) -> list[tuple[str, int]]:
    used = np.flatnonzero(counts).tolist()
    powers = range(used[0], used[-1] + 1) if used else ()
    return [(f"{2**power:,} to {2 ** (power + 1) - 1:,}", counts[power]) for power in powers]
