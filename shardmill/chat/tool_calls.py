"""Bring roles and tool calls to the form that a template takes."""

import hashlib
import json
import re
from collections import deque
from typing import Any

from shardmill.chat.style import ChatStyle
from shardmill.chat.template import BadConversation, Message

_SHORT_ID = re.compile(r"[0-9A-Za-z]{9}")  # Mistral's templates refuse any other


def name_of(call: dict[str, Any]) -> str:
    return str(call.get("function", call)["name"])


def for_style(messages: list[Message], style: ChatStyle) -> list[Message]:
    if renamed := dict(style.renamed):
        messages = [one | {"role": renamed[one["role"]]} if one["role"] in renamed else one for one in messages]
    messages = [_message_for(message, style) if "tool_calls" in message else message for message in messages]
    return _with_ids(messages) if style.needs_ids else messages


def _message_for(message: Message, style: ChatStyle) -> Message:
    content = message["content"] or (None if style.needs_null_text else "")
    return message | {"content": content, "tool_calls": [_call_for(call, style) for call in message["tool_calls"]]}


def _call_for(call: Any, style: ChatStyle) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadConversation("a tool call has no name")
    arguments = function.get("arguments", function.get("parameters"))
    if arguments is None or arguments == "":
        arguments = {}
    if style.arguments == "text" and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif style.arguments == "object" and isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise BadConversation(f"the arguments of a call of {function['name']} are not valid JSON") from None
    function = function | {"arguments": arguments}
    if "function" in call:
        return dict(call) | {"function": function}
    if not style.needs_function:
        return function
    own = {"name": function.pop("name"), "arguments": function.pop("arguments")}
    return function | {"type": "function", "function": own}


def _with_ids(messages: list[Message]) -> list[Message]:
    """A result that names no call answers the earliest that is still open."""
    result, waiting = [], deque[str]()
    for number, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            calls = [call | {"id": _short(call.get("id") or f"{number}.{n}")} for n, call in enumerate(calls)]
            waiting, message = deque(call["id"] for call in calls), message | {"tool_calls": calls}
        elif message["role"] == "tool" and (message.get("tool_call_id") or waiting):
            answered = _short(message.get("tool_call_id") or waiting[0])
            waiting = deque(other for other in waiting if other != answered)
            message = message | {"tool_call_id": answered}
        result.append(message)
    return result


def _short(name: Any) -> str:
    return str(name) if _SHORT_ID.fullmatch(str(name)) else hashlib.sha256(str(name).encode()).hexdigest()[:9]
