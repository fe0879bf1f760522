"""Compile chat templates in Jinja's sandbox, with the extensions that templates written for transformers expect."""

import json
from collections.abc import MutableMapping
from functools import cache
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


@cache
def compile_template(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    return environment.from_string(source)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's immutable sandbox, with the same rules, made faster for rendering one template very many times."""

    _is_safe: ClassVar[dict[tuple[type, str], bool]] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Jinja judges an attribute only by its name and its owner's type. Doing so each time is half of the cost.
        key = (type(obj), attr)
        if key not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._is_safe[key]

    def make_globals(self, d: MutableMapping[str, Any] | None) -> dict[str, Any]:
        # Each rendering copies the globals, which is slow for the ChainMap that Jinja would return.
        return {**self.globals, **(d or {})}


class _GenerationTag(Extension):
    """Accepts {% generation %} blocks, and renders only their body. Masks are found the same way without them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)  # Skip the tag's name.
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return Scope(body)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Write plain JSON. Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
