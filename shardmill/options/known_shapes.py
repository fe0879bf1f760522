"""Recognise the well-known kinds of fine-tuning set by the names of their columns."""

from collections.abc import Collection

from shardmill.options.shape import ColumnRole, RecordShape, ShapeKind

_TWO_TEXTS = [
    (ShapeKind.PAIR, ColumnRole.PAIR, "premise", "hypothesis"),
    (ShapeKind.PAIR, ColumnRole.PAIR, "sentence1", "sentence2"),
    (ShapeKind.TARGET, ColumnRole.TARGET, "article", "highlights"),
    (ShapeKind.TARGET, ColumnRole.TARGET, "article", "summary"),
    (ShapeKind.TARGET, ColumnRole.TARGET, "document", "summary"),
]


def known_shape(names: Collection[str]) -> RecordShape | None:
    """Return the shape of a set with these columns, if it is of a well-known kind."""
    if "chosen" in names and "rejected" in names:
        return _preference(names)
    for kind, second_role, first, second in _TWO_TEXTS:
        if first in names and second in names:
            return RecordShape(kind, {ColumnRole.TEXT: first, second_role: second}, extras={}, is_chat=False)
    if messages := _first_present(names, "messages", "conversations", "conversation"):
        return RecordShape(ShapeKind.CHAT, {ColumnRole.MESSAGES: messages}, extras={}, is_chat=True)
    if "prompt" in names and "completion" in names:
        texts = {ColumnRole.PROMPT: "prompt", ColumnRole.COMPLETION: "completion"}
        return RecordShape(ShapeKind.COMPLETION, texts, extras={}, is_chat="system" in names)
    answer = _first_present(names, "output", "response")
    if "instruction" in names and answer:
        return _alpaca(names, answer)
    return None


def flags_for_known_shape(names: Collection[str]) -> str | None:
    """Return the flags that read a set with these columns, if it is of a well-known kind."""
    shape = known_shape(names)
    if shape is None:
        return None
    flags = [f"{role.flag} {name}" for role, name in shape.columns.items()]
    if shape.is_chat and shape.kind is not ShapeKind.CHAT:
        flags.append("--chat")
    may_be_labelled = not shape.has_loss_mask or shape.texts.get(ColumnRole.COMPLETION) == "completion"
    if may_be_labelled:
        flags += [f"--keep {name}" for name in ("label", "labels") if name in names]
    return " ".join(flags)


def _preference(names: Collection[str]) -> RecordShape:
    answers = {ColumnRole.CHOSEN: "chosen", ColumnRole.REJECTED: "rejected"}
    prompt = _first_present(names, "prompt", "conversations", "question", "instruction")
    if prompt is None:
        return RecordShape(ShapeKind.PREFERENCE, answers, extras={}, is_chat=False)
    texts = {ColumnRole.PROMPT: prompt} | answers
    if prompt == "instruction" and "input" in names:
        return RecordShape(ShapeKind.PREFERENCE, texts, extras={ColumnRole.INPUT: "input"}, is_chat=True)
    return RecordShape(ShapeKind.PREFERENCE, texts, extras={}, is_chat="system" in names)


def _alpaca(names: Collection[str], answer: str) -> RecordShape:
    extras = {}
    if input_column := _first_present(names, "input", "context"):
        extras[ColumnRole.INPUT] = input_column
    if "history" in names:
        extras[ColumnRole.HISTORY] = "history"
    texts = {ColumnRole.PROMPT: "instruction", ColumnRole.COMPLETION: answer}
    return RecordShape(ShapeKind.COMPLETION, texts, extras, is_chat=True)


def _first_present(names: Collection[str], *candidates: str) -> str | None:
    return next((candidate for candidate in candidates if candidate in names), None)
