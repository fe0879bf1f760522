"""Show the percentiles of each --score as a table."""

from collections.abc import Mapping

from shardmill.common.text import as_table
from shardmill.format.scores import ScoreSummary

_SHOWN = {"0": "least", "10": "10%", "25": "25%", "50": "50%", "75": "75%", "90": "90%", "99": "99%", "100": "most"}
_SHOWN_IF_NARROW = ("10", "50", "90")


def describe_scores(scores: Mapping[str, ScoreSummary], width: int | None = None) -> str:
    """Return a table of each score's percentiles. To fit a `width`, it has only three of them."""
    shown = {point: title for point, title in _SHOWN.items() if width is None or point in _SHOWN_IF_NARROW}
    rows = [
        [name, f"{summary.documents:,}", *(f"{summary.percentiles[point]:.4g}" for point in shown)]
        for name, summary in scores.items()
        if summary.documents
    ]
    return as_table([["score", "documents", *shown.values()], *rows], width) if rows else ""
