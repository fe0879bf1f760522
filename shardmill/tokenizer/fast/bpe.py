"""gigatoken, the fast engine for BPE tokenizers."""

from itertools import count, pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.format.arrays import Array, byte_values, offsets, running_total, string_array
from shardmill.records.tokens import NO_WRAPPING, Tokens, Wrapping
from shardmill.tokenizer.fast.doubtful import doubtful_rows
from shardmill.tokenizer.reference import Outline, Reference

_MANY_TEXTS = 1000  # gigatoken's batch call costs about as much as this many single calls, and imports awkward.


def _byte_letters() -> dict[int, str]:
    """Spell each printable byte as itself, and the others as the letters from U+0100 on, as GPT-2 does."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    unprintable = [byte for byte in range(256) if byte not in printable]
    letters = {byte: chr(byte) for byte in printable}
    return letters | {byte: chr(256 + number) for number, byte in enumerate(unprintable)}


BYTE_LETTERS = _byte_letters()
"""How a byte-level vocabulary spells each byte."""


class Gigatoken:
    """Runs a BPE tokenizer with gigatoken. See `FastEngine` for the methods.

    Two kinds of byte-level tokenizer that gigatoken can't load are rewritten as ones that it can:

    - It wants a token for every byte. Any that the vocabulary lacks are added, and texts with such a byte are doubtful.
    - It can't cut out each numeral first, but it does cut out added tokens. So each numeral becomes an added token.
      A numeral past ASCII may be several ids, so it gets a stand-in id, which is exchanged for them after encoding.
    """

    name = "gigatoken"
    memory_per_byte = 20

    def __init__(self, reference: Reference) -> None:
        self._cuts_at_symbols = reference.outline.cuts_at_symbols
        self._lacking_bytes: list[int] = []
        self._first_stand_in: int | None = None
        self._numeral_ids = Tokens.of([])  # Document i is what the id `_first_stand_in + i` stands for.

        fields = reference.fields()
        if "ByteLevel" in str(reference.outline.pre_tokenizer):
            self._rewrite(fields, reference)
        self._definition = msgspec.json.encode(fields)
        self._backend: Any = None
        self.reload()

    def _rewrite(self, fields: dict[str, Any], reference: Reference) -> None:
        """Change the `fields` of a byte-level tokenizer.json in place, where gigatoken needs that."""
        model: dict[str, Any] = msgspec.json.decode(fields["model"], type=dict[str, msgspec.Raw])
        vocabulary = msgspec.json.decode(model["vocab"], type=dict[str, int])
        added_ids = [token["id"] for token in reference.outline.added_tokens]
        unused_ids = count(max([*vocabulary.values(), *added_ids]) + 1)

        lacking_bytes = [byte for byte, letter in BYTE_LETTERS.items() if letter not in vocabulary]
        if lacking_bytes:
            vocabulary |= {BYTE_LETTERS[byte]: next(unused_ids) for byte in lacking_bytes}
            fields["model"] = model | {"vocab": vocabulary}
            self._lacking_bytes = [byte for byte in lacking_bytes if _occurs_in_utf8(byte)]

        if _cuts_out_numerals(reference.outline):
            numerals = _numerals_past_ascii()
            self._numeral_ids = reference.encode(string_array(numerals))
            self._first_stand_in = next(unused_ids)
            ids = {digit: vocabulary[digit] for digit in "0123456789"}
            ids |= {numeral: stand_in for stand_in, numeral in enumerate(numerals, start=self._first_stand_in)}
            flags = dict.fromkeys(("special", "single_word", "lstrip", "rstrip", "normalized"), False)
            fields["added_tokens"] += [{"id": ids[numeral], "content": numeral, **flags} for numeral in ids]
            _digits, byte_level = reference.outline.pre_tokenizer["pretokenizers"]
            fields["pre_tokenizer"] = byte_level

    def reload(self) -> None:
        import gigatoken

        self._backend = None  # The old one is freed first, so that the two are never in memory together.
        self._backend = gigatoken.Tokenizer.from_json(self._definition).backend

    def doubtful(self, texts: pa.Array) -> Array:
        return doubtful_rows(texts, symbols=self._cuts_at_symbols, also=self._lacking_bytes)

    def encode(self, texts: pa.Array, wrapping: Wrapping = NO_WRAPPING) -> Tokens:
        if len(texts) > _MANY_TEXTS:
            tokens = self._encode_many(texts).wrapped(*wrapping)
        else:
            tokens = Tokens.of_wrapped(self._encode_each(texts), wrapping)
        if self._first_stand_in is None:
            return tokens
        return self._without_stand_ins(tokens, self._first_stand_in)

    def _encode_each(self, texts: pa.Array) -> list[Array]:
        data = byte_values(texts).data
        edges = offsets(texts)
        spans = pairwise((edges - edges[0]).tolist())
        return [self._backend.encode(bytes(data[start:end])) for start, end in spans]

    def _encode_many(self, texts: pa.Array) -> Tokens:
        """Encode with the batch call, which takes and returns Awkward arrays. Neither way needs a copy of the data."""
        import awkward as ak

        edges = offsets(texts).astype(np.int64)
        characters = ak.contents.NumpyArray(byte_values(texts), parameters={"__array__": "char"})
        strings = ak.contents.ListOffsetArray(
            ak.index.Index64(edges - edges[0]), characters, parameters={"__array__": "string"}
        )
        encoded = self._backend.encode_batch(ak.Array(strings), parallel=False).layout
        return Tokens(ids=encoded.content.data.view(np.int32), edges=encoded.offsets.data)

    def _without_stand_ins(self, tokens: Tokens, first_stand_in: int) -> Tokens:
        """Exchange each stand-in for the ids of its numeral."""
        positions = np.flatnonzero(tokens.ids >= first_stand_in)
        if len(positions) == 0:
            return tokens
        numerals = self._numeral_ids[tokens.ids[positions] - first_stand_in]
        # Insert stand-ins until there is one for each id of each numeral, and then overwrite them all.
        insertions = numerals.lengths - 1
        ids = np.insert(tokens.ids, np.repeat(positions, insertions), first_stand_in)
        ids[ids >= first_stand_in] = numerals.ids
        inserted_before_edge = running_total(insertions)[positions.searchsorted(tokens.edges)]
        return Tokens(ids, tokens.edges + inserted_before_edge)


def _occurs_in_utf8(byte: int) -> bool:
    return byte < 0xC0 or 0xC2 <= byte <= 0xF4


def _numerals_past_ascii() -> list[str]:
    """Ask `tokenizers` which characters past ASCII are numerals, since its Unicode may be newer than Python's.

    It gets a text in which each character is tried as "0a" and the character. A numeral is cut from the "a", so its
    trial gives three tokens, and any other gives two.
    """
    zero_id = 0
    model = {"type": "WordLevel", "vocab": {"0": zero_id, "?": 1}, "unk_token": "?"}
    definition = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Digits", "individual_digits": True}}
    tokenizer = Reference(msgspec.json.encode(definition), parse_special=False)

    # Only the first two planes have numerals. The gap is that of the surrogates.
    characters = list(map(chr, [*range(128, 0xD800), *range(0xE000, 0x20000)]))
    ids = tokenizer.encode_one("0a" + "0a".join(characters) + "0")
    tokens_per_trial = np.diff(np.flatnonzero(ids == zero_id))
    return [characters[trial] for trial in np.flatnonzero(tokens_per_trial > 2)]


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
