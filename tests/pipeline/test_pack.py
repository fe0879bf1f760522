import random
from itertools import accumulate, pairwise

import pytest

import shardmill
from shardmill.pipeline.stages import pack
from shardmill.sources import content
from tests.support import chats
from tests.support.building import build, counting, number_ids, rejects, rows, write


def documents(found, name="input_ids"):
    return [row[name][a:b] for row in found for a, b in pairwise(accumulate(row["doc_lengths"], initial=0))]


def test_every_document_is_packed_whole_and_once_with_little_padding(tmp_path, numbers, monkeypatch):
    monkeypatch.setattr(pack, "POOL_TOKENS", 5000)
    texts = counting(random.Random(0).choices(range(1, 60), k=700))
    counts = build(write(tmp_path / "in.jsonl", texts), tmp_path / "out", numbers, pack=128).counts
    found = rows(tmp_path / "out")
    assert sorted(documents(found)) == number_ids(texts)
    assert max(len(row["input_ids"]) for row in found) <= 128
    assert counts.documents == 700
    assert counts.tokens / (counts.rows * 128) > 0.99


def test_rows_do_not_depend_on_how_documents_arrive(tmp_path, numbers, monkeypatch):
    monkeypatch.setattr(pack, "POOL_TOKENS", 500)
    source = write(tmp_path / "in.jsonl", counting(random.Random(0).choices(range(1, 20), k=400)))

    def packed(chunk):
        monkeypatch.setattr(content, "CHUNK", chunk)
        build(source, tmp_path / str(chunk), numbers, pack=20)
        return rows(tmp_path / str(chunk))

    assert packed(20) == packed(300) == packed(1 << 20)


@pytest.mark.parametrize(
    ("overflow", "expected", "counted"),
    [
        ("auto", [[1, 2, 3, 4], [5, 6, 0], [7, 0]], "divided"),
        ("truncate", [[1, 2, 3, 0], [7, 0]], "truncated"),
        ("reject", [[7, 0]], "rejected"),
    ],
)
def test_a_longer_document(tmp_path, numbers, overflow, expected, counted):
    source = write(tmp_path / "in.jsonl", counting([6, 1]))
    counts = build(source, tmp_path / "out", numbers, pack=4, pack_overflow=overflow, max_rejected=1).counts
    assert (sorted(documents(rows(tmp_path / "out"))), getattr(counts, counted)) == (expected, 1)


def test_packed_chat_keeps_its_masks_and_rejects_what_is_too_long(tmp_path):
    talks = [chats.chat("q" * n, f"answer {n}") for n in range(1, 9)] + [chats.chat("word " * 200, "a")]
    source, options = (
        write(tmp_path / "in.jsonl", [{"m": t} for t in talks]),
        {"messages_column": "m", "max_rejected": 1},
    )
    build(source, tmp_path / "plain", chats.SMOL, **options)
    build(source, tmp_path / "packed", chats.SMOL, pack=128, **options)
    plain, packed = rows(tmp_path / "plain")[:-1], rows(tmp_path / "packed")
    pairs = zip(documents(packed), documents(packed, "loss_mask"), strict=True)
    assert sorted(pairs) == sorted((row["input_ids"], row["loss_mask"]) for row in plain)
    assert "--pack 128" in rejects(tmp_path / "packed")[0].reason

    for row, batch in zip(packed, shardmill.Stream(tmp_path / "packed", 1, shuffle=False), strict=True):
        padding = 128 - len(row["input_ids"])
        labels = [token if trained else -100 for token, trained in zip(row["input_ids"], row["loss_mask"], strict=True)]
        assert list(batch) == ["input_ids", "labels", "position_ids"]
        assert batch["labels"].tolist() == [labels + [-100] * padding]
        assert batch["position_ids"].tolist() == [[n for size in [*row["doc_lengths"], padding] for n in range(size)]]
