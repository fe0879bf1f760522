"""Put untrusted text into Markdown, where it must stay text."""

import re


def code_block(text: str, language: str = "") -> str:
    """Return a code block that nothing within can close."""
    fence = "`" * max(3, _longest_run(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
