import random

import pytest

from shardmill.errors import UsageError
from tests.support import tokenizers
from tests.support.building import build, write
from tests.support.looking import asked, shown
from tests.support.prose import CHINESE, GERMAN, page

TEXTS = [*(page(n, 2) for n in range(30)), f"Grüße 🙂 {GERMAN}", CHINESE, 'a.*b "quoted"\n\x1b[31m']


@pytest.mark.parametrize("options", [None, {}, {"pack": 512}, {"keep": "text"}], ids=str)
def test_it_finds_what_python_finds_also_within_tokens(tmp_path, gpt2, options):
    source = write(tmp_path / "a.jsonl", TEXTS)
    build(source, tmp_path / "out", None if options is None else gpt2, shard_size=1500, **options or {})
    chance = random.Random(0)
    starts = [(text, chance.randrange(len(text) - 4)) for text in chance.sample(TEXTS, 6)]
    phrases = [text[start : start + chance.choice([2, 4, 30])] for text, start in starts]
    for phrase in [*phrases, "üße 🙂", "很安", '.*b "quoted"\n', "nowhere", " the "]:
        hits = asked("search", tmp_path / "out", phrase)
        expected = {f"line {n + 1}": text.count(phrase) for n, text in enumerate(TEXTS) if phrase in text}
        assert {hit["position"]: hit["occurrences"] for hit in hits} == expected and len(hits) == len(expected)
        assert all(hit["match"] == phrase and hit["file"] == str(source) for hit in hits)
    assert "\x1b[31m" not in shown("search", tmp_path / "out", "quoted")


def test_its_flags(place, tmp_path):
    train = write(tmp_path / "a.jsonl", [{"text": "Ölbaum", "title": "x"}, {"text": "x", "title": "ölbaum"}])
    build(train, place, splits={"test": str(write(tmp_path / "b.jsonl", [{"text": "ölbaum", "title": "y"}]))})

    def found(*flags):
        return [(hit["split"], hit["row"], hit["column"]) for hit in asked("search", place, "ölbaum", *flags)]

    assert found() == [("train", 1, "title"), ("test", 0, "text")]
    assert found("-i", "--limit", 1) == found("-i", "--column", "text", "--split", "train") == [("train", 0, "text")]
    with pytest.raises(UsageError, match="Choose from text, title"):
        found("--column", "body")


def test_it_looks_within_conversations_and_json(tmp_path):
    records = [
        {"messages": [{"role": "user", "content": 'say "é"\nnow'}], "meta": meta} for meta in ({"a": "x\ny"}, [1])
    ]
    build(write(tmp_path / "a.jsonl", records), tmp_path / "out", keep="messages,meta:json")
    assert [hit["column"] for hit in asked("search", tmp_path / "out", '"é"\nn')] == ["messages"] * 2
    assert [hit["column"] for hit in asked("search", tmp_path / "out", "x\ny")] == ["meta"]


@pytest.mark.slow
def test_a_phrase_is_found_where_the_tokenizer_changes_text(tmp_path):
    bert = tokenizers.from_hub("google-bert/bert-base-uncased", tmp_path)
    build(write(tmp_path / "a.jsonl", ["The well-known Café, again.", "Another."]), tmp_path / "out", bert)
    assert [hit["row"] for hit in asked("search", tmp_path / "out", "ell-known Café")] == [0]
