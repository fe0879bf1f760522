"""Refuse settings and URLs that hold secrets.

Prefect stores and shows a flow's parameters, and a source's URL goes into the dataset's index.
"""

import re
from typing import Any
from urllib.parse import parse_qs, urlsplit

from shardmill.errors import UsageError

_SECRET_NAME = re.compile(
    r"^(key|sig|auth|cookie)$|secret|passw|token|credential|signature|authorization|(access|account|api|customer).?key"
    r"|connection_string",
    re.IGNORECASE,
)
# These choose a way to log in, as gcsfs's token="anon" does, and are no secrets themselves.
_HARMLESS_VALUES = ("anon", "google_default", "cloud", True, False, None)
_URL_WITH_PASSWORD = re.compile(r"[^/]*://[^/@:]*:[^/@]*@")
_REMEDY = "Credentials come from the store's usual chain, such as AWS_* variables, a profile or a role."


def refuse_secrets(value: Any) -> Any:
    """Return the value as it is, or raise if it holds a secret at any depth."""
    if isinstance(value, dict):
        for name, setting in value.items():
            if _SECRET_NAME.search(str(name)) and setting not in _HARMLESS_VALUES:
                raise UsageError(f'the setting "{name}" looks like a secret, and would be recorded. {_REMEDY}')
            refuse_secrets(setting)
    elif isinstance(value, list | tuple):
        for item in value:
            refuse_secrets(item)
    elif isinstance(value, str) and (_is_signed_url(value) or _URL_WITH_PASSWORD.match(value)):
        raise UsageError(f"a URL holds a password or a signature, and would be recorded. {_REMEDY}")
    return value


def _is_signed_url(text: str) -> bool:
    if not text.startswith(("http://", "https://")):
        return False
    return any(_SECRET_NAME.search(name) for name in parse_qs(urlsplit(text).query))
