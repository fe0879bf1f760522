"""Load a stored tokenizer.json with either major version of the `tokenizers` library."""

from typing import Any

import tokenizers

LEGACY = int(tokenizers.__version__.partition(".")[0]) < 1
"""Whether the installed `tokenizers` is 0.x, whose interface differs from that of 1.x."""


def load_tokenizer(definition: bytes) -> Any:
    """Return a tokenizer that is ready to encode and decode, with any saved truncation and padding turned off."""
    tokenizer = tokenizers.Tokenizer.from_str(definition.decode())
    if LEGACY:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    tokenizer.truncation = None
    tokenizer.padding = None
    return tokenizer.compile()
