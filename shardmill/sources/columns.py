"""What a format's reader is asked for, and how the columns asked for are found in a file."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import pyarrow as pa

from shardmill.common.text import listed, parse_size
from shardmill.errors import ColumnError, SourceError
from shardmill.format.receipt import Reject
from shardmill.options import ReadOptions
from shardmill.records.batch import Records

Parsed = Iterator[Records | Reject]  # what a format's reader yields
_TWO_TEXTS = {
    ("premise", "hypothesis"): "pair",
    ("sentence1", "sentence2"): "pair",
    ("article", "highlights"): "target",
    ("article", "summary"): "target",
    ("document", "summary"): "target",
}


@dataclass(frozen=True)
class ColumnRequest:
    name: str
    flag: str  # the option that asked for it
    type: pa.DataType | None = None
    need: Literal["record", "file", "none"] = "file"
    """Whether every record must have it, or just every file with a header or schema."""


@dataclass(frozen=True)
class ReadRequest:
    options: ReadOptions
    wanted: tuple[ColumnRequest, ...] | None  # None asks for every column, as it is
    closed: bool = False  # whether the wanted columns should be all there are, so that leaving one out would lose data
    header_hints: tuple[str, ...] = ()  # column names that help to find a header row
    values_only: bool = False  # whether every value is wanted, under any name: a header row is then a record too
    sampling: bool = False  # whether the start of the file is enough

    @cached_property
    def record_limit(self) -> int:
        return parse_size(self.options.max_record_size)


def match_name(name: str, names: Collection[str]) -> str | None:
    """The name itself, or else the only one that equals it but for case and outer spaces."""
    if name in names:
        return name
    close = [other for other in names if other.strip().casefold() == name.strip().casefold()]
    return close[0] if len(close) == 1 else None


def match_path(name: str, names: Collection[str]) -> tuple[str, ...] | None:
    """A top-level column and the nested fields below it. A column with dots in its name comes first."""
    if (whole := match_name(name, names)) is not None:
        return (whole,)
    first, *rest = name.split(".")
    top = match_name(first, names)
    return None if top is None else (top, *rest)


def no_column(wanted: ColumnRequest, names: Iterable[str]) -> str:
    """The end of a sentence that starts with a file's name."""
    names = list(names)
    likely = [name for name in names if any(w in name.casefold() for w in (wanted.name.casefold(), "content", "body"))]
    example = listed(likely[:1] or (names if len(names) == 1 else ["NAME"]))
    remedy = f"\nPass {wanted.flag} {example}." if wanted.flag else ""
    if wanted.flag == "--text-column" and (flags := flags_for_layout(names)):
        remedy = f"\nFor fine-tuning, pass {flags}. To tokenize one column as text, pass --text-column NAME."
    return f'has no column "{wanted.name}". Its columns: {listed(names)}.{remedy}'


def flags_for_layout(names: Collection[str]) -> str | None:
    """The flags that read these columns, if they are those of a well-known kind of fine-tuning set."""
    chat = " --chat" * ("system" in names)
    keep = "".join(f" --keep {name}" for name in ("label", "labels") if name in names)
    if "chosen" in names and "rejected" in names:
        prompts = ("prompt", "conversations", "question", "instruction")
        prompt = next((f"--prompt-column {name} " for name in prompts if name in names), "")
        alpaca = " --input-column input --chat" * ("instruction" in prompt and "input" in names)
        return f"{prompt}--chosen-column chosen --rejected-column rejected{alpaca or chat * bool(prompt)}"
    for (first, second), kind in _TWO_TEXTS.items():
        if first in names and second in names:
            return f"--text-column {first} --{kind}-column {second}{keep}"
    for name in ("messages", "conversations", "conversation"):
        if name in names:
            return f"--messages-column {name}"
    if "prompt" in names and "completion" in names:
        return f"--prompt-column prompt --completion-column completion{chat}{keep}"
    if "instruction" in names and (answer := next((n for n in ("output", "response") if n in names), None)):
        more = [f" --input-column {name}" for name in ("input", "context") if name in names][:1]
        more += [" --history-column history"] * ("history" in names)
        return f"--prompt-column instruction --completion-column {answer}{''.join(more)} --chat"
    return None


def unexpected_columns(extra: Iterable[str]) -> str:
    return f"has columns that the first records lack ({listed(extra)}); list the columns to store with --keep"


def select_columns(url: str, request: ReadRequest, header: list[str]) -> dict[str, tuple[str, ...]]:
    """Where each requested column is in a file with a header or a schema."""
    names = Counter(header)
    if request.wanted is None:
        paths: dict[str, tuple[str, ...]] = {name: (name,) for name in names}
    else:
        paths = {}
        for wanted in request.wanted:
            if path := match_path(wanted.name, names):
                paths[wanted.name] = path
            elif wanted.need != "none":
                raise ColumnError({url: no_column(wanted, names)})
    used = {path[0] for path in paths.values()}
    if request.closed and (extra := [name for name in names if name not in used]):
        raise SourceError({url: unexpected_columns(extra) + "."})
    if doubled := [name for name in used if names[name] > 1]:
        raise SourceError({url: f'has two columns named "{listed(doubled[:1])}". Rename one.'})
    return paths
