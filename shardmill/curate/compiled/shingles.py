"""Words as duplicates and test items are compared by: without case, punctuation or Unicode's variant spellings.

Sidecars store what is made from these hashes, so a change to them needs a new REVISION of receipts.
"""

import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.curate.compiled import code_point, compiled, mix, utf8
from shardmill.curate.compiled.characters import LAST, members
from shardmill.format.arrays import Array

FACTOR = np.uint64(0x9E3779B97F4A7C15)
_WITHIN, _OPENS, _ALONE, _SPACE, _SIGN, _IGNORED = range(6)  # what a character does to words
_UNSPACED = r"\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"

PUNCTUATIONS = ("usual", "joins", "parts")
"""Usually "don't" is one word and "well-known" is two. The others make both one, or both two."""


class Words(NamedTuple):
    hashes: Array
    edges: Array  # where each text's words start among them
    places: Array  # the byte of its text at which each starts
    is_wordy: Array  # for each text: whether a quarter or more of its visible characters are in words


def hash_words(texts: pa.Array, punctuation: str = "usual") -> Words:
    return Words(*_hash_words(*utf8(texts), _roles(punctuation), _spellings()[0]))


@cache
def _spellings() -> tuple[Array, Array]:
    """For each character, the factor and the term that add its plain form to a word's hash. And that form's first."""
    firsts = np.arange(LAST + 1)
    table = np.stack([np.full(LAST + 1, FACTOR), firsts.astype(np.uint64)], axis=1)
    for point in np.flatnonzero(members(r"\p{Changes_When_Casefolded}\P{NFKD_QC=Y}")).tolist():
        plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(point)).casefold())
        factor, term = 1, 0
        for character in plain:
            factor, term = factor * int(FACTOR), term * int(FACTOR) + ord(character)
        table[point], firsts[point] = (factor % 2**64, term % 2**64), ord(plain[0])
    return table, firsts


@cache
def _roles(punctuation: str) -> Array:
    roles = np.full(LAST + 1, _IGNORED if punctuation == "joins" else _SIGN, np.uint8)
    roles[members(r"\p{L}\p{M}\p{N}")] = _WITHIN
    roles[members(r"\p{Cf}\p{Variation_Selector}")] = _IGNORED
    roles[members("'’ʼ")] = _SIGN if punctuation == "parts" else _IGNORED
    roles[members(r"\s")] = _SPACE
    # Scripts that spell words without spaces are cut before every third letter of their alphabets.
    roles[members(_UNSPACED) & members(r"\p{L}") & (_spellings()[1] % 3 == 0)] = _OPENS
    roles[members(r"\p{Han}")] = _ALONE
    return roles


@compiled
def _hash_words(data: Array, edges: Array, roles: Array, spellings: Array) -> tuple[Array, Array, Array, Array]:
    most = len(data) // 2 + len(edges)
    hashes, places = np.empty(most, np.uint64), np.empty(most, np.int32)
    word_edges, is_wordy = np.zeros(len(edges), np.int64), np.zeros(len(edges) - 1, np.bool_)
    count = 0
    for row in range(len(edges) - 1):
        at, end, value, letters, signs = edges[row], edges[row + 1], np.uint64(0), 0, 0
        while at < end:
            start = at
            if data[at] < 0x80:
                point, at = int(data[at]), at + 1
            else:
                point, at = code_point(data, at)
            role = roles[min(point, LAST)]
            if value and role != _WITHIN and role != _IGNORED:
                hashes[count], value = mix(value), np.uint64(0)
                count += 1
            if role > _ALONE:
                signs += role == _SIGN
                continue
            if not value:
                places[count] = start - edges[row]
            value = value * spellings[point, 0] + spellings[point, 1] if point < LAST else np.uint64(point)
            letters += 1
            if role == _ALONE:
                hashes[count], value = mix(value), np.uint64(0)
                count += 1
        if value:
            hashes[count] = mix(value)
            count += 1
        word_edges[row + 1], is_wordy[row] = count, 3 * letters >= signs
    return hashes[:count], word_edges, places[:count], is_wordy
