"""Show a funnel as a table, and warn of a stage that dropped nearly everything."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardmill.common.text import as_table, format_size, inert
from shardmill.format.funnel import FunnelStage, Loss

_NEARLY_ALL = 0.9
_REASONS_SHOWN = 25


class Advice(NamedTuple):
    """What to tell a user when a stage drops nearly everything. Each stage declares its own."""

    flag: str  # what turned the stage on, such as "--filter gopher"
    text: str


class _Row(NamedTuple):
    title: str
    documents_in: str = ""
    documents_out: str = ""
    bytes_in: str = ""
    bytes_out: str = ""
    kept: str = ""


_HEADER = _Row("stage and reason", "documents in", "out", "text in", "out", "kept")


def describe_funnel(funnel: list[FunnelStage]) -> str:
    return as_table([_HEADER, *(row for stage in funnel for row in _rows_of(stage))]) if funnel else ""


def describe_narrow_funnel(funnel: list[FunnelStage], width: int) -> str:
    """Return the funnel with only what each stage let through, after one row for what came in."""
    if not funnel:
        return ""
    rows = [row for stage in funnel for row in _rows_of(stage)]
    top = [("stage and reason", "documents", "text", "kept"), ("came in", rows[0].documents_in, rows[0].bytes_in, "")]
    return as_table([*top, *((row.title, row.documents_out, row.bytes_out, row.kept) for row in rows)], width)


def _rows_of(stage: FunnelStage) -> Iterator[_Row]:
    has_texts = stage.bytes_in > 0
    yield _Row(
        title=inert(stage.stage),
        documents_in=f"{stage.documents_in:,}",
        documents_out=f"{stage.documents_out:,}",
        bytes_in=format_size(stage.bytes_in) if has_texts else "",
        bytes_out=format_size(stage.bytes_out) if has_texts else "",
        kept=f"{stage.documents_out / stage.documents_in:.1%}" if stage.documents_in else "",
    )
    for loss in _with_rare_reasons_joined(stage.dropped):
        yield _Row(
            title=f"  {inert(loss.reason)}",
            documents_out=f"-{loss.documents:,}",
            bytes_out=f"-{format_size(loss.bytes)}" if has_texts else "",
        )
    edited_out = stage.bytes_in - stage.bytes_out - sum(loss.bytes for loss in stage.dropped)
    if edited_out > 0 and not stage.replaced:
        yield _Row(title="  taken out of the texts", bytes_out=f"-{format_size(edited_out)}")
    for replacement in stage.replaced:
        yield _Row(title=f"  {replacement.kind} replaced: {replacement.count:,}")


def _with_rare_reasons_joined(losses: list[Loss]) -> list[Loss]:
    rare = losses[_REASONS_SHOWN:]
    if not rare:
        return losses
    others = Loss("others", documents=sum(loss.documents for loss in rare), bytes=sum(loss.bytes for loss in rare))
    return [*losses[:_REASONS_SHOWN], others]


def funnel_warnings(funnel: list[FunnelStage], advice: Mapping[str, Advice]) -> list[str]:
    """Return a warning for each stage that dropped nearly all of its documents. `advice` is by stage."""
    warnings = []
    for stage in funnel:
        dropped = stage.documents_in - stage.documents_out
        if stage.stage in advice and dropped and dropped >= _NEARLY_ALL * stage.documents_in:
            flag, text = advice[stage.stage]
            warnings.append(
                f"{flag} dropped {dropped:,} of {stage.documents_in:,} documents, most often as "
                f"{inert(stage.dropped[0].reason)}. {text}"
            )
    return warnings
