"""What lies past --max-tokens decides nothing, wherever the shards end."""

import gzip
import random
import zipfile
from unittest.mock import patch

import pytest

from shardmill.errors import ShardmillError
from shardmill.format.manifest import read_manifest
from shardmill.storage import Location
from shardmill.tasks.build import revisions
from shardmill.tasks.build.first_tokens import BuildFirstTokens
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.plan.prepare import prepare
from shardmill.tasks.plan.preview import preview
from shardmill.tasks.run.executor import Pool
from shardmill.tasks.verify import verify
from tests.support.building import build, column, counting, job, jsonl, number_ids, rejects, write

TEXTS = counting([9] * 300, start=1000)  # Each has 10 tokens, with the end token, and all lines are equally long.
LINE = len(jsonl(TEXTS[:1]))
BAD_LINES = [b"{not JSON\n", b'{"text": 5}\n', b"[1]\n"]


@pytest.mark.parametrize("seed", range(12))
def test_the_rejects_and_their_share_are_those_of_the_records_up_to_the_limit(tmp_path, numbers, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(Pool, "capacity", lambda _: 4)
    lines = [jsonl([text]) for text in TEXTS]
    fitting = chance.choice([50, 100, 137])
    limit = 10 * fitting + chance.choice([0, 5])
    for place in sorted({chance.randrange(300), fitting - 1, fitting, fitting + 1, 290}, reverse=True):
        lines.insert(place, chance.choice(BAD_LINES))
    last_needed = lines.index(jsonl([TEXTS[fitting - 1 if limit % 10 == 0 else fitting]]))
    needed = lines[: last_needed + 1]
    bad = [line for line in needed if line in BAD_LINES]
    source = write(tmp_path / "in.jsonl", b"".join(lines))
    identity = write(tmp_path / "same.py", "def same(batch): return batch")
    options = chance.choice([{}, {"dedup": "exact"}, {"pack": 20}, {"transform": f"{identity}:same"}])

    for shard_size in (10**6, 50 * LINE, 700):
        output = tmp_path / str(shard_size)
        counts = build(
            source, output, numbers, max_tokens=limit, shard_size=shard_size, max_rejected=1, **options
        ).counts
        assert counts.tokens == 10 * fitting
        assert counts.all_rejected == len(rejects(output)) == len(bad)
        assert counts.read - counts.past_limit == len(needed)
        assert counts.rejected_share == pytest.approx(len(bad) / len(needed), rel=0.05 if "transform" in options else 0)
        assert sum(read_manifest(Location(output)).lengths) == fitting
        verify(Location(output))


@pytest.mark.parametrize("options", [{}, {"dedup": "exact"}])
def test_an_archives_held_out_rejects_count_though_they_come_later(tmp_path, numbers, options):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("train-1.jsonl", jsonl(TEXTS[:100]) + b"past\n")
        archive.writestr("train-2.jsonl", b"past\n" + jsonl([*TEXTS[100:200], {"text": 5}]))
        archive.writestr("validation.jsonl", b"held out\n" + jsonl(TEXTS[200:]))
    build(tmp_path / "a.zip", tmp_path / "out", numbers, max_tokens=105, max_rejected=1, **options)
    assert [reject.content for reject in rejects(tmp_path / "out")] == ["held out"]


def test_a_scan_for_duplicates_is_not_failed_by_a_record_past_the_limit(tmp_path, numbers):
    source = write(tmp_path / "in.jsonl", jsonl(TEXTS) + b"past\n")
    assert build(source, tmp_path / "out", numbers, max_tokens=105, dedup="exact").counts.rows == 10


def test_a_corrupt_file_past_the_limit_in_the_same_shard_fails_nothing(tmp_path, numbers):
    first = write(tmp_path / "first.jsonl", TEXTS[:100])
    write(tmp_path / "later/a.jsonl", TEXTS[100:150])
    write(tmp_path / "later/b.jsonl.gz", gzip.compress(jsonl(TEXTS[150:]))[:-20])
    arguments = ([first, tmp_path / "later"], tmp_path / "out", numbers)
    build(*arguments, max_tokens=1205)
    assert column(tmp_path / "out") == number_ids(TEXTS[:120])
    collect_garbage(Location(tmp_path / "out"), delete=True)
    assert not build(*arguments, max_tokens=1205).is_new
    with pytest.raises(ShardmillError, match=r"b\.jsonl\.gz is cut off"):
        build(*arguments, max_tokens=1600)


def test_a_build_that_failed_on_a_reject_past_the_limit_passes_after_an_upgrade(tmp_path, numbers, monkeypatch):
    arguments = (write(tmp_path / "in.jsonl", jsonl(TEXTS) + b"past\n"), tmp_path / "out", numbers)
    with monkeypatch.context() as earlier:
        earlier.setattr(revisions, "REVISION", 3)
        earlier.setattr("shardmill.pipeline.overrun.Overrun.reach", lambda *arguments, **more: None)
        with pytest.raises(ShardmillError, match="max-rejected"):
            build(*arguments, max_tokens=105)
    assert build(*arguments, max_tokens=105).counts.rejected == 0


@pytest.mark.parametrize("repair", [False, True])
def test_the_limit_may_move_into_a_kept_part_of_a_file(tmp_path, numbers, repair):
    long_texts = counting([9] * 2000, start=1000)
    write(tmp_path / "in/a.jsonl", long_texts[:1500])
    write(tmp_path / "in/b.jsonl", long_texts)
    options = {"max_tokens": 36_000, "shard_size": "32KiB"}
    build(tmp_path / "in", tmp_path / "out", numbers, **options)
    write(tmp_path / "in/a.jsonl", long_texts)
    build(tmp_path / "in", tmp_path / "out", numbers, repair=repair, **options)
    assert column(tmp_path / "out") == number_ids(long_texts + long_texts[:1600])


def test_a_limit_that_leaves_nothing_to_train_on_publishes_nothing(tmp_path, numbers):
    splits = {name: [write(tmp_path / f"{name}.jsonl", TEXTS)] for name in ("train_sft", "test_sft")}
    with pytest.raises(ShardmillError, match="no training document fits in --max-tokens 9"):
        build([], tmp_path / "out", numbers, splits=splits, max_tokens=9)
    assert not (tmp_path / "out/manifests").exists()


@pytest.mark.slow
def test_choosing_the_next_shards_costs_each_about_the_same_however_many_there_are(tmp_path, numbers):
    source = write(tmp_path / "in.jsonl", TEXTS)
    estimate = BuildFirstTokens._expected_tokens
    with patch.object(BuildFirstTokens, "_expected_tokens", autospec=True, side_effect=estimate) as looked_at:
        built = build(source, tmp_path / "out", numbers, max_tokens=10**6, shard_size=LINE)
    assert built.built == 300
    assert looked_at.call_count < 20 * 300  # A look at all that wait, after each one ends, would make 150 times 300.


def test_a_preview_stops_at_the_limit_too(tmp_path, numbers):
    source = write(tmp_path / "in.jsonl", jsonl(counting([3] * 10)) + b"{bad\n")
    shown = preview(prepare(job(source, tmp_path / "out", numbers, max_tokens=12), for_preview=True), 20)
    assert ([row["input_ids"] for row in shown.rows], shown.rejects) == (number_ids(counting([3] * 3)), [])
