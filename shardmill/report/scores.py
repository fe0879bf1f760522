"""Show the percentiles of each --score as a table."""

from collections.abc import Mapping

from shardmill.format.scores import ScoreSummary

_SHOWN = {"0": "least", "10": "10%", "25": "25%", "50": "50%", "75": "75%", "90": "90%", "99": "99%", "100": "most"}


def describe_scores(scores: Mapping[str, ScoreSummary]) -> str:
    rows = [
        [name, f"{summary.documents:,}", *(f"{summary.percentiles[point]:.4g}" for point in _SHOWN)]
        for name, summary in scores.items()
        if summary.documents
    ]
    if not rows:
        return ""
    rows.insert(0, ["score", "documents", *_SHOWN.values()])
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows)
