"""Templates in which ⟦ and ⟧ enclose what must be trained, and conversations of every shape.

A build gets a template without those signs. Plain Jinja renders it with them, which gives the right answer.
"""

import json
from typing import NamedTuple

import jinja2

TOKENS = ["<s>", "</s>", "<open>", "<close>", "<done>", "<user>", "<bot>", "<result>", "<call>", "<end>", "<body>"]


class Style(NamedTuple):
    source: str
    stops: list[str]
    rejects: dict[str, str]  # the reason, by shape
    after: str = ""  # what a build must add to the rendering
    arguments_as_text: bool = False


def _each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


_CALLS = "{% for c in m.tool_calls or [] %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
_NO_FIELD = {"reasoning field": "final turn's reasoning"}
_CALLING = ("call", "round trip", "text and call", "two calls", "chain")
_HEADER = "<open>{{ m.role }}\n"
_PROMPT = "{{ '<open>assistant\n' if add_generation_prompt }}"


def _turns(answer, other="{{ m.content }}<close>", header=_HEADER, prompt=_PROMPT):
    return _each(header + "{% if m.role == 'assistant' %}" + answer + "{% else %}" + other + "{% endif %}") + prompt


_SPLIT = (
    "{% set parts = m.content.split('</think>') %}"
    "{% set thought = m.thinking or (parts[0].replace('<think>', '').strip() if parts | length > 1 else '') %}"
)
_CHANNELS = (
    "{% if m.role == 'assistant' %}<open>assistant⟦"
    "{% if loop.last and (m.thinking or (m.tool_calls and m.content)) %}"
    " notes<body>{{ m.thinking or m.content }}<end><open>assistant{% endif %}"
    "{% if m.tool_calls %} to={{ m.tool_calls[0].function.name }}<body>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<call>"
    "{% else %} final<body>{{ m.content }}{{ '<done>' if loop.last and not add_generation_prompt else '<end>' }}"
    "{% endif %}⟧"
    "{% elif m.role == 'tool' %}{% set asked = messages[:loop.index0] | selectattr('tool_calls') | list %}"
    "<open>{{ asked[-1].tool_calls[0].function.name }}<body>{{ m.content | tojson }}<end>"
    "{% else %}<open>{{ m.role }}<body>{{ m.content }}<end>{% endif %}"
)
_BRACKETS = (
    "{% if m.role == 'user' %}<user>{{ messages[0].content ~ '\n' if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}<bot>"
    "{% elif m.tool_calls %}⟦<call>{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
    "{{ c.function | tojson }}{% endfor %}</s>⟧"
    "{% elif m.role == 'tool' %}"
    "{% if m.tool_call_id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
    "<result>{{ m.content }}<end>"
    "{% elif m.role == 'assistant' %}⟦{{ m.content | trim }}</s>⟧{% endif %}"
)

STYLES = {
    "plain": Style(_turns("⟦{{ m.content }}" + _CALLS + "<close>⟧\n"), ["<close>"], _NO_FIELD),
    "no prompt": Style(_turns("⟦{{ m.content | trim }}" + _CALLS + "<close>⟧", prompt=""), ["<close>"], _NO_FIELD),
    "no calls": Style(
        _turns("⟦{{ m.content }}<close>⟧"), ["<close>"], _NO_FIELD | dict.fromkeys(_CALLING, "a tool call")
    ),
    "no arguments": Style(
        _turns("⟦{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}{% endfor %}<close>⟧"),
        ["<close>"],
        _NO_FIELD | dict.fromkeys(_CALLING, "a tool call's arguments"),
    ),
    "no results": Style(
        _turns("⟦{{ m.content }}" + _CALLS + "<close>⟧", "{{ m.content if m.role != 'tool' }}<close>"),
        ["<close>"],
        _NO_FIELD | dict.fromkeys(_CALLING[1:], "the tool result"),
    ),
    "two closers": Style(
        _turns(
            "⟦{% if m.tool_calls %}{{ m.content }}" + _CALLS + "{% else %}<body>{{ m.content }}<end>{% endif %}<close>⟧"
        ),
        ["<close>"],
        _NO_FIELD,
    ),
    "next role": Style(
        _turns(
            "<bot>\n⟦{{ m.content | trim }}" + _CALLS,
            "{{ {'user': '<user>', 'tool': '<result>'}.get(m.role, '<open>') }}"
            "{{ '⟧' if loop.previtem and loop.previtem.role == 'assistant' }}\n{{ m.content }}",
            header="",
            prompt="{{ '<bot>\n' if add_generation_prompt }}",
        ),
        ["<user>", "<result>"],
        _NO_FIELD,
        after="{{ '<result>' if messages[-1].tool_calls else '<user>' }}⟧",
    ),
    "last reasoning": Style(
        _turns(
            _SPLIT + "{% if not loop.last %}⟦{% elif thought %}⟦<think>\n{{ thought }}\n</think>\n"
            "{% else %}<think>\n\n</think>\n⟦{% endif %}{{ parts[-1] | trim }}" + _CALLS + "<close>⟧"
        ),
        ["<close>"],
        {},
    ),
    "no reasoning": Style(
        _turns("⟦{{ m.content.split('</think>')[-1] }}" + _CALLS + "<close>⟧"),
        ["<close>"],
        _NO_FIELD | {"reasoning tags": "final turn's reasoning"},
    ),
    "channels": Style(
        _each(_CHANNELS) + "{{ '<open>assistant' if add_generation_prompt }}",
        ["<done>", "<call>"],
        {"two calls": "a tool call"},
    ),
    "brackets": Style(
        "<s>" + _each(_BRACKETS),
        ["</s>"],
        _NO_FIELD | {"system": "the system message", "text and call": "the assistant's text"},
    ),
    "text arguments": Style(
        _turns(
            "⟦{% if m.content is none %}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}"
            "{% endfor %}{% else %}{{ m.content }}{% endif %}<close>⟧"
        ),
        ["<close>"],
        _NO_FIELD | {"text and call": "a tool call"},
        arguments_as_text=True,
    ),
}


def _user(text):
    return {"role": "user", "content": text}


def _bot(text, *calls, **fields):
    asked = [{"type": "function", "function": {"name": name, "arguments": {"sack": "é", "n": None}}} for name in calls]
    return {"role": "assistant", "content": text, **({"tool_calls": asked} if calls else {}), **fields}


_RESULT = {"role": "tool", "content": '25 "kg"'}
SHAPES = {
    "one turn": [_user("Hi"), _bot("Hello")],
    "repeats": [_user("Same"), _bot("Same"), _user("assistant"), _bot("user")],
    "system": [{"role": "system", "content": "Be brief."}, _user("Hi"), _bot("Hello")],
    "spaces": [_user(" Hi\n"), _bot(" Hello \n"), _user("<b>More</b>"), _bot("Привет 😀\n\n")],
    "empty answer": [_user("Hi"), _bot(""), _user("Well?"), _bot("Hello")],
    "reasoning tags": [_user("1?"), _bot("<think>Old</think>One"), _user("2?"), _bot("<think>\nNew\n</think>\nTwo")],
    "reasoning field": [_user("1?"), _bot("One", thinking="Old"), _user("2?"), _bot("Two", thinking="New")],
    "call": [_user("Go"), _bot("", "weigh")],
    "round trip": [_user("Go"), _bot("", "weigh"), _RESULT, _bot("It is 25."), _user("Thanks"), _bot("Welcome")],
    "text and call": [_user("Go"), _bot("I will weigh it.", "weigh"), _RESULT, _bot("It is 25.")],
    "two calls": [_user("Go"), _bot("", "weigh", "weigh"), _RESULT, _RESULT, _bot("Both are 25.")],
    "chain": [_user("Go"), _bot("", "weigh"), _RESULT, _bot("", "grind"), _RESULT, _bot("Done")],
}


def with_text_arguments(messages):
    """As OpenAI's format has them."""

    def changed(call):
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return [
        m | {"content": m["content"] or None, "tool_calls": list(map(changed, m["tool_calls"]))}
        if "tool_calls" in m
        else m
        for m in messages
    ]


def unmarked(source):
    """As a build renders templates, a line end after a block would be dropped."""
    return source.replace("⟦", "").replace("⟧", "").replace("%}\n", "%}{{ '\n' }}")


def expected(style, messages):
    messages = json.loads(json.dumps(with_text_arguments(messages) if style.arguments_as_text else messages))
    for message in messages:
        message["tool_call_id"] = "123456789"
        for call in message.get("tool_calls", []):
            call["id"] = "123456789"
    environment = jinja2.Environment()
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    return environment.from_string(style.source + style.after).render(messages=messages)
