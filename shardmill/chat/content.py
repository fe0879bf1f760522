"""Read a message's content, which may be a text, a list of *content parts*, or the data that a tool returned."""

import json
from dataclasses import dataclass, field
from typing import Any

from shardmill.chat.switches import is_switched_on, refuse_training_of
from shardmill.chat.template import BadConversation, Span

_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("reasoning", "thinking", "reasoning_text", "summary_text")
_CALL_TYPE = "tool_call"
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url")

# OpenAI has a part's text under "text", LLaMA-Factory under "value", torchtune under "content", Anthropic "thinking".
_TEXT_KEYS = ("text", "value", "content", "thinking", "reasoning")
# An item of a tool's result that has any key but these is a record, whatever its "type".
_PART_KEYS = {"type", "cache_control", "annotations", "_meta", "train", "weight", "loss_weight"}
_MEDIA_KEYS = {*_MEDIA_TYPES, "url", "path", "source", "data", "mimeType", "detail"}


class JsonText(str):
    """A tool's data as JSON. The class tells it from a text, for the templates that write data as JSON themselves."""

    __slots__ = ()


@dataclass
class JoinedText:
    """The texts of several parts as one, with the stretches of it that are not to be trained on."""

    text: str = ""
    untrained: list[Span] = field(default_factory=list)

    def add(self, text: str, *, is_trained: bool) -> None:
        if text and not is_trained:
            self.untrained.append((len(self.text), len(self.text) + len(text)))
        self.text += text


@dataclass
class Content:
    """What a list of content parts holds. Only the assistant's has reasoning or calls."""

    said: JoinedText = field(default_factory=JoinedText)
    reasoning: JoinedText = field(default_factory=JoinedText)
    calls: list[Any] = field(default_factory=list)  # Each has a name and arguments, perhaps as JSON text.


def read_content(value: Any, role: str) -> Content:
    """Read the content of a message with this role."""
    if value is None or isinstance(value, str):
        return Content(JoinedText(value or ""))
    if role in ("tool", "ipython", "function") and not _is_list_of_parts(value):
        return Content(JoinedText(JsonText(json.dumps(value, ensure_ascii=False, default=str))))
    if not isinstance(value, list):
        raise BadConversation("a message's content is not text")

    content = Content()
    for part in value:
        part_type = part.get("type") if isinstance(part, dict) else None
        is_trained = _is_trained(part, role)
        if role == "assistant" and part_type in _REASONING_TYPES:
            if content.said.text.strip() or content.calls:
                raise BadConversation("a message has reasoning after its answer, where no chat template can put it")
            content.reasoning.add(_text_of(part), is_trained=is_trained)
        elif role == "assistant" and part_type == _CALL_TYPE:
            check_call_is_trained(part)
            content.calls.append(part.get("value"))
        else:
            content.said.add(_text_of(part), is_trained=is_trained)
    return content


def read_reasoning(value: Any) -> JoinedText:
    """Read a field such as reasoning_content that isn't plain text, but one part or a list of them."""
    reasoning = JoinedText()
    for part in value if isinstance(value, list) else [value]:
        reasoning.add(_text_of(part), is_trained=_is_trained(part, "assistant"))
    return reasoning


def check_call_is_trained(call: Any) -> None:
    """Raise for a call that is switched off by itself. Calls have no marks, so one can't be left out of a mask."""
    if isinstance(call, dict) and not is_switched_on(call, "a tool call"):
        raise BadConversation("a tool call is switched off, and only a whole turn or a part of its text can be")


def _is_trained(part: Any, role: str) -> bool:
    """Return whether a part is trained on if its message is."""
    if not isinstance(part, dict):
        return True
    if role != "assistant":
        refuse_training_of(role, part)
        return True
    return is_switched_on(part, "a part of a turn")


def _text_of(part: Any) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, dict) and part.get("type") not in _MEDIA_TYPES:
        # In a part of an unknown type, a "value" may be anything, such as a file's address.
        holds_text = part.get("type") in (*_TEXT_TYPES, *_REASONING_TYPES)
        for key in _TEXT_KEYS if holds_text else ["text"]:
            text = part.get(key)
            if isinstance(text, str):
                return text
            if key == "thinking" and isinstance(text, list):  # Mistral nests text parts there.
                return _text_of_nested(text)
    raise BadConversation("a message has a part that is not text")


def _text_of_nested(parts: list[Any]) -> str:
    nested = read_reasoning(parts)
    if nested.untrained:
        raise BadConversation("a part within a part is switched off; switch off the outer one")
    return nested.text


def _is_list_of_parts(result: Any) -> bool:
    """Return whether a tool's result is a list of content parts, as opposed to data such as a list of records."""
    return isinstance(result, list) and bool(result) and all(map(_is_part, result))


def _is_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    own_keys = {key for key, value in item.items() if value is not None} - _PART_KEYS
    if item.get("type") in _TEXT_TYPES:
        return len(own_keys) == 1 and any(isinstance(item[key], str) and key in _TEXT_KEYS for key in own_keys)
    return item.get("type") in _MEDIA_TYPES and own_keys <= {*_MEDIA_KEYS, *_TEXT_KEYS}
