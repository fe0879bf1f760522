"""Choose the turns of a conversation that are trained on, by their roles and their switches."""

from shardmill.chat.content import check_call_is_trained
from shardmill.chat.switches import is_switched_on, refuse_training_of, unlisted_stretches
from shardmill.chat.template import REASONING_FIELDS, BadConversation, Message, NothingToTrain, Span

UNTRAINED = "_stretches_off"  # With "train" in it, it would be refused as an unknown switch.
"""While a record is read, a message with parts that are switched off has their stretches under this key, by field."""


def choose_trained_turns(messages: list[Message], *, first: int, only_last: bool) -> dict[int, dict[str, list[Span]]]:
    """Return the turns to train on, from message `first` on, each with the stretches of its fields that are off.

    With `only_last`, only the assistant's last turn can be among them. Raise `NothingToTrain` if all are switched off.
    """
    turns = [number for number in range(first, len(messages)) if messages[number]["role"] == "assistant"]
    if not turns:
        raise BadConversation("there is no assistant message to train on")
    if only_last:
        turns = turns[-1:]
        first = turns[0]
    for message in messages[first:]:
        if message["role"] != "assistant" and len(message) > 2:
            refuse_training_of(message["role"], message)

    trained = {}
    for number in turns:
        untrained = _untrained_stretches(messages[number])
        if untrained is not None:
            trained[number] = untrained
    if not trained:
        raise NothingToTrain
    return trained


def _untrained_stretches(turn: Message) -> dict[str, list[Span]] | None:
    """Return the stretches of each of a turn's fields that are switched off, or None if the whole turn is."""
    if len(turn) == 2:  # It has only a role and a text, as most have.
        return {}
    untrained: dict[str, list[Span]] = dict(turn.get(UNTRAINED, {}))
    if not is_switched_on(turn, "a turn"):
        return None
    for call in turn.get("tool_calls", []):
        check_call_is_trained(call)
    if unlisted := unlisted_stretches(turn, turn["content"]):
        untrained["content"] = sorted(untrained.get("content", []) + unlisted)
    if not untrained or "tool_calls" in turn:
        return untrained

    reasoning_fields = [name for name in REASONING_FIELDS if isinstance(turn.get(name), str)]
    fields = ["content", *reasoning_fields[:1]]
    return untrained if any(_has_text_outside(turn[name], untrained.get(name, [])) for name in fields) else None


def _has_text_outside(text: str, stretches: list[Span]) -> bool:
    place = 0
    for start, end in stretches:
        if text[place:start].strip():
            return True
        place = max(place, end)
    return bool(text[place:].strip())
