"""Read the many ways in which datasets write conversations into the one way that chat templates take.

That way is a list of messages, each a dict with a "role", a "content" that is text, and perhaps "tool_calls".
Whatever can't be brought to it raises `BadConversation`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardmill.chat.cells import parse_cell
from shardmill.chat.content import JoinedText, read_content, read_reasoning
from shardmill.chat.template import (
    REASONING_FIELDS,
    SYSTEM_ROLES,
    THINK_END,
    BadConversation,
    Message,
    Span,
)
from shardmill.chat.trained_turns import UNTRAINED, choose_trained_turns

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

# These arguments of transformers' apply_chat_template are no variables, and would change the text.
_NOT_VARIABLES = ("chat_template", "continue_final_message")

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["'].*\]\s*""", re.DOTALL)


@dataclass(frozen=True)
class Conversation:
    """One record, with all that a chat template needs to render it."""

    messages: list[Message]
    tools: list[Any] | None
    documents: list[Any] | None  # The passages that the answers draw on.
    # The messages to train on, by their index. Each has the stretches of its fields that are switched off.
    trained_turns: dict[int, dict[str, list[Span]]]
    variables: dict[str, Any]  # Further variables for the template, such as enable_thinking.

    @property
    def is_plain(self) -> bool:
        """Whether the template gets nothing but the messages, and no turn is trained only in part."""
        return not (self.tools or self.documents or self.variables or any(self.trained_turns.values()))


# A whole record


def read_conversation(record: Mapping[str, Any], *, only_last: bool) -> Conversation:
    """Read a record whose values are named for their roles, such as "messages", "prompt" and "tools".

    With `only_last`, the assistant's earlier turns are not trained on. Raise `NothingToTrain` if the data
    switches off all that could be.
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

    variables = _read_variables(record.get("variables"))
    tools = _read_tools(_column_or_variable("tools", record, variables), record.get("functions"))
    documents = _read_documents(_column_or_variable("documents", record, variables))
    trained_turns = choose_trained_turns(messages, first=len(context), only_last=only_last)
    for message in messages:
        message.pop(UNTRAINED, None)
    return Conversation(messages, tools, documents, trained_turns, variables)


def _read_variables(value: Any) -> dict[str, Any]:
    variables = parse_cell(value) or {}
    if not isinstance(variables, dict):
        raise BadConversation("chat_template_kwargs is not an object")
    for name in _NOT_VARIABLES:
        if variables.get(name):
            raise BadConversation(f"chat_template_kwargs has {name}, which a record can't set")
    return dict(variables)


def _column_or_variable(name: str, record: Mapping[str, Any], variables: dict[str, Any]) -> Any:
    """Return what a record has under this name in either place, and take it out of the `variables`."""
    column = record.get(name)
    variable = variables.pop(name, None)
    if column and variable and parse_cell(column) != parse_cell(variable):
        raise BadConversation(f"the {name} column and the {name} in chat_template_kwargs differ")
    return variable or column


def _read_documents(value: Any) -> list[Any] | None:
    if not value:
        return None
    documents = parse_cell(value)
    if isinstance(documents, int | float):  # A number is no document.
        return None
    if isinstance(documents, list):
        documents = [parse_cell(document) for document in documents]
        if all(isinstance(document, dict) for document in documents):
            return documents or None
    raise BadConversation('the documents are not a list of objects; pass --documents-column "" to ignore them')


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
    if value is None or isinstance(value, int | float):  # A number is no message.
        return []
    text = _as_text(value)
    if not text.strip():
        return []
    if not messages or messages[0]["role"] not in SYSTEM_ROLES:
        return [{"role": "system", "content": text}]
    if messages[0]["content"].strip() != text.strip():
        raise BadConversation('the system column and the system message differ; pass --system-column "" to ignore it')
    return []


def _read_tools(tools: Any, functions: Any) -> list[Any] | None:
    """Return the tools column's schemas, or else those of OpenAI's older `functions`. No tools give None."""
    if tools is not None and tools != "":
        return [parse_cell(tool) for tool in _as_list(tools, "the tools column")] or None

    functions = parse_cell(functions)
    if not isinstance(functions, list):
        return None
    if not all(isinstance(function, dict) and "name" in function for function in functions):
        return None  # The column holds something else under that name.
    return [{"type": "function", "function": function} for function in functions] or None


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
    if len(turn) == 2 and turn.get("role") in _KNOWN_ROLES and isinstance(turn.get("content"), str):
        return {"role": turn["role"], "content": turn["content"]}  # Most messages need no more than this.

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

    if role == "assistant" and not any(map(fields.get, REASONING_FIELDS)):
        fields |= _reasoning_in_details(fields.get("reasoning_details"))
    message = {"role": role, "content": content, **fields}
    is_plain_text = isinstance(content, str) and fields.keys().isdisjoint(REASONING_FIELDS)
    return message if is_plain_text else _with_parts_joined(message)


def _reasoning_in_details(details: Any) -> dict[str, Any]:
    """Return the field for OpenRouter's `reasoning_details`. Its summaries and encrypted parts are no reasoning."""
    if not isinstance(details, list):
        return {}
    parts = [part for part in details if isinstance(part, dict) and isinstance(part.get("text"), str)]
    return {"reasoning_content": parts} if parts else {}


def _with_parts_joined(message: Message) -> Message:
    """Return the message with its content and its reasoning as text, though either may be a list of parts."""
    content = read_content(message["content"], message["role"])
    texts = {"content": content.said}
    for name in REASONING_FIELDS:
        value = message.get(name)
        if isinstance(value, str):
            texts[name] = JoinedText(value)
        elif isinstance(value, list | dict) and message["role"] == "assistant":
            texts[name] = read_reasoning(value)
    if content.reasoning.text:
        if any(texts[name].text not in ("", content.reasoning.text) for name in REASONING_FIELDS if name in texts):
            raise BadConversation("a message has one reasoning among its parts, and another in a field")
        texts["reasoning_content"] = content.reasoning

    message |= {name: joined.text for name, joined in texts.items()}
    if content.calls:
        message["tool_calls"] = _as_calls(None, content.calls) + message.get("tool_calls", [])
    if untrained := {name: joined.untrained for name, joined in texts.items() if joined.untrained}:
        message[UNTRAINED] = untrained
    return message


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


def _as_text(content: Any) -> str:
    """Return a value that stands outside any message as one string, joining its content parts if it has any."""
    return read_content(content, "user").said.text


def _as_list(value: Any, what: str) -> list[Any]:
    parsed = parse_cell(value)
    if isinstance(parsed, list):
        return parsed
    if isinstance(parsed, str):
        raise BadConversation(f"{what} is not a list, nor one as valid JSON")
    raise BadConversation(f"{what} is not a list")
