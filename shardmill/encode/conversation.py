"""The ways that datasets write conversations, brought to the one that chat templates take."""

import json
from collections.abc import Iterator
from typing import Any

from shardmill.encode.chat_template import BadConversation, Message

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")


def as_messages(value: Any) -> list[Message]:
    turns = _as_list(value, "the conversation")
    if not all(isinstance(turn, dict) for turn in turns):
        raise BadConversation("the conversation is not a list of messages")
    return [_as_message(turn) for turn in turns]


def as_tools(value: Any) -> list[Any] | None:
    if value is None or value == "":
        return None
    return [_parsed(tool) for tool in _as_list(value, "the tools column")] or None


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings_in([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item)


def _parsed(value: Any) -> Any:
    """CSV cells, and many Parquet columns, hold their structure as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _as_list(value: Any, what: str) -> list[Any]:
    if not isinstance(value := _parsed(value), list):
        raise BadConversation(f"{what} is not a list")
    return value


def _as_message(turn: dict[str, Any]) -> Message:
    # Parquet gives every message every field, as null where it had none. Templates test for presence.
    message = {name: value for name, value in turn.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content") if "content" in message else message.pop("value", None)
    if not isinstance(role, str):
        raise BadConversation("a message has no role")
    role = _ROLES.get(role.lower(), role.lower())
    if role == "function_call":
        call = _parsed(content)
        calls = [{"type": "function", "function": c} for c in (call if isinstance(call, list) else [call])]
        return {"role": "assistant", "content": "", "tool_calls": calls}
    if role not in _KNOWN_ROLES:  # a template may leave such a message out without a word
        raise BadConversation(f'a message has the unknown role "{role}"')
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
        if content is None:
            raise BadConversation("a message has no content")
    return {"role": role, "content": _as_text(content), **message}


def _as_text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise BadConversation("a message's content is not text")
    parts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(part, str) for part in parts):
        raise BadConversation("a message has a part that is not text")
    return "".join(parts)  # type: ignore[arg-type]
