"""Read the many ways in which datasets write conversations into the one way that chat templates take.

That way is a list of messages, each a dict with a "role", a "content" that is text, and perhaps "tool_calls".
Whatever can't be brought to it raises `BadConversation`.
"""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardmill.chat.template import SYSTEM_ROLES, THINK_END, BadConversation, Message

_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}

# Datasets use any of these keys of a message to say whether it is to be trained on.
_TRAINING_SWITCHES = ("weight", "train", "training", "loss")
_SWITCH_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["'].*\]\s*""", re.DOTALL)
_PYTHON_LITERAL_OPENINGS = ("[{'", "[['", "{'")


@dataclass(frozen=True)
class Conversation:
    """One record, with all that a chat template needs to render it."""

    messages: list[Message]
    tools: list[Any] | None
    trained_turns: list[int]  # The messages to train on, as indices into `messages`.
    variables: dict[str, Any]  # Further variables for the template, such as enable_thinking.


# A whole record


def read_conversation(record: Mapping[str, Any], *, only_last: bool) -> Conversation:
    """Read a record whose values are named for their roles, such as "messages", "prompt" and "tools".

    With `only_last`, the assistant's earlier turns are not trained on.
    """
    # The context is never trained on, even where it holds turns of the assistant.
    if "messages" in record:
        context = []
        trainable = as_messages(record["messages"])
    else:
        context = _read_history(record.get("history")) + _read_prompt(record)
        trainable = as_turns(record["completion"], "completion", "assistant")
    context = _read_system_column(record.get("system"), context + trainable) + context
    messages = context + trainable

    trained_turns = _choose_trained_turns(messages, first=len(context), only_last=only_last)
    variables = parse_cell(record.get("variables")) or {}
    if not isinstance(variables, dict):
        raise BadConversation("chat_template_kwargs is not an object")
    return Conversation(messages, _read_tools(record), trained_turns, variables)


def _read_history(value: Any) -> list[Message]:
    if not value:
        return []
    pairs = _as_list(value, "the history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadConversation("the history is not a list of [prompt, answer] pairs")
    messages = []
    for prompt, answer in pairs:
        messages.append({"role": "user", "content": _as_text(prompt)})
        messages.append({"role": "assistant", "content": _as_text(answer)})
    return messages


def _read_prompt(record: Mapping[str, Any]) -> list[Message]:
    """Return the prompt's messages. An input goes on a new line of the last one, as in LLaMA-Factory."""
    *earlier, last = as_turns(record["prompt"], "prompt", "user")
    input_text = record.get("input")
    if not isinstance(input_text, str | None):
        raise BadConversation("the input is not text")
    lines = [text for text in (last["content"], input_text) if text]
    return [*earlier, last | {"content": "\n".join(lines)}]


def _read_system_column(value: Any, messages: list[Message]) -> list[Message]:
    """Return the system message to put before `messages`, in a list that is empty if none is needed."""
    if isinstance(value, int | float):  # A number is no message.
        return []
    text = _as_text(value)
    if not text.strip():
        return []
    if not messages or messages[0]["role"] not in SYSTEM_ROLES:
        return [{"role": "system", "content": text}]
    if messages[0]["content"].strip() != text.strip():
        raise BadConversation('the system column and the system message differ; pass --system-column "" to ignore it')
    return []


def _read_tools(record: Mapping[str, Any]) -> list[Any] | None:
    """Return the tools column's schemas, or else those of OpenAI's older `functions`. No tools give None."""
    tools = record.get("tools")
    if tools is not None and tools != "":
        return [parse_cell(tool) for tool in _as_list(tools, "the tools column")] or None

    functions = parse_cell(record.get("functions"))
    if not isinstance(functions, list):
        return None
    if not all(isinstance(function, dict) and "name" in function for function in functions):
        return None  # The column holds something else under that name.
    return [{"type": "function", "function": function} for function in functions] or None


def _choose_trained_turns(messages: list[Message], *, first: int, only_last: bool) -> list[int]:
    turns = [number for number in range(first, len(messages)) if messages[number]["role"] == "assistant"]
    if not turns:
        raise BadConversation("there is no assistant message to train on")
    if only_last:
        turns = turns[-1:]
    trained = [turn for turn in turns if _is_switched_on(messages[turn])]
    if not trained:
        raise BadConversation("weight 0 or train: false leaves no turn to train on")
    return trained


def _is_switched_on(message: Message) -> bool:
    for name in _TRAINING_SWITCHES:
        if name not in message:
            continue
        is_on = _SWITCH_VALUES.get(str(message[name]).strip().lower())
        if is_on is None:
            raise BadConversation(f"a turn has {name} {message[name]!r}, and a loss mask holds only 0 or 1")
        if not is_on:
            return False
    return True


# Messages


def as_messages(value: Any) -> list[Message]:
    """Read a list of messages, which may be stored as text."""
    turns = _as_list(value, "the conversation")
    if not all(isinstance(turn, dict) for turn in turns):
        raise BadConversation("the conversation is not a list of messages")
    return [_as_message(turn) for turn in turns]


def as_turns(value: Any, what: str, role: str) -> list[Message]:
    """Read a prompt or a completion, which may be text, one message or a list of messages.

    Text becomes one message with the given `role`. An error calls the value `what`.
    """
    parsed = value
    if isinstance(value, str) and value.lstrip().startswith("["):
        parsed = parse_cell(value)
    turns = [parsed] if isinstance(parsed, dict) else parsed
    if isinstance(turns, list) and turns and all(map(_has_role, turns)):
        return as_messages(turns)

    if spells_messages(parsed):
        raise BadConversation(f"the {what} looks like messages, but is not valid JSON")
    if value is None:
        raise BadConversation(f"the {what} is null")
    if not isinstance(value, str):
        raise BadConversation(f"the {what} is neither text nor messages")
    if role == "assistant" and not value.strip():
        raise BadConversation(f"the {what} is empty")
    return [{"role": role, "content": value}]


def spells_messages(value: Any) -> bool:
    """Return whether a value is text that looks like a list of messages, though it may not be valid JSON."""
    return isinstance(value, str) and bool(_MESSAGES_AS_TEXT.fullmatch(value))


def _has_role(turn: Any) -> bool:
    return isinstance(turn, dict) and ("role" in turn or "from" in turn)


def _as_message(turn: dict[str, Any]) -> Message:
    """Read one message in OpenAI's or ShareGPT's form. Keys that mean nothing here are left for the template."""
    # Nulls are removed, since templates test whether a key is present.
    fields = {name: value for name, value in turn.items() if value is not None}
    role = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    tool_calls = fields.pop("tool_calls", None)
    function_call = fields.pop("function_call", None)

    if not isinstance(role, str):
        raise BadConversation("a message has no role")
    role = role.lower()
    role = _ROLE_ALIASES.get(role, role)
    if role == "function_call":  # This is LLaMA-Factory's role for a call, which it writes as the content.
        role = "assistant"
        content, function_call = _split_reasoning_from_call(content)
    if role not in _KNOWN_ROLES:
        raise BadConversation(f'a message has the unknown role "{role}"')

    calls = _as_calls(tool_calls, function_call)
    if calls:
        if role != "assistant":
            raise BadConversation(f"a {role} message has tool calls")
        fields["tool_calls"] = calls
    elif content is None:
        raise BadConversation("a message has no content")

    if role == "tool" and not _is_text(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {"role": role, "content": _as_text(content), **fields}


def _split_reasoning_from_call(content: Any) -> tuple[str, Any]:
    """Return any reasoning that comes before a call, with its closing tag, and then the call."""
    if not isinstance(content, str):
        return "", content
    reasoning, tag, call = content.rpartition(THINK_END)
    return reasoning + tag, call


def _as_calls(tool_calls: Any, function_call: Any) -> list[Any]:
    """Return a message's calls from its `tool_calls`, or else from OpenAI's older `function_call`."""
    parsed = parse_cell(tool_calls or function_call)
    if not parsed:
        return []
    if not isinstance(parsed, list):
        parsed = [parsed]
    calls = [parse_cell(call) for call in parsed]
    if tool_calls:
        return calls
    return [{"type": "function", "function": function} for function in calls]


def _is_text(content: Any) -> bool:
    """Return whether a tool's result is text or a list of content parts, as opposed to data."""
    if isinstance(content, list):
        return bool(content) and all(map(_is_content_part, content))
    return content is None or isinstance(content, str)


def _is_content_part(item: Any) -> bool:
    return isinstance(item, dict) and ("type" in item or "text" in item)


def _as_text(content: Any) -> str:
    """Return a message's content as one string, joining its content parts if it has any."""
    if isinstance(content, str):
        return content
    if content is None:
        return ""
    if not isinstance(content, list):
        raise BadConversation("a message's content is not text")
    texts = []
    for content_part in content:
        text = content_part.get("text") if isinstance(content_part, dict) else content_part
        if not isinstance(text, str):
            raise BadConversation("a message has a part that is not text")
        texts.append(text)
    return "".join(texts)


# Nested values, as files store them


def parse_cell(value: Any) -> Any:
    """Return the structure that a text spells, or the value itself if it spells none.

    CSV cells, and many Parquet columns, hold their structure as JSON text. pandas writes Python's form instead.
    """
    if not isinstance(value, str):
        return value
    try:
        if value.startswith(_PYTHON_LITERAL_OPENINGS):
            # Going through JSON turns tuples into lists, and refuses what JSON can't hold.
            return json.loads(json.dumps(ast.literal_eval(value)))
        return json.loads(value)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return value


def without_nulls(value: Any) -> Any:
    """Return a copy whose dicts, at any depth, lack the keys that were null.

    A Parquet struct has every key that any row has, so there a null means that the key is absent.
    """
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def strings_in(value: Any, *, keys: bool = True) -> list[str]:
    """Return every string in a nested value, outermost first. `keys` says whether dicts' keys count."""
    strings = []
    queue = [value]
    for item in queue:  # The loop also reaches what it appends.
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, dict):
            if keys:
                queue += item.keys()
            queue += item.values()
        elif isinstance(item, list):
            queue += item
    return strings


def _as_list(value: Any, what: str) -> list[Any]:
    parsed = parse_cell(value)
    if isinstance(parsed, list):
        return parsed
    if isinstance(parsed, str):
        raise BadConversation(f"{what} is not a list, nor one as valid JSON")
    raise BadConversation(f"{what} is not a list")
