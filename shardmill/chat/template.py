"""A tokenizer's chat template, rendered in Jinja's sandbox with the helpers that such templates expect."""

import datetime
import json
from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardmill.errors import MissingError, UsageError
from shardmill.storage import Location

Message = dict[str, Any]


class BadConversation(Exception):
    """This record can't be used. The message is the reason."""


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tool_source: str | None  # some tokenizers have a second template, for conversations with tools
    tokens: dict[str, str]  # bos_token and its kin
    date: datetime.date | None  # set only if the template prints one, since it then decides the ids

    def render(self, messages: list[Message], tools: list[Any] | None, generation_prompt: bool = False) -> str:
        template = _compile(self.tool_source if tools is not None and self.tool_source else self.source)
        helpers = {"strftime_now": self.date.strftime} if self.date else {}
        try:
            return template.render(
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=generation_prompt,
                **self.tokens,
                **helpers,
            )
        except MemoryError:
            raise
        except Exception as error:
            raise BadConversation(f"the chat template refused it: {error}") from error


def choose_template(name: str, files: dict[str, bytes], path: str | None, date: datetime.date) -> ChatTemplate:
    settings = json.loads(files.get("special_tokens_map.json", b"{}"))
    settings |= {k: v for k, v in json.loads(files.get("tokenizer_config.json", b"{}")).items() if v is not None}
    try:
        own = files.get("chat_template.jinja", b"").decode() or settings.get("chat_template")
        found = Location(path).read().decode("utf-8-sig") if path else own
    except MissingError:
        raise UsageError(f"--chat-template {path} doesn't exist. Check the path.") from None
    named = {item["name"]: item["template"] for item in found} if isinstance(found, list) else {"default": found}
    if not named.get("default"):
        raise UsageError(f"the tokenizer {name} has no chat template. Pass one with --chat-template FILE.")
    for source in named.values():
        try:
            _compile(source)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"the chat template of {path or name} is not valid Jinja, at line {error.lineno}: {error.message}"
            ) from error
    values = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items() if k.endswith("_token")}
    tokens = {key: value for key, value in sorted(values.items()) if isinstance(value, str)}
    dated = any("strftime_now" in source for source in named.values())
    return ChatTemplate(named["default"], named.get("tool_use"), tokens, date if dated else None)


class _Generation(Extension):
    """Accepts {% generation %} blocks. Masks are found the same way with or without them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja judges an attribute by its name and its owner's type. Doing so each time is half of a rendering's cost."""

    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]

    def make_globals(self, d: MutableMapping[str, Any] | None) -> dict[str, Any]:
        return {**self.globals, **(d or {})}  # each rendering copies them, which is slow for Jinja's ChainMap


@cache
def _compile(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    return environment.from_string(source)
