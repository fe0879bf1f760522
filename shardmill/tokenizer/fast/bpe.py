"""gigatoken, for BPE tokenizers. Two kinds that it can't load are rewritten as ones that it can."""

from itertools import count, pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.format.arrays import Array, byte_values, offsets, running_total, string_array
from shardmill.records.tokens import Tokens
from shardmill.tokenizer.fast.doubtful import doubtful_rows
from shardmill.tokenizer.reference import Outline, Reference

_MANY_TEXTS = 1000  # gigatoken's batch call costs about as much as this many single calls, and imports awkward
_SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_LETTERS = {byte: chr(byte) for byte in _SHOWN} | {
    byte: chr(256 + number) for number, byte in enumerate(sorted({*range(256)} - {*_SHOWN}))
}
"""How a byte-level vocabulary spells each byte."""


class Gigatoken:
    name, memory_per_byte = "gigatoken", 20

    def __init__(self, reference: Reference) -> None:
        fields, outline = reference.fields(), reference.outline
        self._symbols = outline.cuts_at_symbols
        self._lacking: list[int] = []
        self._numerals, self._first_numeral = Tokens.of([]), 0
        if "ByteLevel" in str(outline.pre_tokenizer):
            self._rewrite(fields, reference)
        self._definition = msgspec.json.encode(fields)
        self._backend: Any = None
        self.reload()

    def _rewrite(self, fields: dict[str, Any], reference: Reference) -> None:
        model: dict[str, Any] = msgspec.json.decode(fields["model"], type=dict[str, msgspec.Raw])
        vocabulary = msgspec.json.decode(model["vocab"], type=dict[str, int])
        unused = count(max([*vocabulary.values(), *(token["id"] for token in reference.outline.added_tokens)]) + 1)
        # It wants a token for every byte. Texts with one that the vocabulary lacks go to `tokenizers`.
        if lacking := [byte for byte, letter in BYTE_LETTERS.items() if letter not in vocabulary]:
            vocabulary |= {BYTE_LETTERS[byte]: next(unused) for byte in lacking}
            fields["model"] = model | {"vocab": vocabulary}
            self._lacking = [byte for byte in lacking if byte < 0xC0 or 0xC2 <= byte <= 0xF4]  # UTF-8 has no others
        # It can't cut out each numeral first, but it does cut out added tokens. Those past ASCII may be several ids.
        if _cuts_out_numerals(reference.outline):
            others = _numerals_past_ascii()
            self._numerals, self._first_numeral = reference.encode(string_array(others)), next(unused)
            ids = {digit: vocabulary[digit] for digit in "0123456789"} | dict(zip(others, count(self._first_numeral)))
            flags = dict.fromkeys(("special", "single_word", "lstrip", "rstrip", "normalized"), False)
            fields["added_tokens"] += [{"id": number, "content": text, **flags} for text, number in ids.items()]
            fields["pre_tokenizer"] = reference.outline.pre_tokenizer["pretokenizers"][1]

    def reload(self) -> None:
        import gigatoken

        self._backend = None
        self._backend = gigatoken.Tokenizer.from_json(self._definition).backend

    def doubtful(self, texts: pa.Array) -> Array:
        return doubtful_rows(texts, symbols=self._symbols, also=self._lacking)

    def encode(self, texts: pa.Array) -> Tokens:
        tokens = self._encode_many(texts) if len(texts) > _MANY_TEXTS else self._encode_each(texts)
        return self._with_numerals(tokens) if self._first_numeral else tokens

    def _encode_each(self, texts: pa.Array) -> Tokens:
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

    def _with_numerals(self, tokens: Tokens) -> Tokens:
        """Each added token that stands in for a numeral gives way to that numeral's ids."""
        if not len(places := np.flatnonzero(tokens.ids >= self._first_numeral)):
            return tokens
        numerals = self._numerals[tokens.ids[places] - self._first_numeral]
        more = numerals.lengths - 1
        ids = np.insert(tokens.ids, np.repeat(places, more), self._first_numeral)
        ids[ids >= self._first_numeral] = numerals.ids
        return Tokens(ids, tokens.edges + running_total(more)[places.searchsorted(tokens.edges)])


def _numerals_past_ascii() -> list[str]:
    """By the Unicode of `tokenizers`, which may be newer than Python's. Only the first two planes have any."""
    model = {"type": "WordLevel", "vocab": {"0": 0, "?": 1}, "unk_token": "?"}
    definition = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Digits", "individual_digits": True}}
    characters = list(map(chr, [*range(128, 0xD800), *range(0xE000, 0x20000)]))
    ids = Reference(msgspec.json.encode(definition), False).encode_one(f"0a{'0a'.join(characters)}0")
    return [characters[at] for at in np.flatnonzero(np.diff(np.flatnonzero(ids == 0)) > 2)]


def _cuts_out_numerals(outline: Outline) -> bool:
    match outline.normalizer, outline.pre_tokenizer:
        case None, {
            "pretokenizers": [
                {"type": "Digits", "individual_digits": True},
                {"type": "ByteLevel", "add_prefix_space": False},
            ]
        }:
            return True
    return False
