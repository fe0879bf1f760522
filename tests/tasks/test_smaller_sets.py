"""--max-tokens and --sample."""

import random
from itertools import accumulate

import pytest

from shardmill.storage import Location
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.run.executor import Pool
from tests.support.building import build, column, counting, jsonl, number_ids, write

TEXTS = counting(random.Random(0).choices([1, 4, 30], k=600))
TOTALS = list(accumulate(map(len, number_ids(TEXTS))))


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", TEXTS)


@pytest.mark.parametrize("limit", [40, 1000, TOTALS[200], TOTALS[-1], 10**6])
@pytest.mark.parametrize(("shard_size", "at_once"), [(10**6, 1), (1500, 1), (1500, 8), (4000, 99)])
def test_max_tokens_takes_the_first_documents_that_fit(
    source, tmp_path, numbers, monkeypatch, limit, shard_size, at_once
):
    monkeypatch.setattr(Pool, "capacity", lambda _: at_once)
    options = {
        "max_tokens": limit,
        "shard_size": shard_size,
        "splits": {"test": [write(tmp_path / "held.jsonl", TEXTS[:9])]},
    }
    build(source, tmp_path / "out", numbers, **options)
    assert column(tmp_path / "out") == number_ids(TEXTS[: sum(total <= limit for total in TOTALS)])
    assert column(tmp_path / "out", split="test") == number_ids(TEXTS[:9])
    collect_garbage(Location(tmp_path / "out"), delete=True)
    again = build(source, tmp_path / "out", numbers, **options)
    assert (again.is_new, again.built) == (False, 0)


def test_it_stops_reading_and_what_lies_beyond_cannot_fail_it(tmp_path, numbers, monkeypatch):
    monkeypatch.setattr(Pool, "capacity", lambda _: 8)
    write(tmp_path / "in/a.jsonl", jsonl(TEXTS) * 200)
    write(tmp_path / "in/b.jsonl.gz", b"\x1f\x8b broken")
    assert build(tmp_path / "in", tmp_path / "out", numbers, max_tokens=1000).counts.read_bytes < 1.1 * 2**20
    build(tmp_path / "in", tmp_path / "parts", numbers, max_tokens=3000, shard_size=5000)
    assert len(list((tmp_path / "parts/receipts").iterdir())) < 10


def test_a_sample_depends_on_the_texts_and_the_seed_alone(source, tmp_path, numbers):
    def sample(name, source=source, **options):
        counts = build(source, tmp_path / name, numbers, **{"sample": 0.25} | options).counts
        assert counts.documents + counts.dropped == 600
        return column(tmp_path / name)

    chosen = sample("a")
    assert 110 < len(chosen) < 190
    assert chosen == sample("b", write(tmp_path / "back.txt", "\n".join(TEXTS[::-1])), shard_size=900)[::-1]
    assert chosen != sample("c", seed=1)
    assert all(ids in chosen for ids in sample("d", sample=0.1))
    assert 0.3 < len(sample("e", validation_fraction=0.5)) / len(chosen) < 0.7
