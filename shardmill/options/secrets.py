"""Refuse settings and URLs that hold secrets."""

import re
from typing import Any
from urllib.parse import parse_qs, urlsplit

from shardmill.errors import UsageError

_SECRET = re.compile(
    r"^(key|sig|auth|cookie)$|secret|passw|token|credential|signature|authorization|(access|account|api|customer).?key"
    r"|connection_string",
    re.IGNORECASE,
)
_NOT_SECRET = ("anon", "google_default", "cloud", True, False, None)


def refuse_secrets(value: Any) -> Any:
    """Flow parameters are stored and shown by Prefect, and URLs go into the dataset's index."""
    remedy = "Credentials come from the store's usual chain, such as AWS_* variables, a profile or a role."
    if isinstance(value, dict):
        for name, setting in value.items():
            if _SECRET.search(str(name)) and setting not in _NOT_SECRET:
                raise UsageError(f'the setting "{name}" looks like a secret, and would be recorded. {remedy}')
            refuse_secrets(setting)
    elif isinstance(value, list | tuple):
        for item in value:
            refuse_secrets(item)
    elif isinstance(value, str) and "://" in value:
        web = value.startswith(("http://", "https://"))
        signed = web and any(_SECRET.search(name) for name in parse_qs(urlsplit(value).query))
        if signed or re.match(r"[^/]*://[^/@:]*:[^/@]*@", value):
            raise UsageError(f"a URL holds a password or a signature, and would be recorded. {remedy}")
    return value
