"""A stored tokenizer.json, loaded with either major version of `tokenizers`."""

from typing import Any

import tokenizers

LEGACY = int(tokenizers.__version__.partition(".")[0]) < 1


def load_tokenizer(definition: bytes) -> Any:
    """Ready to encode and decode. Saved truncation and padding are turned off."""
    tokenizer = tokenizers.Tokenizer.from_str(definition.decode())
    if LEGACY:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer.compile()
