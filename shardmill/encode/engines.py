"""The two libraries that turn text into ids, behind one interface. Neither adds special tokens here."""

from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import tokenizers

from shardmill.format.arrays import Array, byte_values, offsets
from shardmill.format.tokenizer import LEGACY, load_tokenizer
from shardmill.tokens import Tokens

_MANY_TEXTS = 1000  # gigatoken's batch call costs about as much as this many single calls, and imports awkward


class _Model(msgspec.Struct):
    merges: msgspec.Raw = msgspec.Raw()
    dropout: float | None = None
    byte_fallback: bool | None = None


class Outline(msgspec.Struct):
    """The little that shardmill itself reads of a tokenizer.json."""

    model: _Model
    added_tokens: list[dict[str, Any]] = []
    pre_tokenizer: Any = None
    post_processor: Any = None

    @property
    def cuts_at_symbols(self) -> bool:
        return "p{S" in str(self.pre_tokenizer)


def outline(definition: bytes) -> Outline:
    return msgspec.json.decode(definition, type=Outline)


def use_one_thread() -> None:
    """Workers are the parallelism. More threads would only compete, each with its own cache."""
    if not LEGACY:
        tokenizers.set_max_threads(1)


class Reference:
    """`tokenizers`, whose ids are the definition of right."""

    def __init__(self, definition: bytes, parse_special: bool) -> None:
        self.tokenizer = load_tokenizer(definition)
        self._options = {} if LEGACY else {"encode_special_tokens": not parse_special}
        if LEGACY:
            self.tokenizer.encode_special_tokens = not parse_special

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


class Gigatoken:
    """Faster, for the BPE tokenizers that it can load. Its word cache only grows, until `reload`."""

    def __init__(self, definition: bytes, parse_special: bool) -> None:
        fields: dict[str, Any] = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
        if not parse_special:  # it always matches the special tokens that it knows
            fields["added_tokens"] = [token for token in outline(definition).added_tokens if not token.get("special")]
        self._definition = msgspec.json.encode(fields)
        self._backend: Any = None
        self.reload()

    def reload(self) -> None:
        import gigatoken

        self._backend = None
        self._backend = gigatoken.Tokenizer.from_json(self._definition).backend

    def encode_one(self, text: str) -> Array:
        ids: Array = self._backend.encode(text)
        return ids

    def encode(self, texts: pa.Array) -> Tokens:
        if len(texts) > _MANY_TEXTS:
            return self._encode_many(texts)
        data, edges = byte_values(texts).data, offsets(texts)
        spans = pairwise((edges - edges[0]).tolist())
        return Tokens.of([self._backend.encode(bytes(data[start:end])) for start, end in spans])

    def _encode_many(self, texts: pa.Array) -> Tokens:
        import awkward as ak

        edges = offsets(texts).astype(np.int64)
        characters = ak.contents.NumpyArray(byte_values(texts), parameters={"__array__": "char"})
        strings = ak.contents.ListOffsetArray(
            ak.index.Index64(edges - edges[0]), characters, parameters={"__array__": "string"}
        )
        layout = self._backend.encode_batch(ak.Array(strings), parallel=False).layout
        return Tokens(layout.content.data.view(np.int32), layout.offsets.data)
