"""What a finished build says: its result, a summary for the terminal, and a report for Prefect's UI."""

import json
import shlex
import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Any

from shardmill.common.markdown import code_block
from shardmill.common.text import format_size, histogram, inert, plural, wrapped
from shardmill.format.manifest import Manifest
from shardmill.format.receipt import Reject
from shardmill.format.splits import TRAIN, default_split, training_splits
from shardmill.report.funnel import describe_funnel, describe_narrow_funnel
from shardmill.report.records import REJECTS_SHOWN, describe_counts, describe_reject
from shardmill.report.scores import describe_scores

_WAYS_OF_READING_SHOWN = 20
REPORT_WIDTH = 63
"""So many characters fit on a line of a report in Prefect's UI, in a window of 1280 pixels."""
_EXAMPLE_BATCH_SIZE = 8
_EXAMPLE_SEQ_LEN = 2048


@dataclass(frozen=True)
class BuildResult:
    """The version that a build published, or found to be up to date. Counts are of the whole version."""

    output: str
    version: int
    published: bool
    rows: int
    tokens: int
    rejected: int
    skipped: int
    shards_built: int
    shards_reused: int
    seconds: float
    """The time spent building shards, without start-up."""
    peak_worker_memory: int
    dropped: int = 0


@dataclass(frozen=True)
class Summary:
    """The outcome of one build, once for programs and twice for people."""

    result: BuildResult
    facts: str  # for the terminal: what was built
    next_steps: str  # and how to look into it and read it
    markdown: str  # for Prefect's UI

    @property
    def text(self) -> str:
        return f"{self.facts}\n{self.next_steps}"


@dataclass(frozen=True)
class Throughput:
    """What a run built itself, and how long that took."""

    source_bytes: int
    tokens: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class FinishedBuild:
    """All that there is to say of a build. `summarize` puts it into words."""

    result: BuildResult
    manifest: Manifest
    storage_options: dict[str, Any]
    is_running_text: bool  # whether a stream should join the rows and cut them to a length, as in pretraining
    throughput: Throughput | None  # None if no shard was built
    shards_scanned: int
    read_as: Counter[str]
    first_rejects: list[Reject]
    reasons: str  # what each reason for a drop means, with an example
    by_source: str  # the funnel of each source, if there are several


def summarize(build: FinishedBuild) -> Summary:
    return Summary(
        build.result, facts=_facts_as_text(build), next_steps=_next_steps(build), markdown=_as_markdown(build)
    )


def _facts_as_text(build: FinishedBuild) -> str:
    result, funnel = build.result, build.manifest.funnel
    lines = [f"{_heading(result)}: {result.output}"]
    lines += [f"  {name:<9} {value}" for name, value in _facts(build).items()]
    for number, line in enumerate(_ways_of_reading(build)):
        name = "Read" if number == 0 else ""
        lines.append(f"  {name:<9} {line}")
    if funnel:
        lines += ["", describe_funnel(funnel)]
    if build.manifest.scores:
        lines += ["", describe_scores(build.manifest.scores)]
    return "\n".join(lines)


def _next_steps(build: FinishedBuild) -> str:
    result = build.result
    lines = []
    if any(stage.dropped for stage in build.manifest.funnel):
        lines.append(f"See what was dropped with: shardmill inspect {result.output} --dropped")
    if result.rejected:
        lines.append(f"See what was rejected with: shardmill inspect {result.output} --rejects")
    lines.append(f"Look through it with: shardmill browse {result.output}")
    lines += ["", "Read it with:", "", _reading_code(build)]
    return "\n".join(lines)


def _as_markdown(build: FinishedBuild) -> str:
    result = build.result
    table = ["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in _facts(build).items())]
    rejects_title = "Rejected records"
    if result.rejected > REJECTS_SHOWN:
        rejects_title += f": the first {REJECTS_SHOWN} of {result.rejected:,}"
    sections = {
        "What curation dropped": describe_narrow_funnel(build.manifest.funnel, REPORT_WIDTH),
        "Why": build.reasons,
        "By source": build.by_source,
        "To see the rest": _commands_to_look(build),
        "Scores": describe_scores(build.manifest.scores, REPORT_WIDTH),
        "How the files were read": "\n".join(_ways_of_reading(build)),
        rejects_title: "\n".join(map(describe_reject, build.first_rejects)),
        "Documents by length, in tokens": textwrap.dedent(histogram(build.manifest.lengths, longest_bar=15)),
        "Read it with": _reading_code(build),
    }
    blocks = [f"## {_heading(result)}", code_block(result.output), "\n".join(table)]
    for title, text in sections.items():
        is_to_be_copied = title in ("To see the rest", "Read it with")
        if text:
            blocks.append(f"### {title}\n\n{code_block(text if is_to_be_copied else wrapped(text, REPORT_WIDTH))}")
    return "\n\n".join(blocks)


def _commands_to_look(build: FinishedBuild) -> str:
    dataset = shlex.quote(f"{build.result.output}@{build.result.version}")
    for name, value in build.storage_options.items():
        dataset += " --storage-option " + shlex.quote(
            f"{name}={value if isinstance(value, str) else json.dumps(value)}"
        )
    commands = ["browse {}"]
    if any(stage.dropped for stage in build.manifest.funnel):
        commands += ["inspect {} --dropped", "inspect {} --by source"]
    if build.result.rejected:
        commands.append("inspect {} --rejects")
    return "\n".join("shardmill " + command.format(dataset) for command in commands)


def _heading(result: BuildResult) -> str:
    return f"Published version {result.version}" if result.published else f"Up to date at version {result.version}"


def _facts(build: FinishedBuild) -> dict[str, str]:
    result, manifest = build.result, build.manifest
    facts = {"Rows": f"{result.rows:,}"}
    if len(manifest.splits) > 1:
        by_split = ", ".join(f"{name} {split.rows:,}" for name, split in manifest.splits.items())
        facts["Rows"] += f" ({by_split})"
    if manifest.tokenizer:
        facts["Tokens"] = f"{result.tokens:,}"
    if manifest.pack:
        facts["Padding"] = f"{1 - result.tokens / (result.rows * manifest.pack):.2%}"
    facts["Records"] = describe_counts(manifest.counts)
    size = sum(split.size for split in manifest.splits.values())
    files = sum(split.files for split in manifest.splits.values())
    facts["Size"] = f"{format_size(size)} in {plural(files, 'file')}"
    facts["Shards"] = f"{result.shards_built:,} built, {result.shards_reused:,} reused"
    if manifest.duplicates:
        facts["Shards"] += f"; {build.shards_scanned:,} scanned for duplicates"
    if done := build.throughput:
        token_rate = f", {done.tokens / done.seconds:,.0f} tokens/s" if manifest.tokenizer else ""
        facts["Speed"] = f"{format_size(done.source_bytes / done.seconds)}/s{token_rate}, for {done.seconds:.1f} s"
        facts["Memory"] = f"{format_size(result.peak_worker_memory)} at most in any worker"
    return facts


def _ways_of_reading(build: FinishedBuild) -> list[str]:
    commonest = build.read_as.most_common(_WAYS_OF_READING_SHOWN)
    return [f"{plural(files, 'file')}: {inert(how)}" for how, files in commonest]


def _reading_code(build: FinishedBuild) -> str:
    """Return some lines of Python that work as they stand, also for a tiny dataset."""
    splits = build.manifest.splits
    names = training_splits(splits) if "split_by" in build.manifest.recipe else []
    if len(names) > 1:
        parts = "".join(f"    {_source_code(build, name)}: 1,\n" for name in names)
        mix = f"mix = shardmill.Mix.from_epochs({{\n{parts}}})\n"
        source = "mix"
    else:
        names = [default_split(splits)]
        mix = ""
        source = _source_code(build, names[0])

    if build.is_running_text:
        tokens = min(splits[name].tokens for name in names)
        batch_size = min(_EXAMPLE_BATCH_SIZE, tokens)
        seq_len = min(_EXAMPLE_SEQ_LEN, _power_of_two_up_to(tokens // batch_size))
        sizes = f"batch_size={batch_size}, seq_len={seq_len}"
    else:
        sizes = f"batch_size={min(_EXAMPLE_BATCH_SIZE, *(splits[name].rows for name in names))}"
    return f"import shardmill\n{mix}stream = shardmill.Stream({source}, {sizes})"


def _source_code(build: FinishedBuild, split: str) -> str:
    """Return the expression that names one split: the URL alone, if that is enough."""
    arguments = []
    if split != TRAIN:
        arguments.append(f"split={split!r}")
    if build.storage_options:
        arguments.append(f"storage_options={build.storage_options!r}")
    url = repr(build.result.output)
    return f"shardmill.Dataset({url}, {', '.join(arguments)})" if arguments else url


def _power_of_two_up_to(number: int) -> int:
    return 1 << (number.bit_length() - 1)
