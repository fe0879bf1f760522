"""A record's shape: which of its columns hold text to train on, and what each of them is for.

The options such as --messages-column are read here and nowhere else. Other code asks a `RecordShape`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING

from shardmill.format.columns import CHOSEN, INPUT_IDS, LABELS, LOSS_MASK, REJECTED

if TYPE_CHECKING:
    from shardmill.options.encode import EncodeOptions


class ShapeKind(Enum):
    """The kinds of record that a job can build from."""

    TEXT = auto()  # one text
    CHAT = auto()  # a list of messages
    COMPLETION = auto()  # a prompt, and the completion to train on
    PREFERENCE = auto()  # a chosen and a rejected answer, with or without a prompt
    TARGET = auto()  # a text, and the target to produce from it, as for T5
    PAIR = auto()  # two texts that are encoded together, as for BERT


class ColumnRole(StrEnum):
    """What a column of a record holds."""

    # These become tokens.
    TEXT = "text"
    MESSAGES = "messages"
    PROMPT = "prompt"
    COMPLETION = "completion"
    CHOSEN = "chosen"
    REJECTED = "rejected"
    TARGET = "target"
    PAIR = "pair"
    # These add to a conversation.
    TOOLS = "tools"
    DOCUMENTS = "documents"
    SYSTEM = "system"
    INPUT = "input"
    HISTORY = "history"
    VARIABLES = "variables"  # for the chat template
    FUNCTIONS = "functions"  # OpenAI's older form of tools

    @property
    def flag(self) -> str:
        """The flag that names this column, or "" if the column's name is fixed."""
        if self in (ColumnRole.VARIABLES, ColumnRole.FUNCTIONS):
            return ""
        return f"--{self}-column"

    @property
    def is_optional(self) -> bool:
        """Whether the column is read if a file has it, and not missed otherwise."""
        return self in (
            ColumnRole.TOOLS,
            ColumnRole.DOCUMENTS,
            ColumnRole.SYSTEM,
            ColumnRole.VARIABLES,
            ColumnRole.FUNCTIONS,
        )


@dataclass(frozen=True)
class RecordShape:
    """One value that says what a job's records are. `shape_of` makes it from the options."""

    kind: ShapeKind
    texts: Mapping[ColumnRole, str]
    """The names of the columns that become tokens. Together, their values identify a record."""
    extras: Mapping[ColumnRole, str]
    """The names of the columns that add to a conversation, such as its tools."""
    is_chat: bool
    """Whether a chat template renders the record. Completions and preferences may be conversations or plain text."""

    @property
    def columns(self) -> dict[ColumnRole, str]:
        return {**self.texts, **self.extras}

    @property
    def is_single_text(self) -> bool:
        return self.kind is ShapeKind.TEXT

    @property
    def has_loss_mask(self) -> bool:
        """Whether only some of the record's tokens are trained on."""
        return self.kind in (ShapeKind.CHAT, ShapeKind.COMPLETION, ShapeKind.PREFERENCE)

    @property
    def can_pack(self) -> bool:
        """Whether --pack can join these records into rows. It can't where a row would hold two texts of each."""
        return self.kind in (ShapeKind.TEXT, ShapeKind.CHAT, ShapeKind.COMPLETION)

    @property
    def can_stride(self) -> bool:
        return self.kind in (ShapeKind.TEXT, ShapeKind.PAIR)

    @property
    def keeps_closing_tokens(self) -> bool:
        """Whether a truncated document keeps its end token. An answer that is cut short must not look finished."""
        return not self.is_chat and self.kind is not ShapeKind.PREFERENCE

    @property
    def id_columns(self) -> list[str]:
        """The stored columns that hold token ids."""
        if self.kind is ShapeKind.PREFERENCE:
            return [CHOSEN + INPUT_IDS, REJECTED + INPUT_IDS]
        if self.kind is ShapeKind.TARGET:
            return [INPUT_IDS, LABELS]
        return [INPUT_IDS]

    @property
    def mask_columns(self) -> list[str]:
        """The stored columns that hold the loss masks, if the rows have any."""
        if self.kind is ShapeKind.PREFERENCE:
            return [CHOSEN + LOSS_MASK, REJECTED + LOSS_MASK]
        return [LOSS_MASK]


def chosen_kinds(options: "EncodeOptions") -> dict[ShapeKind, ColumnRole]:
    """Return the shapes that the options ask for, each with the column that asks. Valid options have one at most."""
    candidates = [
        (ShapeKind.CHAT, ColumnRole.MESSAGES, options.messages_column),
        (ShapeKind.COMPLETION, ColumnRole.COMPLETION, options.completion_column),
        (ShapeKind.PREFERENCE, ColumnRole.CHOSEN, options.chosen_column),
        (ShapeKind.TARGET, ColumnRole.TARGET, options.target_column),
        (ShapeKind.PAIR, ColumnRole.PAIR, options.pair_column),
    ]
    return {kind: role for kind, role, column in candidates if column}


def shape_of(options: "EncodeOptions", text_column: str = "text") -> RecordShape:
    """Return the shape that the options describe. `text_column` is the read option of that name."""
    kind = next(iter(chosen_kinds(options)), ShapeKind.TEXT)
    is_chat = kind is ShapeKind.CHAT or options.chat
    return RecordShape(
        kind=kind,
        texts=_named(_text_columns(kind, options, text_column)),
        extras=_named(_extra_columns(options)) if is_chat else {},
        is_chat=is_chat,
    )


def _text_columns(kind: ShapeKind, options: "EncodeOptions", text_column: str) -> dict[ColumnRole, str | None]:
    match kind:
        case ShapeKind.TEXT:
            return {ColumnRole.TEXT: text_column}
        case ShapeKind.CHAT:
            return {ColumnRole.MESSAGES: options.messages_column}
        case ShapeKind.COMPLETION:
            return {ColumnRole.PROMPT: options.prompt_column, ColumnRole.COMPLETION: options.completion_column}
        case ShapeKind.PREFERENCE:
            return {
                ColumnRole.PROMPT: options.prompt_column,
                ColumnRole.CHOSEN: options.chosen_column,
                ColumnRole.REJECTED: options.rejected_column,
            }
        case ShapeKind.TARGET:
            return {ColumnRole.TEXT: text_column, ColumnRole.TARGET: options.target_column}
        case ShapeKind.PAIR:
            return {ColumnRole.TEXT: text_column, ColumnRole.PAIR: options.pair_column}


def _extra_columns(options: "EncodeOptions") -> dict[ColumnRole, str | None]:
    return {
        ColumnRole.TOOLS: options.tools_column,
        ColumnRole.DOCUMENTS: options.documents_column,
        ColumnRole.SYSTEM: options.system_column,
        ColumnRole.INPUT: options.input_column,
        ColumnRole.HISTORY: options.history_column,
        ColumnRole.VARIABLES: "chat_template_kwargs",
        # Someone who names a column of tools doesn't expect another to be read as well.
        ColumnRole.FUNCTIONS: "functions" if options.tools_column == "tools" else None,
    }


def _named(columns: dict[ColumnRole, str | None]) -> dict[ColumnRole, str]:
    return {role: name for role, name in columns.items() if name}
