"""Bring a conversation's roles, reasoning and tool calls to the form that a given chat template takes.

A call is either wrapped, as {"type": "function", "function": {"name": ..., "arguments": ...}}, or bare, with its name
and arguments at the top.
"""

import hashlib
import json
import re
from typing import Any

from shardmill.chat.content import JsonText
from shardmill.chat.style import ArgumentsForm, ChatStyle
from shardmill.chat.template import REASONING_FIELDS, BadConversation, Message

# Mistral's templates refuse a call whose id isn't nine letters or digits.
_ID_LENGTH = 9
_VALID_ID = re.compile(rf"[0-9A-Za-z]{{{_ID_LENGTH}}}")


def name_of(call: dict[str, Any]) -> str:
    function = call.get("function", call)
    return str(function["name"])


def adapt_to_style(messages: list[Message], style: ChatStyle) -> list[Message]:
    """Return the messages as a template of this style needs them. Those that were passed in are not changed."""
    usual_roles = dict(style.renamed_roles)
    adapted = []
    for message in messages:
        if message["role"] in usual_roles:
            message = message | {"role": usual_roles[message["role"]]}
        if len(message) > 2:  # Most messages have only a role and a text.
            message = _with_reasoning_aliases(message)
            if "tool_calls" in message:
                message = _adapt_calling_message(message, style)
        if style.writes_data_as_json and isinstance(message["content"], JsonText):
            message = message | {"content": json.loads(message["content"])}
        adapted.append(message)
    return _with_call_ids(adapted) if style.needs_ids else adapted


def _with_reasoning_aliases(message: Message) -> Message:
    """Copy a message's reasoning to the two names that templates read, as transformers does."""
    for name in REASONING_FIELDS:
        if name in message and isinstance(message[name], str):
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _adapt_calling_message(message: Message, style: ChatStyle) -> Message:
    no_text = None if style.needs_null_text else ""
    calls = [_adapt_call(call, style) for call in message["tool_calls"]]
    return message | {"content": message["content"] or no_text, "tool_calls": calls}


def _adapt_call(call: Any, style: ChatStyle) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadConversation("a tool call has no name")
    function = function | {"arguments": _adapt_arguments(function, style.arguments_form)}

    if "function" in call:
        return {**call, "function": function}
    if not style.needs_function:
        return function
    # A bare call must be wrapped. Its other keys, such as its id, stay outside.
    name = function.pop("name")
    arguments = function.pop("arguments")
    return function | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _adapt_arguments(function: dict[str, Any], form: ArgumentsForm) -> Any:
    arguments = function.get("arguments", function.get("parameters"))
    if arguments is None or arguments == "":
        arguments = {}
    if form is ArgumentsForm.JSON_TEXT and not isinstance(arguments, str):
        return json.dumps(arguments, ensure_ascii=False)
    if form is ArgumentsForm.OBJECT and isinstance(arguments, str):
        try:
            return json.loads(arguments)
        except (ValueError, RecursionError):
            raise BadConversation(f"the arguments of a call of {function['name']} are not valid JSON") from None
    return arguments


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Give each call and each result a valid id. A result that names no call answers the earliest that is open."""
    result = []
    open_ids: list[str] = []
    for number, message in enumerate(messages):
        if message.get("tool_calls"):
            calls = []
            for position, call in enumerate(message["tool_calls"]):
                given_id = call.get("id") or f"{number}.{position}"
                calls.append(call | {"id": _valid_id(given_id)})
            open_ids = [call["id"] for call in calls]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and (message.get("tool_call_id") or open_ids):
            answered_id = _valid_id(message.get("tool_call_id") or open_ids[0])
            open_ids = [open_id for open_id in open_ids if open_id != answered_id]
            message = message | {"tool_call_id": answered_id}
        result.append(message)
    return result


def _valid_id(given_id: Any) -> str:
    text = str(given_id)
    if _VALID_ID.fullmatch(text):
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:_ID_LENGTH]
