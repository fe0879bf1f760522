"""A chat template: the Jinja program that turns a conversation into the text that a model is trained on."""

import datetime
import json
from dataclasses import dataclass
from typing import Any

import jinja2

from shardmill.chat.sandbox import compile_template
from shardmill.errors import MissingError, UsageError
from shardmill.storage import Location

Message = dict[str, Any]
"""One message as templates take it, with a "role", a "content" and any further keys."""

Span = tuple[int, int]
"""Where a stretch of text starts and ends, in characters."""

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""A message may have its reasoning under any of these names. As in transformers, the first that it has counts."""

SYSTEM_ROLES = ("system", "developer")
THINK_END = "</think>"
"""In an assistant's text, this tag ends the reasoning, and the answer follows it."""

NAMED_TEMPLATE_FILES = {name: f"additional_chat_templates/{name}.jinja" for name in ("default", "tool_use")}
"""The files of a tokenizer's further templates, for the names that transformers picks without being asked."""


class BadConversation(Exception):
    """This record can't be used. The message is the reason, and is shown to the user."""


class NothingToTrain(Exception):
    """This record is sound, but none of it would be trained on. It is skipped."""


class EqualSides(NothingToTrain):
    """The chosen and the rejected answer of this preference record are the same."""


@dataclass(frozen=True)
class ChatTemplate:
    """A template, with all else that decides the text that it renders. `choose_template` makes one.

    The fields go into each shard's key, so adding or renaming one rebuilds every chat dataset.
    """

    source: str
    tool_source: str | None  # Some tokenizers have a second template, for conversations with tools.
    tokens: dict[str, str]  # The template's variables, such as bos_token.
    date: datetime.date | None  # It is set only if the template prints a date, since it then decides the ids.

    def mentions(self, text: str) -> bool:
        """Return whether the template's own source holds this text."""
        return text in self.source or text in (self.tool_source or "")

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        *,
        documents: list[Any] | None = None,
        generation_prompt: bool = False,
    ) -> str:
        """Return the conversation's text. Raise `BadConversation` if the template fails on it."""
        source = self.source
        if tools is not None and self.tool_source:
            source = self.tool_source
        template = compile_template(source)
        date_functions = {"strftime_now": self.date.strftime} if self.date else {}
        try:
            return template.render(
                messages=messages,
                tools=tools,
                documents=documents,
                add_generation_prompt=generation_prompt,
                **self.tokens,
                **date_functions,
            )
        except MemoryError:
            raise
        except Exception as error:
            raise BadConversation(f"the chat template refused it: {error}") from error


def choose_template(
    name: str, files: dict[str, bytes], *, path: str | None, date: datetime.date, tokens: dict[str, str]
) -> ChatTemplate:
    """Return the template in the file at `path`, or else the one in the `files` of the tokenizer `name`.

    `tokens` are the tokenizer's special tokens, by name.
    """
    settings = _read_settings(files)
    sources = _read_template_file(path) if path else _own_templates(files, settings)
    if not sources.get("default"):
        raise UsageError(f"the tokenizer {name} has no chat template. Pass one with --chat-template FILE.")
    for source in sources.values():
        _check_syntax(source, owner=path or name)
    prints_date = any("strftime_now" in source for source in sources.values())
    # The tokens that the template never uses are still part of the shards' keys, as they are listed in the files.
    text = "".join(sources.values())
    variables = {key: token for key, token in _special_tokens(settings).items() if key not in text}
    variables |= {key: token for key, token in tokens.items() if key in text}
    return ChatTemplate(
        source=sources["default"],
        tool_source=sources.get("tool_use"),
        tokens=dict(sorted(variables.items())),
        date=date if prints_date else None,
    )


def _read_settings(files: dict[str, bytes]) -> dict[str, Any]:
    """Merge a tokenizer's two files of settings. tokenizer_config.json wins, except where it has a null."""
    settings: dict[str, Any] = json.loads(files.get("special_tokens_map.json", b"{}"))
    config = json.loads(files.get("tokenizer_config.json", b"{}"))
    return settings | {key: value for key, value in config.items() if value is not None}


def _read_template_file(path: str) -> dict[str, str]:
    try:
        return {"default": Location(path).read().decode("utf-8-sig")}
    except MissingError:
        raise UsageError(f"--chat-template {path} doesn't exist. Check the path.") from None


def _own_templates(files: dict[str, bytes], settings: dict[str, Any]) -> dict[str, str]:
    """Return a tokenizer's templates by name. One that has no name is "default". Files win over the settings."""
    paths = [("default", "chat_template.jinja"), *NAMED_TEMPLATE_FILES.items()]
    if in_files := {name: files[path].decode() for name, path in paths if files.get(path)}:
        return in_files
    own = settings.get("chat_template")
    if isinstance(own, dict):
        return own
    if isinstance(own, list):
        return {item["name"]: item["template"] for item in own}
    return {"default": own} if own else {}


def _check_syntax(source: str, *, owner: str) -> None:
    try:
        compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(
            f"the chat template of {owner} is not valid Jinja, at line {error.lineno}: {error.message}"
        ) from error


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Return settings such as bos_token, sorted by name. Each is stored as its text, or as an object that holds it."""
    tokens = {}
    for key in sorted(settings):
        value = settings[key]
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            tokens[key] = text
    return tokens
