import random
from collections import Counter
from unittest.mock import patch

import pytest

from shardmill.reader.io.groups import GroupReader
from tests.support.building import build, write
from tests.support.looking import asked, shown


def counts(old, new):
    (diff,) = asked("diff", old, new)
    return diff["added"], diff["removed"], diff["changed"]


@pytest.mark.parametrize("options", [None, {}, {"pack": 8}], ids=str)
def test_it_counts_as_a_counter_does(place, tmp_path, numbers, options):
    chance = random.Random(0)
    old, new = ([f"{chance.randint(1, 150)} 7" for _ in range(count)] for count in (300, 280))
    for texts, shard_size in ((old, 900), (new, 2000)):
        source = write(tmp_path / "a.jsonl", texts)
        build(source, place, None if options is None else numbers, shard_size=shard_size, **options or {})
    added, removed = Counter(new) - Counter(old), Counter(old) - Counter(new)
    with patch("shardmill.explore.surplus._ENTRIES_HELD", 100):
        (diff,) = asked("diff", f"{place}@1", f"{place}@2", "--examples", 1000)
    assert (diff["added"], diff["removed"], diff["changed"]) == (added.total(), removed.total(), 0)
    for kind, expected, texts in (("added", added, new), ("removed", removed, old)):
        examples = diff["examples"][kind]
        assert Counter(" ".join(one["text"].split()[:2]) for one in examples) == expected
        assert all(one["text"].startswith(texts[int(one["position"].split()[1]) - 1]) for one in examples)
    assert diff["options"] == {"shard_size": {"old": "900", "new": "2000"}}


def test_files_that_both_have_are_not_read(tmp_path):
    sources = [write(tmp_path / "a.jsonl", ["a", "b"]), write(tmp_path / "b.jsonl", ["c"])]
    build(sources[:1], tmp_path / "out")
    build(sources, tmp_path / "out")
    with patch.object(GroupReader, "read", autospec=True, side_effect=GroupReader.read) as read:
        text = shown("diff", tmp_path / "out@1", tmp_path / "out", "--examples", 0)
    assert read.call_count == 1
    assert "train: 1 added, 0 removed, 0 changed" in text and "share 1 file" in text


def test_a_document_is_known_by_its_text(tmp_path, gpt2, small_smol):
    def built(name, labels, tokenizer=None, **options):
        records = [{"text": f"The text {n}.", "label": label, "extra": 1} for n, label in enumerate(labels)]
        build(write(tmp_path / "a.jsonl", records), tmp_path / name, tokenizer, **options)
        return tmp_path / name

    first = built("first", "aab", keep="text,label")
    assert counts(first, built("more columns", "aab")) == (0, 0, 0)
    assert counts(first, built("relabelled", "abba")) == (1, 0, 1)
    (changed,) = asked("diff", first, tmp_path / "relabelled")[0]["examples"]["changed"]
    assert (changed["row"], changed["changes"]) == (1, {"label": {"old": "a", "new": "b"}})
    tokens = built("gpt2", "aa", gpt2)
    assert counts(first, tokens) == (0, 1, 0)
    assert counts(tokens, built("smol", "aab", small_smol)) == (1, 0, 0)
    moved = asked("diff", first, built("held out", "aab", validation_fraction=0.999))[0]["splits"]
    assert (moved["train"]["removed"], moved["validation"]["added"]) == (3, 3)


def test_an_edited_transform_shows_among_the_options(tmp_path):
    for body in ("batch", "{'text': [text.upper() for text in batch['text']]}"):
        code = write(tmp_path / "code.py", f"def edit(batch): return {body}")
        build(write(tmp_path / "a.jsonl", ["a"]), tmp_path / "out", transform=f"{code}:edit")
    (diff,) = asked("diff", tmp_path / "out@1", tmp_path / "out@2")
    assert (list(diff["options"]), diff["added"], diff["removed"]) == (["transform used"], 1, 1)
