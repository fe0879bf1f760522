"""The quick, seeded form of the comparison of the engines over every code point."""

import random

import pytest

from shardmill.format.arrays import string_array
from shardmill.tokenizer.fast.doubtful import DOUBTFUL, doubtful_rows
from tests.support import tokenizers
from tests.support.building import build, column, write
from tests.tokenizer import code_points


@pytest.mark.parametrize("family", [*code_points.FAMILIES, *code_points.REAL])
def test_the_engines_differ_only_on_doubtful_code_points(family):
    if family in code_points.REAL:
        pytest.importorskip("tokie")
    chance = random.Random(family)
    points = [
        *range(0x400),
        *chance.sample(code_points.EVERY[:0x20000], 2500),
        *chance.sample(code_points.EVERY, 500),
        *(0xA7CE, 0x20C1, 0x2B96, 0x3097, 0xFBC3),
    ]
    found, unnoticed = code_points.differing(code_points.definition(family), points)
    assert unnoticed == set()
    assert family in code_points.REAL or (0xA7CE in found) == (family != "sentencepiece")


def test_exactly_the_listed_code_points_are_found():
    points = code_points.EVERY[:0x40000]
    texts = string_array(["\ua7ce", *(f"é{chr(point)}" for point in points)])[1:]
    assert [points[row] for row in doubtful_rows(texts, symbols=True)] == sorted(set(DOUBTFUL))


def test_a_rare_letter_among_other_texts_gets_the_ids_of_tokenizers(tmp_path, gpt2):
    rare = [code_points.text_of(point) for point in random.Random(0).sample(DOUBTFUL, 50)]
    texts = [text for one in rare for text in ("the mill turns " * 400, one)]
    built = build(write(tmp_path / "in.jsonl", texts), tmp_path / "out", gpt2)
    oracle = tokenizers.Oracle(gpt2)
    assert (column(tmp_path / "out"), built.warnings) == ([[*oracle.ids(text), 50256] for text in texts], [])
