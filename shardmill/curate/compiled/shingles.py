"""Cut texts into words and hash them, for finding near-duplicates and test items.

A word's hash ignores case, punctuation and Unicode's variant spellings. Sidecars store what is made from these hashes,
so a change to them needs a new REVISION of receipts.
"""

import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.curate.compiled import ASCII_END, compiled, mix, read_multibyte, utf8
from shardmill.curate.compiled.characters import LAST_POINT, members
from shardmill.format.arrays import Array

FACTOR = np.uint64(0x9E3779B97F4A7C15)
"""A sequence is hashed by taking `value * FACTOR + item` for each item, modulo 2**64, and then `mix(value)`."""

PUNCTUATIONS = ("usual", "joins", "separates")
"""The ways to treat punctuation. Usually "don't" is one word and "well-known" is two. The others make both one word,
or both two."""

# A character has one of these roles. Those of the first three are in words.
_CONTINUES_WORD = 0
_OPENS_WORD = 1
_WHOLE_WORD = 2
_SPACE = 3
_SIGN = 4  # It separates words as a space does, but is visible.
_IGNORED = 5

_UNSPACED_SCRIPTS = r"\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNSPACED_WORD_LENGTH = 3
_MOST_SIGNS_PER_LETTER = 3

# These are the columns of `_PlainForms.hash_steps`.
_STEP_FACTOR = 0
_STEP_TERM = 1


class Words(NamedTuple):
    """The words of a batch of texts."""

    hashes: Array
    edges: Array  # Text `row` has `hashes[edges[row] : edges[row + 1]]`.
    places: Array  # For each word, the byte of its text at which it starts.
    is_wordy: Array  # For each text, whether a quarter or more of its visible characters are in words.


class _PlainForms(NamedTuple):
    """Tables, by code point, of each character's plain form. That may be several characters, as "ß" gives "ss"."""

    hash_steps: Array  # `value * factor + term` adds the whole plain form to a word's hash.
    first_points: Array  # The form's first character.


def hash_words(texts: pa.Array, punctuation: str = "usual") -> Words:
    """Return the texts' words. `punctuation` is one of PUNCTUATIONS."""
    data, edges = utf8(texts)
    return Words(*_hash_words(data, edges, _roles(punctuation), _plain_forms().hash_steps))


@cache
def _plain_forms() -> _PlainForms:
    # Most characters are their own plain form.
    first_points = np.arange(LAST_POINT + 1)
    hash_steps = np.empty((LAST_POINT + 1, 2), np.uint64)
    hash_steps[:, _STEP_FACTOR] = FACTOR
    hash_steps[:, _STEP_TERM] = first_points

    has_other_form = members(r"\p{Changes_When_Casefolded}\P{NFKD_QC=Y}")
    for point in np.flatnonzero(has_other_form).tolist():
        folded = unicodedata.normalize("NFKD", chr(point)).casefold()
        plain = unicodedata.normalize("NFKD", folded)
        factor = 1
        term = 0
        for character in plain:
            factor *= int(FACTOR)
            term = term * int(FACTOR) + ord(character)
        hash_steps[point] = (factor % 2**64, term % 2**64)
        first_points[point] = ord(plain[0])
    return _PlainForms(hash_steps, first_points)


@cache
def _roles(punctuation: str) -> Array:
    """Return the role of each code point. Later lines override earlier ones."""
    roles = np.full(LAST_POINT + 1, _IGNORED if punctuation == "joins" else _SIGN, np.uint8)
    roles[members(r"\p{L}\p{M}\p{N}")] = _CONTINUES_WORD
    roles[members(r"\p{Cf}\p{Variation_Selector}")] = _IGNORED
    roles[members("'’ʼ")] = _SIGN if punctuation == "separates" else _IGNORED
    roles[members(r"\s")] = _SPACE
    # Scripts that spell words without spaces are cut before every third letter of their alphabets.
    is_unspaced_letter = members(_UNSPACED_SCRIPTS) & members(r"\p{L}")
    is_every_third = _plain_forms().first_points % _UNSPACED_WORD_LENGTH == 0
    roles[is_unspaced_letter & is_every_third] = _OPENS_WORD
    roles[members(r"\p{Han}")] = _WHOLE_WORD
    return roles


@compiled
def _hash_words(data: Array, edges: Array, roles: Array, hash_steps: Array) -> tuple[Array, Array, Array, Array]:
    """Return the fields of `Words`."""
    most_words = len(data) // 2 + len(edges)
    hashes = np.empty(most_words, np.uint64)
    places = np.empty(most_words, np.int32)
    word_edges = np.zeros(len(edges), np.int64)
    is_wordy = np.zeros(len(edges) - 1, np.bool_)
    count = 0
    for row in range(len(edges) - 1):
        at = edges[row]
        end = edges[row + 1]
        word = np.uint64(0)  # This is the hash of the word so far, and 0 between words.
        letters = 0
        signs = 0
        while at < end:
            start = at
            if data[at] < ASCII_END:
                point = int(data[at])
                at += 1
            else:
                point, at = read_multibyte(data, at)
            role = roles[min(point, LAST_POINT)]

            if word and role != _CONTINUES_WORD and role != _IGNORED:
                hashes[count] = mix(word)
                count += 1
                word = np.uint64(0)
            if role > _WHOLE_WORD:  # The character is in no word.
                if role == _SIGN:
                    signs += 1
                continue

            letters += 1
            if not word:
                places[count] = start - edges[row]
            if point < LAST_POINT:
                word = word * hash_steps[point, _STEP_FACTOR] + hash_steps[point, _STEP_TERM]
            else:
                word = np.uint64(point)
            if role == _WHOLE_WORD:
                hashes[count] = mix(word)
                count += 1
                word = np.uint64(0)

        if word:
            hashes[count] = mix(word)
            count += 1
        word_edges[row + 1] = count
        is_wordy[row] = signs <= _MOST_SIGNS_PER_LETTER * letters
    return hashes[:count], word_edges, places[:count], is_wordy
