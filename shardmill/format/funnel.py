"""A funnel: the documents and bytes that each stage of curation took in and let through."""

from collections.abc import Iterable

import msgspec

from shardmill.common.text import format_size, inert
from shardmill.options.thresholds import THRESHOLDS

EXAMPLES = 3  # of each reason
_NEARLY_ALL = 0.9
_REASONS_SHOWN = 25
_CAUSES = {
    "language": "Check the codes against the languages that it found.",
    "decontaminate": "Check that the files hold only test items, with no prompt that the sources share.",
    "dedup": "Check that the text column is the right one.",
    **dict.fromkeys(
        THRESHOLDS,
        "Its rules are for prose with spaces between words, and some are for English. They don't suit Chinese, "
        "Japanese, code or short texts. Leave it out, or change its rules with --threshold.",
    ),
}


class Loss(msgspec.Struct, gc=False):
    reason: str
    documents: int
    bytes: int


class FunnelStage(msgspec.Struct, gc=False):
    """Bytes are those of the text, in UTF-8. A stage that edits texts loses more than it drops."""

    stage: str
    documents_in: int = 0
    bytes_in: int = 0
    documents_out: int = 0
    bytes_out: int = 0
    dropped: list[Loss] = []

    def __add__(self, other: "FunnelStage") -> "FunnelStage":
        losses: dict[str, Loss] = {}
        for loss in (*self.dropped, *other.dropped):
            before = losses.get(loss.reason, Loss(loss.reason, 0, 0))
            losses[loss.reason] = Loss(loss.reason, before.documents + loss.documents, before.bytes + loss.bytes)
        return FunnelStage(
            self.stage,
            self.documents_in + other.documents_in,
            self.bytes_in + other.bytes_in,
            self.documents_out + other.documents_out,
            self.bytes_out + other.bytes_out,
            sorted(losses.values(), key=lambda loss: (-loss.documents, loss.reason)),
        )


def add_funnels(funnels: Iterable[list[FunnelStage]]) -> list[FunnelStage]:
    stages: dict[str, FunnelStage] = {}
    for funnel in funnels:
        for stage in funnel:
            stages[stage.stage] = stages.get(stage.stage, FunnelStage(stage.stage)) + stage
    return list(stages.values())


def describe_funnel(funnel: list[FunnelStage]) -> str:
    rows = [("stage and reason", "documents in", "out", "text in", "out", "kept")]
    for s in funnel:
        documents, sizes = (f"{s.documents_in:,}", f"{s.documents_out:,}"), map(format_size, (s.bytes_in, s.bytes_out))
        share = f"{s.documents_out / s.documents_in:.1%}" if s.documents_in else ""
        rows.append((s.stage, *documents, next(sizes), next(sizes), share))
        shown, rest = s.dropped[:_REASONS_SHOWN], s.dropped[_REASONS_SHOWN:]
        shown += [Loss("others", sum(r.documents for r in rest), sum(r.bytes for r in rest))] if rest else []
        rows += [(f"  {inert(r.reason)}", "", f"-{r.documents:,}", "", f"-{format_size(r.bytes)}", "") for r in shown]
        if edited := s.bytes_in - s.bytes_out - sum(loss.bytes for loss in s.dropped):
            rows.append(("  lines taken out", "", "", "", f"-{format_size(edited)}", ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows)
    return "\n".join(lines) if funnel else ""


def funnel_warnings(funnel: list[FunnelStage]) -> list[str]:
    return [
        f"--{'filter ' * (s.stage in THRESHOLDS)}{s.stage} dropped {s.documents_in - s.documents_out:,} of "
        f"{s.documents_in:,} documents, most often as {inert(s.dropped[0].reason)}. {_CAUSES[s.stage]}"
        for s in funnel
        if s.documents_in - s.documents_out >= _NEARLY_ALL * s.documents_in > 0
    ]


class Dropped(msgspec.Struct):
    """An example: one line of a shard's file of them."""

    stage: str
    reason: str
    file: str
    position: str
    content: str
    document: int  # its number among those of its shard that came to curation
