"""The options that say how records become tokens.

The columns that they name decide the records' *shape*: text, chat, completion, preference, target or pair.

Changing an option rebuilds the dataset, since its value is part of each shard's key. Where `in_key=False`, the key has
what the option leads to instead, such as the content of a file.
"""

import datetime
from typing import Literal, Self

from pydantic import model_validator

from shardmill.errors import UsageError
from shardmill.options.declare import Options, Path, flag_of, option
from shardmill.options.shape import ShapeKind, chosen_kinds, shape_of

_ONLY_FOR_CONVERSATIONS = (
    "chat_template",
    "documents_column",
    "system_column",
    "input_column",
    "history_column",
    "train_on",
    "allow_template_loss",
)


class EncodeOptions(Options):
    """How records become tokens."""

    no_tokenize: bool = option(False, "Pass the columns through without a tokenizer.")
    eos: str = option(
        "auto", "The token that ends each document: auto, none, or the token's text.", "TOKEN", in_key=False
    )
    max_length: int | None = option(None, "Truncate documents to this many tokens.", "N", ge=1)
    max_tokens: int | None = option(
        None, "Stop once the training splits have this many tokens, to within a document.", "N", ge=1
    )
    parse_special_tokens: bool = option(False, "Give text such as <|endoftext|> its special id.")
    messages_column: str | None = option(None, "A column of conversations to render, with a loss mask.", "NAME")
    tools_column: str = option("tools", "The column, if there is one, with each conversation's tools.", "NAME")
    documents_column: str = option(
        "documents", "The column, if there is one, with the documents that each conversation draws on.", "NAME"
    )
    system_column: str = option("system", "The column, if there is one, with each system message.", "NAME")
    prompt_column: str | None = option(None, "A column of prompts, which the loss mask leaves out.", "NAME")
    completion_column: str | None = option(None, "The column of completions to train on.", "NAME")
    chosen_column: str | None = option(None, "The column of preferred answers, in preference data.", "NAME")
    rejected_column: str | None = option(None, "The column of the other answers.", "NAME")
    chat: bool = option(False, "Render each prompt and completion as a conversation, though they are text.")
    input_column: str | None = option(None, "For chat, a column that follows the prompt, as in Alpaca.", "NAME")
    history_column: str | None = option(None, "For chat, a column of earlier [prompt, answer] pairs.", "NAME")
    train_on: Literal["all", "last"] = option("all", "Which of the assistant's turns to train on.")
    allow_template_loss: bool = option(False, "Keep conversations of which the chat template leaves out a part.")
    chat_template: Path | None = option(
        None, "A Jinja file to use instead of the tokenizer's template.", "FILE", in_key=False
    )
    template_date: datetime.date | None = option(
        None, "The date for a chat template that prints one. If unset, the first build's.", "YYYY-MM-DD", in_key=False
    )
    target_column: str | None = option(None, "A column of targets to store as labels, for models such as T5.", "NAME")
    max_target_length: int | None = option(None, "Truncate targets to this many tokens.", "N", ge=1)
    pair_column: str | None = option(None, "A second text to encode with the first, for models such as BERT.", "NAME")
    stride: int | None = option(
        None, "Cut what exceeds the maximum length into passages that overlap by this many tokens.", "N", ge=0
    )
    pack: int | None = option(None, "Pack documents by best fit into rows of at most N tokens.", "N", ge=2)
    pack_overflow: Literal["auto", "split", "truncate", "reject"] = option(
        "auto", "What packing does with a longer document. auto splits text and rejects chat."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_columns_make_one_shape()
        self._check_options_suit_the_shape()
        return self

    def _check_columns_make_one_shape(self) -> None:
        if bool(self.chosen_column) != bool(self.rejected_column):
            raise UsageError("--chosen-column and --rejected-column go together. Give both.")
        if bool(self.prompt_column) != bool(self.completion_column) and not self.chosen_column:
            raise UsageError("--prompt-column and --completion-column go together. Give both.")
        flags = [role.flag for role in chosen_kinds(self).values()]
        if len(flags) > 1:
            raise UsageError(f"{flags[0]} and {flags[1]} are alternatives. Give one.")

    def _check_options_suit_the_shape(self) -> None:
        shape = shape_of(self)
        if self.pack and not shape.can_pack:
            flag = chosen_kinds(self)[shape.kind].flag
            raise UsageError(f"--pack joins single texts into rows, and can't take {flag}. Drop one of the two.")
        if self.stride is not None and not (self.max_length and shape.can_stride):
            raise UsageError("--stride cuts texts and pairs into passages of --max-length. Give that, or drop it.")
        if self.max_target_length and shape.kind is not ShapeKind.TARGET:
            raise UsageError("--max-target-length applies to --target-column. Add that, or drop it.")
        has_prompts = shape.kind in (ShapeKind.COMPLETION, ShapeKind.PREFERENCE)
        if (self.chat or self.input_column or self.history_column) and not has_prompts:
            raise UsageError(
                "--chat, --input-column and --history-column apply to prompts and completions. "
                "Add --prompt-column and --completion-column."
            )
        flag_for_chat = first_chat_flag(self)
        if flag_for_chat and not shape.has_loss_mask:
            raise UsageError(f"{flag_for_chat} applies to conversations. Add --messages-column.")


def first_chat_flag(options: EncodeOptions) -> str | None:
    """Return the flag of the first option that is set and that only conversations use."""
    for name in _ONLY_FOR_CONVERSATIONS:
        if getattr(options, name) not in ("", EncodeOptions.model_fields[name].default):
            return flag_of(name)
    return None


def counts_tokens(options: EncodeOptions) -> bool:
    """Return whether an option is set whose value is a number of tokens, so that the job needs a tokenizer."""
    return bool(options.pack or options.max_length or options.max_tokens)
