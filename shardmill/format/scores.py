"""The percentiles of a --score, which a manifest gives so that a user can choose a cut.

Each shard's receipt has a few of its scores, at even steps through their order. So a percentile of the whole is one of
the scores, and is off by at most about a quarter of a percentile.
"""

from collections.abc import Iterable

import msgspec
import numpy as np

from shardmill.format.arrays import Array

PERCENTILES = (1, 5, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 95, 99)

_BINS = 20
_POINTS_OF_A_SHARD = 200
_MOST_POINTS_HELD = 1_000_000
_POINTS_WHEN_CONDENSED = 50_000


class ScoreSample(msgspec.Struct, gc=False):
    """What a receipt keeps of a shard's scores."""

    documents: int
    least: float
    most: float
    points: bytes  # Little-endian doubles, each of which stands for an equal share of the documents.


class ScoreSummary(msgspec.Struct):
    """The scores of all documents that were scored, also of those that --where then dropped."""

    model: str
    documents: int
    percentiles: dict[str, float]  # "0" is the least score, and "100" the greatest.
    histogram: list[int] = []  # about how many scores lie in each of some equal ranges from the least to the greatest


def sample_scores(batches: list[Array]) -> ScoreSample:
    scores = np.sort(np.concatenate([np.zeros(0), *batches]))
    scores = scores[np.isfinite(scores)]
    if not len(scores):
        return ScoreSample(documents=0, least=0, most=0, points=b"")
    count = min(len(scores), _POINTS_OF_A_SHARD)
    points = scores[(_middles(count) * len(scores)).astype(np.int64)]
    return ScoreSample(len(scores), least=float(scores[0]), most=float(scores[-1]), points=points.tobytes())


def summarize_scores(model: str, samples: Iterable[ScoreSample | None]) -> ScoreSummary:
    points: list[Array] = []
    weights: list[Array] = []
    held = documents = 0
    least, most = np.inf, -np.inf
    for sample in samples:
        if sample is None or not sample.documents:
            continue
        points.append(np.frombuffer(sample.points, "<f8"))
        weights.append(np.full(len(points[-1]), sample.documents / len(points[-1])))
        held += len(points[-1])
        documents += sample.documents
        least, most = min(least, sample.least), max(most, sample.most)
        if held > _MOST_POINTS_HELD:
            held = _POINTS_WHEN_CONDENSED
            points = [_at_shares(points, weights, _middles(held))]
            weights = [np.full(held, documents / held)]
    if not documents:
        return ScoreSummary(model, documents=0, percentiles={})
    values = _at_shares(points, weights, np.array(PERCENTILES) / 100).tolist()
    inner = dict(zip(map(str, PERCENTILES), values, strict=True))
    bins = np.minimum((np.concatenate(points) - least) / ((most - least) or 1) * _BINS, _BINS - 1).astype(np.int64)
    histogram = np.bincount(bins, np.concatenate(weights), _BINS if most > least else 1).round().astype(np.int64)
    return ScoreSummary(model, documents, {"0": least, **inner, "100": most}, histogram.tolist())


def _middles(count: int) -> Array:
    """Return the middle of each of so many equal parts of the range from 0 to 1."""
    return (np.arange(count) + 0.5) / count


def _at_shares(points: list[Array], weights: list[Array], shares: Array) -> Array:
    values: Array = np.quantile(np.concatenate(points), shares, weights=np.concatenate(weights), method="inverted_cdf")
    return values
