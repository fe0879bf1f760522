"""Refuse settings and URLs that hold secrets.

Prefect stores and shows a flow's parameters, and a source's URL goes into the dataset's index. The same patterns serve
three ends: refusing a value, removing it from what is recorded, and a JSON schema by which Prefect's server refuses it.
"""

import re
from collections.abc import Callable
from typing import Any, NoReturn

from shardmill.errors import UsageError

_REMOVED = "<refused: it holds a secret>"
_REMEDY = "Credentials come from the store's usual chain, such as AWS_* variables, a profile or a role."

_SECRET_WORDS = (
    r"secret|passw|token(?!s|iz)|credential|signature|authorization|(?:access|account|api|customer).?key"
    r"|connection_string"
)
# A name such as signature_version or token_file is only about a secret.
_NAME = rf"(?:key|sig|auth|cookie|[^=&]*(?:{_SECRET_WORDS})[^=&]*)(?<!version)(?<!file)(?<!filename)(?<!path)"
_SECRET_NAME = re.compile(rf"(?i)^{_NAME}$")
# Such a value chooses a way to log in, as gcsfs's token="anon" does, or is the path of a key file.
_HARMLESS_VALUE = re.compile(r"^(?:anon|google_default|cloud|cache|browser|[^\n{]*\.(?:json|pem|p12|pfx|crt))$")
_SECRET_IN_TEXT = re.compile(
    r"(?i)^[^/]*://[^/@:]*:[^/@]*@"  # a URL with a password
    rf"|^https?://[^?]*\?(?:.*&)?{_NAME}="  # a signed URL
    rf"""|^\s*export\s+{_NAME}=(?!["']?[$`/~])"""  # a line for a batch job's script that spells a secret out
)
_NAMED_BY_USERS = ("splits", "builds", "exports")  # The keys within these are no names of settings.
_HOLD_SETTINGS = ("source_options", "output_options", "run")


def refuse_secrets(value: Any) -> Any:
    """Return the value as it is, or raise if it holds a secret at any depth, or did before one was removed."""

    def refuse(what: str) -> NoReturn:
        raise UsageError(f"{what}, and would be recorded. {_REMEDY}")

    _replace_secrets(value, refuse)
    return value


def without_secrets(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a flow's parameters with a note in the place of each secret."""
    cleaned: dict[str, Any] = _replace_secrets(parameters, lambda _: _REMOVED)
    return cleaned


def _replace_secrets(value: Any, replace: Callable[[str], str], *, has_settings: bool = True) -> Any:
    """Return a copy of the value, in which each secret is what `replace` gives for a description of it."""
    if isinstance(value, dict):
        copy = {}
        for name, item in value.items():
            if has_settings and _is_secret_setting(str(name), item):
                copy[name] = replace(f'the setting "{name}" looks like a secret')
            else:
                copy[name] = _replace_secrets(item, replace, has_settings=name not in _NAMED_BY_USERS)
        return copy
    if isinstance(value, list | tuple):
        return [_replace_secrets(item, replace) for item in value]
    if isinstance(value, str) and (value == _REMOVED or _SECRET_IN_TEXT.search(value)):
        return replace("a URL or a command holds a password or a signature")
    return value


def _is_secret_setting(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or not _SECRET_NAME.search(name):
        return False
    return not (isinstance(value, str) and _HARMLESS_VALUE.search(value))


def schema_without_secrets(parameter: str) -> dict[str, Any]:
    """Return JSON schema that a flow's parameter meets unless it holds a secret. No form shows a field for it."""
    # The server's message is then that this text "was expected". It doesn't repeat the value.
    refusal = {
        "const": "No secret, as Prefect would record it. Use AWS_* variables, a profile or a role. Another value"
    }
    harmless = [{"type": ["null", "boolean"]}, {"type": "string", "pattern": _HARMLESS_VALUE.pattern}]
    setting = {"if": {"anyOf": harmless}, "else": refusal}
    text = {"if": {"type": "string", "pattern": _SECRET_IN_TEXT.pattern}, "then": refusal}
    of_texts = {**text, "items": text, "additionalProperties": {**text, "items": text}}

    def of_settings(depth: int) -> dict[str, Any]:
        # Prefect takes no schema that refers to itself.
        by_name: dict[str, Any] = {_SECRET_NAME.pattern: setting}
        if depth:
            by_name["."] = of_settings(depth - 1)
        return {**text, "items": text, "patternProperties": by_name}

    # The server checks the schema itself for each run that is submitted, so it is no larger than it need be.
    if parameter in ("builds", "exports"):
        of_node = {"properties": dict.fromkeys(_HOLD_SETTINGS, of_settings(depth=2)), "additionalProperties": of_texts}
        schema: dict[str, Any] = {"additionalProperties": of_node}
    else:
        schema = of_settings(depth=2) if parameter in _HOLD_SETTINGS else of_texts
    return {"if": True, "then": schema}
