"""The ways that datasets write conversations, brought to the one that chat templates take."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardmill.chat.marks import THINK_END
from shardmill.chat.template import BadConversation, Message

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
_SWITCHES = ("weight", "train", "training", "loss")
_SWITCH_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["'].*\]\s*""", re.DOTALL)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None
    trained: list[int]  # the numbers of the messages to train on
    variables: dict[str, Any]  # for the template


def read_conversation(record: Mapping[str, Any], *, only_last: bool) -> Conversation:
    """`record` has the values of the --*-column options, under names such as "messages" and "prompt"."""
    if "messages" in record:
        context, rest = [], as_messages(record["messages"])
    else:
        context, rest = (
            _history(record.get("history")) + _prompt(record),
            as_turns(record["completion"], "completion", "assistant"),
        )
    context = _system(record.get("system"), context + rest) + context
    messages = context + rest
    turns = [number for number in range(len(context), len(messages)) if messages[number]["role"] == "assistant"]
    if not turns:
        raise BadConversation("there is no assistant message to train on")
    if not (trained := [turn for turn in (turns[-1:] if only_last else turns) if _is_trained(messages[turn])]):
        raise BadConversation("weight 0 or train: false leaves no turn to train on")
    if not isinstance(variables := parse_cell(record.get("variables")) or {}, dict):
        raise BadConversation("chat_template_kwargs is not an object")
    return Conversation(messages, _as_tools(record.get("tools"), record.get("functions")), trained, variables)


def spells_messages(value: Any) -> bool:
    return isinstance(value, str) and bool(_MESSAGES_AS_TEXT.fullmatch(value))


def strings_in(value: Any, *, keys: bool = True) -> list[str]:
    strings, items = [], [value]
    for item in items:  # it grows
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, dict):
            items += [*item, *item.values()] if keys else item.values()
        elif isinstance(item, list):
            items += item
    return strings


def _prompt(record: Mapping[str, Any]) -> list[Message]:
    *earlier, last = as_turns(record["prompt"], "prompt", "user")
    if not isinstance(more := record.get("input"), str | None):
        raise BadConversation("the input is not text")
    return [*earlier, last | {"content": "\n".join(filter(None, [last["content"], more]))}]  # as LLaMA-Factory does


def as_turns(value: Any, what: str, role: str) -> list[Message]:
    """A prompt or a completion: text, a message, or a list of them."""
    parsed = parse_cell(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    turns = [parsed] if isinstance(parsed, dict) else parsed
    if isinstance(turns, list) and turns and all(isinstance(t, dict) and {"role", "from"} & t.keys() for t in turns):
        return as_messages(turns)
    if spells_messages(parsed):
        raise BadConversation(f"the {what} looks like messages, but is not valid JSON")
    if not isinstance(value, str):
        raise BadConversation(f"the {what} is " + ("null" if value is None else "neither text nor messages"))
    if role == "assistant" and not value.strip():
        raise BadConversation(f"the {what} is empty")
    return [{"role": role, "content": value}]


def _history(value: Any) -> list[Message]:
    pairs = _as_list(value, "the history") if value else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadConversation("the history is not a list of [prompt, answer] pairs")
    roles = ("user", "assistant")
    return [{"role": role, "content": _as_text(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _system(value: Any, messages: list[Message]) -> list[Message]:
    """The message to put first for a system column."""
    if isinstance(value, int | float) or not (text := _as_text(value)).strip():  # a number is no message
        return []
    if not (messages and messages[0]["role"] in ("system", "developer")):
        return [{"role": "system", "content": text}]
    if messages[0]["content"].strip() != text.strip():
        raise BadConversation('the system column and the system message differ; pass --system-column "" to ignore it')
    return []


def _is_trained(message: Message) -> bool:
    for name in _SWITCHES:
        if name in message and not (is_on := _SWITCH_VALUES.get(str(message[name]).strip().lower())):
            if is_on is None:
                raise BadConversation(f"a turn has {name} {message[name]!r}, and a loss mask holds only 0 or 1")
            return False
    return True


def as_messages(value: Any) -> list[Message]:
    turns = _as_list(value, "the conversation")
    if not all(isinstance(turn, dict) for turn in turns):
        raise BadConversation("the conversation is not a list of messages")
    return [_as_message(turn) for turn in turns]


def _as_tools(value: Any, functions: Any) -> list[Any] | None:
    """From the tools column, or else from OpenAI's older `functions`."""
    if value is None or value == "":
        older = parse_cell(functions)
        is_schemas = isinstance(older, list) and all(isinstance(one, dict) and "name" in one for one in older)
        return ([{"type": "function", "function": one} for one in older] or None) if is_schemas else None
    return [parse_cell(tool) for tool in _as_list(value, "the tools column")] or None


def without_nulls(value: Any) -> Any:
    """A struct of Parquet's has every key that any row has, so there a null means that the key is absent."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def parse_cell(value: Any) -> Any:
    """CSV cells, and many Parquet columns, hold their structure as JSON text. pandas writes Python's form instead."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(json.dumps(ast.literal_eval(value)) if value.startswith(("[{'", "[['", "{'")) else value)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return value


def _as_list(value: Any, what: str) -> list[Any]:
    if not isinstance(value := parse_cell(value), list):
        raise BadConversation(f"{what} is not a list" + ", nor one as valid JSON" * isinstance(value, str))
    return value


def _as_message(turn: dict[str, Any]) -> Message:
    message = {name: value for name, value in turn.items() if value is not None}  # templates test for presence
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content") if "content" in message else message.pop("value", None)
    if not isinstance(role, str):
        raise BadConversation("a message has no role")
    role = _ROLES.get(role.lower(), role.lower())
    if role == "function_call":  # LLaMA-Factory's, where reasoning may come first
        reasoning, tag, calls = content.rpartition(THINK_END) if isinstance(content, str) else ("", "", content)
        role, content, message["function_call"] = "assistant", reasoning + tag, calls
    if role not in _KNOWN_ROLES:
        raise BadConversation(f'a message has the unknown role "{role}"')
    if calls := _as_calls(message.pop("tool_calls", None), message.pop("function_call", None)):
        if role != "assistant":
            raise BadConversation(f"a {role} message has tool calls")
        message["tool_calls"] = calls
    elif content is None:
        raise BadConversation("a message has no content")
    if role == "tool" and not _is_text(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {"role": role, "content": _as_text(content), **message}


def _as_calls(calls: Any, functions: Any) -> list[Any]:
    """From `tool_calls`, or from the older `function_call`."""
    parsed = parse_cell(calls or functions) or []
    items = [parse_cell(item) for item in (parsed if isinstance(parsed, list) else [parsed])]
    return items if calls else [{"type": "function", "function": item} for item in items]


def _is_text(content: Any) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, dict) and {"type", "text"} & part.keys() for part in content) and bool(content)
    return content is None or isinstance(content, str)


def _as_text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise BadConversation("a message's content is not text")
    parts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(part, str) for part in parts):
        raise BadConversation("a message has a part that is not text")
    return "".join(parts)  # type: ignore[arg-type]
