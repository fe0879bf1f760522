"""Every option of a build, declared once. Flags, job files, Prefect's form and the reference follow."""

import codecs
import datetime
import difflib
import os
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from shardmill.common.text import listed, parse_size
from shardmill.errors import UsageError
from shardmill.options.secrets import refuse_secrets
from shardmill.options.thresholds import THRESHOLDS

SPLIT_NAME = re.compile(r"\w[\w.-]*")
EITHER_TOKENIZER_OR_NONE = "give either --tokenizer NAME_OR_PATH or --no-tokenize."
FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""Transforms that were passed as functions, by the text that stands for each in the options and in Prefect."""
_LAYOUTS = ("messages", "completion", "chosen", "target", "pair")


def _check_size(size: str) -> str:
    parse_size(size)
    return size


def _as_text(value: Any) -> Any:
    """Forms and YAML leave spaces and line ends around a value."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.strip() if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


Size = Annotated[str, BeforeValidator(str), AfterValidator(_check_size)]
Path = Annotated[str, BeforeValidator(_as_text), AfterValidator(refuse_secrets)]
Paths = Annotated[list[Path], BeforeValidator(_as_list)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
StoreOptions = Annotated[dict[str, Any], AfterValidator(refuse_secrets)]


def option(default: Any, description: str, metavar: str | None = None, **limits: Any) -> Any:
    extra: dict[str, Any] = {"metavar": metavar} if metavar else {}
    return Field(default, description=description, json_schema_extra=extra, **limits)


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _trim(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name in ("delimiter", "eos", "transform_version"):  # white space may be meant
            return value
        return list(map(_as_text, value)) if isinstance(value, list) else _as_text(value)


class ReadOptions(_Options):
    """Which records to read, and how."""

    exclude: Names = option([], "Files to leave out, by name, path or glob.", "GLOB")
    subset: str | None = option(None, "The config to read of a Hub dataset that has several.", "NAME")
    text_column: str = option("text", "The column to tokenize. A dotted path reaches a nested field.", "NAME")
    keep: Names = option([], "Other columns to carry into the dataset.", "A,B[:TYPE]")
    tensor: Names = option([], "A binary or list column to store as a tensor.", "NAME:DTYPE:SHAPE")
    keep_blank: bool = option(False, "Keep texts that are only whitespace.")
    format: Literal["auto", "jsonl", "json", "json-table", "csv", "tsv", "text", "parquet", "arrow", "warc"] = option(
        "auto", "The files' format, if their content doesn't tell."
    )
    encoding: str | None = option(None, "The encoding of text files that have no BOM. UTF-8 if unset.", "NAME")
    delimiter: str | None = option(None, "The character between CSV cells. Detected if unset.", "CHAR")
    columns: Names = option([], "The column names of CSV files with no header, or of JSON rows that are lists.", "A,B")
    no_quotes: bool = option(False, "Treat quotes in CSV and TSV files as ordinary characters.")
    text_unit: Literal["line", "paragraph", "file"] = option("line", "What one record is in plain text.")
    transform: str | None = option(
        None, "A batched function to run on the records, as MODULE:FN or FILE.py:FN.", "MODULE:FN"
    )
    transform_version: str = option("", "Change this to rebuild after editing what the transform imports.", "TEXT")
    transform_batch_size: int | None = option(
        None, "The most records that a transform gets at once. 1,000 if unset.", "N", ge=1
    )
    sample: float | None = option(
        None, "Keep only this share of the records, chosen by a hash of the text.", "F", gt=0, le=1
    )
    seed: int = option(0, "Decides which records --sample keeps.", "N")
    validation_fraction: float = option(
        0.0, "The share of train to move to a validation split, by a hash of the text.", "F", ge=0, lt=1
    )
    max_record_size: Size = option("32MiB", "A larger record is rejected unread.", "SIZE")
    shard_size: Size = option("128MiB", "The input that one task reads.", "SIZE")

    @field_validator("transform", mode="before")
    @classmethod
    def _name_function(cls, value: Any) -> Any:
        if not callable(value):
            return value
        name = f"<function {getattr(value, '__name__', type(value).__name__)} at {id(value):#x}>"
        FUNCTIONS[name] = value
        return name

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"--encoding {self.encoding} is unknown. Try cp1252, latin-1 or utf-16.") from None
        if (delimiter := cell_delimiter(self)) is not None and not re.fullmatch(r'[^"\r\n\x80-\U0010ffff]', delimiter):
            raise UsageError("--delimiter takes one ASCII character, or the word tab.")
        if self.transform_batch_size and not self.transform:
            raise UsageError("--transform-batch-size applies to a transform. Add --transform, or drop it.")
        return self


def comma_separated(items: list[str]) -> list[str]:
    return [part.strip() for item in items for part in item.split(",")]


def cell_delimiter(options: ReadOptions) -> str | None:
    return "\t" if options.delimiter in ("tab", "\\t") else options.delimiter


class EncodeOptions(_Options):
    """How records become tokens."""

    no_tokenize: bool = option(False, "Pass the columns through without a tokenizer.")
    eos: str = option("auto", "The token that ends each document: auto, none, or the token's text.", "TOKEN")
    max_length: int | None = option(None, "Truncate documents to this many tokens.", "N", ge=1)
    max_tokens: int | None = option(None, "Stop once train has this many tokens, to within a document.", "N", ge=1)
    parse_special_tokens: bool = option(False, "Give text such as <|endoftext|> its special id.")
    messages_column: str | None = option(None, "A column of conversations to render, with a loss mask.", "NAME")
    tools_column: str = option("tools", "The column, if there is one, with each conversation's tools.", "NAME")
    system_column: str = option("system", "The column, if there is one, with each system message.", "NAME")
    prompt_column: str | None = option(None, "A column of prompts, which the loss mask leaves out.", "NAME")
    completion_column: str | None = option(None, "The column of completions to train on.", "NAME")
    chosen_column: str | None = option(None, "The column of preferred answers, in preference data.", "NAME")
    rejected_column: str | None = option(None, "The column of the other answers.", "NAME")
    chat: bool = option(False, "Render each prompt and completion as a conversation, though they are text.")
    input_column: str | None = option(None, "With --chat, a column that follows the prompt, as in Alpaca.", "NAME")
    history_column: str | None = option(None, "With --chat, a column of earlier [prompt, answer] pairs.", "NAME")
    train_on: Literal["all", "last"] = option("all", "Which of the assistant's turns to train on.")
    allow_template_loss: bool = option(False, "Keep conversations of which the chat template leaves out a part.")
    chat_template: Path | None = option(None, "A Jinja file to use instead of the tokenizer's template.", "FILE")
    template_date: datetime.date | None = option(
        None, "The date for a chat template that prints one. If unset, the first build's.", "YYYY-MM-DD"
    )
    target_column: str | None = option(None, "A column of targets to store as labels, for models such as T5.", "NAME")
    max_target_length: int | None = option(None, "Truncate targets to this many tokens.", "N", ge=1)
    pair_column: str | None = option(None, "A second text to encode with the first, for models such as BERT.", "NAME")
    stride: int | None = option(
        None, "Cut what exceeds --max-length into windows that overlap by this many tokens.", "N", ge=0
    )
    pack: int | None = option(None, "Pack documents by best fit into rows of at most N tokens.", "N", ge=2)
    pack_overflow: Literal["auto", "split", "truncate", "reject"] = option(
        "auto", "What packing does with a longer document. auto splits text and rejects chat."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.chosen_column is None) != (self.rejected_column is None):
            raise UsageError("--chosen-column and --rejected-column go together. Give both.")
        if (self.prompt_column is None) != (self.completion_column is None) and not self.chosen_column:
            raise UsageError("--prompt-column and --completion-column go together. Give both.")
        layouts = [f"--{name}-column" for name in _LAYOUTS if getattr(self, f"{name}_column")]
        if len(layouts) > 1:
            raise UsageError(f"{layouts[0]} and {layouts[1]} are alternatives. Give one.")
        if self.pack and (self.chosen_column or self.target_column or self.pair_column):
            raise UsageError(f"--pack joins single texts into rows, and can't take {layouts[0]}. Drop one of the two.")
        if self.stride is not None and (not self.max_length or has_loss_mask(self) or self.target_column):
            raise UsageError("--stride cuts texts and pairs into windows of --max-length. Give that, or drop it.")
        if self.max_target_length and not self.target_column:
            raise UsageError("--max-target-length applies to --target-column. Add that, or drop it.")
        if (self.chat or self.input_column or self.history_column) and not (self.prompt_column or self.chosen_column):
            raise UsageError(
                "--chat, --input-column and --history-column apply to prompts and completions. "
                "Add --prompt-column and --completion-column."
            )
        if (flag := chat_flag(self)) and not has_loss_mask(self):
            raise UsageError(f"{flag} applies to conversations. Add --messages-column.")
        return self


def has_loss_mask(options: EncodeOptions) -> bool:
    return bool(options.messages_column or options.prompt_column or options.chosen_column)


def has_several_texts(options: EncodeOptions) -> bool:
    return bool(has_loss_mask(options) or options.target_column or options.pair_column)


def needs_tokens(options: EncodeOptions, *, is_curated: bool = False) -> bool:
    """Curation has its own use for the options that name a record's texts."""
    lengths = options.pack or options.max_length or options.max_tokens
    return bool(lengths or (has_several_texts(options) and not is_curated))


def is_chat(options: EncodeOptions) -> bool:
    return bool(options.messages_column or options.chat)


def chat_flag(options: EncodeOptions) -> str | None:
    """The first that is set of the options that only conversations use."""
    names = ("chat_template", "system_column", "input_column", "history_column", "train_on", "allow_template_loss")
    given = (name for name in names if getattr(options, name) not in ("", EncodeOptions.model_fields[name].default))
    return next((f"--{name.replace('_', '-')}" for name in given), None)


class CurateOptions(_Options):
    """Which documents to drop."""

    language: Names = option([], "Keep only documents in these languages, by ISO 639-1 code.", "en,de")
    filter: Names = option([], "Rules of quality to apply, in this order: gopher, fineweb or c4.", "A,B")
    thresholds: dict[str, float | None] = option({}, "Another number for a filter's rule, or off.", "RULE=VALUE")
    decontaminate: Paths = option([], "Drop documents that share 13 words in a row with a text in this file.", "FILE")
    dedup: Literal["none", "exact", "near"] = option("none", "Drop documents that repeat an earlier one.")

    @field_validator("language", "filter", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        items = ["no" if item is False else item for item in (value if isinstance(value, list | tuple) else [value])]
        if not all(isinstance(item, str) for item in items):  # False is what YAML makes of Norwegian's code
            return value
        return list(dict.fromkeys(" ".join(items).lower().replace(",", " ").split()))

    @field_validator("thresholds", mode="before")
    @classmethod
    def _switch_rules(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        limits = {}
        for rule, limit in value.items():
            try:
                limits[rule] = None if limit in (None, "off") or limit is False else float(limit)
            except (TypeError, ValueError):
                raise UsageError(f'{rule} takes a number such as 0.2, or off, and not "{limit}".') from None
        return limits

    @field_validator("dedup", mode="before")
    @classmethod
    def _switch_off(cls, value: Any) -> Any:
        return "none" if value is False or value == "off" else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if unknown := [name for name in self.filter if name not in THRESHOLDS]:
            raise UsageError(f'--filter has no rules named "{listed(unknown[:1])}". Choose from {listed(THRESHOLDS)}.')
        homes = {rule: name for name, rules in THRESHOLDS.items() for rule in rules}
        for rule, limit in self.thresholds.items():
            if rule not in homes:
                close = difflib.get_close_matches(rule, homes, 3) or [r for r in homes if homes[r] in self.filter]
                raise UsageError(f'--threshold has no rule "{rule}". Try {listed(close or homes, len(homes))}.')
            if homes[rule] not in self.filter:
                raise UsageError(f"{rule} is a rule of {homes[rule]}. Add that to --filter, or drop the threshold.")
            is_share = 0 < THRESHOLDS[homes[rule]][rule] < 1 and rule != "list_ratio"
            if limit is not None and not 0 <= limit <= (1 if is_share else 1e18):
                raise UsageError(f"{rule} takes {'a share from 0 to 1' if is_share else '0 or more'}, or off.")
        return self


def needs_compiler(options: CurateOptions) -> bool:
    return bool(options.filter or options.decontaminate or options.dedup == "near")


def is_curated(options: CurateOptions) -> bool:
    return needs_compiler(options) or bool(options.language) or options.dedup != "none"


class WriteOptions(_Options):
    """What is stored, and when it may be published."""

    parquet_encoding: Literal["split", "plain"] = option(
        "split", "split is smaller and faster; plain suits old Parquet readers."
    )
    max_rejected: float = option(
        0.001, "The share of bad records, or of their bytes, above which nothing is published.", "F", ge=0, le=1
    )
    replace: bool = option(False, "Allow a version that changes tokenizer or drops over half the source bytes.")
    repair: bool = option(False, "Check the stored files, and build again the shards with a bad one.")


class RunOptions(_Options):
    """Where the work runs. None of this changes the rows."""

    workers: int | None = option(None, "Local worker processes. If unset, as many cores as fit in memory.", "N", ge=1)
    worker_memory: Size = option("1GiB", "The memory for each worker.", "SIZE")
    retries: int = option(3, "Further tries for a shard after a transient fault.", "N", ge=0)
    stall_timeout: float = option(
        600.0, "The seconds without progress after which work is stopped and tried again.", "SECONDS", gt=0
    )
    scheduler: str | None = option(None, "An existing Dask scheduler to use instead of local workers.", "ADDRESS")
    dashboard_address: str = option("127.0.0.1:8787", "Where the local Dask dashboard listens.", "HOST:PORT")
    report: Path | None = option(None, "Save Dask's performance report here.", "FILE.html")


class Job(_Options):
    """One build: the parameters of the build-dataset flow."""

    sources: Paths = option(
        [], "Files, folders or globs, local or at any fsspec URL. In a deployment, paths are absolute."
    )
    output: Path = option("", "The dataset's folder or URL. In a deployment, a path is absolute.", "URL")
    tokenizer: Path | None = option(
        None, "A Hub name, a folder or a tokenizer.json. Needed, unless nothing is to be tokenized.", "NAME_OR_PATH"
    )
    splits: dict[str, Paths] = option({}, "Sources of further splits. Plain sources are train.", "NAME=SOURCE")
    source_options: StoreOptions = option({}, "Non-secret fsspec settings for the sources.", "KEY=VALUE")
    output_options: StoreOptions = option({}, "Non-secret fsspec settings for the output.", "KEY=VALUE")
    read: ReadOptions = Field(default_factory=ReadOptions, description=ReadOptions.__doc__)
    curate: CurateOptions = Field(default_factory=CurateOptions, description=CurateOptions.__doc__)
    encode: EncodeOptions = Field(default_factory=EncodeOptions, description=EncodeOptions.__doc__)
    write: WriteOptions = Field(default_factory=WriteOptions, description=WriteOptions.__doc__)
    run: RunOptions = Field(default_factory=RunOptions, description=RunOptions.__doc__)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.sources and not any(self.splits.values()):
            raise UsageError("there is no source. Name a file, a folder or a glob.")
        if self.tokenizer and self.encode.no_tokenize:
            raise UsageError(EITHER_TOKENIZER_OR_NONE)
        if self.encode.no_tokenize and needs_tokens(self.encode, is_curated=is_curated(self.curate)):
            raise UsageError("chat data, pairs, --pack, --max-length and --max-tokens need tokens. Drop --no-tokenize.")
        if "c4" in self.curate.filter and has_several_texts(self.encode):
            raise UsageError("--filter c4 takes lines out of a single text, so it can't take chat or pairs. Drop it.")
        if self.encode.pack and (self.read.keep or self.read.tensor):
            raise UsageError("--pack joins documents into rows, so they can't keep columns. Drop one of the two.")
        for name in self.splits:
            if not SPLIT_NAME.fullmatch(name):
                raise UsageError(f'"{name}" can\'t name a split. Use letters, digits, "_", "-" and ".".')
        return self


GROUPS: dict[str, type[BaseModel]] = {
    "read": ReadOptions,
    "curate": CurateOptions,
    "encode": EncodeOptions,
    "write": WriteOptions,
    "run": RunOptions,
}


def with_field_names(message: str, own: Iterable[str] = ()) -> str:
    """A message for someone who filled in a form or a job file, and has no flags. `own` are ungrouped fields."""
    fields = {name: f"{group}.{name}" for group, model in GROUPS.items() for name in model.model_fields}
    fields |= {name: name for name in (*Job.model_fields, *own)} | {"split": "splits", "threshold": "curate.thresholds"}
    return re.sub(r"(?<![\w/-])--([a-z-]+)", lambda flag: fields.get(flag[1].replace("-", "_"), flag[0]), message)


def make_job(parameters: dict[str, Any], flags: dict[str, str] | None = None) -> Job:
    """A job from flow parameters, with any mistake as one plain message. None means the default.

    `flags` has the flag of each field that was typed as one, such as --workers for run.workers.
    """
    try:
        return Job.model_validate({name: value for name, value in parameters.items() if value is not None})
    except ValidationError as error:
        raise UsageError("\n".join(_explain(problem, flags or {}) for problem in error.errors())) from None


def _explain(problem: Any, flags: dict[str, str]) -> str:
    place = ".".join(map(str, problem["loc"]))
    place = flags.get(place, place)
    if problem["type"] == "extra_forbidden":
        name = str(problem["loc"][-1]).replace("-", "_")
        homes = {field: group for group, model in GROUPS.items() for field in model.model_fields}
        close = difflib.get_close_matches(name, homes, 1, cutoff=0.85)
        remedy = f"Use {homes[close[0]]}.{close[0]}." if close else "See shardmill build --help."
        return f"{place} is not an option. {remedy}"
    if isinstance(cause := problem.get("ctx", {}).get("error"), UsageError):
        return f"{place}: {cause}" if place and place not in GROUPS else str(cause)
    given = f", not {problem['input']}" if isinstance(problem["input"], int | float) else ""  # text may be a secret
    wanted = "Input should map names to values" if problem["type"] == "model_type" else problem["msg"]
    return f"{place}: {wanted}{given}."
