"""`tokenizers`, whose ids are the definition of right. It adds no special tokens here unless it is asked to."""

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
    merges: msgspec.Raw = msgspec.Raw()
    dropout: float | None = None
    byte_fallback: bool | None = None
    max_input_chars_per_word: int | None = None  # of WordPiece
    unk_id: int | None = None  # of Unigram


class Outline(msgspec.Struct):
    """The little that shardmill itself reads of a tokenizer.json."""

    model: _Model
    added_tokens: list[dict[str, Any]] = []
    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: Any = None

    @property
    def cuts_at_symbols(self) -> bool:
        return "p{S" in str(self.pre_tokenizer)


def use_one_thread() -> None:
    """Workers are the parallelism. More threads would only compete, each with its own cache."""
    if not LEGACY:
        tokenizers.set_max_threads(1)


class Reference:
    def __init__(self, definition: bytes, parse_special: bool) -> None:
        self.definition, self.parse_special = definition, parse_special
        self.tokenizer = load_tokenizer(definition)
        self._options = {} if LEGACY else {"encode_special_tokens": not parse_special}
        if LEGACY:
            self.tokenizer.encode_special_tokens = not parse_special

    @cached_property
    def outline(self) -> Outline:
        return msgspec.json.decode(self.definition, type=Outline)

    def fields(self) -> dict[str, Any]:
        """Its tokenizer.json for another engine, which would match every special token that it knows."""
        added = [token for token in self.outline.added_tokens if self.parse_special or not token.get("special")]
        return msgspec.json.decode(self.definition, type=dict[str, msgspec.Raw]) | {"added_tokens": added}

    def encode_one(self, text: str, post_process: bool = False) -> Array:
        result = self.tokenizer.encode(text, add_special_tokens=post_process, **self._options)
        return np.array(result.ids, np.int32) if LEGACY else np.from_dlpack(result.ids_dlpack)

    def encode(self, texts: pa.Array) -> Tokens:
        if LEGACY:  # its batch call would start a thread for each core
            return Tokens.of([self.encode_one(text) for text in texts.to_pylist()])
        results = self.tokenizer.encode_batch(texts.to_pylist(), add_special_tokens=False, **self._options)
        return Tokens.of([np.from_dlpack(result.ids_dlpack) for result in results])

    def decode(self, ids: Array | list[int]) -> str:
        return str(self.tokenizer.decode(np.asarray(ids).tolist(), skip_special_tokens=False))
