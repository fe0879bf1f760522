import gzip
import os
import random
import re

import pytest

import shardmill
from shardmill.errors import ShardmillError, UsageError
from shardmill.format import writer
from shardmill.options.budget import Budget
from shardmill.records.tokens import Tokens
from shardmill.sources.files import SourceFile
from shardmill.tasks.build.publish import store_assets
from shardmill.tasks.build.shard import BuildShard
from shardmill.tasks.plan.planner import make_plan
from shardmill.tasks.plan.shards import plan_shards
from tests.support import tokenizers
from tests.support.building import build, column, counting, job, jsonl, number_ids, parquet_files, write

TEXTS = counting([5] * 40)


@pytest.fixture
def corpus(place):
    for number in range(4):
        write(place / f"in/{number}.jsonl", TEXTS[number * 10 :][:10])
    return place / "in"


@pytest.fixture
def run(corpus, place, numbers):
    return lambda tokenizer=numbers, **options: build(corpus, place / "out", tokenizer, shard_size=1000, **options)


def test_only_what_changed_is_built_and_old_versions_stay(run, corpus, place):
    assert [(b.built, b.is_new, b.manifest.version) for b in (run(), run())] == [(4, True, 1), (0, False, 1)]
    stream = iter(shardmill.Stream(str(place / "out"), batch_size=10, shuffle=False))
    next(stream)
    write(corpus / "4.jsonl", counting([100]))
    assert run().built == 1
    write(corpus / "1.jsonl", counting([99]))
    assert run().built == 1
    (corpus / "2.jsonl").delete()
    last = run()
    assert (last.built, last.manifest.version, last.manifest.parent) == (0, 4, 3)
    assert column(place / "out") == number_ids([*TEXTS[:10], *counting([99]), *TEXTS[30:], *counting([100])])
    assert column(place / "out", version=1) == number_ids(TEXTS)
    assert [ids for batch in stream for ids in batch["input_ids"].tolist()] == number_ids(TEXTS[10:])


def test_options_that_change_rows_rebuild_and_others_do_not(run):
    run()
    assert run(workers=7, worker_memory="2GiB", retries=0, max_rejected=0.5, max_record_size=32 << 20).built == 0
    for options in ({"eos": "none"}, {"max_length": 3}, {"keep": ["text"]}, {"parquet_encoding": "plain"}):
        assert run(**options).built == 4
    assert run().built == 0


def test_an_edit_that_keeps_size_and_mtime_is_noticed(tmp_path, numbers):
    source = write(tmp_path / "a.jsonl", ["1"])
    build(source, tmp_path / "out", numbers)
    before = source.stat()
    write(source, ["2"])
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    build(source, tmp_path / "out", numbers)
    assert column(tmp_path / "out") == [[2, 0]]


def test_another_tokenizer_or_a_vanished_corpus_needs_replace(run, corpus, tmp_path):
    run()
    other = tokenizers.numbers(tmp_path, 1000)
    with pytest.raises(UsageError, match=r"tokenizer differs.*--replace"):
        run(other)
    assert run(other, replace=True).built == 4
    for number in range(3):
        (corpus / f"{number}.jsonl").delete()
    with pytest.raises(UsageError, match=r"keep only.*--replace"):
        run(other)
    assert run(other, replace=True).counts.rows == 10


@pytest.mark.parametrize("replacement", [TEXTS[:1], TEXTS * 2])
def test_a_source_that_changes_while_it_is_read_is_caught(corpus, place, numbers, replacement):
    plan = make_plan(job(corpus / "0.jsonl", place / "out", numbers))
    write(corpus / "0.jsonl", replacement)
    with pytest.raises(ShardmillError, match=r"0\.jsonl changed"):
        build(plan=plan)
    assert not (place / "out/receipts").walk()
    assert not (place / "out/data").walk()


def test_too_many_rejects_or_no_rows_publish_nothing(tmp_path, numbers):
    source = write(tmp_path / "a.jsonl", jsonl(TEXTS) + b"\x1b[31m oops\n")
    with pytest.raises(ShardmillError, match=r"(?s)--max-rejected.*line 41.*\\x1b\[31m oops"):
        build(source, tmp_path / "out", numbers)
    with pytest.raises(ShardmillError, match="no rows"):
        build(write(tmp_path / "b.jsonl", [" "]), tmp_path / "out", numbers)
    assert not (tmp_path / "out/manifests").exists()
    assert build(source, tmp_path / "out", numbers, max_rejected=0.1).built == 0


def test_one_huge_reject_counts_by_its_bytes(tmp_path, numbers):
    with pytest.raises(ShardmillError, match="--max-rejected"):
        build(write(tmp_path / "a.jsonl", [*["1"] * 5000, "1 " * 9000]), tmp_path / "out", numbers, max_record_size=100)


def test_files_are_the_same_for_any_memory_or_batch_size(tmp_path, numbers, monkeypatch):
    monkeypatch.setattr(writer, "GROUP_WEIGHT", 40_000)
    source = write(tmp_path / "a.jsonl", counting(random.Random(0).choices(range(1, 90), k=480)))
    sums = []
    for budget in (Budget(8 << 30), Budget(420 << 20, deaths=3)):
        plan = make_plan(job(source, tmp_path / str(budget.total), numbers))
        store_assets(plan)
        work = BuildShard(shard=plan.shards[0], recipe=plan.recipe, root=plan.output, source_options={})
        receipt = work(budget, lambda *_: None).receipt
        sums.append([(file.sha256, file.group_rows) for file in receipt.files])
    assert sums[0] == sums[1]
    assert len(sums[0][0][1]) > 5


def test_a_record_never_changes_split(tmp_path, numbers):
    texts = counting([1] * 2000)
    build(write(tmp_path / "a.jsonl", texts), tmp_path / "a", numbers, validation_fraction=0.1)
    build(write(tmp_path / "b.txt", "\n".join(texts[::-1])), tmp_path / "b", numbers, validation_fraction=0.1)
    held = column(tmp_path / "a", split="validation")
    assert held == column(tmp_path / "b", split="validation")[::-1]
    assert 150 < len(held) < 250
    assert sorted(held + column(tmp_path / "a")) == number_ids(texts)


def test_small_files_are_grouped_and_a_new_one_disturbs_only_its_group():
    def keys(numbers):
        files = [SourceFile(f"s3://b/{n:05}", f"{n:05}", "train", 100_000, "etag") for n in sorted(numbers)]
        return {shard.key for shard in plan_shards([files], {}, "recipe", 8_000_000)}

    before = keys(range(0, 4000, 2))
    assert 50 < len(before) < 200
    for added in range(1, 4000, 400):
        assert len(keys([*range(0, 4000, 2), added]) - before) <= 2


def test_a_file_with_no_identity_is_always_rebuilt():
    files = [[SourceFile("http://127.0.0.1/a", "a", "train", 1, None)]]
    assert plan_shards(files, {}, "recipe", 100) != plan_shards(files, {}, "recipe", 100)


def test_one_dominant_compressed_file_gets_a_warning(tmp_path, numbers):
    built = build(write(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(TEXTS))), tmp_path / "out", numbers, shard_size=99)
    assert "one worker" in built.warnings[0]
    assert len(parquet_files(tmp_path / "out")) == 1


def test_shards_from_before_a_fix_are_built_again_and_kept_if_it_changed_nothing(run, place, monkeypatch):
    real = Tokens.wrapped
    with monkeypatch.context() as earlier:
        earlier.setattr("shardmill.tasks.build.revisions.REVISION", 1)
        earlier.setattr(Tokens, "wrapped", lambda self, *ends: self if self.ids[0] == 1 else real(self, *ends))
        run()
    mended = run()
    assert (mended.built, mended.manifest.version, column(place / "out")) == (1, 2, number_ids(TEXTS))
    assert len((place / "out/data").walk()) == 5
    assert "0 to build" in run().notes[-1]


def test_the_report_shows_the_first_rejects_in_order_and_says_how_many_there_are(tmp_path, numbers):
    source = write(tmp_path / "a.jsonl", jsonl(["1"]) + b'{"text": 5}\noops\n' * 4)
    report = build(source, tmp_path / "out", numbers, max_rejected=1).report
    assert (re.findall(r"(?m)^line (\d) of", report), "the first 5 of 8" in report) == (list("23456"), True)
