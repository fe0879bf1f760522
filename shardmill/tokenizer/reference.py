"""The reference engine: Hugging Face's `tokenizers`, whose ids are the definition of right.

`LEGACY` says that the installed `tokenizers` is 0.x, whose interface differs from that of 1.x.
"""

from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import tokenizers

from shardmill.format.arrays import Array
from shardmill.format.tokenizer import LEGACY, load_tokenizer
from shardmill.records.tokens import Tokens


class _Model(msgspec.Struct):
    merges: msgspec.Raw = msgspec.Raw()  # It is left unparsed, since it is large.
    dropout: float | None = None
    byte_fallback: bool | None = None
    max_input_chars_per_word: int | None = None  # Only WordPiece has this.
    unk_id: int | None = None  # Only Unigram has this.

    @property
    def is_bpe(self) -> bool:
        return bool(self.merges)


class Outline(msgspec.Struct):
    """The few fields of a tokenizer.json that shardmill itself reads."""

    model: _Model
    added_tokens: list[dict[str, Any]] = []
    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: Any = None

    @property
    def cuts_at_symbols(self) -> bool:
        """Whether a pattern of the pre-tokenizer names Unicode's category of symbols."""
        return "p{S" in str(self.pre_tokenizer)


def use_one_thread() -> None:
    """Keep `tokenizers` to one thread. Workers are the parallelism, and more threads would each have a cache."""
    if not LEGACY:
        tokenizers.set_max_threads(1)


class Reference:
    """A tokenizer.json, loaded by `tokenizers` 0.x or 1.x. It adds no special tokens unless it is asked to.

    With `parse_special`, a special token that a text spells out becomes that token. Otherwise it is ordinary text.
    """

    def __init__(self, definition: bytes, parse_special: bool) -> None:
        self.definition = definition
        self.parse_special = parse_special
        self.tokenizer = load_tokenizer(definition)
        self._encode_options: dict[str, bool] = {}
        # In the library, `encode_special_tokens` means "encode them as ordinary text".
        if LEGACY:
            self.tokenizer.encode_special_tokens = not parse_special
        else:
            self._encode_options["encode_special_tokens"] = not parse_special

    @cached_property
    def outline(self) -> Outline:
        return msgspec.json.decode(self.definition, type=Outline)

    def fields(self) -> dict[str, Any]:
        """Return the fields of a tokenizer.json for another engine. All but "added_tokens" are unparsed JSON.

        Other engines match every special token that they know, so without `parse_special` they are told of none.
        """
        added_tokens = [token for token in self.outline.added_tokens if self.parse_special or not token.get("special")]
        return msgspec.json.decode(self.definition, type=dict[str, msgspec.Raw]) | {"added_tokens": added_tokens}

    def encode_one(self, text: str, *, post_process: bool = False) -> Array:
        """Return one text's ids. With `post_process`, they include the special tokens that the tokenizer adds."""
        encoding = self.tokenizer.encode(text, add_special_tokens=post_process, **self._encode_options)
        if LEGACY:
            return np.array(encoding.ids, np.int32)
        return np.from_dlpack(encoding.ids_dlpack)

    def encode(self, texts: pa.Array) -> Tokens:
        if LEGACY:  # Its batch call would start a thread for each core.
            return Tokens.of([self.encode_one(text) for text in texts.to_pylist()])
        encodings = self.tokenizer.encode_batch(texts.to_pylist(), add_special_tokens=False, **self._encode_options)
        return Tokens.of([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings])

    def decode(self, ids: Array | list[int]) -> str:
        return str(self.tokenizer.decode(np.asarray(ids).tolist(), skip_special_tokens=False))
