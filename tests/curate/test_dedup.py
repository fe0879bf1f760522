"""--dedup, against a Python set and against Jaccard similarity."""

import json
import random
import shutil
from itertools import chain
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
import xxhash

from shardmill.curate.documents import Documents
from shardmill.dedup import matchers
from shardmill.dedup.keys import make_keys, sort_entries
from shardmill.errors import DatasetError, ShardmillError, UsageError
from shardmill.options.budget import Budget
from shardmill.storage import Location
from shardmill.tasks.build.shard import ShardWork
from shardmill.tasks.dedup import sort as sorting
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.verify import verify
from tests.support.building import build, cli, column, counting, number_ids, rows, write
from tests.support.looking import examples
from tests.support.prose import edited, han, page, sentence, words


def texts_of(output, split="train"):
    return column(output, "text", split=split)


def deduplicated(tmp_path, records, **options):
    """The numbers of the records that stay."""
    records = [(r if isinstance(r, dict) else {"text": r}) | {"id": n} for n, r in enumerate(records)]
    build(write(tmp_path / "in.jsonl", records), tmp_path / "out", **{"dedup": "near", "replace": True} | options)
    return column(tmp_path / "out", "id")


@pytest.fixture
def tiny_parts(monkeypatch):
    """So that a few thousand keys take the rounds that billions do."""
    monkeypatch.setattr(Budget, "sort_size", 1500)
    monkeypatch.setattr(matchers, "_RUN_ENTRIES", 1)


def test_exact_is_what_a_set_finds(place, tmp_path):
    pool = [*map(sentence, range(300)), "a", "A", "a ", "é", "e\u0301", "", " ", "!", "?"]
    texts = random.Random(0).choices(pool, k=3000)
    built = build(write(tmp_path / "in.jsonl", texts), place, dedup="exact", shard_size=40_000, max_rejected=0)
    assert texts_of(place) == list(dict.fromkeys(texts))
    assert built.counts.dropped == built.manifest.funnel[0].dropped[0].documents == len(texts) - len(set(texts))
    assert verify(place).files > built.built and not collect_garbage(place).files


@pytest.mark.slow
def test_rounds_of_sorting_give_the_same_with_few_requests(tmp_path, tiny_parts):
    texts = random.Random(0).choices([*map(str, range(9000)), *["common"] * 3000], k=12_000)
    source, sizes, reads, read = write(tmp_path / "in.jsonl", texts), [], [], sorting.read_entries
    sort = sorting.sort_entries
    with (
        patch.object(
            sorting, "sort_entries", lambda entries, **how: sizes.append(entries.nbytes) or sort(entries, **how)
        ),
        patch.object(sorting, "read_entries", lambda *given: reads.append(given[1]) or read(*given)),
    ):
        built = build(source, tmp_path / "out", dedup="exact", shard_size=4000)
    assert texts_of(tmp_path / "out") == list(dict.fromkeys(texts))
    assert max(sizes) <= 1500 and any(part.path.endswith(".run") for part in reads)
    assert sum(part.path.endswith(".scan") for part in reads) <= 64 * built.built
    assert not collect_garbage(Location(tmp_path / "out")).files


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_entries_are_sorted_as_python_sorts_them(count):
    rng = np.random.default_rng(0)
    entries = rng.integers(0, 900, (count, 2), np.uint64) << rng.choice(np.array([0, 50], np.uint64), (count, 2))
    assert sort_entries(entries).tolist() == sorted(entries.tolist())


def shingles(text):
    return set(zip(*(text.split()[start:] for start in range(5)), strict=False))


@pytest.mark.parametrize(("changes", "least", "most"), [(3, 0.98, 1), (30, 0, 0.01)])
def test_near_finds_the_similar_and_leaves_the_different(tmp_path, changes, least, most):
    texts = []
    for seed in range(500):
        first, second = words(seed, 230), words(seed, 230)
        for place in random.Random(seed).sample(range(0, 230, 5), changes):
            second[place] = "changed"
        a, b = shingles(" ".join(first)), shingles(" ".join(second))
        assert len(a & b) / len(a | b) > 0.85 if least else len(a & b) / len(a | b) < 0.4
        texts += [" ".join(first), ", ".join(second).upper()]
    kept = deduplicated(tmp_path, texts)
    assert set(range(0, 1000, 2)) <= set(kept) and least <= (1000 - len(kept)) / 500 <= most


def test_the_result_depends_on_neither_shards_nor_memory(tmp_path):
    draw = random.Random(1)
    texts = [edited(page(draw.randrange(40), 6), draw.choice("abc")) for _ in range(150)]
    source, results = write(tmp_path / "in.jsonl", texts), []
    for name, shard_size, sort_size in (("a", 10**6, 10**6), ("b", 9000, 1500)):
        with patch.object(Budget, "sort_size", sort_size):
            built = build(source, tmp_path / name, dedup="near", shard_size=shard_size, validation_fraction=0.2)
        results.append([texts_of(tmp_path / name), texts_of(tmp_path / name, "validation"), built.manifest.funnel])
    assert results[0] == results[1]
    train, validation, _ = results[0]
    assert sorted(text[:-3] for text in train + validation) == sorted({text[:-3] for text in texts})
    build(source, tmp_path / "plain", validation_fraction=0.2)
    assert {text[:-3] for text in validation} == {text[:-3] for text in texts_of(tmp_path / "plain", "validation")}


def test_short_wordless_and_unspaced_texts_match_only_their_like(tmp_path):
    different = ["a + b", "a - b", "Yes", "yes", "!!!", "???", "😀" * 9, "😢" * 9, "好", "不", None, None, "1 2 3 4 5"]
    different += ["6 7 8 9 0", *(f"a picture of the day {sign * 99}" for sign in "*#"), han(1, 300), han(2, 300)]
    thai = ["".join(map(chr, random.Random(seed).choices(range(0xE01, 0xE2E), k=900))) for seed in range(2)]
    copies = ["!!!", "Yes", han(1, 300)[:-1] + "好", thai[0][2:]]
    assert deduplicated(tmp_path, different + thai + copies) == list(range(len(different) + 2))


def test_conversations_are_compared_without_what_they_share(tmp_path):
    def chat(system, question, answer, **more):
        turns = zip(("system", "user", "assistant"), (system, question, answer), strict=True)
        return {"messages": [{"role": role, "content": text} for role, text in turns], "tools": None} | more

    long, tools = page("system", 80), [{"name": "search", "description": page("tools", 80)}]
    different = [chat(long, sentence(n), sentence(-n), tools=tools) for n in range(1, 6)]
    different += [chat(page(n), "Is what you were given above true?", "Yes") for n in range(2)]
    different += [chat("", page("passage", 40) + sentence(n), answer) for n, answer in enumerate(["Paris", "Rome"])]
    different += [chat(long, page(8), page(9))]
    different += [chat("", long + sentence(n), answer) for n in range(3) for answer in ("positive", page(f"a{n}", 5))]
    sharegpt = [
        {"from": {"user": "human"}.get(m["role"], m["role"]), "value": m["content"]} for m in different[5]["messages"]
    ]
    copies = [different[0], {"messages": sharegpt}, chat("Be brief.", page(8), edited(page(9)))]
    records = [*different, *copies, {"messages": "no conversation"}]
    assert deduplicated(tmp_path, records, messages_column="messages", max_rejected=0.5) == list(range(len(different)))
    shown = [json.loads(line) for line in cli("inspect", tmp_path / "out", "--dropped", "--json").stdout.splitlines()]
    assert f"{sentence(1)}\n\n{sentence(-1)}" in [one["repeats"]["content"] for one in shown]


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_a_shard_may_have_no_documents(place, tmp_path, dedup):
    sources = [write(tmp_path / "a.jsonl", b"\n\n"), write(tmp_path / "b.jsonl", [page(1), page(1)])]
    build(sources, place / "out", dedup=dedup)
    assert texts_of(place / "out") == [page(1)]


def test_held_out_splits_win_and_a_duplicate_shows_what_it_repeats(tmp_path, numbers):
    texts = counting([60] * 8)
    train = write(tmp_path / "in.jsonl", [*texts[:6], texts[4], texts[6] + " 1"])
    test = write(tmp_path / "test.jsonl", [texts[7], texts[6], texts[0]])
    build(train, tmp_path / "out", numbers, splits={"test": [str(test)]}, dedup="near", pack=200, shard_size=700)
    assert sorted(chain(*column(tmp_path / "out"))) == sorted(chain(*number_ids(texts[1:6])))
    assert sum(map(len, column(tmp_path / "out", split="test"))) == 3 * 61
    shown = [json.loads(line) for line in cli("inspect", tmp_path / "out", "--dropped", "--json").stdout.splitlines()]
    assert [(one["reason"], one["repeats"]["file"], one["repeats"]["position"]) for one in shown] == [
        ("exact", str(test), "line 3"),
        ("exact", str(train), "line 5"),
        ("near", str(test), "line 2"),
    ]
    assert [one["repeats"]["content"].split()[:60] for one in shown] == [texts[n].split() for n in (0, 4, 6)]


def scans_and_builds(*arguments, **options):
    attempts, attempt = [], ShardWork._attempt
    with patch.object(ShardWork, "_attempt", lambda s, *a, **k: attempts.append(s.shard) or attempt(s, *a, **k)):
        built = build(*arguments, **options)
    names = [[s.ranges[0].file.name[0] for s in attempts if bool(s.verdicts) == kind] for kind in (False, True)]
    return *("".join(sorted(found)) for found in names), built


def test_only_what_a_change_touches_is_done_again(tmp_path):
    folder, out, options = tmp_path / "in", tmp_path / "out", {"dedup": "near", "shard_size": 8000, "replace": True}
    for name, seeds in {"a": (0, 1), "b": (0, 2), "c": (0, 1, 3)}.items():
        write(folder / f"{name}.jsonl", [page(seed) for seed in seeds])
    assert scans_and_builds(folder, out, **options)[:2] == ("abc", "abc")
    write(folder / "d.jsonl", [edited(page(2)), page(4)])
    assert scans_and_builds(folder, out, **options)[:2] == ("d", "d")
    assert texts_of(out) == list(map(page, range(5)))

    collect_garbage(Location(out), 1, delete=True)
    folder = shutil.move(folder, tmp_path / "moved")
    with patch.object(sorting, "sort_entries", None):
        *done, again = scans_and_builds(folder, out, **options, worker_memory="2GiB")
    assert (done, again.is_new) == (["", ""], False)

    (folder / "a.jsonl").unlink()
    *done, _ = scans_and_builds(folder, out, **options)
    assert done == ["", "bc"] and texts_of(out) == list(map(page, (0, 2, 1, 3, 4)))
    assert [one["repeats"]["content"] for one in examples(out)] == [page(0), page(2)]


@pytest.mark.parametrize("calls", [2, 5, 9])
def test_a_build_that_is_cut_off_goes_on_from_there(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(Budget, "sort_size", 4000)
    texts, done, left = [str(number % 450) for number in range(600)], [], [calls]

    def counted(call):
        def run(work, *given, **more):
            if not left[0]:
                raise ShardmillError("cut off")
            left[0] -= 1
            done.append(work.given.key if isinstance(work, sorting.SortWork) else work.shard.key)
            return call(work, *given, **more)

        return run

    monkeypatch.setattr(ShardWork, "_attempt", counted(ShardWork._attempt))
    monkeypatch.setattr(sorting.SortWork, "__call__", counted(sorting.SortWork.__call__))
    source = write(tmp_path / "in.jsonl", texts)
    with pytest.raises(ShardmillError, match="cut off"):
        build(source, tmp_path / "out", dedup="exact", shard_size=4000)
    left[0] = 99
    build(source, tmp_path / "out", dedup="exact", shard_size=4000)
    assert texts_of(tmp_path / "out") == texts[:450] and len(done) == len(set(done))


@pytest.mark.parametrize("suffix", ["scan", "run", "json.gz", "jsonl.gz"])
def test_a_damaged_sidecar_is_found_and_repaired(tmp_path, suffix):
    source, out = write(tmp_path / "in.jsonl", ["a", "b", "a"]), tmp_path / "out"
    build(source, out, dedup="exact")
    (path,) = (out / "curation").glob(f"*.{suffix}")
    path.write_bytes(bytes(byte ^ 1 for byte in path.read_bytes()))
    with pytest.raises(DatasetError, match=path.name):
        verify(Location(out))
    if suffix == "scan":
        with pytest.raises(ShardmillError, match=r"damaged.*--repair"):
            build([source, write(tmp_path / "more.jsonl", ["b"])], out, dedup="exact")
    build(source, out, dedup="exact", repair=True)
    collect_garbage(Location(out), delete=True)
    assert verify(Location(out)) and texts_of(out) == ["a", "b"]


def test_a_transform_that_varies_is_caught(tmp_path):
    code = "import uuid\ndef mark(batch): return {'text': [text + str(uuid.uuid4()) for text in batch['text']]}"
    transform = f"{write(tmp_path / 'varying.py', code)}:mark"
    with pytest.raises(ShardmillError, match="same result each time"):
        build(write(tmp_path / "in.jsonl", ["a", "b", "c"]), tmp_path / "out", dedup="exact", transform=transform)


def test_a_token_limit_counts_what_is_left(tmp_path, numbers):
    texts = counting([9] * 40)
    source = write(tmp_path / "in.jsonl", [text for text in texts for _ in range(3)])
    build(source, tmp_path / "out", numbers, dedup="exact", max_tokens=155, shard_size=1000)
    assert column(tmp_path / "out") == number_ids(texts[:15])
    collect_garbage(Location(tmp_path / "out"), delete=True)
    again = scans_and_builds(source, tmp_path / "out", numbers, dedup="exact", max_tokens=155, shard_size=1000)
    assert again[:2] == ("", "") and len(rows(tmp_path / "out")) == 15
    with pytest.raises(UsageError, match="curation judges text"):
        build(tmp_path / "out", tmp_path / "twice", dedup="exact")


def test_the_hash_functions_never_change():
    """Stored scans are compared with new ones."""
    texts = pa.array(["It's the ﬁrst Straße, 1 2 3: 你好, ありがとう สวัสดี.", "short"])
    entries, sketches = make_keys(Documents.of_texts(texts), np.array([2, 0]), 7, near=True)
    assert (entries.shape, sketches.shape) == ((20, 2), (1, 9))
    assert xxhash.xxh3_64_hexdigest(entries.tobytes() + sketches.tobytes()) == "68e909b27c2926cb"
